//! Places another machine's clock readings on ours.
//!
//! A reading arrives some time after it was taken, so the one that arrives soonest is the best guide.

use std::time::{Duration, Instant};

use crate::nanos;

/// Two clocks drift apart by less than a part in this many.
const DRIFT: u64 = 2_000;
/// Older readings count as this old.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug)]
pub(super) struct RemoteClock {
    reading: u64,
    /// When that was taken, as far as is known.
    taken: Instant,
}

impl RemoteClock {
    pub fn new(reading: u64, now: Instant) -> Self {
        Self { reading, taken: now }
    }

    /// Takes in a fresh `reading`. A late one moves the clock no more than drift could have.
    pub fn follow(&mut self, reading: u64, now: Instant) {
        let drift = Duration::from_nanos(nanos(now - self.taken) / DRIFT);
        self.taken = (self.place(reading, now) + drift).min(now);
        self.reading = reading;
    }

    /// When `reading` was taken, and no later than `now`.
    pub fn place(&self, reading: u64, now: Instant) -> Instant {
        let apart = Duration::from_nanos(reading.abs_diff(self.reading)).min(MAX_AGE);
        let at = if reading >= self.reading { self.taken.checked_add(apart) } else { self.taken.checked_sub(apart) };
        at.unwrap_or(now).clamp(now.checked_sub(MAX_AGE).unwrap_or(self.taken.min(now)), now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// How late a reading is placed after an hour of one a second, whose delays are given.
    fn error_ms(parts_per_million: i64, delay_ms: impl Fn(u64) -> u64) -> f64 {
        let start = Instant::now();
        let reading = |second: u64| (1 << 60) + second * (1_000_000_000 + parts_per_million * 1_000) as u64;
        let arrival = |second: u64| start + Duration::from_nanos((second * 1_000 + delay_ms(second)) * MS);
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
