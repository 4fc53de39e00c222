//! Why an engine or a request fails.

use std::any::Any;
use std::time::Duration;

use crate::timing::Activity;

/// Why an engine could not start, stopped, or ended a request early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A setting cannot work.
    #[error("{0}")]
    Config(String),
    /// The ranks could not be built.
    #[error("{0}")]
    Load(String),
    /// A step made no progress for the whole step timeout.
    #[error("rank {rank} is stuck {}", activity.map_or("between steps".to_owned(), |activity| format!("in {activity}")))]
    #[non_exhaustive]
    Hung {
        /// The rank that the others are waiting for.
        rank: usize,
        /// What it last started.
        activity: Option<Activity>,
    },
    /// A rank failed, and rebuilding is no longer allowed or cannot help.
    #[error("{0}")]
    Ranks(String),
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
