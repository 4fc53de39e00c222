//! Finds the cause of one interval of a request's timeline.
//!
//! The interval is shared out among the causes. If the request's own work would have been in time, the
//! largest of the other shares is the cause, and otherwise the largest of all.

use std::time::{Duration, Instant};

use crate::events::StalledProcess;
use crate::explain::attribution_history::StepTotals;
use crate::explain::attributor::Culprit;
use crate::requests::cause::{Cause, CauseTime};
use crate::requests::part::Part;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, Outcome, RequestTimeline};
use crate::units::{Nanos, readable};

/// Steps that lose less than this share of their time count as having lost none.
const MIN_LOST_SHARE: f64 = 0.2;
/// A cause that is not the request's own work must account for this share of the overrun.
const MIN_SHARE_OF_OVERRUN: f64 = 0.4;
/// A cause is listed if it accounts for this share of the lost time.
const MIN_LISTED_SHARE: f64 = 0.1;
/// The parts in which a request runs in steps.
const RUNNING: [Part; 3] = [Part::Prefill, Part::Decode, Part::BesidePrefill];
/// The parts in which it waits for steps to make room, before it is admitted and afterwards.
const QUEUED: [Part; 2] = [Part::QueuedBatch, Part::QueuedMemory];
const HELD_BACK: [Part; 2] = [Part::QueuedPrompts, Part::Preempted];

/// A cause, and what backs it up.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Diagnosis {
    pub cause: Cause,
    pub causes: Vec<CauseTime>,
    pub process: Option<StalledProcess>,
    pub rank: Option<usize>,
    pub phase: Option<&'static str>,
    /// A clause with figures.
    pub evidence: String,
}

/// What a diagnosis is drawn from.
pub(crate) struct Evidence<'a> {
    timeline: &'a RequestTimeline,
    indicator: Indicator,
    interval: &'a Interval,
    /// The steps during the interval.
    steps: StepTotals,
    /// Those before the request's admission and those after it. Both are all the steps if the interval began later.
    queued_steps: StepTotals,
    admitted_steps: StepTotals,
    /// How long the whole interval was allowed to take, if it took longer.
    allowed: Option<Nanos>,
}

impl<'a> Evidence<'a> {
    /// `steps_between` sums the steps between two moments.
    pub fn new(
        timeline: &'a RequestTimeline,
        indicator: Indicator,
        interval: &'a Interval,
        allowed: Option<Nanos>,
        steps_between: impl Fn(Instant, Instant) -> StepTotals,
    ) -> Self {
        let Interval { start, end, parts, .. } = *interval;
        let steps = steps_between(start, end);
        let (queued_steps, admitted_steps) = if start == timeline.arrived {
            let queued_ns = [Part::Intake, Part::Queued].into_iter().chain(QUEUED).map(|part| parts[part]).sum();
            let admitted = end.min(start + Duration::from_nanos(queued_ns));
            (steps_between(start, admitted), steps_between(admitted, end))
        } else {
            (steps.clone(), steps.clone())
        };
        Self { timeline, indicator, interval, steps, queued_steps, admitted_steps, allowed }
    }

    pub fn diagnose(&self) -> Diagnosis {
        let shares = self.shares();
        let (cause, time) = self.cause(&shares);
        let culprits = self.steps.culprits(|culprit| culprit.cause() == cause);
        let costliest = culprits.first().map(|&(culprit, _)| culprit);
        let rank = costliest.and_then(Culprit::rank);
        let phase = costliest.and_then(Culprit::phase);
        let process =
            (cause == Cause::Frontend).then_some(StalledProcess::Frontend).or(costliest.and_then(Culprit::process));
        let causes = self.causes(shares, cause, time);
        Diagnosis { cause, causes, process, rank, phase, evidence: self.clause(cause, time, &culprits) }
    }

    /// The shares that are worth listing beside `main`. The request's own work is lost time only if it is the cause.
    fn causes(&self, shares: Vec<(Cause, Nanos)>, main: Cause, main_time: Nanos) -> Vec<CauseTime> {
        let (slowdown, lost) = self.slowdown();
        let others = shares.into_iter().filter(|&(cause, _)| cause != slowdown && is_own(cause) <= is_own(main));
        let all_losses = self.steps.lost(|_| true);
        let of_steps = Cause::ALL.map(|cause| (cause, lost * self.lost_to(cause).share_of(all_losses)));
        let mut shares: Vec<(Cause, Nanos)> = others.chain(of_steps).collect();
        if !shares.iter().any(|&(cause, time)| cause == main && time > Nanos::ZERO) {
            shares = vec![(main, main_time)];
        }
        let total: Nanos = shares.iter().map(|&(_, time)| time).sum();
        shares.retain(|&(_, time)| time > Nanos::ZERO && time >= total * MIN_LISTED_SHARE);
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        shares.into_iter().map(|(cause, time)| CauseTime { cause, ns: time.whole() }).collect()
    }

