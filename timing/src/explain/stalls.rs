//! The latest stalls that an engine's processes reported, and which of them fall in an interval.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::events::{Stall, StallKind, StalledProcess};
use crate::units::Nanos;

const MAX_STALLS: usize = 1024;
/// A frontend works off what it had buffered within this long of a stall's end.
const CATCH_UP: Duration = Duration::from_millis(250);

/// The time that one process lost to one kind of stall.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StalledTime {
    pub kind: StallKind,
    pub process: StalledProcess,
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

    /// The stalls that took most of the time from `start` to `end`, where a process can have cost at most `limit`. If the
    /// scheduler stalled for about as long as a rank, they share a process or a machine, and the rank is not named.
    pub fn longest_in(
        &self,
        start: Instant,
        end: Instant,
        limit: impl Fn(StalledProcess) -> Nanos,
    ) -> Option<StalledTime> {
        let totals = self.totals(start, end);
        let limited = totals.iter().map(|total| StalledTime { time: total.time.min(limit(total.process)), ..*total });
        let longest = limited.max_by(|a, b| a.time.total_cmp(&b.time))?;
        let is_shared = |other: &&StalledTime| {
            (other.kind, other.process) == (longest.kind, StalledProcess::Scheduler) && other.time >= longest.time / 2.0
        };
        Some(StalledTime { process: totals.iter().find(is_shared).unwrap_or(&longest).process, ..longest })
    }

    /// The stall that held back what happened at `end`. One that was over earlier delayed nothing, since the engine
    /// worked on and the frontend has caught up.
    pub fn ending_near(&self, start: Instant, end: Instant) -> Option<StalledTime> {
        let stalls = self.0.iter().filter(|stall| end < stall.ended() + CATCH_UP);
        let longest = stalls.max_by_key(|stall| stall.overlap(start, end))?;
        Some(StalledTime { kind: longest.kind, process: longest.process, time: longest.overlap(start, end).into() })
    }

    fn totals(&self, start: Instant, end: Instant) -> Vec<StalledTime> {
        let mut totals: Vec<StalledTime> = Vec::new();
        for stall in self.0.iter().filter(|stall| stall.at < end && start < stall.ended()) {
            let Stall { kind, process, .. } = *stall;
            let time = stall.overlap(start, end).into();
            match totals.iter_mut().find(|total| (total.kind, total.process) == (kind, process)) {
                Some(total) => total.time += time,
                None => totals.push(StalledTime { kind, process, time }),
            }
        }
        // Several reporters in one process each report its stalls.
        totals.iter_mut().for_each(|total| total.time = total.time.min((end - start).into()));
        totals
    }
}
