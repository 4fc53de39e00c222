//! Picks the cause of one interval of a request's timeline from its shares, and words the evidence.
//!
//! If the request's own work would have been in time, the largest of the other shares is the cause, and otherwise the
//! largest of all.

use std::sync::Arc;

use crate::events::stall::{Process, StallKind};
use crate::explain::attribution_history::StepTotals;
use crate::explain::culprit::Culprit;
use crate::explain::shares::{BacklogShare, RUNNING, Shares, Subject};
use crate::requests::cause::{Cause, EvidenceKind};
use crate::requests::part::Part;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, Outcome};
use crate::sync::lock;
use crate::units::{Nanos, readable};

/// A cause that is not the request's own work must account for this share of the overrun.
const MIN_SHARE_OF_OVERRUN: f64 = 0.4;
/// Or else all such causes together must account for this share.
const MIN_JOINT_SHARE_OF_OVERRUN: f64 = 0.8;
/// One that is inferred from a baseline must also account for this share of the interval.
const MIN_INFERRED_SHARE: f64 = 0.1;
/// Starvation is the cause, whatever else happened, from this share of the interval.
const DOMINANT_STARVATION: f64 = 0.7;
/// A request that met its SLOs is not said to have lost less than this to starvation, which is a few time slices.
const MIN_STARVATION: Nanos = Nanos(50e6);
const WITHOUT_BASELINE: &str = ", in steps of a shape that has no baseline yet";

/// A cause, and what backs it up.
#[derive(Clone, Debug)]
pub(super) struct Diagnosis {
    pub cause: Cause,
    /// Every cause's time. The request's own work is lost time only if it is the cause.
    pub lost: Vec<(Cause, Nanos)>,
    pub process: Option<Process>,
    pub stall_kind: Option<StallKind>,
    pub rank: Option<usize>,
    pub phase: Option<&'static str>,
    pub stack: Option<Arc<[String]>>,
    /// The slowdown during which its queue built up, if the cause is a wait that it accounts for.
    pub behind: Option<Culprit>,
    /// Whether its steps were slow or heavy, and mostly ran outside their CUDA graphs.
    pub fell_out_of_graph: bool,
    /// Whether its steps were heavy with drafts, rather than with rows.
    pub is_for_drafts: bool,
    /// A clause with figures.
    pub evidence: String,
}

/// What a diagnosis is drawn from.
pub(super) struct Evidence<'a> {
    subject: Subject<'a>,
    indicator: Indicator,
    interval: Interval,
    /// How long the whole interval was allowed to take, if it took longer.
    allowed: Option<Nanos>,
    pub shares: Shares,
}

impl<'a> Evidence<'a> {
    pub fn new(subject: Subject<'a>, indicator: Indicator, interval: Interval, allowed: Option<Nanos>) -> Self {
        Self { subject, indicator, interval, allowed, shares: Shares::new(subject, indicator, &interval) }
    }

    pub fn diagnose(&self) -> Diagnosis {
        let cause = self.cause();
        let time = self.time_of(cause);
        let culprit = self.named_culprit(cause);
        let failed_rank =
            self.subject.timeline.failure.as_ref().filter(|_| cause == Cause::Failed).and_then(|hang| hang.rank);
        let rank = failed_rank.or(culprit.and_then(Culprit::rank));
        let frontend = (cause == Cause::Frontend).then_some(Process::Frontend(self.subject.timeline.info.frontend));
        let process = culprit.and_then(Culprit::process).or(frontend).or(failed_rank.map(Process::Rank));
        let lost = match cause {
            Cause::Refused | Cause::Failed => vec![(cause, time)],
            _ => self.shares.iter().filter(|&(other, _)| !is_own(other) || is_own(cause)).collect(),
        };
        let StepTotals { outside_graph, wall, .. } = self.shares.steps;
        let fell_out_of_graph = matches!(cause, Cause::SlowSteps | Cause::HeavySteps) && outside_graph > wall / 2.0;
        let graph_clause = if fell_out_of_graph { "; they fell out of their CUDA graphs" } else { "" };
        let behind = self.slowdown_behind(cause);
        let backlog_clause = match behind {
            Some(culprit) => format!(", in a queue that built up while {culprit}"),
            None if cause != Cause::Unknown && self.is_of_backlog(cause) => {
                "; most of that was in the queue that built up meanwhile".to_owned()
            }
            None => String::new(),
        };
        Diagnosis {
            cause,
            behind,
            lost,
            process,
            stall_kind: culprit.and_then(Culprit::stall_kind),
            rank,
            phase: culprit.and_then(Culprit::phase),
            stack: self.stack(behind.map_or(cause, Culprit::cause), process.or(rank.map(Process::Rank))),
            fell_out_of_graph,
            is_for_drafts: cause == Cause::HeavySteps && self.has_more_drafts_than_rows(),
            evidence: self.clause(cause, time) + &backlog_clause + graph_clause,
        }
    }

