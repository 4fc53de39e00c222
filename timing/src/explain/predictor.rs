//! What a scheduler expects its next step to take.
//!
//! This is a forecast and no baseline: it must follow an incident at once, and nothing is called slow by it.
//! Cells that follow their latest steps give each shape's time. On top of them, the pace follows a change of speed within a
//! few steps, for all shapes at once.

use std::collections::BTreeMap;

use crate::explain::cost_model::{
    CellKey, Cost, Fit, MAX_CELLS, ROUGH_TOLERANCE, SETTLED_TOLERANCE, Work, cell_key, is_decode_only,
};
use crate::measure::StepShape;

/// The pace follows the median of this many steps, so that a stall or two leave it alone.
const PACE_STEPS: usize = 9;
/// Smaller changes are left to the model. If both followed noise, they would drift apart.
const PACE_CHANGE: f64 = 1.15;
/// The headroom is the ratio to its prediction that this share of mixed steps exceed.
const OVERRUN_SHARE: f64 = 0.01;
const HEADROOM_STEP: f64 = 1.06;
const MIN_HEADROOM: f64 = 1.1;
const MAX_HEADROOM: f64 = 1.8;

/// A cell's first steps may be warming caches up, so it takes the quickest of this many.
const SETTLING_STEPS: u32 = 4;
/// After those it follows about this many of the latest.
const FOLLOWED_STEPS: f64 = 12.0;

#[derive(Debug)]
struct Cell {
    cost: Cost,
    steps: u32,
}

impl Cell {
    /// Moves the cell towards a step: `time ← time × min(ratio, 2)^rate`, where `ratio` is the step's time over the cell's.
    fn follow(&mut self, ratio: f64) {
        let is_slow = ratio > if self.steps >= SETTLING_STEPS { SETTLED_TOLERANCE } else { ROUGH_TOLERANCE };
        let rate = match self.steps {
            _ if is_slow => 1.0 / FOLLOWED_STEPS,
            ..SETTLING_STEPS if ratio < 1.0 => 1.0,
            ..SETTLING_STEPS => 0.0,
            _ if ratio < 1.0 / SETTLED_TOLERANCE => 1.0 / f64::from(SETTLING_STEPS),
            steps => 1.0 / f64::from(steps).min(FOLLOWED_STEPS),
        };
        self.cost.ns *= ratio.min(2.0).powf(rate);
        self.steps = self.steps.saturating_add(u32::from(!is_slow));
    }
}

/// Each shape's time at a pace of 1.
#[derive(Debug, Default)]
struct CostModel {
    cells: BTreeMap<CellKey, Cell>,
    fit: Fit,
    steps_until_refit: usize,
}

impl CostModel {
    /// The best guess for any shape, and whether steps like it have settled on that time.
    fn estimate(&self, shape: &StepShape) -> (f64, bool) {
        let work = Work::of(shape);
        match self.cells.get(&cell_key(shape)) {
            // One slow step must not rule its shape out for good.
            Some(cell) if cell.steps == 1 => (self.fit.scale(cell.cost, work).min(self.fit.ns(work)), false),
            Some(cell) => (self.fit.scale(cell.cost, work), cell.steps >= SETTLING_STEPS),
            None => (self.fit.ns(work), false),
        }
    }

    /// The least that a decode step takes, once one shape of them has settled: that shape's time, or a lone row's if less.
    fn min_decode_ns(&self) -> Option<f64> {
        let (_, lightest) =
            self.cells.iter().find(|(key, cell)| is_decode_only(key) && cell.steps >= SETTLING_STEPS)?;
        let (lone_ns, _) = self.estimate(&StepShape { decode_rows: 1, ..StepShape::default() });
        Some(lightest.cost.ns.min(lone_ns))
    }

    fn learn(&mut self, shape: &StepShape, ns: f64) {
        let ns = ns.max(1.0);
        let work = Work::of(shape);
        if let Some(cell) = self.cells.get_mut(&cell_key(shape)) {
            cell.follow(ns / self.fit.scale(cell.cost, work));
        } else if self.cells.len() < MAX_CELLS {
            let fitted_ns = self.fit.ns(work);
            let is_slow = self.fit.reaches(work) && ns > fitted_ns * ROUGH_TOLERANCE;
            let cost = Cost { work, ns: if is_slow { fitted_ns } else { ns } };
            self.cells.insert(cell_key(shape), Cell { cost, steps: 1 });
            self.steps_until_refit = 0;
        }
        self.steps_until_refit = self.steps_until_refit.checked_sub(1).unwrap_or_else(|| self.refit());
    }

