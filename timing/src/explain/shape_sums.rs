//! The sums of all steps by shape, as the record keeps them.
//!
//! The baseline knows only the shapes that have settled, and only their normal steps. What an engine can get through
//! depends on every step, and most steps that prefill have a shape that is too rare to settle.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::events::stall::StallKind;
use crate::explain::attributor::Attribution;
use crate::explain::cost_model::{CellKey, Work, cell_key};
use crate::explain::culprit::Culprit;
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// The sums over steps of like shapes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ShapeSums {
    pub steps: u64,
    #[serde(skip_serializing_if = "is_zero")]
    decode_rows: u64,
    #[serde(skip_serializing_if = "is_zero")]
    prompt_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    decode_context: u64,
    #[serde(skip_serializing_if = "is_zero")]
    prompt_context: u64,
    /// Their wall time, less stalls and the lag of slow ranks.
    pub ns: u64,
    /// The part of `ns` that was lost to contention, to waits for masks or replicas, or beyond the baseline.
    #[serde(skip_serializing_if = "is_zero")]
    pub slowed_ns: u64,
}

fn is_zero(sum: &u64) -> bool {
    *sum == 0
}

impl ShapeSums {
    /// `None` for a step whose time says nothing of its shape, such as an engine's first.
    pub fn of(step: &StepRecord, attribution: &Attribution) -> Option<Self> {
        let is_stall = |culprit| match culprit {
            Culprit::Stalled(kind, _) => !kind.is_sampled() && kind != StallKind::Grammar,
            _ => culprit.rank().is_some(),
        };
        let stalled = attribution.losses.of(is_stall) + attribution.frozen;
        // To be slower than another run or another replica is this engine's own speed.
        let lost = attribution.losses.of(|culprit| !matches!(culprit, Culprit::Regression | Culprit::SlowReplica));
        (attribution.unexplained == Nanos::ZERO).then_some(Self {
            steps: 1,
            decode_rows: step.shape.decode_rows as u64,
            prompt_tokens: step.shape.prompt_tokens as u64,
            decode_context: step.shape.decode_context,
            prompt_context: step.shape.prompt_context,
            ns: step.wall_ns.saturating_sub(stalled.whole()),
            slowed_ns: (lost - stalled).whole(),
        })
    }

    /// The mean over the steps of all `sums`, unless any of them prefilled.
    pub fn mean_decode_context(sums: &[Self]) -> Option<f64> {
        let mut total = Self::default();
        sums.iter().for_each(|sums| total.add(sums));
        (total.steps > 0 && total.prompt_tokens == 0).then(|| total.decode_context as f64 / total.steps as f64)
    }

    pub(super) fn mean_work(&self) -> Work {
        let sums = [self.decode_rows, self.prompt_tokens, self.decode_context, self.prompt_context];
        Work(sums.map(|sum| sum as f64 / self.steps as f64))
    }

    fn add(&mut self, other: &Self) {
        let pairs = [
            (&mut self.steps, other.steps),
            (&mut self.decode_rows, other.decode_rows),
            (&mut self.prompt_tokens, other.prompt_tokens),
            (&mut self.decode_context, other.decode_context),
            (&mut self.prompt_context, other.prompt_context),
            (&mut self.ns, other.ns),
            (&mut self.slowed_ns, other.slowed_ns),
        ];
        for (sum, more) in pairs {
            *sum = sum.saturating_add(more);
        }
    }
}

/// Sums for each of at most `MAX` cells of shapes. It serialises as a list.
#[derive(Clone, Debug, Default)]
pub(crate) struct SumsByShape<const MAX: usize>(BTreeMap<CellKey, ShapeSums>);

impl<const MAX: usize> SumsByShape<MAX> {
    pub fn add(&mut self, sums: &ShapeSums) {
        if sums.steps == 0 {
            return;
        }
        let key = cell_key(&sums.mean_work().rounded());
        if self.0.len() < MAX || self.0.contains_key(&key) {
            self.0.entry(key).or_default().add(sums);
        }
    }

    pub fn to_vec(&self) -> Vec<ShapeSums> {
        self.0.values().copied().collect()
    }
}

impl<const MAX: usize> Serialize for SumsByShape<MAX> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.values())
    }
}

#[cfg(test)]
impl ShapeSums {
    pub(super) fn of_steps(steps: u64, shape: &crate::measure::StepShape, ns: f64) -> Self {
        Self {
            steps,
            decode_rows: steps * shape.decode_rows as u64,
            prompt_tokens: steps * shape.prompt_tokens as u64,
            decode_context: steps * shape.decode_context,
            prompt_context: steps * shape.prompt_context,
            ns: steps * ns as u64,
            slowed_ns: 0,
        }
    }
}
