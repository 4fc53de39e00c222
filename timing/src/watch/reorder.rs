//! Puts what several processes say of requests back in order of time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Longer than a reporter takes between two sends.
pub(super) const REORDER_WINDOW: Duration = Duration::from_millis(250);
/// Beyond this many bytes of lines, the earliest are taken without waiting.
const MAX_BYTES: usize = 4 << 20;

struct Held<T> {
    item: T,
    received: Instant,
    bytes: usize,
}

pub(super) struct ReorderBuffer<T> {
    /// By when each happened, and then by the order of receipt.
    held: BTreeMap<(Instant, u64), Held<T>>,
    added: u64,
    bytes: usize,
}

impl<T> Default for ReorderBuffer<T> {
    fn default() -> Self {
        Self { held: BTreeMap::new(), added: 0, bytes: 0 }
    }
}

impl<T> ReorderBuffer<T> {
    pub fn add(&mut self, item: T, at: Instant, received: Instant, bytes: usize) {
        self.added += 1;
        self.bytes += bytes;
        self.held.insert((at, self.added), Held { item, received, bytes });
    }

    /// The earliest item and when it happened, once anything before it has had time to come.
    pub fn take_due(&mut self, now: Instant) -> Option<(T, Instant)> {
        let first = self.held.first_entry()?;
        if now - first.get().received < REORDER_WINDOW && self.bytes <= MAX_BYTES {
            return None;
        }
        let ((at, _), held) = first.remove_entry();
        self.bytes -= held.bytes;
        Some((held.item, at))
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}
