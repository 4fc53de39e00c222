//! What a request's tier promises it. Times are nanoseconds on the scheduler's clock.

use stepwatch_timing::{Indicator, Slo, Tier};

/// A stream aims this far under its `tpot`, since it may end on any token.
const TPOT_MARGIN: f64 = 0.95;
/// A stream that is behind its `tpot` makes that up over this many tokens at most.
const CATCH_UP_TOKENS: usize = 32;
/// A gap can be held only if it is this many times the lightest step.
pub(super) const LEAST_GAP: f64 = 1.25;

/// A tier's tightest threshold on each latency, which is infinite where it has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SloTargets {
    pub ttft: f64,
    pub itl: f64,
    pub tpot: f64,
    pub e2e: f64,
}

impl Default for SloTargets {
    fn default() -> Self {
        Self::of(Tier::default(), &[])
    }
}

impl SloTargets {
    pub fn of(tier: Tier, slos: &[Slo]) -> Self {
        let tightest = |indicator| {
            let own = slos.iter().filter(|slo| slo.tier() == tier && slo.indicator() == indicator);
            own.map(|slo| slo.threshold().as_nanos() as f64).fold(f64::INFINITY, f64::min)
        };
        let e2e = tightest(Indicator::E2e);
        Self {
            ttft: tightest(Indicator::Ttft).min(e2e),
            itl: tightest(Indicator::Itl),
            tpot: tightest(Indicator::Tpot),
            e2e,
        }
    }

    /// Without those on gaps that steps of `lightest_ns` leave no room to hold.
    pub fn within_reach(self, lightest_ns: f64) -> Self {
        let reachable = |gap: f64| if gap > LEAST_GAP * lightest_ns { gap } else { f64::INFINITY };
        Self { itl: reachable(self.itl), tpot: reachable(self.tpot), ..self }
    }

    /// How long steps may take, one after another.
    pub fn gap(&self) -> f64 {
        self.itl.min(self.tpot)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SloState {
    pub objectives: SloTargets,
    pub arrived: f64,
    pub(super) first_token: Option<f64>,
    /// Since when steps have left its stream out.
    pub(super) paused_since: Option<f64>,
    /// It waited so long that nothing more urgent may take its place.
    pub(super) is_overdue: bool,
}

/// What a stream asks of the next step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// The longest that this step may take.
    pub slack: f64,
    /// The longest that steps may take for good.
    pub gap: f64,
}

impl SloState {
    pub fn new(objectives: SloTargets, arrived: f64) -> Self {
        Self { objectives, arrived, ..Self::default() }
    }

    pub(super) fn deadline(&self) -> f64 {
        self.arrived + self.objectives.ttft
    }

    /// Whether its first token came too late, or will.
    pub(super) fn is_late(&self, now: f64) -> bool {
        self.first_token.unwrap_or(now) > self.deadline()
    }

    /// The lower, the more its tier's first tokens matter. Those of a late request no longer do.
    pub(super) fn ttft_target(&self, now: f64) -> f64 {
        if self.is_late(now) { f64::INFINITY } else { self.objectives.ttft }
    }

    /// For a step from `start`, when it has `generated` tokens and may have `remaining` more. A late
    /// request is already bad, so only its gaps, which count one by one, are still held.
    pub(super) fn demand(&self, start: f64, generated: usize, remaining: usize, lightest_ns: f64) -> Demand {
        let objectives = self.objectives.within_reach(lightest_ns);
        let each_gap = Demand {
            slack: objectives.itl - self.paused_since.map_or(0.0, |since| start - since),
            gap: objectives.itl,
        };
        if self.is_late(start) {
            return each_gap;
        }
        let mean_gap = TPOT_MARGIN * objectives.tpot;
        let saved = self.first_token.unwrap_or(start) + generated as f64 * mean_gap - start;
        let debt = if saved < mean_gap { mean_gap - saved } else { 0.0 };
        let tpot_slack = if debt > 0.0 { mean_gap - debt / remaining.min(CATCH_UP_TOKENS) as f64 } else { saved };
        if tpot_slack < lightest_ns {
            return each_gap;
        }
        // Its answer may be far shorter than allowed, so a hard pace is not worth holding others up for.
        let e2e_pace =
            Some((self.arrived + objectives.e2e - start) / remaining as f64).filter(|&pace| pace > 2.0 * lightest_ns);
        let e2e_pace = e2e_pace.unwrap_or(f64::INFINITY);
        Demand { slack: each_gap.slack.min(tpot_slack).min(e2e_pace), gap: objectives.gap().min(e2e_pace) }
    }
}
