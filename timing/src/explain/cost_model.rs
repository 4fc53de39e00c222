//! What a step of a given shape normally takes, learnt from the steps as they run.
//!
//! Similar shapes share a cell, which follows their time. A linear fit through the cells, each with
//! one vote however often it runs, gives the slope inside a cell and the time of a shape that has none:
//!
//! - `fit(shape) = c₀ + c₁ decode_rows + c₂ prompt_tokens + c₃ decode_context + c₄ prompt_context`, with no c below 0.
//! - `time(shape) = cell.time × fit(shape) / fit(cell.shape)`, or `fit(shape)` where there is no cell.

use std::collections::BTreeMap;

use crate::explain::least_squares::LeastSquares;
use crate::measure::StepShape;
use crate::units::Nanos;

const FEATURES: usize = 5;
const MAX_CELLS: usize = 4096;

/// A cell's first steps may be warming caches up, so it takes the quickest of this many.
const SETTLING_STEPS: u32 = 4;

/// A step is slow beyond this many times its settled cell's time, or this many times a rougher estimate.
const SETTLED_TOLERANCE: f64 = 1.3;
const ROUGH_TOLERANCE: f64 = 1.75;
/// The fit is trusted up to this many times the largest of each feature that it has seen.
const REACH: f64 = 2.0;

/// Contexts below these cost too little to tell shapes apart.
const DECODE_CONTEXT_GRAIN: u64 = 256;
const PROMPT_CONTEXT_GRAIN: u64 = 4096;

type Features = [f64; FEATURES];
pub(crate) type CellKey = [u32; FEATURES - 1];

/// Context within its grain counts as none, or a fit that has seen only short ones would put all the time down to it.
fn features(shape: &StepShape) -> Features {
    let StepShape { decode_rows, prompt_tokens, .. } = *shape;
    let decode_context = shape.decode_context.saturating_sub(DECODE_CONTEXT_GRAIN);
    let prompt_context = shape.prompt_context.saturating_sub(PROMPT_CONTEXT_GRAIN);
    [1.0, decode_rows as f64, prompt_tokens as f64, decode_context as f64, prompt_context as f64]
}

/// Half octaves of rows and prompt tokens, and octaves of context.
pub(crate) fn cell_key(shape: &StepShape) -> CellKey {
    let octave = |value: u64| value.checked_ilog2().map_or(0, |log| log + 1);
    [
        octave((shape.decode_rows as u64).saturating_pow(2)),
        octave((shape.prompt_tokens as u64).saturating_pow(2)),
        octave(shape.decode_context / DECODE_CONTEXT_GRAIN),
        octave(shape.prompt_context / PROMPT_CONTEXT_GRAIN),
    ]
}

/// What a step of some shape should take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Expected {
    pub time: Nanos,
    /// A step is slow only beyond this.
    pub limit: Nanos,
}

#[derive(Debug)]
struct Cell {
    /// The shape that `ns` is the time of.
    features: Features,
    ns: f64,
    steps: u32,
    /// The ratio of its latest step's time to the expected one, if that step was much too quick.
    unconfirmed_speedup: Option<f64>,
}

/// How quickly a settled cell follows its steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Adaptation {
    /// It follows about this many of the latest.
    pub steps: f64,
    /// Steps that stay slow become the expected ones over about this many nanoseconds.
    pub slowdown_ns: f64,
    /// Whether it waits for a second step before it believes one that was much too quick. An engine that overlaps its
    /// steps reports one of no length after every pause.
    pub confirms_speedups: bool,
}

/// A baseline adapts slowly, so that an incident is not taken for normal while it lasts.
impl Default for Adaptation {
    fn default() -> Self {
        Self { steps: 32.0, slowdown_ns: 600e9, confirms_speedups: true }
    }
}

impl Adaptation {
    /// Whether a step whose time is `ratio` times the expected one needs a second like it.
    fn doubts(self, ratio: f64) -> bool {
        self.confirms_speedups && ratio < 1.0 / SETTLED_TOLERANCE
    }
}

