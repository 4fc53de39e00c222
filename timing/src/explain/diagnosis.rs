//! Finds the cause of one interval of a request's life.
//!
//! The interval is shared out among the causes. Where the request's own work would have been in
//! time, the largest of the others is to blame; otherwise the largest of all.

use crate::explain::attribution_history::StepTotals;
use crate::explain::attributor::Culprit;
use crate::requests::cause::Cause;
use crate::requests::part::Part;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, Outcome, RequestTimeline};
use crate::units::readable;

/// Steps that lose less than this share of their time are as good as usual.
const NOTABLE_LOSS: f64 = 0.2;
/// A cause that is not the request's own work must account for this share of the overrun.
const SHARE_OF_OVERRUN: f64 = 0.4;
/// The parts in which a request runs in steps, or waits for them.
const STEP_BOUND: [Part; 7] = [
    Part::QueuedBatch,
    Part::QueuedMemory,
    Part::QueuedPrompts,
    Part::Prefill,
    Part::Decode,
    Part::BesidePrefill,
    Part::Preempted,
];

/// A cause, and what backs it up.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Diagnosis {
    pub cause: Cause,
    pub rank: Option<usize>,
    pub phase: Option<&'static str>,
    /// A clause with figures.
    pub evidence: String,
}

/// What a diagnosis is drawn from.
pub(crate) struct Evidence<'a> {
    pub timeline: &'a RequestTimeline,
    pub indicator: Indicator,
    pub interval: &'a Interval,
    /// The steps during the interval.
    pub steps: &'a StepTotals,
    /// How long the whole interval was allowed to take, if it took longer.
    pub allowed_ns: Option<u64>,
}

