//! Which first tokens can still be in time: the order of prefills, and which arrivals to shed.

use std::ops::Range;

use stepwatch_timing::{Nanos, StepShape};

use super::budget::{Costs, DecodeBudget};
use crate::scheduler::plan::View;
use crate::scheduler::sequence::Sequence;
use crate::scheduler::slo_state::StepLimit;

/// Each step weighs this many of the earliest deadlines.
const MAX_DEADLINES: usize = 48;
/// Estimates give prefill at least this share of a step, because decodes that leave it no time do end eventually.
const MIN_PREFILL_SHARE: f64 = 0.1;

/// A request whose first token has a deadline, and the positions that it has yet to prefill.
pub(super) struct DuePrefill<'a> {
    pub sequence: &'a Sequence,
    pub positions: Range<usize>,
    deadline: Nanos,
}

impl<'a> DuePrefill<'a> {
    fn new(sequence: &'a Sequence, from: usize) -> Option<Self> {
        let deadline = sequence.pending_deadline().filter(|_| from < sequence.prompt_len)?;
        Some(Self { sequence, positions: from..sequence.prompt_len, deadline })
    }

    fn unstarted(sequence: &'a Sequence) -> Option<Self> {
        Self::new(sequence, sequence.cached_on_arrival)
    }

    /// The `count` earliest deadlines that have not passed.
    fn earliest(view: View<'a>, count: usize) -> Vec<Self> {
        let running = view.running.iter().filter_map(|running| Self::new(&running.sequence, running.planned));
        let unstarted = view.followers.iter().chain(view.waiting.due_from(view.start).take(count));
        let all = running.chain(unstarted.filter_map(Self::unstarted));
        let mut due: Vec<Self> = all.filter(|due| due.deadline > view.start).collect();
        due.sort_by_key(|due| (due.deadline.whole(), due.sequence.id));
        due.truncate(count);
        due
    }
}

/// Estimates when first tokens will come, if prefills share the steps from `start` on with the present decodes.
#[derive(Clone, Copy)]
pub(super) struct TtftEstimator<'a> {
    costs: &'a Costs,
    start: Nanos,
    /// What a step takes without any prefill.
    decode: Nanos,
    limit: StepLimit,
}

impl<'a> TtftEstimator<'a> {
    pub fn new(costs: &'a Costs, budget: &DecodeBudget, start: Nanos) -> Self {
        let decode = if budget.required.is_empty() { costs.lone_step() } else { costs.step(&budget.shape) };
        // Decodes that have no slack will keep later steps short too.
        let sustained = budget.limit.sustained.min(budget.limit.next.max(budget.background_limit()));
        Self { costs, start, decode, limit: StepLimit { sustained, ..budget.limit } }
    }

    /// When the first token of `due` comes, if other prefills that take `ahead` go first:
    ///
    /// ```text
    /// work  = ahead + its own prefill
    /// steps = 1 + (work − room in the next step) / room in each later step
    /// time  = start + work + steps × decode
    /// ```
    fn first_token(&self, ahead: Nanos, due: &DuePrefill) -> Nanos {
        let work = ahead + self.costs.prefill(&due.positions);
        // The prefills ahead become decodes, which are taken to have the same SLOs as this request.
        let their_limit = due.sequence.slo.targets.sustained_step(self.costs.lone_step());
        let sustained = if ahead > Nanos::ZERO { self.limit.sustained.min(their_limit) } else { self.limit.sustained };
        let next_room =
            if self.limit.next.is_finite() { (self.limit.next - self.decode).max(Nanos::ZERO) } else { ahead };
        let later_room = (sustained - self.decode).max(sustained * MIN_PREFILL_SHARE);
        let steps = 1.0 + (work - next_room).max(Nanos::ZERO).0 / later_room.0;
        self.start + work + self.decode * steps
    }

    fn is_in_time(&self, ahead: Nanos, due: &DuePrefill) -> bool {
        self.first_token(ahead, due) < due.deadline
    }

