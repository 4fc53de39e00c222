//! Why an engine or a request fails.

use std::any::Any;
use std::time::Duration;

use stepwatch_timing::{Hang, Health};

use crate::backend::BackendError;
use crate::config_error::ConfigError;

/// Why an engine could not start, stopped, or ended a request early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A setting cannot work.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The ranks could not be built.
    #[error("{0}")]
    Load(String),
    /// A step made no progress for the whole step timeout.
    #[error(transparent)]
    Hung(Hang),
    /// A rank failed, and rebuilding is no longer allowed or cannot help.
    #[error("{message}")]
    Ranks {
        /// The rank that failed first.
        rank: usize,
        /// What happened to it.
        message: String,
    },
    /// The model's logits for this request were NaN or infinite. Other requests go on.
    #[error("the model produced NaN or infinite logits for this request")]
    NotFinite,
    /// This request's [`Constraint`](crate::Constraint) could not go on. Other requests do.
    #[error("the output could not be constrained: {0}")]
    Constraint(String),
    /// The server's memory for requests and their unread answers is used up. Other requests go on.
    #[error("large requests and unread answers fill the server's memory for requests; try again shortly")]
    NoMemory,
    /// The engine was shut down.
    #[error("the engine stopped before the request finished")]
    Stopped,
    /// A fault in the engine itself, or a panic in a request's `stop_when`.
    #[error("internal error: {0}")]
    Internal(String),
}

impl EngineError {
    /// The error of an engine whose ranks could not be built.
    pub(super) fn from_load(cause: BackendError) -> Self {
        match cause {
            BackendError::Config(error) => Self::Config(error),
            cause => Self::Load(cause.to_string()),
        }
    }

    /// The health of an engine that ended with this error. The message can name files, so it goes in `detail`.
    pub(super) fn as_health(&self) -> Health {
        let reason = match self {
            Self::Stopped => return Health::Stopped,
            Self::Hung(hang) => return Health::Hung(hang.clone()),
            Self::Config(_) | Self::Load(_) => "the model could not be loaded",
            Self::Ranks { .. } => "a rank failed, and the ranks cannot be restarted",
            _ => "the engine has failed",
        };
        let rank = if let Self::Ranks { rank, .. } = self { Some(*rank) } else { None };
        Health::Failed { rank, reason: reason.to_owned(), detail: Some(self.to_string()) }
    }
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SubmitError {
    /// It can never run on this engine.
    #[error("{message}")]
    Invalid {
        /// The field of [`Request`](super::Request) or [`Sampling`](crate::backend::Sampling) at fault,
        /// or `requests` if there are too many.
        field: &'static str,
        /// What is wrong with it.
        message: String,
    },
    /// The queue is full.
    #[error("the queue is full; try again shortly")]
    Overloaded,
    /// Its first token could not be in time, and [`EngineConfig::shed`](super::EngineConfig::shed) is set.
    #[error("the first token could not be in time at this load; try again in {:.0} s", retry_after.as_secs_f64().ceil().max(1.0))]
    #[non_exhaustive]
    Shed {
        /// Until the work ahead of it is expected to be done.
        retry_after: Duration,
    },
    /// The engine is loading, draining or dead.
    #[error("{0}")]
    Unavailable(String),
}

/// What a caught panic said.
pub(super) fn panic_message(payload: Box<dyn Any + Send>) -> String {
    match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"a panic with no message").to_string(),
    }
}
