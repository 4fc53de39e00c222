//! Who runs in the next step.

use std::collections::VecDeque;

use stepwatch_timing::{Part, StepKind};

use super::batch::{Batch, PendingRow, Running};
use super::constraint::MaskResult;
use super::pool::{Allocation, Limits, Pool};
use super::queue::Queue;
use super::sequence::{Finish, MaskJob, RequestId, Sequence};
use crate::backend::{Sampled, Step};

/// A prompt's chunk is not halved below this many tokens.
pub(super) const MIN_CHUNK: usize = 16;

/// What happened to a request. Its last event is a token that finishes it, or one of those after it.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// It left the queue for the first time.
    Admitted {
        cached_tokens: usize,
    },
    /// It went back to the queue to free memory.
    Preempted,
    Token(Sampled, Option<Finish>),
    /// The backend could not choose a token for it.
    NotFinite,
    /// Its constraint gave this error.
    Unconstrainable(String),
    Cancelled,
    /// It was refused on arrival, and has no other event.
    Shed,
}

/// The part of its life that each request spends in a step, or in a stretch without one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Roster {
    /// The requests that have a place in the batch.
    pub placed: Vec<(RequestId, Part)>,
    /// Why every other waits, those that arrive during the step included.
    pub others: Part,
}

impl Roster {
    /// No step is running.
    pub const IDLE: Self = Self { placed: Vec::new(), others: Part::Queued };

    /// The ranks have failed, and the running step with them.
    pub const RESTART: Self = Self { placed: Vec::new(), others: Part::Restart };
}

