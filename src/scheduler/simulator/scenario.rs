//! What a simulation is given, and what it tells.

use stepwatch_timing::{Nanos, StepShape};

use crate::scheduler::slo_state::SloTargets;

/// How an engine plans its steps.
#[derive(Clone, Copy, Debug)]
pub enum Scheduling {
    /// Our default policy.
    Priority,
    /// Our policy that holds SLOs.
    HoldSlos { tightest_ttft: Nanos, sheds: bool },
    /// Prompts share steps with the decodes, and each takes up to `max_chunk` of what those before it leave.
    FirstCome { max_chunk: usize },
    /// Prompts have steps of their own, of up to `tokens`, and decodes wait for them.
    PrefillFirst { tokens: usize },
}

/// How an engine's steps overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// Each step is planned as the one before begins.
    PlansAhead,
    /// A step's tokens are taken only once the next step has run.
    DeliversLate,
}

/// One engine's settings.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub max_batch: usize,
    pub step_tokens: usize,
    pub kv_tokens: usize,
    /// How many sequences may be open beyond `max_batch`.
    pub max_queue: usize,
    /// Whether a preempted sequence can find its own pages again. No request finds another's.
    pub prefix_cache: bool,
    pub scheduling: Scheduling,
    pub overlap: Overlap,
}

/// A choice's lengths in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub prompt: usize,
    /// How much of the prompt needs no prefill. It takes memory all the same.
    pub cached: usize,
    pub output: usize,
}

/// Choices that are submitted together.
#[derive(Clone, Debug)]
pub struct Request {
    /// The index of the engine that it goes to.
    pub engine: usize,
    /// It counts from the start, or from the end of the request that this one `follows`.
    pub arrives: Nanos,
    /// The index of an earlier request, whose client waits for that answer before it sends this.
    pub follows: Option<usize>,
    /// From its arrival until it reaches the scheduler.
    pub intake: Nanos,
    /// From its arrival until its client leaves, which may be never.
    pub timeout: Nanos,
    pub choices: Vec<Lengths>,
    /// Whether its choices have the same prompt.
    pub shares_prompt: bool,
    pub targets: SloTargets,
}

/// What happens to a request. It is `Completed`, `Refused` or `Cancelled` once, at its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Arrived,
    Admitted {
        choice: usize,
        cached_tokens: usize,
    },
    Token {
        choice: usize,
    },
    Completed,
    /// It has a time to wait if it was shed, and none if the queue or the pool is too small.
    Refused {
        retry_after: Option<Nanos>,
    },
    Cancelled,
}

/// The devices under the engines, and whoever wants to know how the requests fare.
pub trait Observer {
    /// How long `engine` takes over its step of this `number`.
    fn step_time(&mut self, engine: usize, number: u64, shape: &StepShape) -> Nanos;

    fn note(&mut self, request: usize, at: Nanos, event: Event);
}
