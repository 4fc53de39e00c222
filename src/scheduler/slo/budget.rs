//! What the decoding requests' SLOs leave of the next step.

use std::ops::Range;

use stepwatch_timing::{Nanos, StepPredictor, StepShape};

use crate::scheduler::batch::Running;
use crate::scheduler::plan::{View, with_decode};
use crate::scheduler::slo_state::StepLimit;

/// Work that is not urgent keeps steps under this share of the sustained limit, so that decodes build up slack.
pub(super) const BACKGROUND_SHARE: f64 = 0.8;
/// A less urgent decode may be left out of a step if it could wait for this many of the longest steps.
const SPARE_STEPS: f64 = 4.0;

/// The predicted times of work on this device.
#[derive(Debug, Default)]
pub(super) struct Costs(pub StepPredictor);

impl Costs {
    pub fn step(&self, shape: &StepShape) -> Nanos {
        Nanos(self.0.predict_ns(shape))
    }

    /// What prefilling the tokens at these positions adds to steps.
    pub fn prefill(&self, positions: &Range<usize>) -> Nanos {
        Nanos(self.0.prompt_ns(positions.clone()))
    }

    /// A decode step of one row, or zero until some have run.
    pub fn lone_step(&self) -> Nanos {
        Nanos(self.0.lightest_decode_ns().unwrap_or(0.0))
    }

    /// The predicted time that keeps about 99% of steps within `limit`.
    pub fn with_headroom(&self, limit: Nanos) -> Nanos {
        limit / self.0.headroom()
    }
}

pub(super) struct DecodeBudget {
    /// The indices of the running sequences that must decode in this step, and the shape of their rows.
    pub required: Vec<usize>,
    pub shape: StepShape,
    /// The indices of the sequences that decode only if there is time, the longest paused first.
    pub optional: Vec<usize>,
    /// The tightest of the decodes' limits, on predicted times.
    pub limit: StepLimit,
    /// The least `itl` or `tpot` among the decodes, those that are late included.
    pub tightest_itl: Nanos,
}

impl DecodeBudget {
    /// The budget of those in `running`. `tightest_ttft` is the least of any tier.
    pub fn new<'a>(
        view: View,
        running: impl Iterator<Item = (usize, &'a Running)>,
        costs: &Costs,
        tightest_ttft: Nanos,
    ) -> Self {
        let lone_step = costs.lone_step();
        let mut decodes = Vec::with_capacity(view.running.len());
        let mut limit = StepLimit::NONE;
        let mut tightest_itl = Nanos::INFINITY;
        for (index, running) in running.filter(|(_, running)| running.is_decoding()) {
            let (generated, remaining) = running.progress();
            let own = running.sequence.slo.step_limit(view.start, generated, remaining, lone_step);
            limit = limit.min(own);
            tightest_itl = tightest_itl.min(running.sequence.slo.targets.sustained_step(lone_step));
            decodes.push((index, own));
        }

        let slo = |index: usize| &view.running[index].sequence.slo;
        let mut required = Vec::with_capacity(decodes.len());
        let mut optional = Vec::new();
        for (index, own) in decodes {
            let is_less_urgent =
                own.sustained > limit.sustained * 2.0 || slo(index).ttft_target(view.start) > tightest_ttft;
            if is_less_urgent && own.next >= limit.sustained * SPARE_STEPS {
                optional.push(index);
            } else {
                required.push(index);
            }
        }
        optional.sort_by_key(|&index| slo(index).paused_since.unwrap_or(view.start).whole());
        // The longest paused always decodes, so none stands still for more steps than the batch has places.
        if !optional.is_empty() {
            required.push(optional.remove(0));
        }

        let shape = required.iter().map(|&index| view.running[index].planned).fold(StepShape::default(), with_decode);
        limit.next = costs.with_headroom(limit.next);
        Self { required, shape, optional, limit, tightest_itl }
    }

    /// The limit on steps that carry work that is not urgent.
    pub fn background_limit(&self) -> Nanos {
        self.limit.sustained * BACKGROUND_SHARE
    }
}
