//! Whether the phases that a backend marks account for its time.

use std::time::Duration;

use stepwatch_timing::{Activity, Phase, Span};

/// The least share of `run` that spans must cover. A device's clock misses the host's part.
const LEAST_COVERED: f64 = 0.75;
/// How far spans may exceed the host's time, since clocks run at slightly different rates.
const MOST_COVERED: f64 = 1.05;
/// Allows for waking the host, and for a coarse device clock.
const SLACK: Duration = Duration::from_micros(100);

/// One rank's step: what the backend said of it, and what the suite's own clock saw.
pub struct StepTimes {
    pub rank: usize,
    pub spans: Vec<Span>,
    /// The time in `Backend::run`, all of which the step was under way.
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

    fn agrees_with_the_clock(&self) -> bool {
        let least = self.in_run.mul_f64(LEAST_COVERED).saturating_sub(SLACK);
        let most = self.since_launch.mul_f64(MOST_COVERED) + SLACK;
        (least..=most).contains(&self.marked())
    }

    fn fault(&self, ranks: usize) -> Option<&'static str> {
        let has_delta_parts = self.has(|activity| Phase::DELTA.map(Activity::Phase).contains(&activity));
        if self.has_phases() && self.has(|activity| activity == Activity::Forward) {
            Some("part of the forward pass is in no phase")
        } else if has_delta_parts && self.has(|activity| activity == Phase::LinearAttn.into()) {
            Some("DeltaNet's five phases do not add up to linear_attn")
        } else if ranks == 1 && self.has(|activity| activity == Phase::Nccl.into()) {
            Some("a lone rank spent time in nccl")
        } else {
            None
        }
    }
}

/// A backend may mark no phases, or DeltaNet as a whole; what it does mark must be complete.
///
/// On a busy machine a thread can lose its core outside any span, so only a rank none of whose
/// steps agrees with the clock is at fault.
pub fn phases_add_up(steps: &[StepTimes], ranks: usize) -> Result<(), String> {
    if let Some((step, fault)) = steps.iter().find_map(|step| Some((step, step.fault(ranks)?))) {
        return Err(format!("{fault} on rank {}: {:?}", step.rank, step.spans));
    }
    for rank in 0..ranks {
        let mut marked = steps.iter().filter(|step| step.rank == rank && step.has_phases());
        if !marked.clone().any(StepTimes::agrees_with_the_clock)
            && let Some(last) = marked.next_back()
        {
            let spans = last.marked();
            let run = last.in_run;
            return Err(format!(
                "no step of rank {rank} agrees with the clock: the last took {run:?}, and its spans {spans:?}"
            ));
        }
    }
    Ok(())
}