impl Evidence<'_> {
    pub fn diagnose(&self) -> Diagnosis {
        let (cause, ns) = self.cause();
        let culprits = self.steps.culprits(|culprit| cause_of(culprit) == cause);
        let costliest = culprits.first().map(|&(culprit, _)| culprit);
        let rank = costliest.and_then(Culprit::rank);
        let phase = costliest.and_then(Culprit::phase);
        Diagnosis { cause, rank, phase, evidence: self.evidence(cause, &readable(ns as u64), &culprits) }
    }

    /// The cause, and the nanoseconds that it accounts for.
    fn cause(&self) -> (Cause, f64) {
        let total_ns = self.interval.ns() as f64;
        let is_own = |cause: Cause| matches!(cause, Cause::LongPrompt | Cause::LongAnswer);
        let shares = self.shares();
        let largest = |wanted: &dyn Fn(Cause) -> bool| {
            let candidates = shares.iter().copied().filter(|&(cause, _)| wanted(cause));
            candidates.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are causes of both kinds")
        };
        let own_ns: f64 = shares.iter().filter(|&&(cause, _)| is_own(cause)).map(|(_, ns)| ns).sum();

        match (self.timeline.outcome(), self.allowed_ns.map(|ns| ns as f64)) {
            (Some(Outcome::Rejected), _) => (Cause::Refused, total_ns),
            (Some(Outcome::Error | Outcome::Invalid), None) if self.part(Part::Restart) == 0.0 => (Cause::Unknown, 0.0),
            (_, Some(allowed_ns)) if own_ns < allowed_ns => {
                let (cause, ns) = largest(&|cause| !is_own(cause));
                let is_enough = ns >= SHARE_OF_OVERRUN * (total_ns - allowed_ns);
                if is_enough { self.unless_steps_were_to_blame(cause, ns, allowed_ns) } else { (Cause::Unknown, 0.0) }
            }
            _ => match largest(&|_| true) {
                // An answer's length does not make its gaps long.
                (Cause::LongAnswer, ns) if matches!(self.indicator, Indicator::Itl | Indicator::Tpot) => {
                    let is_batched = self.steps.decode_rows >= 2.0 * self.steps.decoding_steps;
                    (if is_batched { Cause::HeavySteps } else { Cause::Unknown }, ns)
                }
                found => found,
            },
        }
    }

    /// Slow steps fill the batch and the queue. If the request would have been in time at the usual
    /// speed, those are only symptoms.
    fn unless_steps_were_to_blame(&self, cause: Cause, ns: f64, allowed_ns: f64) -> (Cause, f64) {
        let (slowdown, lost_ns) = self.slowdown();
        let is_symptom = matches!(cause, Cause::BatchFull | Cause::KvFull | Cause::OtherPrompts | Cause::HeavySteps);
        let would_have_met = self.interval.ns() as f64 - lost_ns < allowed_ns;
        if is_symptom && would_have_met && lost_ns >= ns / 2.0 { (slowdown, lost_ns) } else { (cause, ns) }
    }

    /// The interval's nanoseconds, shared out.
    fn shares(&self) -> [(Cause, f64); 9] {
        let StepTotals { wall_ns, prompt_ns, heavy_ns, .. } = *self.steps;
        let usual = 1.0 - self.lost_share();
        let usual_ns = |part: Part| usual * self.part(part);

        let own_prompt_ns = usual_ns(Part::Prefill).min(self.own_share_of_prompts() * prompt_ns);
        let sharing_ns = (usual_ns(Part::Prefill) - own_prompt_ns).min(prompt_ns - own_prompt_ns);
        let stalled_ns = usual_ns(Part::BesidePrefill).min(prompt_ns - own_prompt_ns - sharing_ns);
        let decoding_ns = usual_ns(Part::Decode) + usual_ns(Part::BesidePrefill) + usual_ns(Part::Prefill)
            - (own_prompt_ns + sharing_ns + stalled_ns);
        let heavy_share = (heavy_ns / (usual * wall_ns - prompt_ns).max(1.0)).min(1.0);

        // Without the steps, nothing says that the request's own work went at the usual speed.
        let running_ns = self.part(Part::Prefill) + self.part(Part::Decode) + self.part(Part::BesidePrefill);
        let seen = if wall_ns >= running_ns / 2.0 { 1.0 } else { 0.0 };
        let unknown_ns =
            [Part::Intake, Part::Queued, Part::Delivery, Part::Grammar].map(|part| self.part(part)).iter().sum::<f64>();
        [
            (Cause::LongPrompt, seen * own_prompt_ns),
            (Cause::LongAnswer, seen * decoding_ns * (1.0 - heavy_share)),
            (Cause::HeavySteps, seen * decoding_ns * heavy_share),
            (Cause::OtherPrompts, usual_ns(Part::QueuedPrompts) + sharing_ns + stalled_ns),
            (Cause::BatchFull, usual_ns(Part::QueuedBatch)),
            (Cause::KvFull, usual_ns(Part::QueuedMemory) + usual_ns(Part::Preempted)),
            (Cause::Restart, self.part(Part::Restart)),
            self.slowdown(),
            (Cause::Unknown, unknown_ns + (1.0 - seen) * running_ns),
        ]
    }

    /// What made the steps slow, and how much of the interval that cost.
    fn slowdown(&self) -> (Cause, f64) {
        let lost_ns = |cause: Cause| self.steps.lost_ns(|culprit| cause_of(culprit) == cause);
        let causes = [Cause::SlowSteps, Cause::SlowRank, Cause::CpuStarved];
        let cause = causes.into_iter().max_by(|&a, &b| lost_ns(a).total_cmp(&lost_ns(b))).expect("there are three");
        (cause, self.lost_share() * STEP_BOUND.map(|part| self.part(part)).iter().sum::<f64>())
    }

    fn lost_share(&self) -> f64 {
        let share = self.steps.lost_ns(|_| true) / self.steps.wall_ns.max(1.0);
        if share >= NOTABLE_LOSS { share.min(1.0) } else { 0.0 }
    }

    fn own_prompt_tokens(&self) -> usize {
        self.timeline.prompt_tokens.saturating_sub(self.timeline.cached_tokens)
    }

    fn own_share_of_prompts(&self) -> f64 {
        (self.own_prompt_tokens() as f64 / self.steps.prompt_tokens.max(1.0)).min(1.0)
    }

    fn part(&self, part: Part) -> f64 {
        self.interval.parts[part] as f64
    }

    fn evidence(&self, cause: Cause, time: &str, culprits: &[(Culprit, f64)]) -> String {
        let StepTotals { wall_ns, decoding_steps, decode_rows, decode_context, prompt_tokens, prompt_ns, .. } =
            *self.steps;
        match cause {
            Cause::LongPrompt => {
                format!("reading its {} new prompt tokens took {time}, at the usual speed", self.own_prompt_tokens())
            }
            Cause::LongAnswer => {
                format!("writing its {} tokens took {time}, at the usual speed", self.timeline.output_tokens)
            }
            Cause::OtherPrompts => {
                let own = if self.part(Part::Prefill) > 0.0 { self.own_prompt_tokens() as f64 } else { 0.0 };
                let others = (prompt_tokens - own).max(0.0);
                format!("it lost {time} while steps read {others:.0} tokens of other requests' prompts")
            }
            Cause::BatchFull => format!("it waited {time} for a place in the full batch"),
            Cause::KvFull if self.part(Part::Preempted) > self.part(Part::QueuedMemory) => {
                format!("it lost {time} because the KV pool was full and it was preempted")
            }
            Cause::KvFull => format!("it waited {time} for room in the full KV pool"),
            Cause::HeavySteps => {
                let rows = decode_rows / decoding_steps.max(f64::MIN_POSITIVE);
                let context = decode_context / decode_rows.max(f64::MIN_POSITIVE);
                let each = readable(((wall_ns - prompt_ns) / decoding_steps.max(f64::MIN_POSITIVE)) as u64);
                format!(
                    "its steps took {each} each, as is usual for {rows:.0} rows with {context:.0} tokens of context"
                )
            }
            Cause::SlowRank | Cause::CpuStarved | Cause::SlowSteps => {
                let times = 1.0 / (1.0 - self.lost_share()).max(1e-6);
                format!(
                    "it lost {time} because {}, and steps took {times:.1}× the usual",
                    name_culprits(cause, culprits)
                )
            }
            Cause::Restart => format!("it lost {time} because a rank failed and the ranks were rebuilt"),
            Cause::Refused => "the engine was full or not ready".to_owned(),
            Cause::Unknown => self.largest_part(),
        }
    }

    fn largest_part(&self) -> String {
        let (part, ns) = self.interval.parts.iter().max_by_key(|&(_, ns)| ns).expect("there are parts");
        let speed = if part == Part::Decode && self.steps.steps > 0.0 && self.lost_share() == 0.0 {
            " at the usual speed"
        } else {
            ""
        };
        format!("{} went in {}{speed}, and the evidence names no cause", readable(ns), part.name())
    }
}

pub(crate) fn cause_of(culprit: Culprit) -> Cause {
    match culprit {
        Culprit::Starved(_) => Cause::CpuStarved,
        Culprit::Rank(..) => Cause::SlowRank,
        Culprit::Part(_) | Culprit::Forward { .. } | Culprit::Paused(_) => Cause::SlowSteps,
    }
}

/// The costliest, and with it any other rank that cost a third as much.
fn name_culprits(cause: Cause, culprits: &[(Culprit, f64)]) -> String {
    let Some(&(_, most_ns)) = culprits.first() else { return cause.clause().to_owned() };
    let named = if cause == Cause::SlowRank { 3 } else { 1 };
    let notable = culprits.iter().take(named).filter(|&&(_, ns)| ns >= most_ns / 3.0);
    notable.map(|(culprit, _)| culprit.to_string()).collect::<Vec<_>>().join(" and ")
}
