//! The policy against a backend whose pages and slots hold the tokens that were written to them,
//! so that any wrong sharing or reuse shows as a wrong sequence.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use stepwatch_timing::{Nanos, StepKind};

use crate::backend::{Logprobs, Memory, PAGE_TOKENS, Row, Sampled, Sampling, Step, TokenMask};
use crate::random;
use crate::scheduler::plan::View;
use crate::scheduler::{
    Constrained, Constraint, Limits, MaskJob, Policy, PriorityPolicy, RequestEvent, RequestId, ScheduledStep,
    Scheduler, Sequence, SloPolicy, SloState, SloTargets, group_equal_prompts,
};

pub const VOCAB: u32 = 50;

pub const PAGED: Memory = Memory::Paged { pages: 200 };
pub const HYBRID: Memory = Memory::Hybrid { pages: 200, snapshots: 16 };

/// The model: the next token is a hash of all before it and of the draw.
fn next_token(tokens: &[u32], draw: f32) -> u32 {
    let hash = tokens.iter().fold(draw.to_bits().into(), |seed, &token| random::hash(seed, token.into()));
    (hash % u64::from(VOCAB)) as u32
}

/// What the request `id` must be answered, if no token stops it.
pub fn answer(id: RequestId, prompt: &[u32], max_tokens: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for position in (prompt.len()..).take(max_tokens) {
        tokens.push(next_token(&tokens, random::uniform(id, position as u64)));
    }
    tokens.split_off(prompt.len())
}

/// Each token of `prompt` but the first, with what this model gives as its rank: a hash of the tokens before it.
pub fn scores(prompt: &[u32]) -> Vec<(u32, u32)> {
    (1..prompt.len()).map(|position| (prompt[position], next_token(&prompt[..position], 0.0))).collect()
}

/// Allows only the token that is its sequence's length, so that a stale mask shows. The backend checks masks, and
/// does not obey them.
struct LengthMask(usize);

impl Constraint for LengthMask {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        Ok(Some(TokenMask::only(self.0 as u32 % VOCAB)))
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0 += 1;
        Ok(())
    }
}

pub fn constrain(sequence: &mut Sequence) {
    sequence.constrained = Some(Constrained::new(Box::new(LengthMask(sequence.prompt_len)), VOCAB as usize));
    sequence.takes_masks = true;
}

#[derive(Default)]
pub struct Outcome {
    pub cached_tokens: Option<usize>,
    pub scores: Option<Vec<(u32, u32)>>,
    pub output: Vec<u32>,
    pub endings: usize,
    pub cancelled: bool,
}

pub struct Simulation {
    limits: Limits,
    /// How many steps are planned before the first is applied.
    pub depth: usize,
    pub scheduler: Scheduler,
    policy: Box<dyn Policy>,
    targets: SloTargets,
    /// A slow virtual clock.
    now: Nanos,
    /// Whether each request is cancelled if it is admitted and gets no row in that step.
    pub cancels_before_first_row: bool,
    /// One of these is computed before each step, so that the others are late.
    mask_jobs: VecDeque<MaskJob>,
    /// The inputs of all steps so far.
    pub tokens_computed: usize,
    pub preemptions: usize,
    steps_planned: u64,
    kv: HashMap<(u32, usize), u32>,
    slots: HashMap<u32, Vec<u32>>,
    last_results: Vec<Sampled>,
    unapplied: VecDeque<Vec<Sampled>>,
    pub outcomes: BTreeMap<RequestId, Outcome>,
}

impl Simulation {
    pub fn new(memory: Memory, max_batch: usize, step_tokens: usize) -> Self {
        let limits = Limits {
            max_batch,
            step_tokens,
            vocab_size: VOCAB as usize,
            memory,
            prefix_cache: true,
            drafters: 0,
            draft_depth: None,
        };
        Self {
            limits,
            depth: 1,
            policy: Box::new(PriorityPolicy),
            targets: SloTargets::default(),
            now: Nanos::ZERO,
            cancels_before_first_row: false,
            mask_jobs: VecDeque::new(),
            tokens_computed: 0,
            preemptions: 0,
            steps_planned: 0,
            scheduler: Scheduler::new(limits),
            kv: HashMap::new(),
            slots: HashMap::new(),
            last_results: Vec::new(),
            unapplied: VecDeque::new(),
            outcomes: BTreeMap::new(),
        }
    }

    pub fn with_prefix_cache(mut self, prefix_cache: bool) -> Self {
        self.limits.prefix_cache = prefix_cache;
        self.scheduler = Scheduler::new(self.limits);
        self
    }

    /// Holds `targets` for about half of the submissions. The others are of a tier with no SLOs.
    pub fn hold(&mut self, targets: SloTargets) {
        self.policy = Box::new(SloPolicy::new(targets.ttft, false));
        self.targets = targets;
    }

    pub fn submit(&mut self, prompt: &[u32], max_tokens: usize, adjust: impl Fn(&mut Sequence)) -> RequestId {
        self.submit_all(&[prompt], max_tokens, adjust)[0]
    }

