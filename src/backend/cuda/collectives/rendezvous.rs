//! Where ranks wait for each other while they are built.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::backend::BackendError;
use crate::backend::cuda::driver::Result;

pub struct Rendezvous {
    ranks: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Every value so far. Each `ranks` of them are one round.
    offers: Vec<usize>,
    aborted: bool,
}

impl Rendezvous {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn wait(&self) -> Result {
        self.least(0).map(drop)
    }

    /// Waits for every rank's `offer`, and returns the least.
    pub fn least(&self, offer: usize) -> Result<usize> {
        let mut state = self.lock();
        let start = state.offers.len() / self.ranks * self.ranks;
        let round = start..start + self.ranks;
        state.offers.push(offer);
        self.changed.notify_all();
        let waiting = |state: &mut State| state.offers.len() < round.end && !state.aborted;
        let state = self.changed.wait_while(state, waiting).unwrap_or_else(PoisonError::into_inner);
        let offers = state.offers.get(round).filter(|_| !state.aborted);
        offers.and_then(|offers| offers.iter().copied().min()).ok_or(BackendError::Aborted)
    }

    pub fn abort(&self) {
        self.lock().aborted = true;
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
