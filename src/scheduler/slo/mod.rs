//! The policy that holds SLOs.
//!
//! The decoding requests' SLOs limit each step's predicted time. The step is filled with the decodes, then the
//! prefills that can still meet their `ttft`, by deadline, and then whatever is not urgent.

mod budget;
mod deadlines;

use stepwatch_timing::{Nanos, StepForecast, StepShape};

use self::budget::{BACKGROUND_SHARE, Costs, DecodeBudget};
use self::deadlines::{DuePrefill, TtftEstimator};
use super::plan::{Plan, Prefill, StepBuilder, View, with_decode, with_prefill};
use super::policy::{MIN_CHUNK, Policy};
use super::sequence::Sequence;
use super::slo_state::MIN_ITL_STEPS;

/// Serving a late request makes others late, so none is promoted before it has waited this long.
pub(super) const MIN_WAIT_FOR_PROMOTION: Nanos = Nanos(30e9);
/// Promoted requests get one in this many prefill tokens, and may keep one in this many places in the batch.
const PROMOTED_ONE_IN: usize = 8;
/// Work that is not urgent makes a step take at most this share of the tightest `ttft`, for whoever arrives in it.
const MAX_TTFT_SHARE: f64 = 0.25;
/// Such a step may always take this many lone decode steps, since shorter ones waste the device.
const MIN_BACKGROUND_STEPS: f64 = 8.0;

#[derive(Debug)]
pub(crate) struct SloPolicy {
    costs: Costs,
    /// The least `ttft` of any tier.
    tightest_ttft: Nanos,
    sheds: bool,
    /// How many tokens the oldest promoted request may prefill ahead of the others.
    promoted_credit: f64,
}

impl SloPolicy {
    pub fn new(tightest_ttft: Nanos, sheds: bool) -> Self {
        Self { costs: Costs::default(), tightest_ttft, sheds, promoted_credit: 0.0 }
    }
}

impl Policy for SloPolicy {
    fn plan(&mut self, view: View) -> Plan {
        let Self { costs, tightest_ttft, promoted_credit, .. } = self;
        let promoted = view.running.iter().filter(|running| running.sequence.is_promoted).count();
        let may_promote = promoted < view.limits.max_batch.div_ceil(PROMOTED_ONE_IN);
        let min_wait = if may_promote { MIN_WAIT_FOR_PROMOTION } else { Nanos::INFINITY };
        let mut step = StepBuilder::new(view, view.start - min_wait);

        let mut budget = DecodeBudget::new(view, step.running(), costs, *tightest_ttft);
        let (in_time, yielding) = TtftEstimator::new(costs, &budget, view.start).triage(view);
        if preempt_for_deadline(&mut step, &in_time) {
            budget = DecodeBudget::new(view, step.running(), costs, *tightest_ttft);
        }
        budget.required.iter().for_each(|&index| step.decode(index));
        let mut timed = TimedStep { step, costs, limit: budget.limit.next, budget, admits: true };

        let promoted_tokens = timed.prefill_promoted(*promoted_credit as usize);
        let background = (*tightest_ttft * MAX_TTFT_SHARE).max(costs.lone_step() * MIN_BACKGROUND_STEPS);
        for DuePrefill { sequence, .. } in in_time {
            let limit = if sequence.slo.targets.ttft > *tightest_ttft { background } else { Nanos::INFINITY };
            if timed.prefill(sequence, usize::MAX, limit).is_none() {
                break;
            }
        }
        // The credit grows by one token for every seven that the others prefill, up to one step's worth.
        *promoted_credit = promoted_tokens.map_or(0.0, |spent| {
            let earned = (timed.step.shape().prompt_tokens - spent) as f64 / (PROMOTED_ONE_IN - 1) as f64;
            (*promoted_credit + earned - spent as f64).min(view.limits.step_tokens.max(MIN_CHUNK) as f64)
        });
        timed.fill_with_background(&yielding, background);

        let mut forecast = StepForecast::default();
        forecast.wall_ns = costs.step(&timed.step.shape()).whole();
        forecast.min_itl_ns = (costs.lone_step() * MIN_ITL_STEPS).whole();
        let time_for_drafts = Some(timed.limit - forecast.wall_ns.into());
        Plan { time_for_drafts, ..timed.step.finish(Some(forecast)) }
    }

    fn shed(&self, view: View, arrivals: &[Sequence]) -> Option<Nanos> {
        if !self.sheds {
            return None;
        }
        let budget = DecodeBudget::new(view, view.running.iter().enumerate(), &self.costs, self.tightest_ttft);
        TtftEstimator::new(&self.costs, &budget, view.start).retry_after(view, arrivals)
    }

    fn observe(&mut self, shape: &StepShape, wall: Nanos) {
        self.costs.0.observe(shape, wall.whole());
    }
}

/// Preempts less urgent requests, if the first waiting prefill that this step could reach has no other way in.
/// Says whether it preempted any.
fn preempt_for_deadline<'a>(step: &mut StepBuilder<'a>, in_time: &[DuePrefill<'a>]) -> bool {
    let Some(first) = in_time.iter().position(|due| step.is_waiting(due.sequence.id)) else { return false };
    if in_time[..first].iter().map(|due| due.positions.len()).sum::<usize>() >= step.view.limits.step_tokens {
        return false;
    }
    let urgent = in_time[first].sequence;
    let start = step.view.start;
    let mut victims = step.view.running.iter().rev().filter(|running| running.yields_to(urgent, start)).peekable();
    let mut has_preempted = false;
    while let Some(victim) = victims.next_if(|_| !step.can_admit(urgent)) {
        step.preempt(victim);
        has_preempted = true;
    }
    if has_preempted {
        step.admit(urgent);
    }
    has_preempted
}

