//! A step as it is filled, up to a predicted time.

use stepwatch_timing::{StepKind, StepPredictor, StepShape};

use super::budget::{DecodeBudget, with_stream};
use crate::backend::Step;
use crate::scheduler::batch::{Batch, attended_tokens};
use crate::scheduler::core::{MIN_CHUNK, Scheduler};
use crate::scheduler::sequence::RequestId;

pub(super) struct StepBuilder<'a> {
    scheduler: &'a mut Scheduler,
    predictor: &'a StepPredictor,
    budget: DecodeBudget,
    start: f64,
    shape: StepShape,
    /// Places among the running, and how many of their tokens to read.
    chunks: Vec<(usize, usize)>,
    tokens_left: usize,
    /// The step's longest, for the streams and for the first tokens that it makes.
    limit_ns: f64,
    /// False once a request could not be admitted, so that none behind it takes what it waits for.
    pub admits: bool,
}

impl<'a> StepBuilder<'a> {
    pub fn new(scheduler: &'a mut Scheduler, predictor: &'a StepPredictor, budget: DecodeBudget, start: f64) -> Self {
        let tokens_left = scheduler.limits.step_tokens - budget.streams.len() - budget.optional.len();
        let DecodeBudget { shape, slack: limit_ns, .. } = budget;
        Self { scheduler, predictor, budget, start, shape, chunks: Vec::new(), tokens_left, limit_ns, admits: true }
    }

    pub fn scheduler(&mut self) -> &mut Scheduler {
        self.scheduler
    }

    pub fn polite_limits(&self) -> (f64, f64) {
        (self.budget.polite_slack(), self.budget.polite_gap)
    }

    /// Reads up to `most` tokens of the prompt of `id` while the step stays within `limit_ns`, and admits
    /// it if need be. Gives how many, or `None` if the step has no room left for any prompt.
    pub fn read(&mut self, id: RequestId, most: usize, limit_ns: f64) -> Option<usize> {
        let limit_ns = limit_ns.min(self.limit_ns);
        let is_empty = self.shape == StepShape::default();
        if !is_empty && self.tokens_within(0, 1, limit_ns) == 0 {
            self.scheduler.lacks_time |= self.chunks.is_empty();
            return None;
        }
        let Some(index) = self.find_or_admit(id) else { return Some(0) };
        let running = &self.scheduler.running[index];
        let wanted = running.unplanned_tokens().min(most);
        let least = if is_empty { MIN_CHUNK.min(wanted).min(self.tokens_left) } else { 0 };
        let count = self.tokens_within(running.planned, wanted, limit_ns).max(least);
        if count == 0 {
            return None;
        }
        let slo = &running.sequence.slo;
        if count == running.unplanned_tokens() && !slo.is_late(self.start) {
            self.limit_ns = self.limit_ns.min((slo.deadline() - self.start) / self.predictor.headroom());
        }
        self.shape = with_chunk(self.shape, running.planned, count);
        self.tokens_left -= count;
        self.chunks.push((index, count));
        Some(count)
    }

    /// Adds the streams that may sit a step out, while the step stays within `limit_ns`.
    pub fn add_optional_streams(&mut self, limit_ns: f64) {
        let running = &self.scheduler.running;
        let optional = std::mem::take(&mut self.budget.optional);
        let shape =
            |count: usize| optional[..count].iter().map(|&index| running[index].planned).fold(self.shape, with_stream);
        let count =
            most_that(optional.len(), |count| self.predictor.predict_ns(&shape(count)) <= limit_ns.min(self.limit_ns));
        self.shape = shape(count);
        self.budget.streams.extend(&optional[..count]);
        self.budget.optional = optional[count..].into();
    }

    /// Each chunk's request, and the position that it reads up to.
    pub fn progress(&self) -> impl Iterator<Item = (RequestId, usize)> {
        let running = &self.scheduler.running;
        self.chunks.iter().map(|&(index, count)| (running[index].sequence.id, running[index].planned + count))
    }

    pub fn shape(&self) -> StepShape {
        self.shape
    }

    pub fn finish(self) -> Option<(Step, StepKind)> {
        let Self { scheduler, mut budget, chunks, start, .. } = self;
        let mut batch = Batch::new(scheduler.steps, &scheduler.running);
        budget.streams.sort_unstable();
        for &index in &budget.streams {
            scheduler.running[index].sequence.slo.paused_since = None;
            batch.add(&mut scheduler.running[index], 1, &mut scheduler.pool);
        }
        for index in budget.optional {
            scheduler.running[index].sequence.slo.paused_since.get_or_insert(start);
        }
        for (index, count) in chunks {
            batch.add(&mut scheduler.running[index], count, &mut scheduler.pool);
        }
        scheduler.close_step(batch, budget.streams.len())
    }

    fn find_or_admit(&mut self, id: RequestId) -> Option<usize> {
        let running = &self.scheduler.running;
        if let Some(index) = running.iter().position(|running| running.sequence.id == id) {
            return Some(index)
                .filter(|_| running[index].is_prefilling() && self.chunks.iter().all(|&(other, _)| other != index));
        }
        let newcomer = self.scheduler.waiting.get(id).filter(|_| self.admits)?.tokens().len();
        // A prompt whose tokens are no longer awaited in time becomes a stream that can sit steps out.
        let awaited =
            running.iter().filter(|running| running.is_prefilling() && !running.sequence.slo.is_late(self.start));
        let prompts = awaited.map(|running| running.sequence.tokens().len()).chain([newcomer]);
        if !self.budget.has_time_for(prompts, self.predictor) {
            self.scheduler.lacks_time = true;
            self.admits = false;
            return None;
        }
        let index = self.scheduler.admit_or_set_aside(id);
        self.admits = self.scheduler.waiting.get(id).is_none();
        index.filter(|&index| !self.scheduler.running[index].sequence.awaits_mask)
    }

    fn tokens_within(&self, position: usize, wanted: usize, limit_ns: f64) -> usize {
        let fits = |count| self.predictor.predict_ns(&with_chunk(self.shape, position, count)) <= limit_ns;
        most_that(wanted.min(self.tokens_left), fits)
    }
}

fn with_chunk(mut shape: StepShape, position: usize, count: usize) -> StepShape {
    shape.prompt_tokens += count;
    shape.prompt_context += attended_tokens(position, count);
    shape
}

/// The largest count up to `most` that `fits`, by bisection; or 0.
fn most_that(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    if most == 0 || fits(most) {
        return most;
    }
    let mut between = 0..most;
    while between.len() > 1 {
        let middle = between.start.midpoint(between.end);
        between = if fits(middle) { middle..between.end } else { between.start..middle };
    }
    between.start
}
