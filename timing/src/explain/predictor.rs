//! What a scheduler expects its next step to take.
//!
//! This is a forecast and no baseline: it must follow an incident at once, and nothing is called slow by it.
//! The cost model gives each shape's time. On top of it, the pace follows a change of speed within a
//! few steps, for all shapes at once.

use crate::explain::cost_model::{Adaptation, CostModel};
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
        let model = CostModel::new(Adaptation { steps: 12.0, slowdown_ns: 1.0, confirms_speedups: false });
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
        self.model.expected(shape).is_some()
    }

    /// What prefilling these positions of a prompt adds to the steps that do it.
    pub fn prompt_ns(&self, tokens: std::ops::Range<usize>) -> f64 {
        let (token_ns, context_ns) = self.model.prompt_rates();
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
    use crate::explain::cost_model::tests::{traffic, true_ns};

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