    /// Whether the request's own drafts were more of its steps' work than the other requests' rows.
    fn has_more_drafts_than_rows(&self) -> bool {
        let StepTotals { decode_rows, decoding_steps, .. } = self.shares.steps;
        let timeline = self.subject.timeline;
        timeline.draft_tokens as f64 / timeline.token_steps() > (decode_rows / decoding_steps - 1.0).max(0.0)
    }

    fn total(&self) -> Nanos {
        self.interval.ns().into()
    }

    fn time_of(&self, cause: Cause) -> Nanos {
        match cause {
            Cause::Refused => self.total(),
            Cause::Failed => {
                let wait = self.subject.timeline.wait_for_token(self.interval.end);
                wait.map_or(self.total(), |wait| wait.ns().into())
            }
            _ => self.shares.of(cause),
        }
    }

    fn cause(&self) -> Cause {
        let timeline = self.subject.timeline;
        let is_up_to_the_end = timeline.ended.is_some_and(|(_, at)| self.interval.end >= at);
        match (timeline.outcome(), self.allowed) {
            (Some(Outcome::Rejected), _) => Cause::Refused,
            _ if timeline.failure.is_some() && is_up_to_the_end => Cause::Failed,
            (Some(Outcome::Error | Outcome::Invalid), None) if self.interval.parts[Part::Restart] == 0 => {
                Cause::Unknown
            }
            _ => self.weigh_starvation(self.cause_apart_from_starvation()),
        }
    }

    fn own_work(&self) -> Nanos {
        self.sum(is_own)
    }

    fn sum(&self, wanted: impl Fn(Cause) -> bool) -> Nanos {
        self.shares.iter().filter(|&(cause, _)| wanted(cause)).map(|(_, time)| time).sum()
    }

    fn largest(&self, wanted: impl Fn(Cause) -> bool) -> (Cause, Nanos) {
        let candidates = self.shares.iter().filter(|&(cause, _)| cause != Cause::CpuStarved && wanted(cause));
        candidates.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are causes of every kind")
    }

    fn would_have_met_without(&self, time: Nanos) -> bool {
        self.allowed.is_some_and(|allowed| self.total() - time < allowed)
    }

    /// Starvation stretches everything alike. This is another cause's `time` with its part of that.
    fn stretched(&self, time: Nanos) -> Nanos {
        time * self.total().share_of(self.total() - self.shares.of(Cause::CpuStarved))
    }

    /// Every request has some jitter, so one that met its SLOs has lost time to a fault only if that was most of its time.
    fn is_jitter(&self, cause: Cause) -> bool {
        use Cause::{Frontend, Gil, Lockstep, Regression, SlowRank, SlowReplica, SlowSteps};
        let is_fault = matches!(cause, SlowSteps | SlowRank | Frontend | Regression | SlowReplica | Lockstep | Gil);
        self.allowed.is_none() && is_fault && self.shares.of(cause) < self.total() / 2.0
    }

    fn cause_apart_from_starvation(&self) -> Cause {
        let Some(allowed) = self.allowed.filter(|&allowed| self.own_work() < allowed) else {
            return match (self.largest(|cause| !self.is_jitter(cause)).0, self.indicator) {
                // An answer's length does not make its gaps long.
                (Cause::LongAnswer, Indicator::Itl | Indicator::Tpot) => {
                    let StepTotals { decode_rows, decoding_steps, .. } = self.shares.steps;
                    if decode_rows >= 2.0 * decoding_steps { Cause::HeavySteps } else { Cause::Unknown }
                }
                (Cause::LongAnswer, Indicator::Ttft) => Cause::Unknown,
                (cause, _) => cause,
            };
        };
        let (cause, time) = self.largest(|cause| !is_own(cause));
        let stretched = self.stretched(time);
        let is_slight =
            cause.evidence() == Some(EvidenceKind::Inferred) && stretched < self.total() * MIN_INFERRED_SHARE;
        let overrun = self.total() - allowed;
        let is_named = |other| !is_own(other) && !matches!(other, Cause::Unknown | Cause::CpuStarved);
        let is_explained =
            stretched >= overrun * MIN_SHARE_OF_OVERRUN || self.sum(is_named) >= overrun * MIN_JOINT_SHARE_OF_OVERRUN;
        if is_slight || !is_explained {
            return Cause::Unknown;
        }
        self.root_cause(cause, time)
    }

