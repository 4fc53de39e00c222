//! Puts what several processes say on one clock, and back in order of time.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use crate::events::stall::Process;

/// Longer than a reporter takes between two sends.
pub(super) const REORDER_WINDOW: Duration = Duration::from_millis(250);
/// Beyond this many bytes of lines, the earliest are taken without waiting.
const MAX_BYTES: usize = 4 << 20;
/// Two clocks drift apart by less than one part in this many.
const DRIFT: u32 = 2_000;
/// This many other requests may arrive between two choices of one.
const KEPT_ARRIVALS: usize = 768;
/// Older readings count as this old.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// Places another machine's clock readings on ours. A reading arrives some time after it was taken,
/// so the one that arrives soonest is the best guide.
#[derive(Debug)]
pub(super) struct RemoteClock {
    reading: Instant,
    /// When that was taken on our clock, as far as is known.
    taken: Instant,
}

impl RemoteClock {
    pub fn new(reading: Instant, now: Instant) -> Self {
        Self { reading, taken: now }
    }

    /// Takes in a fresh `reading`. A late one moves the clock no more than drift could have.
    pub fn follow(&mut self, reading: Instant, now: Instant) {
        let drift = (now - self.taken) / DRIFT;
        self.taken = (self.place(reading, now) + drift).min(now);
        self.reading = reading;
    }

    /// When `reading` was taken, and no later than `now`.
    pub fn place(&self, reading: Instant, now: Instant) -> Instant {
        let at = if reading >= self.reading {
            self.taken.checked_add((reading - self.reading).min(MAX_AGE))
        } else {
            self.taken.checked_sub((self.reading - reading).min(MAX_AGE))
        };
        let oldest = now.checked_sub(MAX_AGE).unwrap_or(self.taken.min(now));
        at.unwrap_or(now).clamp(oldest, now)
    }
}

/// The choices of a request are known by their common time of arrival, which a correction of the clock must not part.
#[derive(Default)]
pub(super) struct ArrivalTimes {
    newer: HashMap<(Process, Instant), Instant>,
    older: HashMap<(Process, Instant), Instant>,
}

impl ArrivalTimes {
    /// Where `sender`'s `reading` was placed when it first came, which is `placed` unless it has come lately.
    pub fn first_placed(&mut self, sender: Process, reading: Instant, placed: Instant) -> Instant {
        if self.newer.len() == KEPT_ARRIVALS {
            self.older = std::mem::take(&mut self.newer);
        }
        let known = self.older.get(&(sender, reading)).copied();
        *self.newer.entry((sender, reading)).or_insert(known.unwrap_or(placed))
    }
}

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

    /// The earliest item, once anything before it has had time to come.
    pub fn take_due(&mut self, now: Instant) -> Option<T> {
        let first = self.held.first_entry()?;
        if now - first.get().received < REORDER_WINDOW && self.bytes <= MAX_BYTES {
            return None;
        }
        let held = first.remove();
        self.bytes -= held.bytes;
        Some(held.item)
    }

    /// When the earliest item happened.
    pub fn earliest(&self) -> Option<Instant> {
        self.held.first_key_value().map(|(&(at, _), _)| at)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How late a reading is placed after an hour of one a second, whose delays are given.
    fn error_ms(parts_per_million: i64, delay_ms: impl Fn(u64) -> u64) -> f64 {
        let start = Instant::now();
        let their_second = Duration::from_nanos((1_000_000_000 + parts_per_million * 1_000) as u64);
        let reading = |second: u64| start + Duration::from_nanos(1 << 60) + their_second * second as u32;
        let arrival = |second: u64| start + Duration::from_millis(second * 1_000 + delay_ms(second));
        let mut clock = RemoteClock::new(reading(0), arrival(0));
        (1..=3_600).for_each(|second| clock.follow(reading(second), arrival(second)));
        let placed = clock.place(reading(3_600), start + Duration::from_secs(4_000));
        ((placed - start).as_secs_f64() - 3_600.0) * 1e3
    }

    #[test]
    fn it_follows_drift_either_way_and_not_a_late_line() {
        for drift in [-200, 0, 200] {
            let error = error_ms(drift, |second| if second % 3 == 0 { 900 } else { 1 });
            assert!((0.0..2.5).contains(&error), "{drift} ppm: {error} ms");
        }
    }
}