/// Plans steps and applies their results, in order. One step may be planned while the one before
/// is still running. Every sequence given to it must fit in the empty pool.
#[derive(Debug)]
pub(crate) struct Scheduler {
    pub(super) limits: Limits,
    pub(super) waiting: Queue,
    /// Sequences that wait while another of their group reads the prompt. Each keeps a place in the
    /// batch, so that later arrivals do not take it meanwhile, but holds no memory.
    followers: Vec<Sequence>,
    /// Sorted by [`Sequence::order`].
    pub(super) running: Vec<Running>,
    pub(super) pool: Pool,
    /// The rows of each step that is planned and not yet applied, oldest first.
    unapplied: VecDeque<Vec<PendingRow>>,
    pub(super) steps: u64,
    events: Vec<(RequestId, Event)>,
    mask_jobs: Vec<MaskJob>,
    /// How many rows of the latest step decode. They come first.
    decodes: usize,
    /// Whether the pool kept the next in line out of the latest step.
    lacks_memory: bool,
    /// Whether the streams' objectives did, which is as good as a full batch.
    pub(super) lacks_time: bool,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: Queue::default(),
            followers: Vec::new(),
            running: Vec::new(),
            pool: Pool::new(&limits),
            unapplied: VecDeque::new(),
            steps: 0,
            events: Vec::new(),
            mask_jobs: Vec::new(),
            decodes: 0,
            lacks_memory: false,
            lacks_time: false,
        }
    }

    pub fn add(&mut self, mut sequence: Sequence) {
        self.mask_jobs.extend(sequence.take_mask_job());
        self.waiting.push(sequence);
    }

    /// Frees all that the request holds. One that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.end(id, Event::Cancelled);
    }

    fn end(&mut self, id: RequestId, event: Event) {
        if let Some(index) = self.running.iter().position(|running| running.sequence.id == id) {
            self.remove_running(index);
        } else if let Some(index) = self.followers.iter().position(|follower| follower.id == id) {
            self.followers.remove(index);
        } else if self.waiting.remove(id).is_none() {
            return;
        }
        self.events.push((id, event));
    }

    /// Starts over on a backend that remembers nothing. Unapplied steps are forgotten, and running
    /// sequences wait to be computed again from their tokens.
    pub fn reset(&mut self, limits: Limits) {
        self.running.drain(..).for_each(|running| self.waiting.push(running.sequence));
        self.unapplied.clear();
        self.limits = limits;
        self.pool = Pool::new(&limits);
    }

    /// The next step: a token for each running stream, and prompts in the rest of the budget.
    pub fn plan(&mut self) -> Option<(Step, StepKind)> {
        self.open_step();
        let mut batch = Batch::new(self.steps, &self.running);
        for running in self.running.iter_mut().filter(|running| running.is_decoding()) {
            batch.add(running, 1, &mut self.pool);
        }
        let decodes = batch.pending.len();
        self.plan_prefills(&mut batch, self.limits.step_tokens - decodes);
        self.close_step(batch, decodes)
    }

    /// Gives each stream room for its next token.
    pub(super) fn open_step(&mut self) {
        self.lacks_memory = false;
        self.lacks_time = false;
        self.grow_streams();
        self.requeue_followers();
    }

    /// The first `decodes` rows of the `batch` decode.
    pub(super) fn close_step(&mut self, batch: Batch, decodes: usize) -> Option<(Step, StepKind)> {
        if !self.running.is_sorted_by_key(|running| running.sequence.order()) {
            self.running.sort_by_key(|running| running.sequence.order());
        }
        let prefills = batch.pending.len() - decodes;
        let kind = match (decodes, prefills) {
            (0, 0) => return None,
            (_, 0) => StepKind::Decode,
            (0, _) => StepKind::Prefill,
            _ => StepKind::Mixed,
        };
        self.steps += 1;
        self.decodes = decodes;
        self.unapplied.push_back(batch.pending);
        Some((batch.step, kind))
    }

    /// How many rows of the step just planned feed back a generated token. They are its first.
    pub fn decode_rows(&self) -> usize {
        self.decodes
    }

    /// What the step just planned means for each request.
    pub fn roster(&self) -> Roster {
        let rows = self.unapplied.back().map_or(&[][..], Vec::as_slice);
        let (decodes, prefills) = rows.split_at(self.decodes.min(rows.len()));
        let decoding = if prefills.is_empty() { Part::Decode } else { Part::BesidePrefill };
        let mut placed: Vec<_> = decodes.iter().map(|row| (row.order.id, decoding)).collect();
        placed.extend(prefills.iter().map(|row| (row.order.id, Part::Prefill)));
        // Their leader reads the prompt for them.
        placed.extend(self.followers.iter().map(|follower| (follower.id, Part::Prefill)));
        let unread = self.running.iter().filter(|running| running.unplanned_tokens() > 0);
        let passed_over = unread.filter(|running| prefills.iter().all(|row| row.order.id != running.sequence.id));
        let wait = |sequence: &Sequence| if sequence.awaits_mask { Part::Grammar } else { Part::QueuedPrompts };
        placed.extend(passed_over.map(|running| (running.sequence.id, wait(&running.sequence))));

        let others = if self.is_batch_full() || self.lacks_time {
            Part::QueuedBatch
        } else if self.lacks_memory {
            Part::QueuedMemory
        } else if prefills.is_empty() {
            Part::Queued
        } else {
            Part::QueuedPrompts
        };
        Roster { placed, others }
    }

    /// Applies the results of the oldest unapplied step: one for each row that samples.
    pub fn apply(&mut self, results: Vec<Sampled>) {
        self.events.reserve(results.len());
        let mut results = results.into_iter();
        for (position, row) in self.unapplied.pop_front().expect("a step was planned").into_iter().enumerate() {
            let sampled = if row.samples { results.next() } else { None };
            if let Some(index) = self.find_running(&row, position) {
                self.apply_row(index, &row, sampled);
            }
            row.pinned_snapshots().for_each(|slot| self.pool.state_cache.unpin(slot));
        }
    }

    /// The masks that have become due since the last call. Each must be answered with [`set_mask`](Self::set_mask).
    pub fn take_mask_jobs(&mut self) -> Vec<MaskJob> {
        std::mem::take(&mut self.mask_jobs)
    }

    /// Lets the request have rows again, or ends it with the error. One that has already ended is ignored.
    pub fn set_mask(&mut self, id: RequestId, result: MaskResult) {
        let constrained = match result {
            Ok(constrained) => constrained,
            Err(cause) => return self.end(id, Event::Unconstrainable(cause)),
        };
        let mut placed = self.running.iter_mut().map(|running| &mut running.sequence).chain(&mut self.followers);
        if let Some(sequence) = placed.find(|sequence| sequence.id == id).or_else(|| self.waiting.get_mut(id)) {
            sequence.constrained = Some(constrained);
            sequence.awaits_mask = false;
        }
    }

    /// Whether no step can be planned until the running one has ended, since a mask depends on it.
    pub fn awaits_tokens(&self) -> bool {
        self.unapplied.iter().flatten().any(|row| row.is_awaited)
    }

    /// What has happened to requests since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(RequestId, Event)> {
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

    pub(super) fn has_step_running(&self) -> bool {
        !self.unapplied.is_empty()
    }

    /// Victims come from the end of the line, so the first in line always gets its page.
    fn grow_streams(&mut self) {
        let mut index = 0;
        while let Some(running) = self.running.get_mut(index) {
            if !running.is_decoding() || self.pool.grow(&mut running.allocation, running.planned + 1) {
                index += 1;
            } else {
                self.preempt(self.running.len() - 1);
            }
        }
    }

    /// It must have no row in the step being planned.
    pub(super) fn preempt(&mut self, index: usize) {
        let victim = self.remove_running(index);
        self.events.push((victim.id, Event::Preempted));
        self.waiting.push(victim);
    }

    /// A follower goes back to its place in the queue once nobody reads its prompt, for whatever
    /// reason. If the reading was cut short, the first of its group to be admitted takes it up.
    fn requeue_followers(&mut self) {
        let released = self.followers.extract_if(.., |follower| !has_leader(follower, &self.running));
        released.for_each(|follower| self.waiting.push(follower));
    }

    /// Each prompt in line takes at most half of what is left, so that a long one cannot shut out
    /// the next. What nobody took then goes to the first that can use it.
    fn plan_prefills(&mut self, batch: &mut Batch, mut budget: usize) {
        let mut chunks = Vec::new();
        let mut unfinished: VecDeque<usize> =
            (0..self.running.len()).filter(|&index| self.running[index].is_prefilling()).collect();
        while budget > 0 {
            let Some(index) = unfinished.pop_front().or_else(|| self.admit_next()) else { break };
            if self.running[index].sequence.awaits_mask {
                continue;
            }
            let chunk = self.running[index].unplanned_tokens().min((budget / 2).max(MIN_CHUNK)).min(budget);
            chunks.push((index, chunk));
            budget -= chunk;
        }
        for &(index, chunk) in &chunks {
            let count = self.running[index].unplanned_tokens().min(chunk + budget);
            budget -= count - chunk;
            batch.add(&mut self.running[index], count, &mut self.pool);
        }
    }

    fn admit_next(&mut self) -> Option<usize> {
        self.set_followers_aside();
        let allocation = self.allocate(self.waiting.peek()?.id)?;
        let sequence = self.waiting.pop()?;
        Some(self.start_running(sequence, allocation))
    }

    /// Admits the waiting sequence `id` out of turn, and gives its place among the running.
    pub(super) fn admit_or_set_aside(&mut self, id: RequestId) -> Option<usize> {
        if !self.is_batch_full() && has_leader(self.waiting.get(id)?, &self.running) {
            self.followers.extend(self.waiting.remove(id));
            return None;
        }
        let allocation = self.allocate(id)?;
        let sequence = self.waiting.remove(id)?;
        Some(self.start_running(sequence, allocation))
    }

    pub(super) fn has_room_for(&self, id: RequestId) -> bool {
        let fits =
            |sequence| has_leader(sequence, &self.running) || self.pool.has_room_for(sequence, self.running.len());
        !self.is_batch_full() && self.waiting.get(id).is_some_and(fits)
    }

    /// Memory for the waiting sequence `id`, if it fits and leaves a page for each of the others to grow into.
    fn allocate(&mut self, id: RequestId) -> Option<Allocation> {
        let sequence = self.waiting.get(id).filter(|_| !self.is_batch_full())?;
        let allocation = self.pool.allocate(sequence, self.running.len());
        self.lacks_memory = allocation.is_none();
        allocation
    }

    fn start_running(&mut self, mut sequence: Sequence, allocation: Allocation) -> usize {
        if !std::mem::replace(&mut sequence.was_admitted, true) {
            self.events.push((sequence.id, Event::Admitted { cached_tokens: allocation.cached_tokens }));
        }
        self.running.push(Running::new(sequence, allocation));
        self.running.len() - 1
    }

    /// Takes followers off the front of the queue, where they would hold up other prompts.
    fn set_followers_aside(&mut self) {
        while !self.is_batch_full()
            && let Some(next) = self.waiting.peek()
            && has_leader(next, &self.running)
        {
            self.followers.extend(self.waiting.remove(next.id));
        }
    }

    fn is_batch_full(&self) -> bool {
        self.running.len() + self.followers.len() >= self.limits.max_batch
    }

    /// The running sequence that still has the allocation that `row` was planned with. In steady
    /// decoding its index is the row's `position` in the step.
    fn find_running(&self, row: &PendingRow, position: usize) -> Option<usize> {
        let owns_row =
            |&index: &usize| self.running.get(index).is_some_and(|running| running.allocation.number == row.allocation);
        let search = || self.running.binary_search_by_key(&row.order, |running| running.sequence.order()).ok();
        Some(position).filter(owns_row).or_else(|| search().filter(owns_row))
    }

    fn apply_row(&mut self, index: usize, row: &PendingRow, sampled: Option<Sampled>) {
        let Running { sequence, allocation, .. } = &mut self.running[index];
        let id = sequence.id;
        if sampled.as_ref().is_some_and(|sampled| sampled.token as usize >= self.limits.vocab_size) {
            self.remove_running(index);
            self.events.push((id, Event::NotFinite));
            return;
        }
        self.pool.cache(allocation, &sequence.tokens()[..row.positions.end], row.positions.start, &row.saves);
        if let Some(sampled) = sampled {
            let finish = sequence.push(sampled.token);
            self.events.push((id, Event::Token(sampled, finish)));
            if finish.is_some() {
                self.remove_running(index);
            } else {
                self.mask_jobs.extend(sequence.take_mask_job());
            }
        }
    }

    fn remove_running(&mut self, index: usize) -> Sequence {
        let Running { sequence, allocation, .. } = self.running.remove(index);
        self.pool.free(allocation);
        sequence
    }
}

fn has_leader(sequence: &Sequence, running: &[Running]) -> bool {
    sequence.group.is_some() && running.iter().any(|running| running.leads(sequence))
}