    pub fn submit_all(
        &mut self,
        prompts: &[&[u32]],
        max_tokens: usize,
        adjust: impl Fn(&mut Sequence),
    ) -> Vec<RequestId> {
        let ids: Vec<_> = (self.outcomes.len() as RequestId..).take(prompts.len()).collect();
        let targets = if ids[0].is_multiple_of(2) { self.targets } else { SloTargets::default() };
        let mut sequences = Vec::new();
        for (&id, prompt) in ids.iter().zip(prompts) {
            let mut sequence = Sequence::new(id, prompt.to_vec(), prompt.len() + max_tokens, Sampling::default());
            sequence.seed = id;
            sequence.slo = SloState::new(targets, self.now);
            adjust(&mut sequence);
            sequences.push(sequence);
            self.outcomes.insert(id, Outcome::default());
        }
        group_equal_prompts(&mut sequences);
        self.scheduler.submit(&*self.policy, sequences, self.now).unwrap();
        ids
    }

    /// Runs a step, and gives the number of inputs in each of its rows.
    pub fn row_lengths(&mut self) -> Vec<usize> {
        self.step().unwrap().0.rows().iter().map(|row| row.tokens.len()).collect()
    }

    pub fn steps(&mut self, count: usize) {
        (0..count).for_each(|_| drop(self.step()));
    }

    pub fn restart(&mut self) {
        self.scheduler.reset(self.limits);
        self.unapplied.clear();
        self.kv.clear();
        self.slots.clear();
    }

    pub fn step(&mut self) -> Option<(Step, StepKind)> {
        self.compute_one_mask();
        let planned = self.plan();
        if self.cancels_before_first_row {
            let running = self.view().running.iter();
            let without_rows = running.filter(|running| running.planned == running.allocation.cached_tokens);
            let ids: Vec<_> = without_rows.map(|running| running.sequence.id).collect();
            ids.into_iter().for_each(|id| self.scheduler.cancel(id));
        }
        if let Some((step, _)) = &planned {
            self.check_step(step);
            self.steps_planned += 1;
            self.tokens_computed += step.tokens().len();
            self.last_results = step.rows().iter().flat_map(|row| self.run_row(step, row)).collect();
            self.unapplied.push_back(self.last_results.clone());
        }
        if (planned.is_none() || self.unapplied.len() >= self.depth)
            && let Some(results) = self.unapplied.pop_front()
        {
            self.scheduler.apply(results);
        }
        self.note_events();
        self.check_ref_counts();
        self.check_one_leader_for_each_group();
        planned
    }

    pub fn finish(&mut self) {
        for _ in 0..10_000 {
            let was_idle = self.unapplied.is_empty();
            let requests = self.scheduler.running() + self.scheduler.waiting();
            let is_quiet = self.step().is_none() && was_idle && self.mask_jobs.is_empty();
            // After a cancellation, the step loop plans again.
            if is_quiet && requests == self.scheduler.running() + self.scheduler.waiting() {
                // The step loop sleeps here, so whoever is left would wait for ever.
                assert_eq!(self.scheduler.running() + self.scheduler.waiting(), 0);
                assert_eq!(self.scheduler.page_usage(), 0.0);
                assert_eq!(self.view().pool.state_cache.pins(), 0);
                return;
            }
        }
        panic!("the scheduler makes no progress");
    }

    pub fn cached_tokens(&mut self, prompt: &[u32]) -> usize {
        let id = self.submit(prompt, 3, |_| ());
        self.finish();
        self.outcomes[&id].cached_tokens.unwrap()
    }

    fn compute_one_mask(&mut self) {
        self.mask_jobs.extend(self.scheduler.take_mask_jobs());
        if let Some(MaskJob { id, mut constrained, .. }) = self.mask_jobs.pop_front() {
            constrained.compute_mask().unwrap();
            self.scheduler.set_mask(id, Ok(constrained), |_, _| unreachable!("nothing is drafted"));
        }
    }

