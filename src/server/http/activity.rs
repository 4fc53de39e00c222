//! What the listener needs to know of a connection to choose one to close.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

struct State {
    /// The latest of the accept, a request's head and a write. Part of a head does not count.
    last_active: Instant,
    has_had_request: bool,
    permits: usize,
}

/// Keeps a connection from being closed for another, until it is dropped.
pub(super) struct Busy {
    activity: Activity,
    _permit: OwnedSemaphorePermit,
}

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { last_active: Instant::now(), has_had_request: false, permits: 0 })))
    }

    pub fn record_request(&self) {
        let mut state = self.state();
        state.last_active = Instant::now();
        state.has_had_request = true;
    }

    pub fn record_write(&self) {
        self.state().last_active = Instant::now();
    }

    pub fn hold(&self, permit: OwnedSemaphorePermit) -> Busy {
        self.state().permits += 1;
        Busy { activity: self.clone(), _permit: permit }
    }

    pub fn has_had_request(&self) -> bool {
        self.state().has_had_request
    }

    /// `None` while it is busy.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state();
        (state.permits == 0).then_some(state.last_active)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.activity.state().permits -= 1;
    }
}
