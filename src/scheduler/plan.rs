//! What a policy sees of the scheduler, the plan that it returns, and the builder that keeps a plan feasible.

use std::collections::{HashSet, btree_map, btree_set};
use std::iter::Peekable;

use stepwatch_timing::{Nanos, Part, StepForecast, StepShape};

use super::batch::Running;
use super::pool::{Limits, PageTally, Pool};
use super::queue::Queue;
use super::sequence::{Order, RequestId, Sequence};

/// How often the oldest request may be passed over before it is promoted. Counting admissions, not time, means
/// the same on a fast device as on a slow one, and leaves favoured requests most of an overloaded engine.
pub(super) const MAX_PASSES: usize = 16;

/// The scheduler's state, to be read only. Every decoding sequence already has a page for its next token.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(super) limits: &'a Limits,
    pub(super) waiting: &'a Queue,
    pub(super) followers: &'a [Sequence],
    pub(super) running: &'a [Running],
    pub(super) pool: &'a Pool,
    /// How many admissions have passed the oldest request over.
    pub(super) passes: usize,
    /// When the step will start: now, or at the predicted end of the step that is running.
    pub(super) start: Nanos,
}

/// One step's decisions. Only a [`StepBuilder`] makes one, so it always fits the limits and the pool.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Indices into [`View::running`], in order.
    pub(super) decodes: Vec<usize>,
    pub(super) preempted: Vec<RequestId>,
    pub(super) admitted: Vec<RequestId>,
    /// Waiting requests that take a place in the batch while another prefills their prompt.
    pub(super) followers: Vec<RequestId>,
    /// How many tokens of each request to prefill.
    pub(super) prefills: Vec<(RequestId, usize)>,
    pub(super) promoted: Vec<RequestId>,
    /// The new value of [`View::passes`].
    pub(super) passes: usize,
    /// Why a request that was next in line has to wait, if one was turned away.
    pub(super) wait_reason: Option<Part>,
    pub(super) shape: StepShape,
    pub(super) forecast: Option<StepForecast>,
    /// How much longer drafts may make the step, if there is a limit.
    pub(super) time_for_drafts: Option<Nanos>,
}

/// A sequence that can prefill in this step, from `position`, and the `tokens` that it has been given so far.
#[derive(Clone, Copy)]
pub(super) struct Prefill<'a> {
    pub sequence: &'a Sequence,
    pub position: usize,
    pub tokens: usize,
}

impl Prefill<'_> {
    pub fn remaining(&self) -> usize {
        self.sequence.tokens().len() - self.position - self.tokens
    }
}

/// Collects a policy's decisions, and counts what they use. It holds the rules of admission and of ageing,
/// which are the same for every policy.
pub(super) struct StepBuilder<'a> {
    pub view: View<'a>,
    /// The running sequences that are in their prefill, then those that this step admits.
    pub prefills: Vec<Prefill<'a>>,
    plan: Plan,
    /// Of `step_tokens`, after one for every decoding sequence.
    tokens_left: usize,
    pages: PageTally<'a>,
    /// The groups whose prompt a newly admitted sequence will prefill.
    led_groups: Vec<RequestId>,
    /// The requests that this plan takes from the queue. The two cursors skip them.
    dequeued: HashSet<RequestId>,
    by_order: Peekable<btree_set::Iter<'a, Order>>,
    by_age: Peekable<btree_map::Values<'a, RequestId, Sequence>>,
    promotes_arrived_by: Nanos,
}

impl<'a> StepBuilder<'a> {
    /// Only a request that arrived no later than `promotes_arrived_by` can be promoted.
    pub fn new(view: View<'a>, promotes_arrived_by: Nanos) -> Self {
        let prefill =
            |running: &'a Running| Prefill { sequence: &running.sequence, position: running.planned, tokens: 0 };
        let decodes = view.running.iter().filter(|running| running.is_decoding()).count();
        Self {
            view,
            prefills: view.running.iter().filter(|running| running.is_prefilling()).map(prefill).collect(),
            plan: Plan { decodes: Vec::with_capacity(decodes), passes: view.passes, ..Plan::default() },
            tokens_left: view.limits.step_tokens - decodes,
            pages: PageTally::new(view.pool),
            led_groups: Vec::new(),
            dequeued: HashSet::new(),
            by_order: view.waiting.by_order().peekable(),
            by_age: view.waiting.by_age().peekable(),
            promotes_arrived_by,
        }
    }

    pub fn shape(&self) -> StepShape {
        self.plan.shape
    }

    pub fn tokens_left(&self) -> usize {
        self.tokens_left
    }

    /// The running sequences that this plan does not preempt, with their indices.
    pub fn running(&self) -> impl Iterator<Item = (usize, &'a Running)> {
        self.view.running.iter().enumerate().filter(|(_, running)| !self.plan.preempted.contains(&running.sequence.id))
    }

    /// The running sequence at `index` must be decoding.
    pub fn decode(&mut self, index: usize) {
        self.plan.decodes.push(index);
        self.plan.shape = with_decode(self.plan.shape, self.view.running[index].planned);
    }

    pub fn decode_all(&mut self) {
        for (index, _) in self.view.running.iter().enumerate().filter(|(_, running)| running.is_decoding()) {
            self.decode(index);
        }
    }

