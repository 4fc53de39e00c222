//! One simulated engine: a scheduler, its policy and its memory.

use std::collections::VecDeque;

use stepwatch_timing::{Nanos, StepShape};

use super::scenario::{Lengths, Request, Scheduling, Setup};
use crate::backend::{Memory, PAGE_TOKENS, Sampled};
use crate::scheduler::core::Scheduler;
use crate::scheduler::policy::{FirstComePolicy, Policy, PriorityPolicy};
use crate::scheduler::pool::Limits;
use crate::scheduler::slo::SloPolicy;

/// A pool is cut to this many times what a full batch can hold. The rest would only cost the simulation memory.
const MAX_POOL_BATCHES: usize = 4;

pub(super) struct LaunchedStep {
    pub shape: StepShape,
    pub wall: Nanos,
    pub results: Vec<Sampled>,
}

pub(super) struct VirtualEngine {
    pub setup: Setup,
    pub scheduler: Scheduler,
    pub policy: Box<dyn Policy>,
    /// The requests that came during the running step.
    pub mailbox: Vec<usize>,
    /// The steps that are scheduled and not yet applied, oldest first.
    pub launched: VecDeque<LaunchedStep>,
    pub open_choices: usize,
    /// Whether a step of its own is on the agenda.
    pub is_busy: bool,
}

impl VirtualEngine {
    pub fn new(mut setup: Setup, requests: &[&Request]) -> Self {
        let policy: Box<dyn Policy> = match setup.scheduling {
            Scheduling::Priority => Box::new(PriorityPolicy),
            Scheduling::HoldSlos { tightest_ttft, sheds } => Box::new(SloPolicy::new(tightest_ttft, sheds)),
            Scheduling::FirstCome { max_chunk } => Box::new(FirstComePolicy { max_chunk, prefill_step_tokens: None }),
            Scheduling::PrefillFirst { tokens } => {
                // The scheduler sets a token aside for every decode, even in a step that has none.
                setup.step_tokens = tokens + setup.max_batch;
                Box::new(FirstComePolicy { max_chunk: tokens, prefill_step_tokens: Some(tokens) })
            }
        };
        setup.max_batch = setup.max_batch.min(setup.step_tokens);
        let Setup { max_batch, step_tokens, prefix_cache, .. } = setup;
        let memory = memory(&setup, requests);
        let limits = Limits {
            max_batch,
            step_tokens,
            vocab_size: max_batch,
            memory,
            prefix_cache,
            drafters: 0,
            draft_depth: None,
        };
        Self {
            setup,
            scheduler: Scheduler::new(limits),
            policy,
            mailbox: Vec::new(),
            launched: VecDeque::new(),
            open_choices: 0,
            is_busy: false,
        }
    }

    pub fn has_room_for(&self, request: &Request) -> bool {
        let Setup { max_batch, max_queue, kv_tokens, .. } = self.setup;
        self.open_choices + request.choices.len() <= max_batch.saturating_add(max_queue)
            && request.choices.iter().all(|lengths| pages_for(lengths) <= kv_tokens / PAGE_TOKENS)
    }
}

fn pages_for(lengths: &Lengths) -> usize {
    (lengths.prompt + lengths.output).div_ceil(PAGE_TOKENS)
}

/// Keeping pages takes much of a simulation's time, so there are none where they could make no difference.
fn memory(setup: &Setup, requests: &[&Request]) -> Memory {
    let mut sizes: Vec<usize> = requests.iter().flat_map(|request| &request.choices).map(pages_for).collect();
    sizes.sort_unstable();
    let full_batch: usize = sizes.iter().rev().take(setup.max_batch).map(|pages| pages + 1).sum();
    let pages = setup.kv_tokens / PAGE_TOKENS;
    let preempts = pages < full_batch || matches!(setup.scheduling, Scheduling::HoldSlos { .. });
    if preempts || requests.iter().any(|request| request.shares_prompt) {
        Memory::Paged { pages: pages.min(MAX_POOL_BATCHES * full_batch) }
    } else {
        Memory::Unpaged
    }
}
