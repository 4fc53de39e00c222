//! The scheduler's state, and the only code that changes it: commit a plan, and apply a step's results.

use std::collections::VecDeque;

use stepwatch_timing::{Nanos, Part, StepForecast, StepKind, StepShape};

use super::batch::{Batch, PendingRow, Running};
use super::constraint::MaskResult;
use super::depth::{DepthPlanner, DraftWork};
use super::plan::{Plan, View};
use super::policy::Policy;
use super::pool::{Allocation, Limits, Pool};
use super::queue::Queue;
use super::sequence::{Finish, MaskJob, RequestId, Sequence};
use super::speculation::Unverified;
use crate::backend::{Depths, PAGE_TOKENS, Sample, Sampled, ScoredToken, Step};

/// What happened to a request. Its last event is a token that finishes it, or one of those after it.
#[derive(Debug, PartialEq)]
pub(crate) enum RequestEvent {
    /// It left the queue for the first time.
    Admitted {
        cached_tokens: usize,
        /// Its first tokens whose pages were cached, with or without a state to resume from.
        matched_tokens: usize,
    },
    /// It went back to the queue to free memory.
    Preempted,
    /// Its whole prompt has been scored. This comes before its first token.
    PromptLogprobs(Vec<ScoredToken>),
    /// A step verified this many drafts for it.
    Drafted(usize),
    /// A draft was right, so the next token took no step.
    Accepted,
    Token(Sampled, Option<Finish>),
    /// It asked for no output, and its prompt has been prefilled.
    Prefilled,
    /// The backend could not choose a token for it.
    NotFinite,
    /// Its constraint gave this error.
    Unconstrainable(String),
    Cancelled,
    /// It was refused on arrival, and has no other event.
    Shed,
}

/// The [`Part`] that each request's time counts as, during one step or while no step runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Roster {
    /// The requests that have a place in the batch.
    pub placed: Vec<(RequestId, Part)>,
    /// Why all other requests wait, including those that arrive during the step.
    pub others: Part,
}

impl Roster {
    /// No step is running.
    pub const IDLE: Self = Self { placed: Vec::new(), others: Part::Queued };

    /// The ranks have failed, and the running step with them.
    pub const RESTART: Self = Self { placed: Vec::new(), others: Part::Restart };
}

/// A step for the ranks, with what the monitor is told of it. Its decode rows come first.
#[derive(Debug)]
pub(crate) struct ScheduledStep {
    pub step: Step,
    pub kind: StepKind,
    pub shape: StepShape,
    pub forecast: Option<StepForecast>,
}