    /// Slow steps fill the batch and the queue. Those are only symptoms if the request would have been in time
    /// without the steps' loss, and that is at least half of the symptom's `time`, or if several faults outweigh them.
    fn root_cause(&self, cause: Cause, time: Nanos) -> Cause {
        let is_symptom = matches!(cause, Cause::BatchFull | Cause::KvFull | Cause::OtherPrompts | Cause::HeavySteps);
        let of_steps = |other| {
            other == Cause::SlowSteps || self.shares.steps.losses.iter().any(|(culprit, _)| culprit.cause() == other)
        };
        let (slowdown, lost) = self.largest(of_steps);
        let is_fault = |other| {
            other != Cause::CpuStarved && self.shares.losses.of(|culprit| culprit.cause() == other) > Nanos::ZERO
        };
        if is_symptom && self.would_have_met_without(lost) && lost >= time / 2.0 {
            slowdown
        } else if is_symptom && self.sum(is_fault) > time {
            self.largest(is_fault).0
        } else {
            cause
        }
    }

    /// A busy machine takes a share of every request, including those that are slow for another reason. So starvation
    /// takes the place of `other` only if it dominates, or if it is what made the request late.
    fn weigh_starvation(&self, other: Cause) -> Cause {
        let starved = self.shares.of(Cause::CpuStarved);
        let timeline = self.subject.timeline;
        let is_still_waiting = timeline.ended.is_none() && timeline.output_tokens == 0;
        let is_cause = match (other, self.allowed) {
            (_, None) if starved < MIN_STARVATION => false,
            // Nothing shows yet that a place would have come in time on an idle machine.
            (Cause::BatchFull | Cause::KvFull, _) if is_still_waiting => false,
            _ if starved >= self.total() * DOMINANT_STARVATION => true,
            (Cause::Unknown, Some(allowed)) => {
                if let Some(own) = self.unusual_length().filter(|_| self.stretched(self.own_work()) >= allowed) {
                    return own;
                }
                starved >= self.shares.of(other) && starved >= (self.total() - allowed) * MIN_SHARE_OF_OVERRUN
            }
            // A host that waits for a core starts late, and the kernel does not count all of that as its wait.
            (Cause::SlowRank, _) if matches!(self.named_culprit(other), Some(Culprit::LateRank(_))) => {
                starved >= self.shares.of(other)
            }
            (Cause::HeavySteps, _) => self.would_have_met_without(starved) || starved >= self.shares.of(other) * 2.0,
            _ => self.would_have_met_without(starved) && starved >= self.stretched(self.shares.of(other)),
        };
        if is_cause && starved > Nanos::ZERO { Cause::CpuStarved } else { other }
    }

    /// Its own work, if that is far longer than that of any request which met the SLOs on this machine. The length is
    /// then what sets it apart from them.
    fn unusual_length(&self) -> Option<Cause> {
        let (prompt_tokens, output_tokens) = lock(self.subject.history).longest_in_time?;
        let (own, _) = self.largest(is_own);
        let is_unusual = match (own, self.indicator) {
            (Cause::LongPrompt, Indicator::Ttft | Indicator::E2e) => self.subject.own_prompt_tokens > 2 * prompt_tokens,
            (Cause::LongAnswer, Indicator::E2e) => self.subject.timeline.output_tokens > 2 * output_tokens,
            _ => false,
        };
        is_unusual.then_some(own)
    }

    /// The costliest culprit of `cause`, if culprits account for most of that cause's time.
    fn named_culprit(&self, cause: Cause) -> Option<Culprit> {
        let is_of_cause = |culprit: Culprit| culprit.cause() == cause;
        let losses = &self.shares.losses;
        losses.costliest(is_of_cause).filter(|_| losses.of(is_of_cause) >= self.shares.of(cause) / 2.0)
    }

