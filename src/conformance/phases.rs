//! Whether the phases that a backend marks account for its time.

use std::time::Duration;

use stepwatch_timing::{Activity, Phase, Span};

/// The share of `run` that a step's spans must cover. A device's clock misses the host's part.
const MIN_COVERED: f64 = 0.75;
/// How far spans may exceed the host's time, since clocks run at slightly different rates.
const MAX_COVERED: f64 = 1.05;
/// The share of steps whose spans may fall short. On a busy machine, a step does so if its thread loses the
/// core outside every span. A sound backend spends at most 1 − `MIN_COVERED` of its time there, so that is the
/// largest share to expect, and twice as much leaves room for chance.
const MAX_SHORT_STEPS: f64 = 2.0 * (1.0 - MIN_COVERED);
/// Allows for waking the host, and for a coarse device clock.
const SLACK: Duration = Duration::from_micros(100);

/// One rank's step: what the backend said of it, and what the suite's own clock saw.
pub struct StepTimes {
    pub rank: usize,
    /// Whether some row has several inputs, for which a backend often has code of its own.
    pub is_prefill: bool,
    pub spans: Vec<Span>,
    /// The time in `Backend::run`. The step was running for all of it.
    pub in_run: Duration,
    /// From `Backend::launch` to the end, which holds all of the step's work.
    pub since_launch: Duration,
}

impl StepTimes {
    fn has(&self, wanted: impl Fn(Activity) -> bool) -> bool {
        self.spans.iter().any(|span| span.ns > 0 && wanted(span.activity))
    }

    fn has_phases(&self) -> bool {
        self.has(|activity| matches!(activity, Activity::Phase(_)))
    }

    fn marked(&self) -> Duration {
        self.spans.iter().map(|span| Duration::from_nanos(span.ns)).sum()
    }

    fn falls_short(&self) -> bool {
        self.marked() + SLACK < self.in_run.mul_f64(MIN_COVERED)
    }

    fn fault(&self, ranks: usize) -> Option<&'static str> {
        let has_delta_parts = self.has(|activity| Phase::DELTA.map(Activity::Phase).contains(&activity));
        if self.has_phases() && self.has(|activity| activity == Activity::Forward) {
            Some("part of the forward pass is in no phase")
        } else if has_delta_parts && self.has(|activity| activity == Phase::LinearAttn.into()) {
            Some("DeltaNet's five phases do not add up to linear_attn")
        } else if ranks == 1 && self.has(|activity| activity == Phase::Nccl.into()) {
            Some("a lone rank spent time in nccl")
        } else if self.marked() > self.since_launch.mul_f64(MAX_COVERED) + SLACK {
            Some("the spans are longer than the step")
        } else {
            None
        }
    }
}

/// A backend may mark no phases, or DeltaNet as a whole; what it does mark must be complete.
///
/// No load on the machine can make spans longer than their step, so every step is held to that. Spans that fall
/// short are counted for each rank, and for its prefill and decode steps separately.
pub fn phases_add_up(steps: &[StepTimes], ranks: usize) -> Result<(), String> {
    if let Some((step, fault)) = steps.iter().find_map(|step| Some((step, step.fault(ranks)?))) {
        return Err(format!("{fault} on rank {}: {:?}", step.rank, step.spans));
    }
    for rank in 0..ranks {
        for (kind, is_prefill) in [("prefill", true), ("decode", false)] {
            let marked =
                steps.iter().filter(|step| step.rank == rank && step.is_prefill == is_prefill && step.has_phases());
            let total = marked.clone().count();
            let short: Vec<&StepTimes> = marked.filter(|step| step.falls_short()).collect();
            if short.len() as f64 > MAX_SHORT_STEPS * total as f64 {
                let count = short.len();
                let spans = short[0].marked();
                let run = short[0].in_run;
                return Err(format!(
                    "the spans fall short in {count} of {total} {kind} steps of rank {rank}: \
                     the first took {run:?}, and its spans {spans:?}"
                ));
            }
        }
    }
    Ok(())
}
