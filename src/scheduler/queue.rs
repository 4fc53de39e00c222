//! The requests that wait, in each order that a policy may ask for.

use std::collections::{BTreeMap, BTreeSet, btree_map, btree_set};

use stepwatch_timing::Nanos;

use super::sequence::{Order, RequestId, Sequence};

#[derive(Debug, Default)]
pub(super) struct Queue {
    by_age: BTreeMap<RequestId, Sequence>,
    by_order: BTreeSet<Order>,
    /// Only those whose first token has a deadline and is still to come.
    by_deadline: BTreeSet<(u64, RequestId)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.by_age.len()
    }

    pub fn push(&mut self, sequence: Sequence) {
        self.by_order.insert(sequence.order());
        self.by_deadline.extend(sequence.pending_deadline().map(|deadline| (deadline.whole(), sequence.id)));
        self.by_age.insert(sequence.id, sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.by_age.remove(&id)?;
        self.by_order.remove(&sequence.order());
        self.by_deadline.remove(&(sequence.slo.deadline().whole(), id));
        Some(sequence)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.by_age.get(&id)
    }

    pub fn by_age(&self) -> btree_map::Values<'_, RequestId, Sequence> {
        self.by_age.values()
    }

    pub fn by_order(&self) -> btree_set::Iter<'_, Order> {
        self.by_order.iter()
    }

    /// Those whose first token is due from `time` on, earliest first.
    pub fn due_from(&self, time: Nanos) -> impl Iterator<Item = &Sequence> {
        self.by_deadline.range((time.whole(), 0)..).map(|(_, id)| &self.by_age[id])
    }
}
