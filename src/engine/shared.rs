//! The state that the handles and the actors share, and the commands that they send to the step loop.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use ractor::ActorRef;
use stepwatch_timing::{Monitor, Nanos};

use super::config::{EngineConfig, EngineInfo};
use super::delivery::Delivery;
use super::error::EngineError;
use super::executor::Executor;
use super::prompt_history::PromptHistory;
use super::status::Status;
use crate::scheduler::{Limits, RequestId, Sequence};

pub(super) enum Command {
    Submit {
        sequences: Vec<Sequence>,
        /// If the sequences are shed, this gets the time to wait before a retry. Otherwise it is dropped.
        shed: Sender<Duration>,
    },
    Cancel(RequestId),
    /// Gives the step loop a new group of ranks, at the start or after a restart.
    Attach {
        executor: Executor,
        limits: Limits,
        overlaps: bool,
    },
    /// The step loop sends this to itself while it has work, so that other commands get their turn between steps.
    Advance,
}

pub(super) struct EngineContext {
    pub config: EngineConfig,
    pub monitor: Monitor,
    pub status: Status,
    pub deliveries: Sender<Delivery>,
    pub loaded: OnceLock<Loaded>,
    /// Where the scheduler's clock starts.
    pub origin: Instant,
}

/// What exists once the ranks have been built.
pub(super) struct Loaded {
    /// `None` without a prefix cache.
    pub prompts: Option<Arc<PromptHistory>>,
    pub info: EngineInfo,
    pub step_loop: ActorRef<Command>,
}

impl EngineContext {
    /// Converts `at` to the scheduler's clock.
    pub fn scheduler_time(&self, at: Instant) -> Nanos {
        (at - self.origin).into()
    }

    pub fn deliver(&self, delivery: Delivery) {
        // Cannot fail: the delivery thread outlives its senders.
        let _ = self.deliveries.send(delivery);
    }

    /// Ends the engine, unless it has ended already. Every request gets the error, and the
    /// supervisor stops the actors.
    pub fn end(&self, error: EngineError) {
        if self.status.end(error.clone()) {
            self.deliver(Delivery::Close(error));
        }
    }
}

/// Stops the engine when it is dropped. The handles and the generations share one.
pub(super) struct StopOnDrop(pub Arc<EngineContext>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.end(EngineError::Stopped);
    }
}
