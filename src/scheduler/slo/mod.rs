//! Who gets the time of each step.

mod budget;
mod builder;
mod deadlines;

use stepwatch_timing::{StepForecast, StepKind, StepPredictor, StepShape};

use self::budget::DecodeBudget;
use self::builder::StepBuilder;
use self::deadlines::{Deadlines, Due};
use crate::backend::Step;
use crate::scheduler::core::{MIN_CHUNK, Scheduler};
use crate::scheduler::sequence::{RequestId, Sequence};
use crate::scheduler::slo_state::LEAST_GAP;

/// A request that has waited this long is overdue.
pub const PATIENCE_NS: f64 = 30e9;
/// Overdue requests get one in this many prompt tokens, and may keep one in this many places.
const OVERDUE_ONE_IN: usize = 8;
/// A step with work in no hurry takes at most this share of the tightest `ttft`, for whoever arrives in it.
const SHARE_OF_TTFT: f64 = 0.25;
/// But it may always take this many of the lightest steps, since shorter ones waste the device.
const EFFICIENT_STEPS: f64 = 8.0;

/// Plans a [`Scheduler`]'s steps in place of its own policy.
#[derive(Debug)]
pub(crate) struct SloPolicy {
    predictor: StepPredictor,
    deadlines: Deadlines,
    /// Of any tier.
    tightest_ttft: f64,
    sheds: bool,
    /// Prompt tokens that the oldest overdue request may read ahead of the others.
    owed_tokens: f64,
    latest_step_ns: f64,
}

impl SloPolicy {
    pub fn new(tightest_ttft: f64, sheds: bool) -> Self {
        let predictor = StepPredictor::default();
        Self { predictor, deadlines: Deadlines::default(), tightest_ttft, sheds, owed_tokens: 0.0, latest_step_ns: 0.0 }
    }

    pub fn observe(&mut self, shape: &StepShape, wall_ns: u64) {
        self.predictor.observe(shape, wall_ns);
    }

    /// What it expects of the step that it planned last.
    pub fn forecast(&self) -> StepForecast {
        let mut forecast = StepForecast::default();
        forecast.wall_ns = self.latest_step_ns as u64;
        forecast.min_itl_ns = (LEAST_GAP * self.predictor.lightest_decode_ns().unwrap_or(0.0)) as u64;
        forecast
    }

    /// Queues all of `sequences`, or sheds them all and gives the nanoseconds until there may be room.
    pub fn submit(&mut self, scheduler: &mut Scheduler, sequences: Vec<Sequence>, now: f64) -> Result<(), f64> {
        let dues: Vec<Due> = sequences.iter().map(|sequence| due(sequence, scheduler)).collect();
        if self.sheds {
            let start = self.next_start(scheduler, now);
            let budget = DecodeBudget::new(&mut scheduler.running, &self.predictor, start, self.tightest_ttft);
            let capacity = budget.capacity(&self.predictor, start);
            deadlines::retry_after(&dues, scheduler, &self.deadlines, &capacity).map_or(Ok(()), Err)?;
        }
        dues.into_iter().filter(|due| due.deadline.is_finite()).for_each(|due| self.deadlines.add(due));
        sequences.into_iter().for_each(|sequence| scheduler.add(sequence));
        Ok(())
    }

    pub fn forget(&mut self, id: RequestId) {
        self.deadlines.remove(id);
    }

    pub fn plan(&mut self, scheduler: &mut Scheduler, now: f64) -> Option<(Step, StepKind)> {
        let start = self.next_start(scheduler, now);
        scheduler.open_step();
        let mut budget = DecodeBudget::new(&mut scheduler.running, &self.predictor, start, self.tightest_ttft);
        let (in_time, yielding) = self.deadlines.triage(&budget.capacity(&self.predictor, start));
        if make_room(scheduler, &in_time, start) {
            budget = DecodeBudget::new(&mut scheduler.running, &self.predictor, start, self.tightest_ttft);
        }
        let overdue = oldest_prompt(scheduler).filter(|oldest| start - oldest.slo.arrived >= PATIENCE_NS);
        let overdue = overdue.map(|oldest| oldest.id);
        let lightest_ns = self.predictor.lightest_decode_ns().unwrap_or(0.0);
        let unhurried_ns = (SHARE_OF_TTFT * self.tightest_ttft).max(EFFICIENT_STEPS * lightest_ns);

        let mut builder = StepBuilder::new(scheduler, &self.predictor, budget, start);
        let mut owed_tokens = self.owed_tokens;
        if let Some(id) = overdue.filter(|_| owed_tokens >= MIN_CHUNK as f64) {
            owed_tokens -= (OVERDUE_ONE_IN * take_turn(&mut builder, id, owed_tokens as usize, start)) as f64
                / (OVERDUE_ONE_IN - 1) as f64;
        }
        let limit_for = |due: &Due| if due.objectives.ttft > self.tightest_ttft { unhurried_ns } else { f64::INFINITY };
        in_time.iter().try_for_each(|due| builder.read(due.id, usize::MAX, limit_for(due)).map(drop));
        owed_tokens += builder.shape().prompt_tokens as f64 / (OVERDUE_ONE_IN - 1) as f64;
        fill_up(&mut builder, &yielding, unhurried_ns);

        self.owed_tokens = overdue
            .map_or(0.0, |_| owed_tokens.clamp(0.0, builder.scheduler().limits.step_tokens.max(MIN_CHUNK) as f64));
        self.latest_step_ns = self.predictor.predict_ns(&builder.shape());
        builder.progress().for_each(|(id, position)| self.deadlines.advance(id, position));
        builder.finish()
    }