    /// The cause, and the time that it accounts for.
    fn cause(&self, shares: &[(Cause, Nanos)]) -> (Cause, Nanos) {
        const UNKNOWN: (Cause, Nanos) = (Cause::Unknown, Nanos::ZERO);
        let total = Nanos::from(self.interval.ns());
        let largest = |wanted: &dyn Fn(Cause) -> bool| {
            let candidates = shares.iter().copied().filter(|&(cause, _)| wanted(cause));
            candidates.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are causes of both kinds")
        };
        let own_work: Nanos = shares.iter().filter(|&&(cause, _)| is_own(cause)).map(|&(_, time)| time).sum();

        match (self.timeline.outcome(), self.allowed) {
            (Some(Outcome::Rejected), _) => (Cause::Refused, total),
            _ if self.timeline.has_lost_its_engine() && self.interval.parts[Part::Restart] > 0 => {
                (Cause::Failed, self.part(Part::Restart))
            }
            (Some(Outcome::Error | Outcome::Invalid), None) if self.part(Part::Restart) == Nanos::ZERO => UNKNOWN,
            (_, Some(allowed)) if own_work < allowed => {
                let (cause, time) = largest(&|cause| !is_own(cause));
                let is_enough = time >= (total - allowed) * MIN_SHARE_OF_OVERRUN;
                if is_enough { self.root_cause(cause, time, allowed) } else { UNKNOWN }
            }
            _ => match largest(&|_| true) {
                // An answer's length does not make its gaps long.
                (Cause::LongAnswer, time) if matches!(self.indicator, Indicator::Itl | Indicator::Tpot) => {
                    let is_batched = self.steps.decode_rows >= 2.0 * self.steps.decoding_steps;
                    (if is_batched { Cause::HeavySteps } else { Cause::Unknown }, time)
                }
                (Cause::LongAnswer, time) if self.indicator == Indicator::Ttft => (Cause::Unknown, time),
                found => found,
            },
        }
    }

    /// Slow steps fill the batch and the queue. Those are only symptoms if the request would have been in time
    /// without its lost time (`total − lost < allowed`), and that is at least half of the symptom's `time`.
    fn root_cause(&self, cause: Cause, time: Nanos, allowed: Nanos) -> (Cause, Nanos) {
        let (slowdown, lost) = self.slowdown();
        let is_symptom = matches!(cause, Cause::BatchFull | Cause::KvFull | Cause::OtherPrompts | Cause::HeavySteps);
        let would_have_met = Nanos::from(self.interval.ns()) - lost < allowed;
        if is_symptom && would_have_met && lost >= time / 2.0 { (slowdown, lost) } else { (cause, time) }
    }

    /// The interval, shared out. The frontend's stall comes first, and the parts divide what is left.
    fn shares(&self) -> Vec<(Cause, Nanos)> {
        let frontend = self.frontend_time();
        let rest = 1.0 - frontend.share_of(self.interval.ns().into());
        let of_parts = self.shares_of_parts().map(|(cause, time)| (cause, time * rest));
        of_parts.into_iter().chain([(Cause::Frontend, frontend)]).collect()
    }

    /// The frontend's stall counts only as far as the engine lost no time, since a whole machine can stall. It is also at
    /// most the time in which the request was with the frontend, or had a token that was not delivered.
    fn frontend_time(&self) -> Nanos {
        let stalled = self.steps.frontend_stall.map_or(Nanos::ZERO, |stall| stall.time);
        // Every decode step makes a token, so a first token needs none of them, and a gap needs one.
        let undelivered_share = match self.indicator {
            Indicator::Ttft => 1.0,
            Indicator::Itl if self.steps.decoding_steps > 2.0 => 1.0 - 1.0 / self.steps.decoding_steps,
            _ => 0.0,
        };
        let undelivered = self.sum([Part::Decode, Part::BesidePrefill]) * undelivered_share;
        let held_back = self.sum([Part::Queued, Part::Delivery]) + undelivered;
        (stalled - self.steps.lost(|_| true)).min(held_back).max(Nanos::ZERO)
    }

