//! The prompts whose first tokens can still be in time, and which of them to give up on.

use std::collections::VecDeque;
use std::ops::Range;

use stepwatch_timing::{StepPredictor, StepShape};

use crate::scheduler::core::Scheduler;
use crate::scheduler::sequence::RequestId;
use crate::scheduler::slo_state::SloTargets;

/// Each step weighs this many of the earliest deadlines.
const HORIZON: usize = 48;
/// Streams that leave prompts no room end some day, so forecasts give prompts this share of a step at least.
const LEAST_SHARE: f64 = 0.1;

#[derive(Clone, Debug)]
pub(super) struct Due {
    pub id: RequestId,
    pub deadline: f64,
    pub objectives: SloTargets,
    pub unread: Range<usize>,
}

/// How quickly prompts can be read beside the streams.
#[derive(Clone, Copy)]
pub(super) struct Capacity<'a> {
    pub predictor: &'a StepPredictor,
    pub start: f64,
    /// What a step takes before any prompt.
    pub decode_ns: f64,
    /// The longest that the next step may take, and those after it.
    pub slack: f64,
    pub gap: f64,
}

impl Capacity<'_> {
    fn work_ns(&self, due: &Due) -> f64 {
        self.predictor.prompt_ns(due.unread.clone())
    }

    /// When `due`'s own work is done, after `ahead_ns` of other prompts'. Those become streams.
    fn finish(&self, ahead_ns: f64, due: &Due) -> f64 {
        let work_ns = ahead_ns + self.work_ns(due);
        let lightest_ns = self.predictor.lightest_decode_ns().unwrap_or(0.0);
        let gap = if ahead_ns > 0.0 { self.gap.min(due.objectives.within_reach(lightest_ns).gap()) } else { self.gap };
        let at_once_ns = if self.slack.is_finite() { (self.slack - self.decode_ns).max(0.0) } else { ahead_ns };
        let room_ns = (gap - self.decode_ns).max(LEAST_SHARE * gap);
        let steps = 1.0 + (work_ns - at_once_ns).max(0.0) / room_ns;
        self.start + work_ns + steps * self.decode_ns
    }

    pub fn is_in_time_alone(&self, due: &Due) -> bool {
        self.finish(0.0, due) < due.deadline
    }
}

/// The earliest deadline first.
#[derive(Debug, Default)]
pub(super) struct Deadlines(VecDeque<Due>);

