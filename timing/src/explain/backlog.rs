//! How much of the queue a fault left behind.
//!
//! While the queue never empties, all the time that the engine loses is added to the wait of every later request, even
//! of one that arrives after the fault has ended. So for each admission after a wait:
//!
//! - `delays` is what the engine has lost since the queue was last at its `load_wait`.
//! - `load_wait = max(load_wait, wait − delays)` is the wait that the traffic alone accounts for. It falls to any shorter
//!   wait, and `delays` then starts again. A queue that always stands is thus never put down to the faults that it outlasts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::explain::culprit::Losses;
use crate::units::Nanos;

const MAX_LEVELS: usize = 2048;
/// Admissions closer than this share a level.
const LEVEL_INTERVAL: Duration = Duration::from_millis(100);
/// Delays count only where they took this share of the time between two levels. Smaller ones are part of the engine's speed.
const MIN_DELAY_SHARE: f64 = 0.25;

/// Time in which the engine did not work off its queue.
#[derive(Clone, Debug, Default)]
pub(crate) struct Delays {
    /// Stalls, slow ranks and frozen steps, which take the place of a wait as its cause.
    pub faults: Losses,
    /// The engine stood still, and nothing says why.
    pub unknown: Nanos,
    /// Steps were slow or starved. That never overrules a wait that was measured, and is only said beside it.
    pub slowdowns: Losses,
}

impl Delays {
    pub fn total(&self) -> Nanos {
        self.faults.total() + self.unknown + self.slowdowns.total()
    }

    pub fn add(&mut self, other: &Self, share: f64) {
        other.faults.iter().for_each(|(culprit, time)| self.faults.add(culprit, time * share));
        other.slowdowns.iter().for_each(|(culprit, time)| self.slowdowns.add(culprit, time * share));
        self.unknown += other.unknown * share;
    }
}

/// The queue at one admission.
#[derive(Clone, Debug)]
pub(crate) struct Level {
    at: Instant,
    /// When `delays` began.
    since: Instant,
    load_wait: Nanos,
    delays: Delays,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    levels: VecDeque<Level>,
    latest_admission: Option<Instant>,
}

/// What a level needs to know of the engine's past.
pub(crate) trait DelayHistory {
    fn delays(&self, start: Instant, end: Instant) -> Delays;

    /// The start of any slow step or stall that ran up to about `at`, or else `at`. Requests come in a burst after one.
    fn start_of_delay_before(&self, at: Instant) -> Instant;
}

impl Backlog {
    /// The level after an admission that follows a wait for room, unless the latest one still stands for it.
    pub fn level_after(&self, submitted: Instant, at: Instant, history: &impl DelayHistory) -> Option<Level> {
        let wait = Nanos::from(at - submitted);
        let was_queue_empty = self.latest_admission.is_none_or(|latest| latest < submitted);
        let (mut level, start) = match self.levels.back().filter(|_| !was_queue_empty) {
            Some(last) if at - last.at < LEVEL_INTERVAL => return None,
            Some(last) if wait <= last.load_wait => {
                return Some(Level { at, since: at, load_wait: wait, delays: Delays::default() });
            }
            Some(last) => (Level { at, ..last.clone() }, last.at),
            None => {
                let since = history.start_of_delay_before(submitted);
                (Level { at, since, load_wait: Nanos::ZERO, delays: Delays::default() }, since)
            }
        };
        let delays = history.delays(start, at);
        if delays.total() >= Nanos::from(at - start) * MIN_DELAY_SHARE {
            level.delays.add(&delays, 1.0);
        }
        level.load_wait = level.load_wait.max(wait - level.delays.total());
        Some(level)
    }

    pub fn admit(&mut self, at: Instant, level: Option<Level>) {
        self.latest_admission = self.latest_admission.max(Some(at));
        self.levels.extend(level);
        if self.levels.len() > MAX_LEVELS {
            self.levels.pop_front();
        }
    }

    /// The delays behind a wait from `start` to `end`, cut to the part of it that they account for, and when they began.
    pub fn behind(&self, start: Instant, end: Instant) -> Option<(Delays, Instant)> {
        let earlier = self.levels.partition_point(|level| level.at <= end + LEVEL_INTERVAL / 2);
        let level = self.levels.get(earlier.checked_sub(1)?).filter(|level| level.at + LEVEL_INTERVAL >= start)?;
        let excess = (Nanos::from(end - start) - level.load_wait).max(Nanos::ZERO);
        let mut delays = Delays::default();
        delays.add(&level.delays, excess.share_of(level.delays.total()).min(1.0));
        (delays.total() > Nanos::ZERO).then_some((delays, level.since))
    }
}