    fn view(&self) -> View<'_> {
        self.scheduler.view(self.now)
    }

    fn plan(&mut self) -> Option<(Step, StepKind)> {
        let ScheduledStep { step, kind, shape, .. } = self.scheduler.schedule(&mut *self.policy, self.now)?;
        let attended: usize = step.rows().iter().flat_map(|row| row.position..row.position + row.tokens.len()).sum();
        assert_eq!(shape.decode_rows + shape.prompt_tokens, step.tokens().len());
        assert_eq!(shape.decode_context + shape.prompt_context, attended as u64);
        let wall = Nanos(1e8 + 2e7 * step.tokens().len() as f64 + 2e5 * shape.prompt_context as f64);
        self.policy.observe(&shape, wall);
        self.now += wall;
        Some((step, kind))
    }

    fn run_row(&mut self, step: &Step, row: &Row) -> Vec<Sampled> {
        let inputs = match row.carried {
            Some(index) => vec![self.last_results[index].token],
            None => step.tokens()[row.tokens.clone()].to_vec(),
        };
        for segment in row.state_segments() {
            let mut state = segment.from.and_then(|slot| self.slots.get(&slot)).cloned().unwrap_or_default();
            state.extend(&inputs[segment.tokens.start - row.tokens.start..segment.tokens.end - row.tokens.start]);
            self.slots.insert(segment.to, state);
        }
        let mut sequence = self.slots[&row.slot].clone();
        if self.limits.memory != Memory::Unpaged {
            let place = |position: usize| (step.pages(row)[position / PAGE_TOKENS], position % PAGE_TOKENS);
            self.kv.extend((row.position..).map(place).take(inputs.len()).zip(inputs.iter().copied()));
            let paged: Vec<u32> = (0..row.position + inputs.len()).map(|position| self.kv[&place(position)]).collect();
            assert!(matches!(self.limits.memory, Memory::Paged { .. }) || paged == sequence, "state and pages differ");
            sequence = paged;
        }
        if let Some(sample) = row.sample.as_ref().filter(|sample| sample.target.is_none()) {
            let owner = self.view().running.iter().find(|running| running.allocation.slot == row.slot).unwrap();
            let is_current = sample.allowed.as_ref().is_some_and(|mask| mask.allows(sequence.len() as u32 % VOCAB));
            assert_eq!(is_current, owner.sequence.takes_masks, "a constrained row has the mask for its position");
        }
        let results = row.samples().map(|(input, sample)| {
            let context = &sequence[..=row.position + input - row.tokens.start];
            let token = next_token(context, sample.draw);
            let Some(target) = sample.target else { return Sampled::new(token) };
            let logprobs = Some(Logprobs { chosen: 0.0, top: Vec::new() });
            Sampled { logprobs, rank: Some(token), ..Sampled::new(target) }
        });
        results.collect()
    }

    /// The promise of [`Step`]: nothing that one row writes is read or written by another.
    fn check_step(&self, step: &Step) {
        assert!(step.tokens().len() <= self.limits.step_tokens && step.rows().len() <= self.limits.max_batch);
        assert_eq!(step.number(), self.steps_planned);
        let mut touched = Vec::new();
        for (index, row) in step.rows().iter().enumerate() {
            let pages = step.pages(row).iter().enumerate();
            touched.extend(pages.map(|(at, &page)| (("page", page), index, at >= row.position / PAGE_TOKENS)));
            touched.extend(row.state_segments().map(|segment| (("slot", segment.to), index, true)));
            touched.extend(row.resume_from.map(|slot| (("slot", slot), index, false)));
        }
        let writers: HashMap<_, _> = touched.iter().filter(|entry| entry.2).map(|entry| (entry.0, entry.1)).collect();
        for (place, row, _) in touched {
            assert!(writers.get(&place).is_none_or(|&writer| writer == row), "{place:?} is shared with a writer");
        }
    }

    fn check_ref_counts(&self) {
        let allocations = || self.view().running.iter().map(|running| &running.allocation);
        assert_eq!(
            allocations().map(|allocation| allocation.slot).collect::<HashSet<_>>().len(),
            allocations().count()
        );
        for page in 0..self.limits.memory.pages().unwrap_or(0) as u32 {
            let ref_count =
                allocations().flat_map(|allocation| &allocation.pages).filter(|&&held| held == page).count();
            assert_eq!(self.view().pool.pages.ref_count(page) as usize, ref_count, "page {page}");
        }
    }

    fn check_one_leader_for_each_group(&self) {
        let leaders = self.view().running.iter().filter(|running| running.leads(&running.sequence));
        let mut groups = HashSet::new();
        assert!(leaders.map(|leader| leader.sequence.group).all(|group| groups.insert(group)));
    }

    fn note_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            let outcome = self.outcomes.get_mut(&id).unwrap();
            assert_eq!(outcome.endings, 0, "{event:?} after the end");
            match event {
                RequestEvent::Admitted { cached_tokens, .. } => {
                    assert_eq!(outcome.cached_tokens.replace(cached_tokens), None)
                }
                RequestEvent::Token(sampled, finish) => {
                    outcome.output.push(sampled.token);
                    outcome.endings += usize::from(finish.is_some());
                }
                RequestEvent::PromptLogprobs(scores) => {
                    let scores = scores.iter().map(|scored| (scored.id, scored.rank)).collect();
                    assert!(outcome.scores.replace(scores).is_none() && outcome.output.is_empty());
                }
                RequestEvent::Prefilled => outcome.endings += 1,
                RequestEvent::Cancelled => {
                    outcome.endings = 1;
                    outcome.cancelled = true;
                }
                RequestEvent::Preempted => {
                    assert!(outcome.cached_tokens.is_some(), "only an admitted request is preempted");
                    self.preemptions += 1;
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

/// `shared` tokens that all prompts have in common, then `own` that depend on `family`.
pub fn prompt(shared: usize, family: u32, own: usize) -> Vec<u32> {
    (0..shared as u32).map(|index| index % VOCAB).chain(std::iter::repeat_n(40 + family, own)).collect()
}
