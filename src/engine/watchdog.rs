//! Telling a hang from a long step, and naming the rank that the others wait for.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::backend::{Mark, Progress, RankGroup};
use crate::timing::Activity;

/// How often ranks that keep us waiting are checked on.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(25);

/// A longer gap between checks means that the whole process was paused, ranks included.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// Reads how far each rank has come.
#[derive(Clone)]
pub(super) struct Marks {
    /// Weak, so that a failed group's resources are free before the next is built.
    group: Weak<dyn RankGroup>,
    hosts: Vec<Arc<Progress>>,
}

impl Marks {
    pub fn new(group: &Arc<dyn RankGroup>, hosts: Vec<Arc<Progress>>) -> Self {
        Self { group: Arc::downgrade(group), hosts }
    }

    /// A device's mark where there is one. An idle device waits for its host thread.
    pub fn read(&self) -> Vec<Mark> {
        let group = self.group.upgrade();
        let mark = |(rank, host): (usize, &Arc<Progress>)| match group.as_ref().and_then(|group| group.mark(rank)) {
            Some(device) => Mark { count: device.count, activity: device.activity.or(host.read().activity) },
            None => host.read(),
        };
        self.hosts.iter().enumerate().map(mark).collect()
    }
}

pub(super) struct Watchdog {
    timeout: Duration,
    marks: Vec<(usize, Mark)>,
    checked: Instant,
    stalled: Duration,
}

impl Watchdog {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, marks: Vec::new(), checked: now, stalled: Duration::ZERO }
    }

    /// Takes the marks of the ranks that are still at work. Once none has moved for the whole
    /// timeout, it gives the rank that is furthest behind.
    pub fn stuck_rank(&mut self, marks: Vec<(usize, Mark)>, now: Instant) -> Option<(usize, Mark)> {
        let gap = (now - std::mem::replace(&mut self.checked, now)).min(LONGEST_GAP);
        self.stalled = if marks == self.marks { self.stalled + gap } else { Duration::ZERO };
        self.marks = marks;
        let progress = |(_, mark): &(usize, Mark)| (mark.count, mark.activity.is_some_and(Activity::is_collective));
        self.marks.iter().copied().min_by_key(progress).filter(|_| self.stalled >= self.timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Phase;

    fn marks(count: u64) -> Vec<(usize, Mark)> {
        [(count + 1, Phase::Nccl), (count, Phase::Mlp), (count + 1, Phase::Nccl)]
            .map(|(count, phase)| Mark { count, activity: Some(phase.into()) })
            .into_iter()
            .enumerate()
            .collect()
    }

    #[test]
    fn only_a_step_whose_marks_stand_still_is_a_hang() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut watchdog = Watchdog::new(Duration::from_secs(2), start);
        (1..=100).for_each(|second| assert_eq!(watchdog.stuck_rank(marks(second), at(second)), None));
        assert_eq!(watchdog.stuck_rank(marks(100), at(101)), None);
        assert_eq!(watchdog.stuck_rank(marks(100), at(102)), Some(marks(100)[1]));
    }

    #[test]
    fn a_paused_process_is_not_a_hang() {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(Duration::from_secs(30), start);
        assert_eq!(watchdog.stuck_rank(marks(0), start), None);
        assert_eq!(watchdog.stuck_rank(marks(0), start + Duration::from_secs(3600)), None);
    }
}