/// Schedules steps and applies their results, in order. One step may be scheduled while the one before
/// is still running. Every sequence given to it must fit in the empty pool.
#[derive(Debug)]
pub(crate) struct Scheduler {
    limits: Limits,
    waiting: Queue,
    /// Sequences that wait while another of their group prefills the prompt. Each keeps a place in the
    /// batch, so that later arrivals do not take it meanwhile, but holds no memory.
    followers: Vec<Sequence>,
    /// Sorted by [`Sequence::order`].
    running: Vec<Running>,
    pool: Pool,
    depths: DepthPlanner,
    /// How many admissions have passed the oldest waiting request over.
    passes: usize,
    /// The rows of each step that is scheduled and not yet applied, oldest first.
    unapplied: VecDeque<Vec<PendingRow>>,
    steps: u64,
    /// The latest plan's number of decode rows, its reason for leaving requests waiting, and its predicted time.
    decode_rows: usize,
    wait_reason: Option<Part>,
    predicted: Nanos,
    events: Vec<(RequestId, RequestEvent)>,
    mask_jobs: Vec<MaskJob>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: Queue::default(),
            followers: Vec::new(),
            running: Vec::new(),
            pool: Pool::new(&limits),
            depths: DepthPlanner::default(),
            passes: 0,
            unapplied: VecDeque::new(),
            steps: 0,
            decode_rows: 0,
            wait_reason: None,
            predicted: Nanos::ZERO,
            events: Vec::new(),
            mask_jobs: Vec::new(),
        }
    }

    /// Queues all of `sequences`. If the policy sheds them, none is queued, and the error is the time until there
    /// may be room.
    pub fn submit(&mut self, policy: &dyn Policy, mut sequences: Vec<Sequence>, now: Nanos) -> Result<(), Nanos> {
        for sequence in sequences.iter_mut().filter(|sequence| sequence.pending_deadline().is_some()) {
            sequence.cached_on_arrival = self.pool.reusable_tokens(sequence);
        }
        if let Some(retry_after) = policy.shed(self.view(now), &sequences) {
            return Err(retry_after);
        }
        for mut sequence in sequences {
            self.mask_jobs.extend(sequence.take_mask_job());
            self.waiting.push(sequence);
        }
        Ok(())
    }

    /// Frees all that the request holds. One that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.end(id, RequestEvent::Cancelled);
    }

    /// Starts over on a backend that remembers nothing. Unapplied steps are forgotten, and running
    /// sequences wait to be computed again from their tokens.
    pub fn reset(&mut self, limits: Limits) {
        self.running.drain(..).for_each(|running| self.waiting.push(running.sequence));
        self.unapplied.clear();
        self.limits = limits;
        self.pool = Pool::new(&limits);
    }

    /// The next step, as `policy` plans it. There is none while a running step samples a token on which
    /// a request's next mask or penalties depend.
    pub fn schedule(&mut self, policy: &mut dyn Policy, now: Nanos) -> Option<ScheduledStep> {
        if self.unapplied.iter().flatten().any(|row| row.blocks_next_step) {
            return None;
        }
        self.grow_decodes();
        self.requeue_followers();
        let view = self.view(now);
        let start = view.start;
        let plan = policy.plan(view);
        self.commit(plan, start)
    }

    /// What the step just scheduled, or the lack of one, means for each request.
    pub fn roster(&self) -> Roster {
        let rows = self.unapplied.back().map_or(&[][..], Vec::as_slice);
        let (decodes, prefills) = rows.split_at(self.decode_rows.min(rows.len()));
        let decoding = if prefills.is_empty() { Part::Decode } else { Part::BesidePrefill };
        let mut placed: Vec<_> = decodes.iter().map(|row| (row.id, decoding)).collect();
        placed.extend(prefills.iter().map(|row| (row.id, Part::Prefill)));
        // Followers count as prefilling, since their group's leader prefills the prompt for them.
        placed.extend(self.followers.iter().map(|follower| (follower.id, Part::Prefill)));
        for Running { sequence, .. } in self.running.iter().filter(|running| running.unplanned_tokens() > 0) {
            if prefills.iter().all(|row| row.id != sequence.id) {
                placed.push((sequence.id, if sequence.awaits_mask { Part::Grammar } else { Part::QueuedPrompts }));
            }
        }

        let is_batch_full = self.running.len() + self.followers.len() >= self.limits.max_batch;
        let by_default = if prefills.is_empty() { Part::Queued } else { Part::QueuedPrompts };
        Roster {
            placed,
            others: if is_batch_full { Part::QueuedBatch } else { self.wait_reason.unwrap_or(by_default) },
        }
    }

    /// Applies the results of the oldest unapplied step: one for each of its samples.
    pub fn apply(&mut self, results: Vec<Sampled>) {
        self.events.reserve(results.len());
        let mut results = results.into_iter();
        // Rows are mostly in the order of `running`, so each search starts where the last one ended.
        let mut from = 0;
        for row in self.unapplied.pop_front().expect("a step was scheduled") {
            let scores = results.by_ref().take(row.scored_tokens).collect();
            let sampled = if row.samples { results.next() } else { None };
            let mut indices = (from..self.running.len()).chain(0..from);
            if let Some(index) = indices.find(|&index| self.running[index].allocation.number == row.allocation) {
                self.apply_row(index, &row, scores, sampled);
                from = index;
            }
            row.pinned_snapshots().for_each(|slot| self.pool.state_cache.unpin(slot));
        }
    }

    /// Learns what a step cost. `shape` has its drafts, and `wall` the time that the drafters took. Gives how much those
    /// drafts were expected to add to it.
    pub fn observe(&mut self, shape: &StepShape, drafts: &DraftWork, wall: Nanos) -> Nanos {
        if self.limits.drafters == 0 { Nanos::ZERO } else { self.depths.observe(shape, drafts, wall) }
    }

    /// The masks that have become due since the last call. Each must be answered with [`set_mask`](Self::set_mask).
    pub fn take_mask_jobs(&mut self) -> Vec<MaskJob> {
        std::mem::take(&mut self.mask_jobs)
    }

    /// Lets the request have rows again, or ends it with the error. One that has already ended is ignored.
    ///
    /// If its last token was a draft, the logits after that are at hand. `choose` then picks its next token from them,
    /// and another mask becomes due.
    pub fn set_mask(&mut self, id: RequestId, result: MaskResult, choose: impl FnOnce(&[f32], &Sample) -> Sampled) {
        let constrained = match result {
            Ok(constrained) => constrained,
            Err(cause) => return self.end(id, RequestEvent::Unconstrainable(cause)),
        };
        self.update(id, |sequence| {
            sequence.constrained = Some(constrained);
            sequence.awaits_mask = false;
        });
        let Some(index) = self.index_of(id) else { return };
        if let Some(unmasked) = self.accept_draft(index) {
            let sequence = &self.running[index].sequence;
            let sample = sequence.sample(sequence.tokens().len());
            let sampled =
                unmasked.logits.as_ref().map_or(Sampled::new(Sampled::NO_TOKEN), |logits| choose(logits, &sample));
            self.push_tokens(index, sampled);
        }
    }

    /// What has happened to requests since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(RequestId, RequestEvent)> {
        std::mem::take(&mut self.events)
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len() + self.followers.len()
    }

    pub fn page_usage(&self) -> f64 {
        self.pool.pages.usage()
    }

    pub fn slot_usage(&self) -> f64 {
        self.running.len() as f64 / self.limits.max_batch as f64
    }

    pub(super) fn view(&self, now: Nanos) -> View<'_> {
        let Self { limits, waiting, followers, running, pool, .. } = self;
        let start = if self.unapplied.is_empty() { now } else { now + self.predicted };
        View { limits, waiting, followers, running, pool, passes: self.passes, start }
    }

    /// Carries out any policy's plan, for a step that begins at `start`.
    fn commit(&mut self, plan: Plan, start: Nanos) -> Option<ScheduledStep> {
        let mut batch = Batch::new(self.steps, &self.running, self.limits.drafters > 0);
        let mut depths = self.plan_drafts(&plan).into_iter();
        let mut decodes = plan.decodes.iter().peekable();
        for (index, running) in self.running.iter_mut().enumerate().filter(|(_, running)| running.is_decoding()) {
            let slo = &mut running.sequence.slo;
            slo.first_token.get_or_insert(start);
            if decodes.next_if_eq(&&index).is_some() {
                slo.paused_since = None;
                batch.decode(running, depths.next().unwrap_or_default(), &mut self.pool);
            } else {
                slo.paused_since.get_or_insert(start);
            }
        }
        for &id in &plan.preempted {
            self.preempt(self.index_of(id).expect("a plan preempts running requests"));
        }
        self.followers.extend(plan.followers.iter().filter_map(|&id| self.waiting.remove(id)));
        self.admit(&plan.admitted);
        let is_drafting_ahead = self.limits.drafters > 0 && !plan.prefills.is_empty();
        let later_depths = is_drafting_ahead.then(|| self.depths.expected(&self.limits, &self.running));
        for &(id, tokens) in &plan.prefills {
            let index = self.index_of(id).expect("a plan prefills running requests");
            batch.prefill(&mut self.running[index], tokens, later_depths.unwrap_or_default(), &mut self.pool);
        }
        plan.promoted.iter().for_each(|&id| self.update(id, |sequence| sequence.is_promoted = true));
        if !(plan.admitted.is_empty() && plan.promoted.is_empty()) {
            self.running.sort_by_key(|running| running.sequence.order());
        }
        self.passes = plan.passes;
        self.wait_reason = plan.wait_reason;

        let kind = match (plan.decodes.len(), plan.prefills.len()) {
            (0, 0) => return None,
            (_, 0) => StepKind::Decode,
            (0, _) => StepKind::Prefill,
            _ => StepKind::Mixed,
        };
        self.steps += 1;
        self.decode_rows = plan.decodes.len();
        self.predicted = Nanos(plan.forecast.map_or(0.0, |forecast| forecast.wall_ns as f64));
        self.unapplied.push_back(batch.pending);
        Some(ScheduledStep { step: batch.step, kind, shape: plan.shape, forecast: plan.forecast })
    }

    /// The depths of the plan's decode rows, cut to the pages that can be had without preempting anybody. Only a step that
    /// does nothing but decode has drafts: a prefill leaves no arithmetic idle, and an admission has counted on its pages.
    fn plan_drafts(&mut self, plan: &Plan) -> Vec<Depths> {
        if self.limits.drafters == 0 || !plan.prefills.is_empty() || !plan.admitted.is_empty() {
            return Vec::new();
        }
        let rows: Vec<&Running> = plan.decodes.iter().map(|&index| &self.running[index]).collect();
        let mut all = self.depths.plan(&self.limits, &rows, plan.time_for_drafts.unwrap_or(Nanos::INFINITY));
        for (depths, &index) in all.iter_mut().zip(&plan.decodes) {
            let Running { sequence, allocation, planned, .. } = &mut self.running[index];
            sequence.acceptance.iter_mut().for_each(|acceptance| acceptance.age());
            if !self.pool.grow(allocation, *planned + 1 + depths.iter().fold(0, |most, &depth| depth.max(most))) {
                *depths = depths.map(|depth| depth.min(allocation.pages.len() * PAGE_TOKENS - *planned - 1));
            }
        }
        all
    }

    /// Every admitted sequence takes its cached prefix before any takes a new page, because a new page could evict
    /// a prefix that the plan counted on.
    fn admit(&mut self, ids: &[RequestId]) {
        let first = self.running.len();
        for &id in ids {
            let mut sequence = self.waiting.remove(id).expect("a plan admits waiting requests");
            let allocation = self.pool.allocate(&sequence);
            if !std::mem::replace(&mut sequence.was_admitted, true) {
                let Allocation { cached_tokens, matched_tokens, .. } = allocation;
                self.events.push((id, RequestEvent::Admitted { cached_tokens, matched_tokens }));
            }
            self.running.push(Running::new(sequence, allocation));
        }
        for Running { sequence, allocation, .. } in &mut self.running[first..] {
            assert!(self.pool.grow(allocation, sequence.tokens().len()), "the plan counted the pages");
        }
    }

    /// Gives each decoding sequence a page for its next token. Victims come from the end of the line, so the
    /// first in line always gets its page.
    fn grow_decodes(&mut self) {
        let mut index = 0;
        while let Some(running) = self.running.get_mut(index) {
            if !running.is_decoding() || self.pool.grow(&mut running.allocation, running.planned + 1) {
                index += 1;
            } else {
                self.preempt(self.running.len() - 1);
            }
        }
    }

    fn preempt(&mut self, index: usize) {
        let mut victim = self.remove_running(index);
        victim.slo.paused_since = None;
        self.events.push((victim.id, RequestEvent::Preempted));
        self.waiting.push(victim);
    }

    /// A follower goes back to its place in the queue once nobody prefills its prompt, for whatever
    /// reason. If the prefill was cut short, the first of its group to be admitted takes it up.
    fn requeue_followers(&mut self) {
        let is_released = |follower: &mut Sequence| !self.running.iter().any(|running| running.leads(follower));
        self.followers.extract_if(.., is_released).for_each(|follower| self.waiting.push(follower));
    }

    fn apply_row(&mut self, index: usize, row: &PendingRow, scores: Vec<Sampled>, sampled: Option<Sampled>) {
        let Running { sequence, allocation, .. } = &mut self.running[index];
        if scores.iter().chain(&sampled).any(|result| result.token as usize >= self.limits.vocab_size) {
            return self.end(row.id, RequestEvent::NotFinite);
        }
        self.pool.cache(allocation, &sequence.tokens()[..row.positions.end], row.positions.start, &row.saves);
        if let Some(prompt_scores) = &mut sequence.prompt_scores {
            let scored = |result: Sampled| result.into_scored().expect("the rank has checked its results");
            prompt_scores.tokens.extend(scores.into_iter().map(scored));
        }
        if let Some(prompt_scores) = sequence.prompt_scores.take_if(|_| row.positions.end == sequence.prompt_len) {
            self.events.push((row.id, RequestEvent::PromptLogprobs(prompt_scores.tokens)));
        }
        if row.positions.end == sequence.max_len {
            return self.end(row.id, RequestEvent::Prefilled);
        }
        let Some(mut sampled) = sampled else { return };
        if let Some(verification) = sampled.verification.take() {
            self.events.push((row.id, RequestEvent::Drafted(verification.drafts.len())));
            self.running[index].unverified = Unverified::new(*verification);
        }
        self.push_tokens(index, sampled);
    }

    /// Outputs `sampled`, and then the token after each draft that was right, until one needs a mask.
    fn push_tokens(&mut self, index: usize, sampled: Sampled) {
        let mut next = Some(sampled);
        while let Some(sampled) = next {
            let Running { sequence, allocation, unverified, planned, .. } = &mut self.running[index];
            let id = sequence.id;
            if sampled.token as usize >= self.limits.vocab_size {
                return self.end(id, RequestEvent::NotFinite);
            }
            let finish = sequence.push(sampled.token);
            if let Some((drafter, is_right)) = unverified.compare(sampled.token) {
                sequence.acceptance[drafter].note(is_right);
                self.depths.note(drafter, is_right);
            }
            self.events.push((id, RequestEvent::Token(sampled, finish)));
            if finish.is_some() {
                self.remove_running(index);
                return;
            }
            if self.limits.drafters > 0 && unverified.is_empty() {
                self.pool.shrink(allocation, *planned);
            }
            self.mask_jobs.extend(sequence.take_mask_job());
            next = if sequence.awaits_mask { None } else { self.accept_draft(index) };
        }
    }

    /// If the sequence's last token was drafted, the step has computed it too. This gives the result after it.
    fn accept_draft(&mut self, index: usize) -> Option<Sampled> {
        let Running { sequence, allocation, unverified, planned, .. } = &mut self.running[index];
        let result = unverified.take_next()?;
        *planned += 1;
        sequence.accepted_tokens += 1;
        self.pool.cache(allocation, &sequence.tokens()[..*planned], 0, &[]);
        self.events.push((sequence.id, RequestEvent::Accepted));
        Some(result)
    }

    /// Changes a sequence wherever it is, unless it has ended.
    fn update(&mut self, id: RequestId, change: impl FnOnce(&mut Sequence)) {
        let mut placed = self.running.iter_mut().map(|running| &mut running.sequence).chain(&mut self.followers);
        if let Some(sequence) = placed.find(|sequence| sequence.id == id) {
            change(sequence);
        } else if let Some(mut sequence) = self.waiting.remove(id) {
            change(&mut sequence);
            self.waiting.push(sequence);
        }
    }

    fn end(&mut self, id: RequestId, event: RequestEvent) {
        if let Some(index) = self.index_of(id) {
            self.remove_running(index);
        } else if let Some(index) = self.followers.iter().position(|follower| follower.id == id) {
            self.followers.remove(index);
        } else if self.waiting.remove(id).is_none() {
            return;
        }
        self.events.push((id, event));
    }

    fn index_of(&self, id: RequestId) -> Option<usize> {
        self.running.iter().position(|running| running.sequence.id == id)
    }

    fn remove_running(&mut self, index: usize) -> Sequence {
        let Running { sequence, allocation, .. } = self.running.remove(index);
        self.pool.free(allocation);
        sequence
    }
}