    /// Gives up to `max_tokens` more to the entry of [`prefills`](Self::prefills) at `index`.
    pub fn prefill(&mut self, index: usize, max_tokens: usize) {
        let prefill = &mut self.prefills[index];
        let tokens = max_tokens.min(prefill.remaining()).min(self.tokens_left);
        self.plan.shape = with_prefill(self.plan.shape, prefill.position + prefill.tokens, tokens);
        prefill.tokens += tokens;
        self.tokens_left -= tokens;
    }

    /// Preemptions come before any row is added.
    pub fn preempt(&mut self, victim: &Running) {
        self.plan.preempted.push(victim.sequence.id);
        self.prefills.retain(|prefill| prefill.sequence.id != victim.sequence.id);
        self.tokens_left += usize::from(victim.is_decoding());
        self.pages.free(&victim.allocation);
    }

    pub fn is_waiting(&self, id: RequestId) -> bool {
        self.view.waiting.get(id).is_some() && !self.dequeued.contains(&id)
    }

    /// The waiting request that is first in line.
    pub fn next_waiting(&mut self) -> Option<&'a Sequence> {
        while self.by_order.next_if(|order| self.dequeued.contains(&order.id)).is_some() {}
        let promoted = self.plan.promoted.iter().copied().find(|&id| self.is_waiting(id));
        self.view.waiting.get(promoted.or(self.by_order.peek().map(|order| order.id))?)
    }

    pub fn can_admit(&self, sequence: &Sequence) -> bool {
        !self.is_batch_full() && (self.has_leader(sequence) || self.pages.fits(sequence, self.running_count()))
    }

    /// Gives a waiting sequence a place in the batch, if there is one, and if its pages leave one for each running
    /// sequence to grow into. It then joins `prefills`, unless it has a leader or a mask to wait for.
    pub fn admit(&mut self, sequence: &'a Sequence) -> bool {
        // The first of a group leads it: the others' deadlines count on that, and its cache hit is the request's.
        let first = sequence.group.filter(|&first| first != sequence.id && self.is_waiting(first));
        let unstarted = first.and_then(|first| self.view.waiting.get(first)).filter(|first| !first.was_admitted);
        if unstarted.is_some_and(|first| !self.admit(first)) || self.is_batch_full() {
            return false;
        }
        if self.has_leader(sequence) {
            self.dequeued.insert(sequence.id);
            self.plan.followers.push(sequence.id);
            return true;
        }
        let Some(position) = self.pages.allocate(sequence, self.running_count()) else {
            self.plan.wait_reason.get_or_insert(Part::QueuedMemory);
            return false;
        };
        self.dequeued.insert(sequence.id);
        self.plan.admitted.push(sequence.id);
        self.led_groups.extend(sequence.group.filter(|_| position < self.view.pool.group_tokens(sequence)));
        self.age(sequence.id);
        if !sequence.awaits_mask {
            self.prefills.push(Prefill { sequence, position, tokens: 0 });
        }
        true
    }

    /// Notes that the SLOs leave no time for the next request in line. Its wait is counted as that for a full batch.
    pub fn note_lack_of_time(&mut self) {
        self.plan.wait_reason = Some(Part::QueuedBatch);
    }

    pub fn finish(mut self, forecast: Option<StepForecast>) -> Plan {
        let chunks = self.prefills.iter().filter(|prefill| prefill.tokens > 0);
        self.plan.prefills = chunks.map(|prefill| (prefill.sequence.id, prefill.tokens)).collect();
        self.plan.decodes.sort_unstable();
        Plan { forecast, ..self.plan }
    }

    /// Counts an admission against the oldest request that gets nothing in this step, and promotes that one
    /// once it has been passed over [`MAX_PASSES`] times.
    fn age(&mut self, admitted: RequestId) {
        while self.by_age.next_if(|sequence| self.dequeued.contains(&sequence.id)).is_some() {}
        let unserved = self.prefills.iter().filter(|prefill| prefill.tokens == 0).map(|prefill| prefill.sequence);
        let oldest = unserved.chain(self.by_age.peek().copied()).min_by_key(|sequence| sequence.id);
        let Some(oldest) = oldest.filter(|oldest| oldest.id < admitted) else {
            self.plan.passes = 0;
            return;
        };
        self.plan.passes += 1;
        if self.plan.passes >= MAX_PASSES && !oldest.is_promoted && oldest.slo.arrived <= self.promotes_arrived_by {
            self.plan.promoted.push(oldest.id);
            self.plan.passes = 0;
        }
    }

    fn has_leader(&self, sequence: &Sequence) -> bool {
        let is_led = |group| self.led_groups.contains(&group) || self.running().any(|(_, other)| other.leads(sequence));
        sequence.group.is_some_and(is_led)
    }

    fn running_count(&self) -> usize {
        self.view.running.len() + self.plan.admitted.len() - self.plan.preempted.len()
    }

    fn is_batch_full(&self) -> bool {
        self.running_count() + self.view.followers.len() + self.plan.followers.len() >= self.view.limits.max_batch
    }
}

/// Adds a decode row for the token at `position`.
pub(super) fn with_decode(mut shape: StepShape, position: usize) -> StepShape {
    shape.decode_rows += 1;
    shape.decode_context += position as u64;
    shape
}

/// Adds a prefill row of `tokens` from `position`. Each token attends to all before it, so the context grows by
/// position + (position + 1) + … + (position + tokens − 1).
pub(super) fn with_prefill(mut shape: StepShape, position: usize, tokens: usize) -> StepShape {
    shape.prompt_tokens += tokens;
    shape.prompt_context += (2 * position + tokens).saturating_sub(1) as u64 * tokens as u64 / 2;
    shape
}