#[derive(Debug, Default)]
pub(crate) struct CostModel {
    adaptation: Adaptation,
    cells: BTreeMap<CellKey, Cell>,
    coefficients: Features,
    largest: Features,
    steps_until_refit: usize,
}

impl CostModel {
    pub fn new(adaptation: Adaptation) -> Self {
        Self { adaptation, ..Self::default() }
    }

    /// The best guess for any shape, and whether steps like it have settled on that time.
    pub fn estimate(&self, shape: &StepShape) -> (f64, bool) {
        let features = features(shape);
        match self.cells.get(&cell_key(shape)) {
            // One slow step must not rule its shape out for good.
            Some(cell) if cell.steps == 1 => {
                (self.fit(&features) * (cell.ns / self.fit(&cell.features)).min(1.0), false)
            }
            Some(cell) => (cell.ns * self.scale(cell, &features), cell.steps >= SETTLING_STEPS),
            None => (self.fit(&features), false),
        }
    }

    /// What one more prompt token costs, and what each token that it attends to adds.
    pub fn prompt_rates(&self) -> (f64, f64) {
        let [_, _, token_ns, _, context_ns] = self.coefficients;
        (token_ns, context_ns)
    }

    /// The least that a decode step takes, once one shape of them has settled: that shape's time, or a lone row's if less.
    pub fn min_decode_ns(&self) -> Option<f64> {
        let is_settled_decode =
            |([_, prompt_tokens, ..], cell): &(&CellKey, &Cell)| *prompt_tokens == 0 && cell.steps >= SETTLING_STEPS;
        let (_, lightest) = self.cells.iter().find(is_settled_decode)?;
        let (lone_ns, _) = self.estimate(&StepShape { decode_rows: 1, ..StepShape::default() });
        Some(lightest.ns.min(lone_ns))
    }

    pub fn has_cell(&self, key: &CellKey) -> bool {
        self.cells.contains_key(key)
    }

    /// `None` for a shape too unlike any that has run.
    pub fn expected(&self, shape: &StepShape) -> Option<Expected> {
        let features = features(shape);
        let (ns, tolerance) = match self.cells.get(&cell_key(shape)) {
            Some(cell) if cell.steps >= SETTLING_STEPS => (cell.ns * self.scale(cell, &features), SETTLED_TOLERANCE),
            Some(cell) => (cell.ns * self.scale(cell, &features), ROUGH_TOLERANCE),
            None if self.reaches(&features) => (self.fit(&features), ROUGH_TOLERANCE),
            None => return None,
        };
        Some(Expected { time: Nanos(ns), limit: Nanos(ns * tolerance) })
    }

    /// The most that any shape can take at the baseline speed, or `None` before the first step. Work that is k times a
    /// cell's in every feature takes at most k times as long.
    pub fn upper_bound(&self, shape: &StepShape) -> Option<Nanos> {
        let features = features(shape);
        let units = [1.0, 1.0, 1.0, DECODE_CONTEXT_GRAIN as f64, PROMPT_CONTEXT_GRAIN as f64];
        let growth = |cell: &Cell| {
            (0..FEATURES).map(|index| features[index] / cell.features[index].max(units[index])).fold(1.0, f64::max)
        };
        let bound_ns = self.cells.values().map(|cell| cell.ns * growth(cell)).reduce(f64::min)?;
        Some(Nanos(bound_ns * ROUGH_TOLERANCE))
    }

    /// The time of the lightest decode step that has run.
    pub fn lightest_decode_ns(&self) -> Option<f64> {
        let mut decodes = self.cells.iter().filter(|([_, prompt_tokens, ..], _)| *prompt_tokens == 0);
        decodes.next().map(|(_, cell)| cell.ns)
    }

