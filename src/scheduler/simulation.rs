//! The policy against a backend whose pages and slots hold the tokens that were written to them,
//! so that any wrong sharing or reuse shows as a wrong sequence.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use proptest::prelude::*;

use super::event::Event;
use super::limits::Limits;
use super::policy::Scheduler;
use super::sequence::{RequestId, Sequence};
use crate::backend::{Memory, PAGE_TOKENS, Row, Sampled, Sampling, Step};
use crate::random;
use crate::timing::StepKind;

const VOCAB: u32 = 50;
const STOP: u32 = 7;

/// The model: the next token is a hash of all before it.
fn next_token(tokens: &[u32]) -> u32 {
    (tokens.iter().fold(0, |seed, &token| random::hash(seed, token.into())) % u64::from(VOCAB)) as u32
}

#[derive(Default)]
struct Outcome {
    cached_tokens: Option<usize>,
    output: Vec<u32>,
    endings: usize,
    cancelled: bool,
}

struct Simulation {
    limits: Limits,
    depth: usize,
    scheduler: Scheduler,
    kv: HashMap<(u32, usize), u32>,
    slots: HashMap<u32, Vec<u32>>,
    last_results: Vec<Sampled>,
    unapplied: VecDeque<Vec<Sampled>>,
    outcomes: BTreeMap<RequestId, Outcome>,
}

impl Simulation {
    fn new(memory: Memory, max_batch: usize, step_tokens: usize) -> Self {
        let limits = Limits { max_batch, step_tokens, vocab_size: VOCAB as usize, memory, prefix_cache: true };
        Self {
            limits,
            depth: 1,
            scheduler: Scheduler::new(limits),
            kv: HashMap::new(),
            slots: HashMap::new(),
            last_results: Vec::new(),
            unapplied: VecDeque::new(),
            outcomes: BTreeMap::new(),
        }
    }

    fn submit(&mut self, prompt: &[u32], max_tokens: usize, adjust: impl FnOnce(&mut Sequence)) -> RequestId {
        let id = self.outcomes.len() as RequestId;
        let mut sequence = Sequence::new(id, prompt.to_vec(), prompt.len() + max_tokens, Sampling::default());
        adjust(&mut sequence);
        self.scheduler.add(sequence);
        self.outcomes.insert(id, Outcome::default());
        id
    }

    fn restart(&mut self) {
        self.scheduler.reset(self.limits);
        self.unapplied.clear();
        self.kv.clear();
        self.slots.clear();
    }

    fn step(&mut self) -> Option<(Step, StepKind)> {
        let planned = self.scheduler.plan();
        if let Some((step, _)) = &planned {
            self.check_step(step);
            self.last_results = step.rows().iter().filter_map(|row| self.run_row(step, row)).collect();
            self.unapplied.push_back(self.last_results.clone());
        }
        if (planned.is_none() || self.unapplied.len() >= self.depth)
            && let Some(results) = self.unapplied.pop_front()
        {
            self.scheduler.apply(results);
        }
        self.note_events();
        self.check_ref_counts();
        planned
    }

    fn finish(&mut self) {
        for _ in 0..100_000 {
            self.step();
            if self.scheduler.running() + self.scheduler.waiting() + self.unapplied.len() == 0 {
                assert_eq!(self.scheduler.page_usage(), 0.0);
                assert_eq!(self.scheduler.pool.state_cache.pins(), 0);
                return;
            }
        }
        panic!("the scheduler makes no progress");
    }

    fn cached_tokens(&mut self, prompt: &[u32]) -> usize {
        let id = self.submit(prompt, 3, |_| ());
        self.finish();
        self.outcomes[&id].cached_tokens.unwrap()
    }

    fn run_row(&mut self, step: &Step, row: &Row) -> Option<Sampled> {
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
        row.sample.as_ref().map(|_| Sampled::new(next_token(&sequence)))
    }

    /// The promise of [`Step`]: nothing that one row writes is read or written by another.
    fn check_step(&self, step: &Step) {
        assert!(step.tokens().len() <= self.limits.step_tokens && step.rows().len() <= self.limits.max_batch);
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
        let allocations = || self.scheduler.running.iter().map(|running| &running.allocation);
        assert_eq!(
            allocations().map(|allocation| allocation.slot).collect::<HashSet<_>>().len(),
            allocations().count()
        );
        for page in 0..self.limits.memory.pages().unwrap_or(0) as u32 {
            let ref_count =
                allocations().flat_map(|allocation| &allocation.pages).filter(|&&held| held == page).count();
            assert_eq!(self.scheduler.pool.pages.ref_count(page) as usize, ref_count, "page {page}");
        }
    }

    fn note_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            let outcome = self.outcomes.get_mut(&id).unwrap();
            assert_eq!(outcome.endings, 0, "{event:?} after the end");
            match event {
                Event::Admitted { cached_tokens } => assert_eq!(outcome.cached_tokens.replace(cached_tokens), None),
                Event::Token(sampled, finish) => {
                    outcome.output.push(sampled.token);
                    outcome.endings += usize::from(finish.is_some());
                }
                Event::Cancelled => {
                    outcome.endings = 1;
                    outcome.cancelled = true;
                }
                Event::NotFinite => panic!("every token is in the vocabulary"),
            }
        }
    }
}

/// `shared` tokens that all prompts have in common, then `own` that depend on `family`.
fn prompt(shared: usize, family: u32, own: usize) -> Vec<u32> {
    (0..shared as u32).map(|index| index % VOCAB).chain(std::iter::repeat_n(40 + family, own)).collect()
}

