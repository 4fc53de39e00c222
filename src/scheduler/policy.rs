//! The contract of a scheduling policy, the default one, and one that stands in for other engines'.

use std::fmt::Debug;

use stepwatch_timing::{Nanos, StepShape};

use super::plan::{Plan, StepBuilder, View};
use super::sequence::Sequence;

/// A prefill chunk is not cut below this many tokens to make room for others.
pub(super) const MIN_CHUNK: usize = 16;

/// Decides what each step does. It changes nothing in the scheduler and reads no clock.
pub(crate) trait Policy: Debug {
    fn plan(&mut self, view: View) -> Plan;

    /// If requests that arrive together are to be refused, this is how long until there may be room.
    fn shed(&self, _view: View, _arrivals: &[Sequence]) -> Option<Nanos> {
        None
    }

    /// Learns how long a step took.
    fn observe(&mut self, _shape: &StepShape, _wall: Nanos) {}
}

/// Chunked prefill within a fixed token budget, in order of priority and arrival.
#[derive(Debug)]
pub(crate) struct PriorityPolicy;

impl Policy for PriorityPolicy {
    fn plan(&mut self, view: View) -> Plan {
        let mut step = StepBuilder::new(view, Nanos::INFINITY);
        step.decode_all();

        // Each prefill in line takes at most half of what is left, so that a long one cannot shut out the next.
        let mut served = 0;
        while step.tokens_left() > 0 {
            if served < step.prefills.len() {
                step.prefill(served, MIN_CHUNK.max(step.tokens_left() / 2));
                served += 1;
            } else if !step.next_waiting().is_some_and(|next| step.admit(next)) {
                break;
            }
        }

        // What nobody took goes to the first that can use it.
        (0..served).for_each(|index| step.prefill(index, usize::MAX));
        step.finish(None)
    }
}

/// Each prompt in line takes all that it can, as in vLLM and SGLang. It serves to simulate those.
#[derive(Debug)]
pub(super) struct FirstComePolicy {
    pub max_chunk: usize,
    /// If set, prompts have steps of their own, of up to this many tokens.
    pub prefill_step_tokens: Option<usize>,
}

impl Policy for FirstComePolicy {
    fn plan(&mut self, view: View) -> Plan {
        let mut step = StepBuilder::new(view, Nanos::INFINITY);
        let budget = step.tokens_left().min(self.prefill_step_tokens.unwrap_or(usize::MAX));
        let mut served = 0;
        while step.shape().prompt_tokens < budget {
            if served < step.prefills.len() {
                step.prefill(served, self.max_chunk.min(budget - step.shape().prompt_tokens));
                served += 1;
            } else if !step.next_waiting().is_some_and(|next| step.admit(next)) {
                break;
            }
        }
        if self.prefill_step_tokens.is_none() || served == 0 {
            step.decode_all();
        }
        step.finish(None)
    }
}