    /// Takes in a step that nothing is known to have held up.
    pub fn learn(&mut self, shape: &StepShape, ns: f64) {
        let ns = ns.max(1.0);
        let key = cell_key(shape);
        let features = features(shape);
        let expected = self.expected(shape);
        let ratio = expected.map_or(1.0, |expected| ns / expected.time.0);
        let slow = expected.filter(|expected| ns > expected.limit.0);

        if let Some(cell) = self.cells.get_mut(&key) {
            cell.follow(self.adaptation, ratio, slow.is_some(), ns);
        } else if self.cells.len() < MAX_CELLS {
            let unconfirmed_speedup = Some(ratio).filter(|&ratio| self.adaptation.doubts(ratio));
            let is_believed = slow.is_none() && unconfirmed_speedup.is_none();
            let ns = expected.filter(|_| !is_believed).map_or(ns, |expected| expected.time.0);
            self.cells.insert(key, Cell { features, ns, steps: 1, unconfirmed_speedup });
            self.largest = std::array::from_fn(|index| self.largest[index].max(features[index]));
            self.steps_until_refit = 0;
        }
        self.steps_until_refit = self.steps_until_refit.checked_sub(1).unwrap_or_else(|| self.refit());
    }

    /// Gives the number of steps until the next, which keeps the cost for each step constant.
    fn refit(&mut self) -> usize {
        let mut fit = LeastSquares::default();
        for cell in self.cells.values() {
            // Dividing by the time makes the errors relative.
            fit.add(cell.features.map(|feature| feature / cell.ns), 1.0, cell.steps.min(SETTLING_STEPS).into());
        }
        self.coefficients = fit.solve_non_negative();
        self.cells.len()
    }

    fn fit(&self, features: &Features) -> f64 {
        features.iter().zip(self.coefficients).map(|(feature, coefficient)| feature * coefficient).sum::<f64>().max(1.0)
    }

    fn scale(&self, cell: &Cell, features: &Features) -> f64 {
        self.fit(features) / self.fit(&cell.features)
    }

    /// A fit that has seen only prompts says nothing of decoding, and the reverse.
    fn reaches(&self, features: &Features) -> bool {
        let grains = [0, 0, 0, DECODE_CONTEXT_GRAIN, PROMPT_CONTEXT_GRAIN];
        (0..FEATURES).all(|index| features[index] <= REACH * self.largest[index] + grains[index] as f64)
    }
}