    /// Gives the number of steps until the next, which keeps the cost for each step constant.
    fn refit(&mut self) -> usize {
        self.fit = Fit::new(self.cells.values().map(|cell| (cell.cost, cell.steps.min(SETTLING_STEPS))));
        self.cells.len()
    }
}

/// Predicts a step's wall time from its shape. It learns from the steps as they run, and needs no
/// profiling beforehand.
#[derive(Debug)]
pub struct StepPredictor {
    model: CostModel,
    /// The present time of a step over the model's.
    pace: f64,
    ratios: Vec<f64>,
    headroom: f64,
    lightest_decode_ns: Option<f64>,
}

impl Default for StepPredictor {
    fn default() -> Self {
        let model = CostModel::default();
        Self { model, pace: 1.0, ratios: Vec::with_capacity(PACE_STEPS), headroom: 1.3, lightest_decode_ns: None }
    }
}

impl StepPredictor {
    /// In nanoseconds. It is a guess for a shape far from any that has run, and nothing before the first.
    pub fn predict_ns(&self, shape: &StepShape) -> f64 {
        self.pace * self.model.estimate(shape).0
    }

    /// Whether a step not far from `shape` has run.
    pub fn knows(&self, shape: &StepShape) -> bool {
        self.model.cells.contains_key(&cell_key(shape)) || self.model.fit.reaches(Work::of(shape))
    }

    /// Whether enough steps like `shape` have run for its time to be a measurement.
    pub fn has_measured(&self, shape: &StepShape) -> bool {
        self.model.estimate(shape).1
    }

    /// What prefilling these positions of a prompt adds to the steps that do it.
    pub fn prompt_ns(&self, tokens: std::ops::Range<usize>) -> f64 {
        let (token_ns, context_ns) = self.model.fit.prompt_rates();
        self.pace * tokens.len() as f64 * (token_ns + context_ns * (tokens.start + tokens.end) as f64 / 2.0)
    }

    /// The least that a decode step takes, once some have run.
    pub fn lightest_decode_ns(&self) -> Option<f64> {
        self.lightest_decode_ns
    }

    /// About 99% of steps that both decode and prefill take less than this times their prediction.
    pub fn headroom(&self) -> f64 {
        self.headroom
    }

    /// Takes in a step that has ended.
    pub fn observe(&mut self, shape: &StepShape, wall_ns: u64) {
        let (model_ns, is_settled) = self.model.estimate(shape);
        let ratio = wall_ns.max(1) as f64 / (self.pace * model_ns);
        if shape.decode_rows > 0 && shape.prompt_tokens > 0 {
            let power = if ratio > self.headroom { 1.0 } else { -OVERRUN_SHARE };
            self.headroom = (self.headroom * HEADROOM_STEP.powf(power)).clamp(MIN_HEADROOM, MAX_HEADROOM);
        }
        if is_settled {
            self.follow_pace(ratio);
        }
        self.model.learn(shape, wall_ns as f64 / self.pace);
        if shape.prompt_tokens == 0 {
            self.lightest_decode_ns = self.model.min_decode_ns().map(|ns| self.pace * ns);
        }
    }

    fn follow_pace(&mut self, ratio: f64) {
        if self.ratios.len() == PACE_STEPS {
            self.ratios.remove(0);
        }
        self.ratios.push(ratio);
        let Ok(mut latest) = <[f64; PACE_STEPS]>::try_from(&self.ratios[..]) else { return };
        let median = *latest.select_nth_unstable_by(PACE_STEPS / 2, f64::total_cmp).1;
        if !(1.0 / PACE_CHANGE..PACE_CHANGE).contains(&median) {
            self.pace *= median;
            self.ratios.iter_mut().for_each(|ratio| *ratio /= median);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::explain::cost_model::testing::{traffic, true_ns};

    #[test]
    fn it_is_soon_usable_follows_a_change_of_speed_and_is_not_thrown_by_a_stall() {
        let mut predictor = StepPredictor::default();
        let mut errors = Vec::new();
        for (step, shape) in traffic(3_000).enumerate() {
            let ns = true_ns(&shape) * [1.0, 2.5, 0.6][step / 1_000];
            errors.push((predictor.predict_ns(&shape) / ns - 1.0).abs());
            predictor.observe(&shape, (ns * if step % 50 == 49 { 30.0 } else { 1.0 }) as u64);
        }
        for start in [50, 1_015, 2_015, 2_900] {
            let window = &mut errors[start..start + 60];
            window.sort_by(f64::total_cmp);
            assert!(window[45] < 0.1, "from step {start}: {window:?}");
        }
    }
}