    /// Whether most of the time of `cause` is a wait in the queue that it left behind.
    fn is_of_backlog(&self, cause: Cause) -> bool {
        let Some(BacklogShare { delays, .. }) = &self.shares.backlog else { return false };
        let time =
            if cause == Cause::Unknown { delays.unknown } else { delays.faults.of(|culprit| culprit.cause() == cause) };
        time > (self.shares.of(cause) / 2.0).max(self.total() * MIN_INFERRED_SHARE)
    }

    fn slowdown_behind(&self, cause: Cause) -> Option<Culprit> {
        let slowdowns = &self.shares.backlog.as_ref()?.delays.slowdowns;
        let is_wait = matches!(cause, Cause::BatchFull | Cause::KvFull | Cause::OtherPrompts);
        // Starvation during the wait itself is among its causes already.
        let unlisted = slowdowns.total() - self.shares.of(Cause::CpuStarved);
        let is_behind = unlisted >= self.shares.of(cause) / 2.0 && self.would_have_met_without(slowdowns.total());
        slowdowns.costliest(|_| true).filter(|_| is_wait && is_behind)
    }

    /// A stack says nothing of a wait for room, or of a process that did not run.
    fn stack(&self, cause: Cause, process: Option<Process>) -> Option<Arc<[String]>> {
        use Cause::{Compile, Failed, Frontend, Gc, Gil, Grammar, SlowRank, SlowSteps, Unknown};
        let may_have_stalled = cause == Cause::LongPrompt && self.allowed.is_some() && self.lacks_baseline();
        let is_in_code = [Compile, Failed, Frontend, Gc, Gil, Grammar, SlowRank, SlowSteps, Unknown].contains(&cause);
        if !may_have_stalled && !is_in_code {
            return None;
        }
        let Interval { start, end, .. } = self.interval;
        let holds_gil = self.named_culprit(cause).and_then(Culprit::stall_kind) == Some(StallKind::Gil);
        let history = lock(self.subject.history);
        let of_backlog = || history.stack_between(self.shares.backlog.as_ref()?.since, end, process, holds_gil);
        history.stack_between(start, end, process, holds_gil).or_else(of_backlog)
    }

    fn lacks_baseline(&self) -> bool {
        self.shares.steps.without_baseline > self.shares.steps.wall / 2.0
    }