    /// A step that is planned under another starts when that one ends.
    fn next_start(&self, scheduler: &Scheduler, now: f64) -> f64 {
        if scheduler.has_step_running() { now + self.latest_step_ns } else { now }
    }
}

fn due(sequence: &Sequence, scheduler: &Scheduler) -> Due {
    let unread = scheduler.pool.reusable_tokens(sequence)..sequence.tokens().len();
    Due { id: sequence.id, deadline: sequence.slo.deadline(), objectives: sequence.slo.objectives, unread }
}

fn oldest_prompt(scheduler: &Scheduler) -> Option<&Sequence> {
    let reading = scheduler.running.iter().filter(|running| running.is_prefilling()).map(|running| &running.sequence);
    reading.chain(scheduler.waiting.oldest()).min_by_key(|sequence| sequence.id)
}

/// Admits the next prompt that is in time, if it can only get in by preempting what is in less of a
/// hurry. Says whether anything was preempted.
fn make_room(scheduler: &mut Scheduler, in_time: &[Due], start: f64) -> bool {
    let mut tokens_ahead = 0;
    let mut in_this_step = in_time.iter().take_while(|due| {
        tokens_ahead += due.unread.len();
        tokens_ahead - due.unread.len() < scheduler.limits.step_tokens
    });
    let Some(due) = in_this_step.find(|due| scheduler.waiting.get(due.id).is_some()) else { return false };
    let mut has_preempted = false;
    while !scheduler.has_room_for(due.id) {
        let running = scheduler.running.iter().enumerate();
        let victims = running.filter(|(_, running)| running.yields_to(due.objectives.ttft, start));
        let Some((victim, _)) = victims.max_by_key(|(_, running)| running.sequence.order()) else { break };
        scheduler.preempt(victim);
        has_preempted = true;
    }
    if has_preempted {
        scheduler.admit_or_set_aside(due.id);
    }
    has_preempted
}

/// Lets the overdue request `id` read up to `most` tokens ahead of the others, and gives how many it did.
fn take_turn(builder: &mut StepBuilder, id: RequestId, most: usize, start: f64) -> usize {
    let scheduler = builder.scheduler();
    let others = || scheduler.running.iter().filter(|running| running.sequence.id != id);
    let kept_places = others().filter(|running| running.sequence.slo.is_overdue).count();
    if kept_places >= scheduler.limits.max_batch.div_ceil(OVERDUE_ONE_IN) {
        return 0;
    }
    // While others like it run, their places come free for it, and nobody need be kept out.
    let others_like_it_run = others().any(|running| running.sequence.slo.ttft_target(start).is_infinite());
    let count = builder.read(id, most, f64::INFINITY).unwrap_or(0);
    builder.admits |= others_like_it_run;
    for running in builder.scheduler().running.iter_mut().filter(|running| running.sequence.id == id) {
        running.sequence.slo.is_overdue = true;
    }
    count
}

/// Gives what is left of the step to the work that is in no hurry.
fn fill_up(builder: &mut StepBuilder, yielding: &[Due], unhurried_ns: f64) -> Option<()> {
    let (slack, gap) = builder.polite_limits();
    builder.add_optional_streams(slack.min(unhurried_ns));
    let limit_ns = slack.min(gap).min(unhurried_ns);
    let reading = builder.scheduler().running.iter().filter(|running| running.is_prefilling());
    let begun: Vec<RequestId> = reading.map(|running| running.sequence.id).collect();
    for id in yielding.iter().map(|due| due.id).chain(begun) {
        builder.read(id, usize::MAX, limit_ns)?;
    }
    while builder.admits {
        let next = builder.scheduler().waiting.peek()?.id;
        builder.read(next, usize::MAX, limit_ns)?;
    }
    Some(())
}
