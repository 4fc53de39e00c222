//! A request's SLOs, and how long they allow the next step to take.

use stepwatch_timing::{Indicator, Nanos, Slo, Tier};

/// A request aims at this share of its `tpot`, since it may end on any token.
const TPOT_MARGIN: f64 = 0.95;
/// A request that is behind its `tpot` catches up over this many tokens at most.
const CATCH_UP_TOKENS: usize = 32;
/// An `itl` or `tpot` is held only if it is more than this many lone decode steps. Under a tighter one, no
/// second request could be admitted. The monitor reports such an SLO as unmeetable.
pub(super) const MIN_ITL_STEPS: f64 = 1.25;

/// A tier's tightest threshold on each latency, which is infinite where it has none.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each is named as its latency is")]
pub struct SloTargets {
    pub ttft: Nanos,
    pub itl: Nanos,
    pub tpot: Nanos,
    pub e2e: Nanos,
}

impl Default for SloTargets {
    fn default() -> Self {
        Self::of(Tier::default(), &[])
    }
}

impl SloTargets {
    /// Those that `slos` set for `tier`.
    pub fn of(tier: Tier, slos: &[Slo]) -> Self {
        let tightest = |indicator| {
            let own = slos.iter().filter(|slo| slo.tier() == tier && slo.indicator() == indicator);
            own.map(|slo| slo.threshold().into()).fold(Nanos::INFINITY, Nanos::min)
        };
        let e2e = tightest(Indicator::E2e);
        let ttft = tightest(Indicator::Ttft).min(e2e);
        Self { ttft, itl: tightest(Indicator::Itl), tpot: tightest(Indicator::Tpot), e2e }
    }

    /// These targets, less an `itl` or `tpot` that is too tight to be held.
    fn holdable(self, lone_step: Nanos) -> Self {
        let held = |target: Nanos| if target > lone_step * MIN_ITL_STEPS { target } else { Nanos::INFINITY };
        Self { itl: held(self.itl), tpot: held(self.tpot), ..self }
    }

    /// The longest that steps may take one after another: min(itl, tpot).
    pub(super) fn sustained_step(self, lone_step: Nanos) -> Nanos {
        let held = self.holdable(lone_step);
        held.itl.min(held.tpot)
    }
}

/// Where a request stands against its SLOs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SloState {
    pub(super) targets: SloTargets,
    pub(super) arrived: Nanos,
    pub(super) first_token: Option<Nanos>,
    /// The start of the first step that left its decode out, unless a later one took it in.
    pub(super) paused_since: Option<Nanos>,
}

/// The longest that steps may take.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepLimit {
    /// For the next step, which may spend time that earlier steps saved.
    pub next: Nanos,
    /// For every step of a long run of them.
    pub sustained: Nanos,
}

impl StepLimit {
    pub const NONE: Self = Self { next: Nanos::INFINITY, sustained: Nanos::INFINITY };

    pub fn min(self, other: Self) -> Self {
        Self { next: self.next.min(other.next), sustained: self.sustained.min(other.sustained) }
    }
}

impl SloState {
    pub fn new(targets: SloTargets, arrived: Nanos) -> Self {
        Self { targets, arrived, first_token: None, paused_since: None }
    }

    /// When its first token is due.
    pub(super) fn deadline(&self) -> Nanos {
        self.arrived + self.targets.ttft
    }

    /// Whether its first token came too late, or will.
    pub(super) fn is_late(&self, now: Nanos) -> bool {
        self.first_token.unwrap_or(now) > self.deadline()
    }

    /// Its `ttft`, by which requests rank in urgency. A late request has lost its rank.
    pub(super) fn ttft_target(&self, now: Nanos) -> Nanos {
        if self.is_late(now) { Nanos::INFINITY } else { self.targets.ttft }
    }

    /// The limit on a step from `start`, when the request has `generated` tokens and may have `remaining` more.
    pub(super) fn step_limit(&self, start: Nanos, generated: usize, remaining: usize, lone_step: Nanos) -> StepLimit {
        let SloTargets { itl, tpot, e2e, .. } = self.targets.holdable(lone_step);
        let paused = start - self.paused_since.unwrap_or(start);
        let itl_limit = StepLimit { next: itl - paused, sustained: itl };

        // The next token is due at first_token + generated × pace. If that leaves less than one pace, the
        // shortfall is spread over the next tokens.
        let pace = tpot * TPOT_MARGIN;
        let time_left = self.first_token.unwrap_or(start) + pace * generated as f64 - start;
        let catch_up_tokens = remaining.min(CATCH_UP_TOKENS) as f64;
        let tpot_next = if time_left < pace { pace - (pace - time_left) / catch_up_tokens } else { time_left };

        // A request that has missed its `ttft`, or cannot catch up with its `tpot`, is already lost to goodput. Only
        // its `itl` still limits the step, since each gap is judged by itself.
        if self.is_late(start) || tpot_next < lone_step {
            return itl_limit;
        }
        let limit = itl_limit.min(StepLimit { next: tpot_next, sustained: tpot });

        // The answer may be far shorter than allowed, so a hard pace for `e2e` is not worth holding others up for.
        let e2e_pace = (self.arrived + e2e - start) / remaining as f64;
        if e2e_pace > lone_step * 2.0 { limit.min(StepLimit { next: e2e_pace, sustained: e2e_pace }) } else { limit }
    }
}