    fn clause(&self, cause: Cause, time: Nanos) -> String {
        let Subject { timeline, own_prompt_tokens, history } = self.subject;
        let StepTotals { wall, decoding_steps, decode_rows, decode_context, prompt_tokens, prefill, .. } =
            self.shares.steps;
        let parts = self.interval.parts;
        let speed = if self.lacks_baseline() { WITHOUT_BASELINE } else { ", at the baseline speed" };
        match cause {
            Cause::LongPrompt => {
                format!("prefilling its {own_prompt_tokens} uncached prompt tokens took {time}{speed}")
            }
            Cause::LongAnswer => format!("decoding its {} tokens took {time}{speed}", timeline.output_tokens),
            Cause::OtherPrompts => {
                let own = if parts[Part::Prefill] > 0 { own_prompt_tokens as f64 } else { 0.0 };
                let others = (prompt_tokens - own).max(0.0);
                format!("it lost {time} while steps prefilled {others:.0} tokens of other requests' prompts")
            }
            Cause::BatchFull => format!("it waited {time} for a place in the full batch"),
            Cause::KvFull if parts[Part::Preempted] > parts[Part::QueuedMemory] => {
                format!("it lost {time} because the KV cache was full and it was preempted")
            }
            Cause::KvFull => format!("it waited {time} for room in the full KV cache"),
            Cause::HeavySteps => {
                let rows = decode_rows / decoding_steps.max(f64::MIN_POSITIVE);
                let context = decode_context / decode_rows.max(f64::MIN_POSITIVE);
                let each = (wall - prefill - self.shares.steps.losses.total()) / decoding_steps.max(f64::MIN_POSITIVE);
                let rows = if rows < 1.5 { "1 row".to_owned() } else { format!("{rows:.0} rows") };
                let drafts = if timeline.draft_tokens > 0 { "drafts and " } else { "" };
                format!(
                    "its steps took {each} each, which is the baseline for {rows} with {drafts}{context:.0} tokens of context"
                )
            }
            Cause::SlowRank | Cause::CpuStarved | Cause::SlowSteps | Cause::Throttled | Cause::Lockstep => {
                let normal = wall - self.shares.steps.losses.total();
                let pace = (normal > wall / 1000.0 && normal < wall)
                    .then(|| format!(", and steps took {:.1}× the baseline", wall.share_of(normal)));
                format!("it lost {time} because {}{}", self.name_culprits(cause), pace.unwrap_or_default())
            }
            Cause::Frontend | Cause::Grammar | Cause::Gc | Cause::Gil | Cause::Compile | Cause::Paused
                if self.named_culprit(cause).is_some() =>
            {
                format!("it lost {time} because {}", self.name_culprits(cause))
            }
            Cause::Frontend if parts[Part::Intake] > parts[Part::Delivery] => {
                format!("the frontend took {time} to parse, template and tokenise it")
            }
            Cause::Frontend => format!("the frontend took {time} to hand on tokens that were ready"),
            Cause::Grammar => format!("it waited {time} for its grammar to compile or to make its masks"),
            Cause::CacheMiss => {
                let miss = timeline.cache_miss.map_or_else(|| cause.clause().to_owned(), |miss| miss.to_string());
                format!("it lost {time} because {miss}")
            }
            Cause::KvTransfer => format!("it waited {time} for its KV cache to come from another machine"),
            Cause::Regression | Cause::SlowReplica => {
                let history = lock(history);
                let comparison = if cause == Cause::Regression { &history.regression } else { &history.slow_replica };
                format!("it lost {time} because {}", comparison.as_deref().unwrap_or(cause.clause()))
            }
            Cause::Failed => {
                let reason = timeline.failure.as_ref().map_or(cause.clause(), |hang| &hang.reason);
                format!("a hang or a crash of the engine ended it after a wait of {time} ({reason})")
            }
            Cause::Restart => format!("it lost {time} because a rank failed and the ranks were rebuilt"),
            Cause::Refused => "the engine was full or not ready".to_owned(),
            Cause::Gc | Cause::Gil | Cause::Compile | Cause::Paused | Cause::Unknown => self.largest_part(),
        }
    }

    /// The costliest, and with it any other rank that cost a third as much.
    fn name_culprits(&self, cause: Cause) -> String {
        let culprits = self.shares.losses.ranked(|culprit| culprit.cause() == cause);
        let Some(&(_, highest)) = culprits.first() else { return cause.clause().to_owned() };
        let named = if cause == Cause::SlowRank { 3 } else { 1 };
        let notable = culprits.iter().take(named).filter(|&&(_, lost)| lost >= highest / 3.0);
        notable.map(|(culprit, _)| culprit.to_string()).collect::<Vec<_>>().join(" and ")
    }

    fn largest_part(&self) -> String {
        let (part, ns) = self.interval.parts.iter().max_by_key(|&(_, ns)| ns).expect("there are parts");
        let StepTotals { wall, unexplained, ref losses, .. } = self.shares.steps;
        if self.is_of_backlog(Cause::Unknown) {
            let wait = self.shares.of(Cause::Unknown);
            return format!(
                "it lost {wait} in a queue that built up while the engine stood still, and the evidence names no cause"
            );
        }
        let idle = self.total() - wall;
        let without_step = [Part::Queued, Part::QueuedBatch, Part::QueuedMemory, Part::QueuedPrompts];
        // A request's part stays what it was in the last step, so its name says nothing of the time between steps.
        if idle > wall && (RUNNING.contains(&part) || without_step.contains(&part)) {
            return format!("no step was reported for {idle} of that, and the evidence names no cause");
        }
        let speed = match part {
            _ if RUNNING.contains(&part) && unexplained > wall * MIN_INFERRED_SHARE => WITHOUT_BASELINE,
            Part::Intake if Nanos::from(self.subject.timeline.info.upload) > Nanos::from(ns) / 2.0 => {
                ", mostly waiting for its client to send the body"
            }
            Part::Decode if wall >= Nanos::from(ns) / 2.0 && losses.total() < wall * MIN_INFERRED_SHARE => {
                " at the baseline speed"
            }
            _ => "",
        };
        format!("{} went in {}{speed}, and the evidence names no cause", readable(ns), part.name())
    }
}

pub(super) fn is_own(cause: Cause) -> bool {
    matches!(cause, Cause::LongPrompt | Cause::LongAnswer)
}
