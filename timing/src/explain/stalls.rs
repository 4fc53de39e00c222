//! The latest stalls that an engine's processes reported, and how they divide an interval.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::events::stall::{Process, Stall, StallKind};
use crate::units::Nanos;

/// A frontend works off what it had buffered within this long of a stall's end.
pub(super) const CATCH_UP: Duration = Duration::from_millis(250);
const MAX_STALLS: usize = 4096;
/// Stalls come in the order of their ends, give or take this.
const MAX_DISORDER: Duration = Duration::from_secs(2);

/// The time that one process lost to one kind of stall.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StalledTime {
    pub kind: StallKind,
    pub process: Process,
    pub time: Nanos,
}

#[derive(Debug, Default)]
pub(crate) struct RecentStalls(VecDeque<Stall>);

impl RecentStalls {
    pub fn add(&mut self, stall: Stall) {
        if self.0.len() == MAX_STALLS {
            self.0.pop_front();
        }
        self.0.push_back(stall);
    }

    /// Those that overlap the time from `start` to `end`.
    pub fn between(&self, start: Instant, end: Instant) -> impl Iterator<Item = Stall> {
        let recent = self.0.iter().rev().take_while(move |stall| start < stall.ended() + MAX_DISORDER);
        recent.filter(move |stall| stall.at < end && start < stall.ended()).copied()
    }
}

/// What each process lost from `start` to `end`, by kind and with nothing counted twice. A collection inside a compile
/// belongs to the compile, and several reporters in one process each report its stalls.
pub(crate) fn stalled_times(stalls: &[Stall], start: Instant, end: Instant) -> Vec<StalledTime> {
    let groups: BTreeSet<(Process, StallKind)> = stalls.iter().map(|stall| (stall.process, stall.kind)).collect();
    let mut times: Vec<StalledTime> = Vec::new();
    for (process, kind) in groups {
        let own = stalls.iter().filter(|stall| stall.process == process);
        let covered = if kind.is_sampled() {
            own.filter(|stall| stall.kind == kind).map(|stall| stall.time_in(start, end)).sum()
        } else {
            union(own.filter(|stall| stall.kind <= kind && !stall.kind.is_sampled()), start, end)
        };
        let counted: Nanos = times.iter().filter(|time| time.process == process).map(|time| time.time).sum();
        let time = covered.min((end - start).into()) - counted;
        times.extend((time > Nanos::ZERO).then_some(StalledTime { kind, process, time }));
    }
    times
}

fn union<'a>(stalls: impl Iterator<Item = &'a Stall>, start: Instant, end: Instant) -> Nanos {
    let mut stalls: Vec<&Stall> = stalls.collect();
    stalls.sort_by_key(|stall| stall.at);
    let mut covered_until = start;
    let mut total = Nanos::ZERO;
    for stall in stalls {
        total += stall.overlap(covered_until, end);
        covered_until = covered_until.max(stall.ended());
    }
    total
}
