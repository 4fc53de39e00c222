//! Work that is done often while a run is young, and seldom later.

use std::time::{Duration, Instant};

const FIRST_WAIT: Duration = Duration::from_millis(10);

/// A wait that doubles each time that it falls due.
#[derive(Debug)]
pub(crate) struct Backoff {
    due: Option<Instant>,
    wait: Duration,
    max_wait: Duration,
}

impl Backoff {
    pub fn new(max_wait: Duration) -> Self {
        Self { due: None, wait: FIRST_WAIT, max_wait }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due.is_none_or(|due| now >= due)
    }

    pub fn restart(&mut self, now: Instant) {
        self.due = Some(now + self.wait);
        self.wait = self.max_wait.min(self.wait * 2);
    }
}
