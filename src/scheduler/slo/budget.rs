//! What the running streams leave of the next step.

use stepwatch_timing::{StepPredictor, StepShape};

use super::deadlines::Capacity;
use crate::scheduler::batch::Running;
use crate::scheduler::slo_state::Demand;

/// Work that is not urgent keeps steps under this share of the streams' gap, so that they save some up.
const POLITE_SHARE: f64 = 0.8;
/// A stream may sit a step out if it has this many of the tightest gaps to spare.
const SPARE_GAPS: f64 = 4.0;

pub(super) struct DecodeBudget {
    /// The streams that decode in this step, by their places among the running.
    pub streams: Vec<usize>,
    pub shape: StepShape,
    /// Those that decode only if there is time, the longest paused first.
    pub optional: Vec<usize>,
    /// The longest that the step may be predicted to take.
    pub slack: f64,
    /// The same for steps for good.
    pub gap: f64,
    /// The same for a step that reads a prompt that is in no hurry.
    pub polite_gap: f64,
}

impl DecodeBudget {
    /// `tightest_ttft` is that of any tier.
    pub fn new(running: &mut [Running], predictor: &StepPredictor, start: f64, tightest_ttft: f64) -> Self {
        let lightest_ns = predictor.lightest_decode_ns().unwrap_or(0.0);
        let mut demands: Vec<(usize, Demand)> = Vec::with_capacity(running.len());
        let mut all = Demand { slack: f64::INFINITY, gap: f64::INFINITY };
        let mut tightest_promised = f64::INFINITY;
        for (index, running) in running.iter_mut().enumerate().filter(|(_, running)| running.is_decoding()) {
            let (generated, remaining) = running.progress();
            let slo = &mut running.sequence.slo;
            slo.first_token.get_or_insert(start);
            let demand = slo.demand(start, generated, remaining, lightest_ns);
            all = Demand { slack: all.slack.min(demand.slack), gap: all.gap.min(demand.gap) };
            tightest_promised = tightest_promised.min(slo.objectives.within_reach(lightest_ns).gap());
            demands.push((index, demand));
        }

        let headroom = predictor.headroom();
        let mut budget = Self {
            streams: Vec::with_capacity(demands.len()),
            shape: StepShape::default(),
            optional: Vec::new(),
            slack: all.slack / headroom,
            gap: all.gap,
            polite_gap: POLITE_SHARE * tightest_promised,
        };
        for (index, demand) in demands {
            let is_lesser =
                demand.gap > 2.0 * all.gap || running[index].sequence.slo.ttft_target(start) > tightest_ttft;
            if is_lesser && demand.slack >= SPARE_GAPS * all.gap {
                budget.optional.push(index);
            } else {
                budget.include(index, &running[index]);
            }
        }
        let paused_since = |&index: &usize| running[index].sequence.slo.paused_since.unwrap_or(start);
        budget.optional.sort_by(|a, b| paused_since(a).total_cmp(&paused_since(b)));
        // So that no stream stands still for more steps than the batch has places.
        if !budget.optional.is_empty() {
            let longest_paused = budget.optional.remove(0);
            budget.include(longest_paused, &running[longest_paused]);
        }
        budget
    }

    pub fn include(&mut self, index: usize, running: &Running) {
        self.streams.push(index);
        self.shape = with_stream(self.shape, running.planned);
    }

    pub fn capacity<'a>(&self, predictor: &'a StepPredictor, start: f64) -> Capacity<'a> {
        let decode_ns = match self.shape.decode_rows {
            0 => predictor.lightest_decode_ns().unwrap_or(0.0),
            _ => predictor.predict_ns(&self.shape),
        };
        Capacity {
            predictor,
            start,
            decode_ns,
            slack: self.slack,
            gap: self.gap.min(self.slack.max(POLITE_SHARE * self.gap)),
        }
    }

    /// Whether the streams could keep their gap beside more of them, with prompts of these lengths.
    pub fn has_time_for(&self, prompts: impl Iterator<Item = usize>, predictor: &StepPredictor) -> bool {
        predictor.predict_ns(&prompts.fold(self.shape, with_stream)) <= POLITE_SHARE * self.gap
    }

    /// The most that work in no hurry may make of the step.
    pub fn polite_slack(&self) -> f64 {
        self.slack.min(POLITE_SHARE * self.gap)
    }
}

pub(super) fn with_stream(mut shape: StepShape, context: usize) -> StepShape {
    shape.decode_rows += 1;
    shape.decode_context += context as u64;
    shape
}