#[derive(Clone, Debug)]
enum Action {
    Submit { prompt: Vec<u32>, max_tokens: usize, priority: i64 },
    Cancel(RequestId),
    Steps(usize),
    Restart,
}

fn action() -> impl Strategy<Value = Action> {
    let submit = (0..50usize, 0..3u32, 1..20usize, 1..42usize, -1..2i64);
    prop_oneof![
        12 => submit.prop_map(|(shared, family, own, max_tokens, priority)| {
            Action::Submit { prompt: prompt(shared, family, own), max_tokens, priority }
        }),
        4 => (0..20u64).prop_map(Action::Cancel),
        12 => (1..12usize).prop_map(Action::Steps),
        1 => Just(Action::Restart),
    ]
}

fn memory() -> impl Strategy<Value = Memory> {
    prop_oneof![
        1 => Just(Memory::Unpaged),
        3 => (7..16usize).prop_map(|pages| Memory::Paged { pages }),
        4 => (7..16usize, 0..5usize).prop_map(|(pages, snapshots)| Memory::Hybrid { pages, snapshots }),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn any_traffic_gives_every_request_its_own_answer_once(
        memory in memory(),
        max_batch in 1..6usize,
        extra_tokens in 0..70usize,
        depth in 1..=2usize,
        actions in prop::collection::vec(action(), 1..50),
    ) {
        let mut simulation = Simulation { depth, ..Simulation::new(memory, max_batch, max_batch + extra_tokens) };
        let mut expected = Vec::new();
        for action in actions {
            match action {
                Action::Submit { mut prompt, max_tokens, priority } => {
                    simulation.submit(&prompt, max_tokens, |sequence| {
                        sequence.priority = priority; sequence.stop_tokens = vec![STOP];
                    });
                    let mut answer = Vec::new();
                    while answer.len() < max_tokens && answer.last() != Some(&STOP) {
                        answer.push(next_token(&prompt));
                        prompt.extend(answer.last());
                    }
                    expected.push(answer);
                }
                Action::Cancel(id) => simulation.scheduler.cancel(id),
                Action::Steps(count) => (0..count).for_each(|_| drop(simulation.step())),
                Action::Restart => simulation.restart(),
            }
        }
        simulation.finish();
        for (outcome, answer) in simulation.outcomes.values().zip(expected) {
            prop_assert_eq!(outcome.endings, 1);
            let length = if outcome.cancelled { outcome.output.len() } else { answer.len() };
            prop_assert_eq!(&outcome.output[..], &answer[..length]);
        }
    }
}

const HYBRID: Memory = Memory::Hybrid { pages: 200, snapshots: 16 };

#[test]
fn a_shared_system_prompt_hits_and_a_hybrid_resumes_only_from_a_snapshot() {
    for (memory, expected) in [(Memory::Paged { pages: 200 }, [0, 192, 192]), (HYBRID, [0, 128, 192])] {
        let mut simulation = Simulation::new(memory, 4, 64);
        assert_eq!([0, 1, 2].map(|family| simulation.cached_tokens(&prompt(200, family, 60))), expected);
    }
}

#[test]
fn a_short_shared_prefix_hits_on_a_hybrid() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    assert_eq!([0, 1].map(|family| simulation.cached_tokens(&prompt(17, family, 3))), [0, 16]);
}

#[test]
fn the_next_turn_hits_though_the_template_drops_the_end_of_the_last_prompt() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    simulation.cached_tokens(&prompt(110, 0, 4));
    assert_eq!(simulation.cached_tokens(&prompt(110, 1, 50)), 96);
}

#[test]
fn a_long_prompt_stalls_neither_a_running_stream_nor_a_short_prompt_behind_it() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    let stream = simulation.submit(&[1], 100, |_| ());
    simulation.step();
    simulation.submit(&prompt(0, 0, 2000), 1, |_| ());
    let short = simulation.submit(&prompt(0, 1, 10), 1, |_| ());
    let (step, kind) = simulation.step().unwrap();
    assert_eq!(step.tokens().len(), 64);
    assert_eq!(kind, StepKind::Mixed);
    assert_eq!([stream, short].map(|id| simulation.outcomes[&id].output.len()), [2, 1]);
}

#[test]
fn the_least_favoured_is_preempted_when_pages_run_out() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 4 }, 2, 64);
    let unfavoured = simulation.submit(&[1], 60, |sequence| sequence.priority = 1);
    let favoured = simulation.submit(&[2], 60, |_| ());
    (0..60).for_each(|_| drop(simulation.step()));
    assert_eq!([unfavoured, favoured].map(|id| simulation.outcomes[&id].output.len()), [32, 60]);
    assert_eq!(simulation.scheduler.take_preemptions(), 1);
}

#[test]
fn cancelling_frees_everything_without_another_step() {
    let mut simulation = Simulation::new(HYBRID, 2, 64);
    let ids = [1, 500, 1].map(|len| simulation.submit(&prompt(0, 0, len), 9, |_| ()));
    simulation.step();
    ids.into_iter().for_each(|id| simulation.scheduler.cancel(id));
    let scheduler = &simulation.scheduler;
    assert_eq!(scheduler.waiting(), 0);
    assert_eq!(scheduler.page_usage(), 0.0);
    assert_eq!(scheduler.slot_usage(), 0.0);
}