    /// A part that depends on steps first gives up the share that those steps lost:
    /// `normal(part) = part × (1 − lost share)`. A wait is measured, so it gives up only losses that were measured too.
    /// The time in which the request ran also gives up the steps' unexplained share, and the rest is divided so:
    ///
    /// - `own_prefill` is the steps' prefill time × its share of their prompt tokens, up to `normal(prefill)`.
    /// - `others_prefill` is the rest of the steps' prefill time, up to what is left of `normal(prefill)` and
    ///   `normal(beside_prefill)`.
    /// - `decode` is all that remains. Its heavy share is that of the steps: `heavy_decode / (normal wall − prefill)`.
    fn shares_of_parts(&self) -> [(Cause, Nanos); 10] {
        let StepTotals { wall, prefill, heavy_decode, unexplained, .. } = self.steps;
        let unexplained_share = self.admitted_steps.unexplained.share_of(self.admitted_steps.wall);
        let normal_share = (1.0 - lost_share(&self.admitted_steps, |_| true) - unexplained_share).max(0.0);
        let normal = |part: Part| self.part(part) * normal_share;
        let waited = |part: Part| self.part(part) - self.lost_in_wait(part);

        let running = self.sum(RUNNING);
        let own_prefill = normal(Part::Prefill).min(prefill * self.own_share_of_prompts());
        let others_prefill = (normal(Part::Prefill) + normal(Part::BesidePrefill)).min(prefill) - own_prefill;
        let decode = running * normal_share - own_prefill - others_prefill;
        let normal_wall = wall * (1.0 - lost_share(&self.steps, |_| true)) - unexplained;
        let heavy_share = heavy_decode.share_of(normal_wall - prefill).min(1.0);

        // Unless half of its steps were reported, nothing says that the request's own work went at a normal speed.
        let known = if wall >= running / 2.0 { 1.0 } else { 0.0 };
        let elsewhere = self.sum([Part::Intake, Part::Queued, Part::Delivery]);
        [
            (Cause::LongPrompt, own_prefill * known),
            (Cause::LongAnswer, decode * (1.0 - heavy_share) * known),
            (Cause::HeavySteps, decode * heavy_share * known),
            (Cause::OtherPrompts, waited(Part::QueuedPrompts) + others_prefill),
            (Cause::BatchFull, waited(Part::QueuedBatch)),
            (Cause::KvFull, waited(Part::QueuedMemory) + waited(Part::Preempted)),
            (Cause::Restart, self.part(Part::Restart)),
            (Cause::Grammar, self.part(Part::Grammar)),
            self.slowdown(),
            (Cause::Unknown, elsewhere + running * unexplained_share.max(1.0 - known)),
        ]
    }

    /// What made the steps slow, and what that cost the request: what its parts gave up.
    fn slowdown(&self) -> (Cause, Nanos) {
        let causes = self.steps.losses.iter().map(|(culprit, _)| culprit.cause());
        let cause = causes.max_by(|&a, &b| self.lost_to(a).total_cmp(&self.lost_to(b))).unwrap_or(Cause::SlowSteps);
        let while_running = self.sum(RUNNING) * lost_share(&self.admitted_steps, |_| true);
        let while_waiting: Nanos = QUEUED.into_iter().chain(HELD_BACK).map(|part| self.lost_in_wait(part)).sum();
        (cause, while_running + while_waiting)
    }

    fn lost_in_wait(&self, part: Part) -> Nanos {
        let steps = if QUEUED.contains(&part) { &self.queued_steps } else { &self.admitted_steps };
        (self.part(part) * lost_share(steps, Culprit::is_measured)).min(steps.lost(Culprit::is_measured))
    }

    fn lost_to(&self, cause: Cause) -> Nanos {
        self.steps.lost(|culprit| culprit.cause() == cause)
    }

    fn own_prompt_tokens(&self) -> usize {
        self.timeline.prompt_tokens.saturating_sub(self.timeline.cached_tokens)
    }

    fn own_share_of_prompts(&self) -> f64 {
        (self.own_prompt_tokens() as f64 / self.steps.prompt_tokens.max(1.0)).min(1.0)
    }

    fn part(&self, part: Part) -> Nanos {
        self.interval.parts[part].into()
    }

    fn sum(&self, parts: impl IntoIterator<Item = Part>) -> Nanos {
        parts.into_iter().map(|part| self.part(part)).sum()
    }

