//! What a step is compared with. The log, the record, the page and every cause use this one baseline.
//!
//! The [`CostModel`] gives a shape's time. A reference step of that shape gives how the time divides
//! among the parts of the critical path.

use std::collections::HashMap;
use std::sync::Arc;

use crate::explain::cost_model::{CellKey, CostModel, Expected, cell_key};
use crate::measure::{StepKind, StepShape};
use crate::steps::record::StepRecord;
use crate::units::Nanos;

#[derive(Debug)]
struct Reference {
    step: Arc<StepRecord>,
    /// Whether a rank lagged in it, which distorts its critical path.
    has_lag: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Baseline {
    model: CostModel,
    /// For each of the model's cells, the step whose time has been nearest to the expected one.
    references: HashMap<CellKey, Reference>,
    /// The cell that each kind of step was last in, which stands in for one with no reference.
    latest_cells: [Option<CellKey>; StepKind::ALL.len()],
}

impl Baseline {
    pub fn model(&self) -> &CostModel {
        &self.model
    }

    /// `None` for a shape too unlike any that has run.
    pub fn expected(&self, shape: &StepShape) -> Option<Expected> {
        self.model.expected(shape)
    }

    /// The longest time that may be put down to the work in a shape. It limits only shapes that have no expected time,
    /// and it is zero for an engine's first step, which may compile kernels or touch its weights for the first time.
    pub fn plausible_time(&self, shape: &StepShape) -> Nanos {
        if self.expected(shape).is_some() { Nanos::INFINITY } else { self.model.upper_bound(shape).unwrap_or_default() }
    }

    /// A step of this kind and shape as it should be: a reference step, scaled to the expected time.
    pub fn typical_step(&self, kind: StepKind, shape: &StepShape) -> Option<StepRecord> {
        let expected = self.expected(shape)?;
        let latest_of_kind = || self.references.get(&self.latest_cells[kind as usize]?);
        let reference = self.references.get(&cell_key(shape)).or_else(latest_of_kind)?;
        Some(reference.step.scaled_to(expected.time.0.round() as u64))
    }

    /// Takes in a step that nothing is known to have held up, but for a rank that lagged by `lag`.
    pub fn learn(&mut self, step: &Arc<StepRecord>, lag: Nanos) {
        let without_lag = Nanos::from(step.wall_ns) - lag;
        self.model.learn(&step.shape, without_lag.0);
        let key = cell_key(&step.shape);
        let is_normal = self.expected(&step.shape).is_some_and(|expected| without_lag <= expected.limit);
        if !is_normal || !self.model.has_cell(&key) {
            return;
        }
        let candidate = Reference { step: Arc::clone(step), has_lag: lag > Nanos::ZERO };
        let is_better = self.references.get(&key).is_none_or(|current| self.fault(&candidate) <= self.fault(current));
        if is_better {
            self.references.insert(key, candidate);
        }
        self.latest_cells[step.kind as usize] = Some(key);
    }

    /// How poor a reference is. Lower is better: no lag first, and then |ln(its time / the expected time)|.
    fn fault(&self, reference: &Reference) -> (bool, f64) {
        let (expected_ns, _) = self.model.estimate(&reference.step.shape);
        (reference.has_lag, (reference.step.wall_ns.max(1) as f64 / expected_ns).ln().abs())
    }
}
