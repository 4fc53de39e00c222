//! Says in a sentence what an operator should know first.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::events::stall::StallKind;
use crate::explain::attribution_history::StepTotals;
use crate::explain::culprit::{Culprit, Losses};
use crate::explain::stragglers::{Straggler, stragglers};
use crate::measure::SampledLayers;
use crate::requests::budget::SloStatus;
use crate::requests::cause::Cause;
use crate::requests::part::{Part, Parts};
use crate::steps::critical_path::{CriticalPath, PathPart};
use crate::steps::record::StepRecord;
use crate::timestamp::Timestamp;
use crate::units::{nanos, readable};

/// The latest steps that cover this long show how the ranks are doing now.
pub(crate) const RECENT_WINDOW: Duration = Duration::from_secs(3);
/// Requests that ended this recently still show how the queue is doing, and stalls this recent are news.
pub(crate) const JUST_ENDED: Duration = Duration::from_secs(10);
/// A process is named once it has stood still for this much of that time.
const STANDSTILL: Duration = Duration::from_millis(500);
/// Fewer steps than this name nobody, unless they are long: the first ones warm caches up.
const ENOUGH_STEPS: usize = 10;
const LONG_STEPS: Duration = Duration::from_secs(2);
/// The engine is called starved or slowed once this many steps have lost this share of their time.
const SLOWED_STEPS: usize = 20;
const SLOWED_SHARE: f64 = 1.0 / 3.0;
/// Requests are held up once they spend this share of their time waiting, and this long in all.
const WAITING_SHARE: f64 = 1.0 / 3.0;
const WAITING: Duration = Duration::from_millis(500);
const STALLED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Idle,
    Healthy,
    Warning,
    Trouble,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    level: Level,
    pub headline: String,
    /// What the headline blames, if it blames anything.
    pub cause: Option<Cause>,
    /// Whole sentences that back the headline up.
    details: Vec<String>,
    /// The slowest of the `stragglers`.
    straggler: Option<usize>,
    stragglers: Vec<usize>,
}

/// The requests of the last minute that missed an SLO for one cause.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Misses {
    pub cause: Cause,
    pub requests: usize,
    /// The id of the latest, and when it arrived.
    pub example: String,
    pub arrived: Timestamp,
}

/// What a finding is drawn from.
pub(crate) struct FindingInputs<'a> {
    /// The latest steps of the last minute, all of one kind.
    pub steps: &'a [Arc<StepRecord>],
    /// The steps of the [`RECENT_WINDOW`], of any kind, and their sums.
    pub present: &'a [Arc<StepRecord>],
    pub present_totals: &'a StepTotals,
    /// What each process lost to stalls in the last [`JUST_ENDED`].
    pub stalled: &'a Losses,
    pub replica_slowdown: Option<f64>,
    /// The commonest cause first.
    pub misses: &'a [Misses],
    /// Summed over the running requests and those that have just ended.
    pub parts: Parts,
    pub slo_statuses: &'a [SloStatus],
    pub current_step_age: Duration,
}

struct Clause {
    text: String,
    cause: Option<Cause>,
}

impl Clause {
    fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), cause: None }
    }

    fn blaming(cause: Cause, text: String) -> Self {
        Self { text, cause: Some(cause) }
    }
}

