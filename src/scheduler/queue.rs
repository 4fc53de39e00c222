//! The requests that wait, by priority, with ageing.

use std::collections::{BTreeMap, BTreeSet};

use super::sequence::{Order, RequestId, Sequence};

/// How often the oldest request may be passed over. Counting admissions, not time, means the same
/// on a fast device as on a slow one, and leaves favoured requests most of an overloaded engine.
pub(super) const MAX_PASSES: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Queue {
    by_age: BTreeMap<RequestId, Sequence>,
    by_priority: BTreeSet<Order>,
    passes: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.by_age.len()
    }

    pub fn push(&mut self, sequence: Sequence) {
        self.by_priority.insert(sequence.order());
        self.by_age.insert(sequence.id, sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.by_age.remove(&id)?;
        self.by_priority.remove(&sequence.order());
        Some(sequence)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.by_age.get(&id)
    }

    /// The caller must leave the sequence's [`order`](Sequence::order) as it is.
    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.by_age.get_mut(&id)
    }

    pub fn oldest(&self) -> Option<&Sequence> {
        self.by_age.values().next()
    }

    /// The one to admit next.
    pub fn peek(&self) -> Option<&Sequence> {
        self.by_age.get(&self.by_priority.first()?.id)
    }

    pub fn pop(&mut self) -> Option<Sequence> {
        let next = self.remove(self.peek()?.id)?;
        match self.by_age.keys().next().copied().filter(|&oldest| oldest < next.id) {
            None => self.passes = 0,
            Some(oldest) => {
                self.passes += 1;
                if self.passes >= MAX_PASSES {
                    self.promote(oldest);
                }
            }
        }
        Some(next)
    }

    /// The promotion lasts, so that later arrivals cannot preempt the request either.
    fn promote(&mut self, id: RequestId) {
        if let Some(mut sequence) = self.remove(id) {
            sequence.priority = i64::MIN;
            self.push(sequence);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Sampling;

    fn queue(priorities: impl IntoIterator<Item = i64>) -> Queue {
        let mut queue = Queue::default();
        for (priority, id) in priorities.into_iter().zip(0..) {
            let mut sequence = Sequence::new(id, vec![0], 2, Sampling::default());
            sequence.priority = priority;
            queue.push(sequence);
        }
        queue
    }

    fn drain(mut queue: Queue) -> Vec<RequestId> {
        std::iter::from_fn(|| queue.pop()).map(|sequence| sequence.id).collect()
    }

    #[test]
    fn lower_priorities_go_first_and_equals_in_order_of_arrival() {
        assert_eq!(drain(queue([5, 0, -3, 0, i64::MAX, i64::MIN])), [5, 2, 1, 3, 0, 4]);
    }

    #[test]
    fn the_oldest_request_is_passed_over_a_bounded_number_of_times() {
        let order = drain(queue([9, 9].into_iter().chain([i64::MIN; 100])));
        let place = |id| order.iter().position(|&admitted| admitted == id).unwrap();
        assert_eq!(place(0), MAX_PASSES);
        assert_eq!(place(1), 2 * MAX_PASSES + 1);
    }
}