    fn clause(&self, cause: Cause, time: Nanos, culprits: &[(Culprit, Nanos)]) -> String {
        let StepTotals { wall, decoding_steps, decode_rows, decode_context, prompt_tokens, prefill, .. } = self.steps;
        match cause {
            Cause::LongPrompt => {
                format!(
                    "prefilling its {} uncached prompt tokens took {time}, at the baseline speed",
                    self.own_prompt_tokens()
                )
            }
            Cause::LongAnswer => {
                format!("decoding its {} tokens took {time}, at the baseline speed", self.timeline.output_tokens)
            }
            Cause::OtherPrompts => {
                let own = if self.part(Part::Prefill) > Nanos::ZERO { self.own_prompt_tokens() as f64 } else { 0.0 };
                let others = (prompt_tokens - own).max(0.0);
                format!("it lost {time} while steps prefilled {others:.0} tokens of other requests' prompts")
            }
            Cause::BatchFull => format!("it waited {time} for a place in the full batch"),
            Cause::KvFull if self.part(Part::Preempted) > self.part(Part::QueuedMemory) => {
                format!("it lost {time} because the KV cache was full and it was preempted")
            }
            Cause::KvFull => format!("it waited {time} for room in the full KV cache"),
            Cause::HeavySteps => {
                let rows = decode_rows / decoding_steps.max(f64::MIN_POSITIVE);
                let context = decode_context / decode_rows.max(f64::MIN_POSITIVE);
                let each = (wall - prefill) / decoding_steps.max(f64::MIN_POSITIVE);
                format!(
                    "its steps took {each} each, which is the baseline for {rows:.0} rows with {context:.0} tokens of context"
                )
            }
            Cause::SlowRank | Cause::CpuStarved | Cause::SlowSteps => {
                let times = 1.0 / (1.0 - self.steps.lost(|_| true).share_of(wall)).max(1e-6);
                format!(
                    "it lost {time} because {}, and steps took {times:.1}× the baseline",
                    name_culprits(cause, culprits)
                )
            }
            Cause::Gc | Cause::Compile | Cause::Paused => {
                format!("it lost {time} because {}", name_culprits(cause, culprits))
            }
            Cause::Frontend => {
                let did = self.steps.frontend_stall.map_or("stalled", |stall| stall.kind.predicate());
                format!("it lost {time} because the frontend's process {did}, while the engine was not held up")
            }
            Cause::Grammar => format!("it waited {time} for the masks of its grammar"),
            Cause::Failed => format!("the engine hung or died, and it waited {time} before it was ended"),
            Cause::Restart => format!("it lost {time} because a rank failed and the ranks were rebuilt"),
            Cause::Refused => "the engine was full or not ready".to_owned(),
            Cause::Unknown => self.largest_part(),
        }
    }

    fn largest_part(&self) -> String {
        let (part, ns) = self.interval.parts.iter().max_by_key(|&(_, ns)| ns).expect("there are parts");
        let speed = match part {
            _ if RUNNING.contains(&part) && self.steps.unexplained > self.steps.wall * MIN_LOST_SHARE => {
                ", in steps of a shape that has no baseline yet"
            }
            Part::Decode if self.steps.steps > 0.0 && lost_share(&self.admitted_steps, |_| true) == 0.0 => {
                " at the baseline speed"
            }
            _ => "",
        };
        format!("{} went in {}{speed}, and the evidence names no cause", readable(ns), part.name())
    }
}

/// The steps' losses to the `wanted` culprits, over their wall time.
fn lost_share(steps: &StepTotals, wanted: impl Fn(Culprit) -> bool) -> f64 {
    let share = steps.lost(wanted).share_of(steps.wall);
    if share >= MIN_LOST_SHARE { share.min(1.0) } else { 0.0 }
}

fn is_own(cause: Cause) -> bool {
    matches!(cause, Cause::LongPrompt | Cause::LongAnswer)
}

/// The costliest, and with it any other rank that cost a third as much.
fn name_culprits(cause: Cause, culprits: &[(Culprit, Nanos)]) -> String {
    let Some(&(_, highest)) = culprits.first() else { return cause.clause().to_owned() };
    let named = if cause == Cause::SlowRank { 3 } else { 1 };
    let notable = culprits.iter().take(named).filter(|&&(_, lost)| lost >= highest / 3.0);
    notable.map(|(culprit, _)| culprit.to_string()).collect::<Vec<_>>().join(" and ")
}