/// A step that is filled up to a predicted time.
struct TimedStep<'a> {
    step: StepBuilder<'a>,
    costs: &'a Costs,
    budget: DecodeBudget,
    /// The longest that the step may be predicted to take, for its decodes and for the first tokens that it makes.
    limit: Nanos,
    /// False once a request could not be admitted, so that none behind it takes what it waits for.
    admits: bool,
}

impl<'a> TimedStep<'a> {
    /// Prefills up to `max_tokens` of `sequence` while the step stays within `limit`, and admits it if need be.
    /// Gives how many, or `None` if the step has no time left for any prefill.
    fn prefill(&mut self, sequence: &'a Sequence, max_tokens: usize, limit: Nanos) -> Option<usize> {
        let limit = limit.min(self.limit);
        let shape = self.step.shape();
        let is_empty = shape == StepShape::default();
        if !is_empty && self.tokens_within(0, 1, limit) == 0 {
            if shape.prompt_tokens == 0 {
                self.step.note_lack_of_time();
            }
            return None;
        }
        if self.admits && self.step.is_waiting(sequence.id) {
            self.admits = self.admit(sequence);
        }
        let is_its_own = |prefill: &Prefill| prefill.sequence.id == sequence.id && prefill.tokens == 0;
        let Some(index) = self.step.prefills.iter().position(is_its_own) else { return Some(0) };

        let prefill = self.step.prefills[index];
        let wanted = prefill.remaining().min(max_tokens).min(self.step.tokens_left());
        // A step with nothing else in it makes progress whatever the limit.
        let min_tokens = if is_empty { MIN_CHUNK.min(wanted) } else { 0 };
        let tokens = self.tokens_within(prefill.position, wanted, limit).max(min_tokens);
        let start = self.step.view.start;
        if tokens == prefill.remaining() && !sequence.slo.is_late(start) {
            self.limit = self.limit.min(self.costs.with_headroom(sequence.slo.deadline() - start));
        }
        self.step.prefill(index, tokens);
        (tokens > 0).then_some(tokens)
    }

    /// Admits `sequence` only if the decodes could keep their SLOs once it and the other prefills decode too.
    /// Late prefills do not count, since their decodes will be optional.
    fn admit(&mut self, sequence: &'a Sequence) -> bool {
        let prefills = self.step.prefills.iter().map(|prefill| prefill.sequence);
        let newcomers = prefills.filter(|other| !other.slo.is_late(self.step.view.start)).chain([sequence]);
        let shape = newcomers.map(|newcomer| newcomer.tokens().len()).fold(self.budget.shape, with_decode);
        if self.costs.step(&shape) > self.budget.background_limit() {
            self.step.note_lack_of_time();
            return false;
        }
        self.step.admit(sequence)
    }

    /// Lets the oldest promoted request prefill up to `credit` tokens, once that is a whole chunk. Gives how many
    /// it did, or `None` if no promoted request needs any.
    fn prefill_promoted(&mut self, credit: usize) -> Option<usize> {
        let View { running, start, .. } = self.step.view;
        let first_waiting = self.step.next_waiting();
        let candidates = self.step.prefills.iter().map(|prefill| prefill.sequence).chain(first_waiting);
        let promoted = candidates.filter(|sequence| sequence.is_promoted).min_by_key(|sequence| sequence.id)?;
        if credit < MIN_CHUNK {
            return Some(0);
        }
        let tokens = self.prefill(promoted, credit, Nanos::INFINITY).unwrap_or(0);
        // If it found no place while others without a deadline run, it can wait for theirs and keep nobody out.
        self.admits |= running.iter().any(|other| !other.sequence.slo.ttft_target(start).is_finite());
        Some(tokens)
    }

    /// Fills the step, up to `limit`, with optional decodes, then yielding prefills, begun ones and the queue.
    fn fill_with_background(&mut self, yielding: &[DuePrefill<'a>], limit: Nanos) {
        let limit = limit.min(self.limit).min(self.budget.background_limit());
        let optional = &self.budget.optional;
        let positions = |count: usize| optional[..count].iter().map(|&index| self.step.view.running[index].planned);
        let fits = |count| self.costs.step(&positions(count).fold(self.step.shape(), with_decode)) <= limit;
        let count = largest_that_fits(optional.len(), fits);
        optional[..count].iter().for_each(|&index| self.step.decode(index));

        let limit = limit.min(self.budget.tightest_itl * BACKGROUND_SHARE);
        let begun: Vec<&Sequence> = self.step.prefills.iter().map(|prefill| prefill.sequence).collect();
        let mut known = yielding.iter().map(|due| due.sequence).chain(begun);
        while let Some(next) = known.next().or_else(|| self.step.next_waiting().filter(|_| self.admits)) {
            if self.prefill(next, usize::MAX, limit).is_none() {
                break;
            }
        }
    }

    fn tokens_within(&self, position: usize, wanted: usize, limit: Nanos) -> usize {
        let fits = |tokens| self.costs.step(&with_prefill(self.step.shape(), position, tokens)) <= limit;
        largest_that_fits(wanted.min(self.step.tokens_left()), fits)
    }
}

/// The largest count up to `max` that `fits`, by bisection, or 0 if there is none.
fn largest_that_fits(max: usize, fits: impl Fn(usize) -> bool) -> usize {
    if max == 0 || fits(max) {
        return max;
    }
    let mut between = 0..max;
    while between.len() > 1 {
        let middle = between.start.midpoint(between.end);
        between = if fits(middle) { middle..between.end } else { between.start..middle };
    }
    between.start
}
