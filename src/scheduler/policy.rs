//! The contract of a scheduling policy, and the default one.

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
        for (index, _) in view.running.iter().enumerate().filter(|(_, running)| running.is_decoding()) {
            step.decode(index);
        }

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
