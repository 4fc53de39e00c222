//! The engine's health and its count of open requests. They change together, so that no request
//! slips in after a drain has begun.

use stepwatch_timing::{Health, MonitorWriter};
use tokio::sync::watch;

use super::error::{EngineError, SubmitError};

#[derive(Debug)]
pub(super) struct EngineState {
    pub health: Health,
    /// What ended the engine, once it has ended. Every request gets this.
    pub ending: Option<EngineError>,
    pub open_requests: usize,
}

impl EngineState {
    fn check_room(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        if count > limit {
            let message = format!("{count} requests can never be open at once: max_batch and max_queue allow {limit}");
            return Err(SubmitError::Invalid { field: "requests", message });
        }
        match &self.health {
            Health::Ready | Health::Restarting if count <= limit - self.open_requests => Ok(()),
            Health::Ready | Health::Restarting => Err(SubmitError::Overloaded),
            health => Err(SubmitError::Unavailable(health.to_string())),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Status {
    state: watch::Sender<EngineState>,
    writer: MonitorWriter,
}

impl Status {
    pub fn new(writer: MonitorWriter) -> Self {
        let health = Health::Starting("the model is loading".to_owned());
        writer.set_health(health.clone());
        Self { state: watch::Sender::new(EngineState { health, ending: None, open_requests: 0 }), writer }
    }

    pub fn health(&self) -> Health {
        self.state.borrow().health.clone()
    }

    pub fn ending(&self) -> Option<EngineError> {
        self.state.borrow().ending.clone()
    }

    /// Moves to `next`, unless that would undo a drain or an ending.
    pub fn advance(&self, next: Health) {
        self.state.send_if_modified(|state| {
            let is_allowed = state.ending.is_none() && state.health != Health::Draining;
            if is_allowed {
                self.writer.set_health(next.clone());
                state.health = next;
            }
            is_allowed
        });
    }

    /// Ends the engine with `error`, and returns true, unless it has ended already.
    pub fn end(&self, error: EngineError) -> bool {
        self.state.send_if_modified(|state| {
            let is_first = state.ending.is_none();
            if is_first {
                state.health = error.as_health();
                state.ending = Some(error);
                self.writer.set_health(state.health.clone());
            }
            is_first
        })
    }

    pub fn check_room(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        self.state.borrow().check_room(count, limit)
    }

    /// Counts `count` more requests as open, if that makes no more than `limit`.
    pub fn open_requests(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        let mut result = Ok(());
        self.state.send_if_modified(|state| {
            result = state.check_room(count, limit).map(|()| state.open_requests += count);
            false
        });
        result
    }

    pub fn close_request(&self) {
        self.state.send_if_modified(|state| {
            state.open_requests -= 1;
            state.open_requests == 0
        });
    }

    /// Waits until `find` gives something. It is asked again when the health changes and when the
    /// last open request closes.
    pub async fn wait_for<T>(&self, find: impl Fn(&EngineState) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = find(&changes.borrow_and_update()) {
                return found;
            }
            changes.changed().await.expect("this is the sender");
        }
    }
}