impl Deadlines {
    pub fn add(&mut self, due: Due) {
        self.0.insert(self.0.partition_point(|other| other.deadline <= due.deadline), due);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.0.retain(|due| due.id != id);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The prompt of `id` has been read up to `position`.
    pub fn advance(&mut self, id: RequestId, position: usize) {
        let Some(index) = self.0.iter().position(|due| due.id == id) else { return };
        self.0[index].unread.start = position;
        if self.0[index].unread.is_empty() {
            self.0.remove(index);
        }
    }

    /// Those to read first, in order, and those that must yield to them but could be in time alone.
    ///
    /// This is Moore and Hodgson's rule: whenever a deadline would be missed, the longest prompt up to it
    /// yields, which leaves the fewest late. It is decided afresh for each step.
    pub fn triage(&mut self, capacity: &Capacity) -> (Vec<Due>, Vec<Due>) {
        while self.0.front().is_some_and(|due| due.deadline <= capacity.start) {
            self.0.pop_front();
        }
        let mut kept: Vec<Due> = Vec::new();
        let mut yielding = Vec::new();
        let mut ahead_ns = 0.0;
        for due in self.0.iter().take(HORIZON).filter(|due| capacity.is_in_time_alone(due)) {
            if capacity.finish(ahead_ns, due) >= due.deadline {
                let longest = (0..kept.len()).max_by_key(|&index| kept[index].unread.len());
                let Some(longer) = longest.filter(|&index| kept[index].unread.len() > due.unread.len()) else {
                    yielding.push(due.clone());
                    continue;
                };
                ahead_ns -= capacity.work_ns(&kept[longer]);
                yielding.push(kept.remove(longer));
            }
            ahead_ns += capacity.work_ns(due);
            kept.push(due.clone());
        }
        (kept, yielding)
    }

    /// Whether all `newcomers` would be in time, and make no other late that is not late already.
    pub fn has_room_for(&self, newcomers: &[&Due], capacity: &Capacity) -> bool {
        let accepted = self.0.iter().map(|due| (due, false));
        let mut all: Vec<_> = accepted.chain(newcomers.iter().map(|&due| (due, true))).collect();
        all.sort_by(|(a, _), (b, _)| a.deadline.total_cmp(&b.deadline));
        let mut accepted_ns = 0.0;
        let mut new_ns = 0.0;
        for (due, is_new) in all {
            if !is_new && capacity.finish(accepted_ns, due) >= due.deadline {
                continue;
            }
            if capacity.finish(accepted_ns + new_ns, due) >= due.deadline {
                return false;
            }
            *(if is_new { &mut new_ns } else { &mut accepted_ns }) += capacity.work_ns(due);
        }
        true
    }

    /// When all of them will have been read.
    pub fn drained(&self, capacity: &Capacity) -> f64 {
        let ahead_ns = self.0.iter().rev().skip(1).map(|due| capacity.work_ns(due)).sum();
        self.0.back().map_or(capacity.start, |last| capacity.finish(ahead_ns, last))
    }
}

/// Nanoseconds until there is likely to be room, if any of the `newcomers` cannot be in time now. Their
/// order does not matter.
///
/// Those that could not be in time even on an idle engine are refused only while other prompts wait, so
/// that an objective beyond the hardware does not leave it idle.
pub(super) fn retry_after(
    newcomers: &[Due],
    scheduler: &Scheduler,
    deadlines: &Deadlines,
    capacity: &Capacity,
) -> Option<f64> {
    let predictor = capacity.predictor;
    let mut newcomers: Vec<&Due> = newcomers.iter().filter(|due| due.deadline.is_finite()).collect();
    newcomers.sort_by_key(|due| (due.deadline as u64, due.unread.len(), due.unread.start));
    let mut one_chunk = StepShape::default();
    one_chunk.prompt_tokens = newcomers.iter().map(|due| due.unread.len()).max()?.min(scheduler.limits.step_tokens) / 4;
    if !predictor.knows(&one_chunk) {
        return None;
    }
    let mut place_ns: f64 = 0.0;
    let mut has_room = deadlines.has_room_for(&newcomers, capacity);
    for newcomer in &newcomers {
        let own_place_ns = wait_for_place_ns(newcomer, scheduler, deadlines.len(), capacity);
        has_room &= Capacity { start: capacity.start + own_place_ns, ..*capacity }.is_in_time_alone(newcomer);
        place_ns = place_ns.max(own_place_ns);
    }
    if has_room {
        return None;
    }
    let lightest_ns = predictor.lightest_decode_ns().unwrap_or(0.0);
    let idle = Capacity { decode_ns: lightest_ns, slack: f64::INFINITY, gap: f64::INFINITY, ..*capacity };
    let others_wait = scheduler.waiting() > 0 || scheduler.running.iter().any(|running| running.is_prefilling());
    let fit_when_idle = Deadlines::default().has_room_for(&newcomers, &idle);
    (others_wait || fit_when_idle).then(|| place_ns.max(deadlines.drained(capacity) - capacity.start))
}

/// Until enough of the requests that it cannot displace have ended, with `ahead` in line before it.
fn wait_for_place_ns(newcomer: &Due, scheduler: &Scheduler, ahead: usize, capacity: &Capacity) -> f64 {
    let staying =
        scheduler.running.iter().filter(|running| !running.yields_to(newcomer.objectives.ttft, capacity.start));
    let mut remaining: Vec<usize> = staying.map(|running| running.likely_remaining()).collect();
    let in_line = remaining.len() + ahead.min(scheduler.waiting());
    let Some(ends_needed) = in_line.checked_sub(scheduler.limits.max_batch).filter(|_| !remaining.is_empty()) else {
        return 0.0;
    };
    remaining.sort_unstable();
    let rounds = ends_needed / remaining.len();
    let steps = rounds * remaining[remaining.len() - 1] + remaining[ends_needed % remaining.len()];
    steps as f64 * capacity.decode_ns
}