impl FindingInputs<'_> {
    pub fn finding(&self) -> Finding {
        let starvation = self.starvation();
        let mut stragglers =
            if starvation.is_none() && self.compares_ranks() { stragglers(self.present) } else { Vec::new() };
        // A rank that was starved or stalled computes slowly too, but that is not its own doing.
        let stalled_ranks = Vec::from_iter(stragglers.extract_if(.., |lagging| !self.lags_by_itself(lagging.rank)));
        let stalled_lag = stalled_ranks.first().and_then(|lagging| self.lag_beside_stall(lagging.rank));
        let burn = self.burn();
        let (urgent_misses, tolerated_misses) =
            if burn.is_some() { (self.misses(), None) } else { (None, self.misses()) };
        let standstill = self.standstill();
        // Requests that wait for no known reason beside a process that stood still were waiting for that process.
        let waiting = self.waiting().filter(|waiting| standstill.is_none() || waiting.cause != Some(Cause::Unknown));
        let is_felt = standstill.as_ref().is_some_and(|standstill| self.has_misses_for(standstill.cause));
        let (felt_standstill, harmless_standstill) = if is_felt { (standstill, None) } else { (None, standstill) };
        let slow_parts = [starvation, name_stragglers(&stragglers), self.slow_replica()];
        let symptoms = [urgent_misses, waiting, burn];
        let troubles = Vec::from_iter([self.stall(), felt_standstill].into_iter().chain(slow_parts).chain(symptoms));
        let is_trouble = troubles.iter().any(Option::is_some);
        let all_clear = (!is_trouble && stalled_ranks.is_empty() && self.compares_ranks())
            .then(|| Clause::plain("no rank is a straggler"));
        let warnings = [harmless_standstill, stalled_lag, self.unmeetable(), self.slowdown()];
        let is_warning = warnings.iter().any(Option::is_some);
        let remarks = [tolerated_misses, all_clear, self.breakdown()];

        let mut clauses = troubles.into_iter().chain(warnings).chain(remarks).flatten();
        let first = clauses.next();
        let level = match &first {
            _ if is_trouble => Level::Trouble,
            _ if is_warning => Level::Warning,
            Some(_) => Level::Healthy,
            None => Level::Idle,
        };
        let headline = first.unwrap_or_else(|| Clause::plain("no steps in the last minute"));
        let costs = stragglers.iter().map(|straggler| self.cost_of(straggler.rank));
        Finding {
            level,
            headline: headline.text,
            cause: headline.cause,
            details: costs.chain(clauses.map(|clause| clause.text)).map(|clause| sentence(&clause)).collect(),
            straggler: stragglers.first().map(|straggler| straggler.rank),
            stragglers: stragglers.iter().map(|straggler| straggler.rank).collect(),
        }
    }

    fn lags_by_itself(&self, rank: usize) -> bool {
        let losses = &self.present_totals.losses;
        let by_itself = losses.of(|culprit| matches!(culprit, Culprit::Rank(slow, _) if slow == rank));
        by_itself >= losses.of(|culprit| culprit.stall_kind().is_some())
    }

    fn lag_beside_stall(&self, rank: usize) -> Option<Clause> {
        let culprit = self.present_totals.losses.costliest(|culprit| culprit.stall_kind().is_some())?;
        Some(Clause::blaming(culprit.cause(), format!("rank {rank} lagged while {culprit}")))
    }

    fn compares_ranks(&self) -> bool {
        let is_enough = self.present.len() >= ENOUGH_STEPS || self.present_totals.wall >= LONG_STEPS.into();
        let timed_ranks = |step: &Arc<StepRecord>| step.ranks.iter().filter(|rank| rank.compute_ns > 0).count();
        is_enough && self.present.last().map_or(0, timed_ranks) > 1
    }

    /// The costliest of the `wanted` culprits and how many times slower steps are, if they matter together.
    fn slowed_by(&self, wanted: impl Fn(Culprit) -> bool + Copy) -> Option<(Culprit, f64)> {
        let totals = self.present_totals;
        let share = totals.losses.of(wanted).share_of(totals.wall);
        let culprit = totals.losses.costliest(wanted)?;
        (self.steps.len().max(self.present.len()) >= SLOWED_STEPS && share >= SLOWED_SHARE)
            .then_some((culprit, 1.0 / (1.0 - share).max(1e-6)))
    }

    fn starvation(&self) -> Option<Clause> {
        let (culprit, times) = self.slowed_by(|culprit| culprit.cause() == Cause::CpuStarved)?;
        let has_peers = self.present.last().is_some_and(|step| step.ranks.len() > 1);
        let who =
            culprit.rank().filter(|_| has_peers).map_or_else(|| "the engine".to_owned(), |rank| format!("rank {rank}"));
        Some(Clause::blaming(
            Cause::CpuStarved,
            format!("{who} is starved of CPU, and steps take {times:.1}× the baseline"),
        ))
    }

    fn slow_replica(&self) -> Option<Clause> {
        let text =
            format!("this engine is {:.1}× slower than its peers on the same shapes of step", self.replica_slowdown?);
        Some(Clause::blaming(Cause::SlowReplica, text))
    }

    fn slowdown(&self) -> Option<Clause> {
        let has_own_clause = |culprit: Culprit| {
            matches!(culprit.cause(), Cause::CpuStarved | Cause::SlowReplica) || matches!(culprit, Culprit::Rank(..))
        };
        let (culprit, times) = self.slowed_by(|culprit| !has_own_clause(culprit))?;
        Some(Clause::blaming(culprit.cause(), format!("steps take {times:.1}× the baseline: {culprit}")))
    }

    fn has_misses_for(&self, cause: Option<Cause>) -> bool {
        self.misses.iter().any(|misses| Some(misses.cause) == cause)
    }

    /// A stall for which requests missed comes first. A frontend comes last, since it also stalls with its whole process.
    fn standstill(&self) -> Option<Clause> {
        let stops_process = |kind: StallKind| !kind.is_sampled() && kind != StallKind::Grammar;
        let stalls = self.stalled.ranked(|culprit| culprit.stall_kind().is_some_and(stops_process));
        let long = stalls.into_iter().filter(|&(_, time)| time >= STANDSTILL.into());
        let (culprit, time) = long.min_by_key(|&(culprit, _)| {
            (!self.has_misses_for(Some(culprit.cause())), culprit.cause() == Cause::Frontend)
        })?;
        let text = format!("{culprit} for {} of the last {} s", readable(time.0 as u64), JUST_ENDED.as_secs());
        Some(Clause::blaming(culprit.cause(), text))
    }

    fn cost_of(&self, rank: usize) -> String {
        let blames = self.present.iter().filter_map(|step| step.ranks.get(rank)).map(|own| own.blame_ns);
        let wait = readable(blames.sum::<u64>() / self.present.len() as u64);
        let is_sampled = self.present.iter().any(|step| step.sampled.is_some());
        let scope = if is_sampled { " in the sampled layers alone" } else { "" };
        format!("the others wait {wait} a step for rank {rank}{scope}")
    }

    fn stall(&self) -> Option<Clause> {
        let age = self.current_step_age;
        (age >= STALLED)
            .then(|| Clause::plain(format!("the current step has been running for {}", readable(nanos(age)))))
    }

    fn misses(&self) -> Option<Clause> {
        let commonest = self.misses.first()?;
        let all: usize = self.misses.iter().map(|misses| misses.requests).sum();
        let requests = if all == 1 { "1 request".to_owned() } else { format!("{all} requests") };
        let which =
            if commonest.requests < all { format!("for {} of them, ", commonest.requests) } else { String::new() };
        let Misses { cause, .. } = *commonest;
        let text = format!("{requests} missed an SLO in the last minute: {which}{} ({cause})", cause.clause());
        Some(Clause::blaming(cause, text))
    }

    /// It needs no SLO.
    fn waiting(&self) -> Option<Clause> {
        let parts = &self.parts;
        let waits = [
            (Cause::Unknown, parts[Part::Queued]),
            (Cause::OtherPrompts, parts[Part::QueuedPrompts]),
            (Cause::KvFull, parts[Part::QueuedMemory] + parts[Part::Preempted]),
            (Cause::BatchFull, parts[Part::QueuedBatch]),
        ];
        let waited_ns: u64 = waits.iter().map(|(_, ns)| ns).sum();
        let share = waited_ns as f64 / parts.total_ns().max(1) as f64;
        let (cause, _) = waits.into_iter().max_by_key(|&(_, ns)| ns)?;
        let reason = if cause == Cause::Unknown { String::new() } else { format!(": {} ({cause})", cause.clause()) };
        let text = format!("requests are queueing for {:.0}% of their time{reason}", 100.0 * share);
        (share >= WAITING_SHARE && waited_ns >= nanos(WAITING)).then(|| Clause::blaming(cause, text))
    }

    fn burn(&self) -> Option<Clause> {
        let burns = self.slo_statuses.iter().filter_map(|status| Some((&status.slo, status.burn_5m?)));
        let (slo, burn) = burns.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, burn)| burn > 1.0)?;
        Some(Clause::plain(format!("the SLO {slo} is burning its budget {burn:.1}× too fast")))
    }

    fn unmeetable(&self) -> Option<Clause> {
        let SloStatus { slo, .. } = self.slo_statuses.iter().find(|status| status.is_unmeetable)?;
        Some(Clause::plain(format!("the SLO {slo} cannot be met, since even the lightest step leaves no room for it")))
    }

    fn breakdown(&self) -> Option<Clause> {
        let latest = self.steps.last()?;
        let wall_ns = self.steps.iter().map(|step| step.wall_ns).sum::<u64>() / self.steps.len() as u64;
        let takes = format!("a {} step takes {}", latest.kind.name(), readable(wall_ns));
        if let Some(sampled) = SampledLayers::mean(self.steps.iter().filter_map(|step| step.sampled)) {
            let each = sampled.iter().map(|(phase, layer)| format!("{} in {phase}", readable(layer.mean_ns)));
            let each: Vec<String> = each.collect();
            let layers = (!each.is_empty()).then(|| format!("; a sampled layer takes {}", each.join(" and ")));
            return Some(Clause::plain(takes + &layers.unwrap_or_default()));
        }
        if latest.timing.profile.is_none() || latest.ranks.is_empty() {
            return Some(Clause::plain(takes));
        }
        let mut path = CriticalPath::default();
        self.steps.iter().for_each(|step| path.add(&step.critical_path));
        let (part, ns) = path.parts().max_by_key(|&(_, ns)| ns)?;
        let part = if part == PathPart::Other { "no measured phase" } else { part.name() };
        Some(Clause::plain(format!(
            "{takes}, {:.0}% of it in {part}",
            100.0 * ns as f64 / path.total_ns().max(1) as f64
        )))
    }
}

fn name_stragglers(stragglers: &[Straggler]) -> Option<Clause> {
    let each = stragglers
        .iter()
        .map(|Straggler { rank, times_slower, phase }| format!("rank {rank} is {times_slower:.1}× slower, in {phase}"));
    (!stragglers.is_empty()).then(|| Clause::blaming(Cause::SlowRank, each.collect::<Vec<_>>().join("; ")))
}

fn sentence(clause: &str) -> String {
    let (first, rest) = clause.split_at(1);
    format!("{}{rest}.", first.to_uppercase())
}
