//! The conformance suite, against backends that are sound and backends that are broken on purpose.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use stepwatch::Phase;
use stepwatch::backend::{
    Backend, BackendError, BackendInfo, Memory, PAGE_TOKENS, Probe, RankSetup, Row, Sampled, Step,
};
use stepwatch::conformance::{self, Failure};

const VOCAB: u32 = 1000;
/// Far more than the suite asks for.
const LARGE_POOL: Memory = Memory::Paged { pages: 4096 };
const WORK: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    /// It keeps the context in the slot, though it says that it has pages.
    IgnoresPages,
    /// Its answer depends on how many tokens the slot has sampled, as with a generator for each slot.
    CountsSamplesInTheSlot,
    WorksBeforeItsFirstPhase,
    PrefillsBeforeItsFirstPhase,
    MarksOnlyEveryFourthStepWhole,
    CountsOneStepTwice,
    ReportsMicroseconds,
    CountsItsTimeTwice,
}

/// Its next token is a hash of the context. Its pool has a fixed size, whatever `kv_tokens` says.
struct Hashing {
    memory: Memory,
    flaw: Option<Flaw>,
    /// By page or slot, and by place in it.
    tokens: HashMap<(u32, usize), u32>,
    /// By slot: the position that it expects next, and how many tokens it has sampled.
    slots: HashMap<u32, (usize, u32)>,
}

impl Hashing {
    fn next_token(&mut self, step: &Step, row: &Row) -> u32 {
        let in_slot = self.memory == Memory::Unpaged || self.flaw == Some(Flaw::IgnoresPages);
        let address = |position: usize| match in_slot {
            true => (row.slot, position),
            false => (step.pages(row)[position / PAGE_TOKENS], position % PAGE_TOKENS),
        };
        let end = row.position + row.tokens.len();
        self.tokens.extend((row.position..end).map(address).zip(step.tokens()[row.tokens.clone()].iter().copied()));

        let continued = self.slots.get(&row.slot).filter(|&&(expected, _)| expected == row.position);
        let samples = continued.map_or(0, |&(_, samples)| samples);
        self.slots.insert(row.slot, (end, samples + u32::from(row.sample.is_some())));
        let seed = if self.flaw == Some(Flaw::CountsSamplesInTheSlot) { samples } else { 0 };

        let context = (0..end).map(|position| self.tokens.get(&address(position)).copied().unwrap_or(0));
        context.fold(seed, |hash, token| (hash ^ token).wrapping_mul(2_654_435_761).rotate_left(13)) % VOCAB
    }

    fn work(&self, step: &Step, probe: &mut Probe) {
        let flaw = match self.flaw {
            Some(Flaw::PrefillsBeforeItsFirstPhase) if step.tokens().len() > step.rows().len() => {
                Some(Flaw::WorksBeforeItsFirstPhase)
            }
            Some(Flaw::MarksOnlyEveryFourthStepWhole) if !step.number().is_multiple_of(4) => {
                Some(Flaw::WorksBeforeItsFirstPhase)
            }
            Some(Flaw::CountsOneStepTwice) if step.number() == 5 => Some(Flaw::CountsItsTimeTwice),
            flaw => flaw,
        };
        let timed_sleep = || {
            let started = Instant::now();
            std::thread::sleep(WORK);
            started.elapsed().as_nanos() as u64
        };
        match flaw {
            Some(Flaw::WorksBeforeItsFirstPhase) => {
                std::thread::sleep(WORK);
                probe.enter(Phase::Mlp);
                probe.timeline().close();
            }
            Some(Flaw::ReportsMicroseconds) => probe.timeline().add(Phase::Mlp, timed_sleep() / 1000),
            Some(Flaw::CountsItsTimeTwice) => {
                probe.enter(Phase::Mlp);
                probe.timeline().add(Phase::FullAttn, timed_sleep());
            }
            _ => probe.enter(Phase::Mlp),
        }
    }
}

impl Backend for Hashing {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(VOCAB as usize, 64);
        info.memory = self.memory;
        info
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        self.work(step, probe);
        let tokens = step.rows().iter().map(|row| (row, self.next_token(step, row)));
        Ok(tokens.filter(|(row, _)| row.sample.is_some()).map(|(_, token)| Sampled::new(token)).collect())
    }
}

fn check(memory: Memory, flaw: Option<Flaw>) -> Result<(), Failure> {
    let build = move |_: &RankSetup| Ok(Hashing { memory, flaw, tokens: HashMap::new(), slots: HashMap::new() });
    conformance::check(build, 0.0)
}

#[test]
fn a_sound_backend_passes_whatever_its_memory_rules_out() {
    let hybrids = [0, 1].map(|snapshots| Memory::Hybrid { pages: 64, snapshots });
    for memory in [Memory::Unpaged, Memory::Paged { pages: 4 }, LARGE_POOL].into_iter().chain(hybrids) {
        check(memory, None).unwrap_or_else(|failure| panic!("{memory:?}: {failure}"));
    }
}

#[test]
fn a_cache_that_does_not_work_is_caught() {
    assert_eq!(check(LARGE_POOL, Some(Flaw::IgnoresPages)).unwrap_err().check, "cached equals computed");
}

#[test]
fn state_that_a_preemption_loses_is_caught_however_large_the_pool() {
    let failure = check(LARGE_POOL, Some(Flaw::CountsSamplesInTheSlot)).unwrap_err();
    assert_eq!(failure.check, "preempted equals undisturbed");
    assert!(failure.cause.contains("is token"), "{failure}");
}

#[test]
fn phases_that_disagree_with_the_clock_are_caught() {
    for flaw in [
        Flaw::WorksBeforeItsFirstPhase,
        Flaw::PrefillsBeforeItsFirstPhase,
        Flaw::MarksOnlyEveryFourthStepWhole,
        Flaw::CountsOneStepTwice,
        Flaw::ReportsMicroseconds,
        Flaw::CountsItsTimeTwice,
    ] {
        let failure = check(Memory::Unpaged, Some(flaw)).expect_err(&format!("{flaw:?}"));
        assert_eq!(failure.check, "phases add up", "{flaw:?}: {failure}");
    }
}
