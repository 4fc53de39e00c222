//! A wrapper around the backend under test.
//!
//! It times each step on a clock of its own, and offers the engine no more pages than were asked
//! for, so that a backend with a pool of a fixed size is preempted like any other. It also
//! spreads the engine's pages and snapshots over both halves of the backend's pools, where an offset
//! that overflows would make two of them share their memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::phases::StepTimes;
use crate::backend::{
    Backend, BackendError, BackendFactory, BackendInfo, Mark, Memory, PAGE_TOKENS, Probe, RankGroup, RankSetup,
    Sampled, Step,
};
use crate::sync::lock;

/// Every rank's steps, in the order that they ended.
pub type TimesLog = Arc<Mutex<Vec<StepTimes>>>;

/// Wraps a factory, or one of its groups.
pub struct Harness<T> {
    pub inner: T,
    pub log: TimesLog,
}

impl<F: BackendFactory> BackendFactory for Harness<F> {
    fn ranks(&self) -> usize {
        self.inner.ranks()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(Harness { inner: self.inner.group()?, log: Arc::clone(&self.log) }))
    }
}

impl RankGroup for Harness<Arc<dyn RankGroup>> {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        let backend = self.inner.build(setup)?;
        Ok(Box::new(HarnessedRank {
            memory: backend.info().memory,
            backend,
            setup: setup.clone(),
            launches: VecDeque::new(),
            log: Arc::clone(&self.log),
        }))
    }

    fn abort(&self) {
        self.inner.abort();
    }

    fn mark(&self, rank: usize) -> Option<Mark> {
        self.inner.mark(rank)
    }
}

struct HarnessedRank {
    backend: Box<dyn Backend>,
    /// What the backend really holds.
    memory: Memory,
    setup: RankSetup,
    /// When each step that has not been run yet was launched.
    launches: VecDeque<Instant>,
    log: TimesLog,
}

impl HarnessedRank {
    fn spread(&self, step: &Step) -> Step {
        let mut step = step.clone();
        for page in &mut step.pages {
            *page = alternate_halves(*page, self.memory.pages().unwrap_or(0));
        }
        let first_snapshot = self.setup.max_batch as u32;
        for row in &mut step.rows {
            let saved = row.saves.iter_mut().map(|save| &mut save.slot);
            for slot in saved.chain(&mut row.resume_from).filter(|slot| **slot >= first_snapshot) {
                *slot = first_snapshot + alternate_halves(*slot - first_snapshot, self.memory.snapshots().unwrap_or(0));
            }
        }
        step
    }
}

/// A permutation of `0..count` that puts even numbers in the first half, and each odd one half the count after its neighbour.
fn alternate_halves(index: u32, count: usize) -> u32 {
    index / 2 + index % 2 * count.div_ceil(2) as u32
}

impl Backend for HarnessedRank {
    fn info(&self) -> BackendInfo {
        let mut info = self.backend.info();
        if let Memory::Paged { pages } | Memory::Hybrid { pages, .. } = &mut info.memory
            && let Some(tokens) = self.setup.kv_tokens
        {
            *pages = tokens.div_ceil(PAGE_TOKENS).min(*pages);
        }
        info
    }

    fn launch(&mut self, step: &Step) -> Result<(), BackendError> {
        self.launches.push_back(Instant::now());
        self.backend.launch(&self.spread(step))
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let launched = self.launches.pop_front().expect("a step is launched before it is run");
        let step = self.spread(step);
        let started = Instant::now();
        let results = self.backend.run(&step, probe)?;
        probe.timeline().close();
        let ended = Instant::now();
        let times = StepTimes {
            rank: self.setup.rank,
            is_prefill: step.tokens().len() > step.rows().len(),
            spans: probe.timeline().spans().to_vec(),
            in_run: ended - started,
            since_launch: ended - launched,
        };
        lock(&self.log).push(times);
        Ok(results)
    }
}