impl Cell {
    /// Moves the cell towards a step: `time ← time × min(ratio, 2)^rate`, where `ratio` is the step's time over the expected.
    fn follow(&mut self, adaptation: Adaptation, mut ratio: f64, is_slow: bool, step_ns: f64) {
        let previous_speedup = self.unconfirmed_speedup.take();
        if adaptation.doubts(ratio) {
            let Some(previous) = previous_speedup else {
                self.unconfirmed_speedup = Some(ratio);
                return;
            };
            ratio = ratio.max(previous);
        }
        let rate = match self.steps {
            _ if is_slow => (step_ns / adaptation.slowdown_ns).min(1.0 / adaptation.steps),
            ..SETTLING_STEPS if ratio < 1.0 => 1.0,
            ..SETTLING_STEPS => 0.0,
            // Two steps in a row are not both much too quick by accident.
            _ if adaptation.doubts(ratio) => 2.0 / f64::from(SETTLING_STEPS),
            _ if ratio < 1.0 / SETTLED_TOLERANCE => 1.0 / f64::from(SETTLING_STEPS),
            steps => 1.0 / f64::from(steps).min(adaptation.steps),
        };
        self.ns *= ratio.min(2.0).powf(rate);
        self.steps = self.steps.saturating_add(u32::from(!is_slow));
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const MS: f64 = 1e6;

    pub fn shape(decode_rows: usize, prompt_tokens: usize, context: u64) -> StepShape {
        let decode_context = decode_rows as u64 * context;
        StepShape { decode_rows, prompt_tokens, decode_context, prompt_context: prompt_tokens as u64 * context }
    }

    /// Bound by memory up to a few tokens and by arithmetic beyond, as a processor is.
    pub fn true_ns(shape: &StepShape) -> f64 {
        let tokens = (shape.decode_rows + shape.prompt_tokens) as f64;
        (10.0 * MS).max(1.5 * MS * tokens) + 900.0 * shape.decode_context as f64 + 200.0 * shape.prompt_context as f64
    }

    pub fn traffic(steps: u64) -> impl Iterator<Item = StepShape> {
        (0..steps).map(|step| {
            let scatter = |range: u64, salt: u64| {
                (step * 0x9e37_79b9 + salt).wrapping_mul(0x2545_f491_4f6c_dd1d) % 1_000_003 % range
            };
            let prompt_tokens = if step % 7 == 0 { scatter(500, 1) + 1 } else { 0 };
            shape(scatter(32, 2) as usize + 1, prompt_tokens as usize, scatter(2_000, 3) + 10)
        })
    }

    #[test]
    fn varied_traffic_with_stalls_is_predicted_within_a_tenth_and_only_the_stalls_are_slow() {
        let mut model = CostModel::default();
        let mut errors = Vec::new();
        for (step, shape) in traffic(3_000).enumerate() {
            let stalls = step % 50 == 49;
            let ns = true_ns(&shape) * if stalls { 20.0 } else { 1.0 };
            if let Some(expected) = model.expected(&shape).filter(|_| step >= 300) {
                assert_eq!(ns > expected.limit.0, stalls, "step {step}: {shape:?}");
                errors.push((expected.time.0 / true_ns(&shape) - 1.0).abs());
            }
            model.learn(&shape, ns);
        }
        errors.sort_by(f64::total_cmp);
        assert!(errors.len() > 2_600 && errors[errors.len() * 9 / 10] < 0.1, "{errors:?}");
    }

    #[test]
    fn short_contexts_give_no_slope() {
        let mut model = CostModel::default();
        model.learn(&shape(0, 8, 4), 6.0 * MS);
        (9..32).for_each(|context| model.learn(&shape(1, 0, context), 4.0 * MS));
        assert_eq!(model.expected(&shape(1, 0, 200)).map(|expected| expected.time.0), Some(4.0 * MS));
        assert_eq!(model.lightest_decode_ns(), Some(4.0 * MS));
    }

    #[test]
    fn a_shape_far_from_any_that_has_run_has_no_baseline() {
        let mut model = CostModel::default();
        assert_eq!(model.expected(&shape(1, 0, 100)), None);
        model.learn(&shape(4, 0, 100), 10.0 * MS);
        assert!(model.expected(&shape(8, 0, 100)).is_some());
        assert_eq!([shape(9, 0, 10), shape(4, 1, 100), shape(4, 0, 201)].map(|far| model.expected(&far)), [None; 3]);
    }

    #[test]
    fn one_step_of_no_length_changes_nothing_whenever_it_comes() {
        for steps_before in [1, 2, 3, 200] {
            let (lone, pair) = (shape(1, 0, 100), shape(2, 0, 100));
            let mut model = CostModel::default();
            (0..steps_before).for_each(|_| model.learn(&lone, 20.0 * MS));
            for shape in [lone, pair] {
                model.learn(&shape, 0.2 * MS);
                assert!(model.expected(&shape).unwrap().time.0 > 19.9 * MS, "{steps_before} steps, then {shape:?}");
            }
        }
    }

    #[test]
    fn a_slow_start_is_forgotten_at_once_and_a_lasting_slowdown_only_after_minutes() {
        let lone = shape(1, 0, 100);
        let mut model = CostModel::default();
        let mut run = |steps: usize, ms: f64| {
            (0..steps).for_each(|_| model.learn(&lone, ms * MS));
            model.expected(&lone).unwrap().time.0 / MS
        };
        run(1, 300.0);
        assert!((run(5, 10.0) - 10.0).abs() < 0.01);
        assert!(run(3_000, 20.0) < 11.0, "after a minute");
        assert!(run(30_000, 20.0) > 19.9, "after eleven");
        assert!(run(20, 10.0) < 13.0);
    }
}
