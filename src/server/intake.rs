//! A request between its arrival and the engine. However that ends, it is recorded once.

use std::sync::{Arc, Weak};
use std::time::Instant;

use stepwatch_timing::{Monitor, Outcome, RequestInfo, RequestLog, Tier};

use super::http::{ApiError, Caller, RequestHead, start_request_log};
use super::memory::Reservation;
use super::state::AppState;
use crate::{Engine, Generation, Request, SubmitError};

pub(super) struct Intake {
    /// The engine is given this with the request. It is filled in as the body is parsed.
    pub info: RequestInfo,
    arrived: Instant,
    monitor: Monitor,
    pub caller: Caller,
    pub memory: Reservation,
    /// This dangles once the client has left.
    client: Weak<()>,
    /// This is `None` once the request has ended, or once the engine has taken over recording it.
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

    /// Sets an id that the client chose, so that `why` finds the request by it even if it is refused.
    pub fn set_response_id(&mut self, id: &str) {
        self.info.response_id = Some(id.to_owned());
        self.start_log();
    }

    /// Submits the request's choices. From here on the engine records the request, even if it refuses it.
    pub fn submit(&mut self, engine: &Engine, mut choices: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        if choices.is_empty() {
            // The engine never sees a request with no choices, so it is recorded here, with all that is now known.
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

    /// Records the request as refused. This does nothing if the engine has already recorded it.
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

/// Records the request as cancelled, because a client that leaves drops the handler that holds its intake.
impl Drop for Intake {
    fn drop(&mut self) {
        self.finish(if std::thread::panicking() { Outcome::Error } else { Outcome::Cancelled });
    }
}
