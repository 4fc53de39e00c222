//! A request between its arrival and the engine. However that ends, it is recorded once.

use std::sync::{Arc, Weak};
use std::time::Instant;

use stepwatch_timing::{Monitor, Outcome, RequestInfo, RequestLog, Tier};

use super::http::{ApiError, Caller, RequestHead, start_request_log};
use super::memory::Reservation;
use super::state::AppState;
use crate::{Engine, Generation, Request, SubmitError};

pub(super) struct Intake {
    /// What the engine will be told. It grows as the request is read.
    pub info: RequestInfo,
    arrived: Instant,
    monitor: Monitor,
    pub caller: Caller,
    pub memory: Reservation,
    /// This dangles once the client has left.
    client: Weak<()>,
    /// `None` once the request has ended, or is the engine's to record.
    log: Option<RequestLog>,
}

impl Intake {
    /// The handler keeps the second value for as long as it runs. A client that leaves drops the handler, but not
    /// the work on another thread, which learns of it from [`check_client`](Self::check_client).
    pub fn begin(state: &AppState, head: RequestHead, caller: Caller) -> (Self, Arc<()>) {
        let RequestHead { mut info, arrived } = head;
        info.tier = caller.tier(Tier::default()).unwrap_or_default();
        let monitor = state.engine.monitor().clone();
        let log = Some(start_request_log(&monitor, info.clone(), arrived));
        let memory = state.memory.reservation();
        let connected = Arc::new(());
        let client = Arc::downgrade(&connected);
        (Self { info, arrived, monitor, caller, memory, client, log }, connected)
    }

    /// Fails once the client has left, so that no more work is done for it.
    pub fn check_client(&self) -> Result<(), ApiError> {
        if self.client.strong_count() == 0 { Err(ApiError::client_left("the client has left")) } else { Ok(()) }
    }

    /// The request asks for a tier, which its key may overrule or forbid.
    pub fn set_tier(&mut self, asked: Tier) -> Result<(), ApiError> {
        let tier = self.caller.tier(asked)?;
        if tier != self.info.tier {
            self.info.tier = tier;
            self.start_log();
        }
        Ok(())
    }

    /// The client chose the reply's `id`, so that finds the request from now on, even if it is refused.
    pub fn set_response_id(&mut self, id: &str) {
        self.info.response_id = Some(id.to_owned());
        self.start_log();
    }

    /// Gives the engine the request's choices. It records them, or its own refusal.
    pub fn submit(&mut self, engine: &Engine, mut choices: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        if choices.is_empty() {
            // Nothing is generated, so this log is the whole account, and needs all that is now known.
            self.start_log();
            self.finish(Outcome::Length);
        }
        let info = Arc::new(self.info.clone());
        for choice in &mut choices {
            choice.info = Some(Arc::clone(&info));
            choice.arrived = self.arrived;
        }
        let generations = engine.submit_all(choices);
        self.log = None;
        generations
    }

    /// Records the error, unless it was the engine's.
    pub fn refuse(&mut self, error: &ApiError) {
        self.finish(error.outcome());
    }

    fn start_log(&mut self) {
        self.log = Some(start_request_log(&self.monitor, self.info.clone(), self.arrived));
    }

    fn finish(&mut self, outcome: Outcome) {
        if let Some(log) = self.log.take() {
            log.finish(outcome, Instant::now());
        }
    }
}

/// A client that leaves drops the handler that holds this.
impl Drop for Intake {
    fn drop(&mut self) {
        self.finish(if std::thread::panicking() { Outcome::Error } else { Outcome::Cancelled });
    }
}