    /// The prefills to run first, in order, and those that must yield to them but could be in time alone.
    ///
    /// This is Moore and Hodgson's rule: whenever a deadline would be missed, the longest prefill up to it
    /// yields, which leaves the fewest late.
    pub fn triage<'v>(&self, view: View<'v>) -> (Vec<DuePrefill<'v>>, Vec<DuePrefill<'v>>) {
        let mut in_time: Vec<DuePrefill> = Vec::new();
        let mut yielding = Vec::new();
        let mut ahead = Nanos::ZERO;
        let candidates = DuePrefill::earliest(view, MAX_DEADLINES).into_iter();
        for due in candidates.filter(|due| self.is_in_time(Nanos::ZERO, due)) {
            if !self.is_in_time(ahead, &due) {
                let longest = (0..in_time.len()).max_by_key(|&index| in_time[index].positions.len());
                let Some(longer) = longest.filter(|&index| in_time[index].positions.len() > due.positions.len()) else {
                    yielding.push(due);
                    continue;
                };
                ahead = ahead - self.costs.prefill(&in_time[longer].positions);
                yielding.push(in_time.remove(longer));
            }
            ahead += self.costs.prefill(&due.positions);
            in_time.push(due);
        }
        (in_time, yielding)
    }

    /// The time until there is likely to be room, if any of `arrivals` would be late or make another request
    /// late. Their order does not matter.
    pub fn retry_after(&self, view: View, arrivals: &[Sequence]) -> Option<Nanos> {
        let mut arrivals: Vec<DuePrefill> = arrivals.iter().filter_map(DuePrefill::unstarted).collect();
        arrivals.sort_by_key(|due| (due.deadline.whole(), due.positions.len(), due.positions.start));
        // Nothing is shed until the cost model has seen a step that prefilled at least a quarter of such a chunk.
        let chunk = arrivals.iter().map(|due| due.positions.len()).max()?.min(view.limits.step_tokens);
        let mut sample = StepShape::default();
        sample.prompt_tokens = chunk / 4;
        if !self.costs.0.knows(&sample) {
            return None;
        }

        let accepted = DuePrefill::earliest(view, usize::MAX);
        let waiting = view.waiting.len() + view.followers.len();
        let mut has_room = self.has_time_for(&accepted, &arrivals);
        let mut retry_after = self.time_to_drain(&accepted);
        for due in &arrivals {
            let wait = self.wait_for_place(view, due, accepted.len().min(waiting));
            has_room &= Self { start: self.start + wait, ..*self }.is_in_time(Nanos::ZERO, due);
            retry_after = retry_after.max(wait);
        }

        // If even an idle engine would miss the SLO, the arrivals are shed only while others wait. Otherwise the
        // engine would refuse everything and stay idle.
        let idle = Self { decode: self.costs.lone_step(), limit: StepLimit::NONE, ..*self };
        let others_wait = waiting > 0 || view.running.iter().any(|running| running.is_prefilling());
        (!has_room && (others_wait || idle.has_time_for(&[], &arrivals))).then_some(retry_after)
    }

    /// Whether all `arrivals` would be in time, and so would each of `accepted` that is in time without them.
    fn has_time_for(&self, accepted: &[DuePrefill], arrivals: &[DuePrefill]) -> bool {
        let mut all: Vec<_> = accepted.iter().map(|due| (due, false)).collect();
        all.extend(arrivals.iter().map(|due| (due, true)));
        all.sort_by_key(|(due, _)| due.deadline.whole());
        let mut accepted_ahead = Nanos::ZERO;
        let mut all_ahead = Nanos::ZERO;
        for (due, is_arrival) in all {
            if !is_arrival && !self.is_in_time(accepted_ahead, due) {
                continue;
            }
            if !self.is_in_time(all_ahead, due) {
                return false;
            }
            let work = self.costs.prefill(&due.positions);
            all_ahead += work;
            if !is_arrival {
                accepted_ahead += work;
            }
        }
        true
    }

    fn time_to_drain(&self, prefills: &[DuePrefill]) -> Nanos {
        let Some((last, others)) = prefills.split_last() else { return Nanos::ZERO };
        let ahead = others.iter().fold(Nanos::ZERO, |sum, due| sum + self.costs.prefill(&due.positions));
        self.first_token(ahead, last) - self.start
    }

    /// The time until the batch has a place for `due`, with `ahead` requests in line before it. The running
    /// requests that it cannot preempt end shortest first, and each place is then taken for as long as the longest.
    fn wait_for_place(&self, view: View, due: &DuePrefill, ahead: usize) -> Nanos {
        let staying = view.running.iter().filter(|running| !running.yields_to(due.sequence, self.start));
        let mut remaining: Vec<usize> = staying.map(|running| running.likely_remaining()).collect();
        remaining.sort_unstable();
        let ends_ahead = (remaining.len() + ahead).checked_sub(view.limits.max_batch);
        let Some((ends_ahead, longest)) = ends_ahead.zip(remaining.last()) else { return Nanos::ZERO };
        let steps = ends_ahead / remaining.len() * longest + remaining[ends_ahead % remaining.len()];
        self.decode * steps as f64
    }
}
