//! Divides each step's wall time into the time that its shape should take, and losses with a culprit each.
//!
//! For one step:
//!
//! - `lag` is the slowest rank's compute time less the fastest one's, if it is a straggler's lag.
//! - `slowdown` is `wall − lag − expected`, if `wall − lag` is over the baseline's limit, and otherwise 0.
//! - `overrun` is `lag + slowdown`. It goes to a stall or to waits for a core where those were measured, and
//!   otherwise `lag` goes to the lagging ranks and `slowdown` to the part of the step that grew.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::events::{Stall, StallKind, StalledProcess};
use crate::explain::baseline::Baseline;
use crate::explain::core_waits::{CoreWaits, Owner};
use crate::explain::cost_model::Expected;
use crate::explain::stalls::RecentStalls;
use crate::explain::stragglers::{lags, narrow};
use crate::measure::{Activity, Phase, StepShape};
use crate::requests::cause::Cause;
use crate::steps::critical_path::PathPart;
use crate::steps::record::{RankRecord, StepRecord};
use crate::units::Nanos;

/// Threads that wait for a core this share of the time are starved, even if no step overran.
const STARVED_SHARE: f64 = 0.4;
/// The weight of one sample in the moving average of a normal share of waiting.
const WAIT_SMOOTHING: f64 = 1.0 / 16.0;

/// Who or what cost a step time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Culprit {
    /// Threads had no core: those of this rank, if they were mostly one rank's.
    Starved(Option<usize>),
    /// This rank lagged, in this phase.
    Rank(usize, Activity),
    /// This part grew on all ranks.
    Part(PathPart),
    /// The forward pass grew outside any phase: in time that no phase names, or as ranks left collectives late.
    Forward { in_collectives: bool },
    /// A process could not work.
    Stalled(StallKind, StalledProcess),
}

impl Culprit {
    /// The rank that is to blame, if it is one.
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Starved(rank) => rank,
            Self::Stalled(_, process) => process.rank(),
            Self::Rank(rank, _) => Some(rank),
            Self::Part(_) | Self::Forward { .. } => None,
        }
    }

    /// The process that stalled, if that is known.
    pub fn process(self) -> Option<StalledProcess> {
        match self {
            Self::Stalled(_, process) => Some(process),
            Self::Starved(rank) => rank.map(StalledProcess::Rank),
            Self::Rank(..) | Self::Part(_) | Self::Forward { .. } => None,
        }
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Starved(_) => Cause::CpuStarved,
            Self::Rank(..) => Cause::SlowRank,
            Self::Part(_) | Self::Forward { .. } => Cause::SlowSteps,
            Self::Stalled(StallKind::Paused, _) => Cause::Paused,
            Self::Stalled(StallKind::Gc, _) => Cause::Gc,
            Self::Stalled(StallKind::Compile, _) => Cause::Compile,
        }
    }

    /// Whether it was seen at work, or against the other ranks, and not only inferred from the baseline.
    pub fn is_measured(self) -> bool {
        !matches!(self, Self::Part(_) | Self::Forward { .. })
    }

    /// The phase or the part of the step in which the time was lost, if that is known.
    pub fn phase(self) -> Option<&'static str> {
        match self {
            Self::Starved(_) | Self::Stalled(..) => None,
            Self::Rank(_, activity) => Some(activity.name()),
            Self::Part(part) => Some(part.name()),
            Self::Forward { .. } => Some("forward"),
        }
    }

    /// The part of the critical path that is furthest beyond `typical`, on all ranks alike.
    pub fn of_growth(step: &StepRecord, typical: &StepRecord) -> Self {
        let growth = |part: PathPart| step.critical_path[part].saturating_sub(typical.critical_path[part]);
        let part = PathPart::ALL.into_iter().max_by_key(|&part| growth(part)).expect("a critical path has parts");
        let phases_ns: u64 = Phase::TOP_LEVEL.into_iter().map(|phase| step.critical_path[phase]).sum();
        let forward_in_no_phase_ns = step.timing.slowest_rank_ns.saturating_sub(phases_ns);
        let phase_ns = |step: &StepRecord, phase| step.timing.profile.map_or(0, |profile| profile.get(phase));
        match part {
            PathPart::Other if forward_in_no_phase_ns > step.critical_path[part] / 2 => {
                let is_all_named =
                    |rank: &RankRecord| rank.profile.is_some_and(|profile| profile.total_ns() == rank.forward_ns);
                Self::Forward { in_collectives: step.ranks.len() > 1 && step.ranks.iter().all(is_all_named) }
            }
            PathPart::Phase(phase) => {
                Self::Part(narrow(phase, |phase| phase_ns(step, phase).saturating_sub(phase_ns(typical, phase))).into())
            }
            _ => Self::Part(part),
        }
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starved(Some(rank)) => write!(f, "rank {rank} was starved of CPU"),
            Self::Starved(None) => f.write_str("the engine was starved of CPU"),
            Self::Rank(rank, phase) => write!(f, "rank {rank} was slow in {phase}"),
            Self::Part(PathPart::Other) => f.write_str("the step loop was slow to apply tokens"),
            Self::Part(part) => write!(f, "{} was slower than the baseline", part.name()),
            Self::Forward { in_collectives: true } => f.write_str("ranks were late in leaving collectives"),
            Self::Forward { in_collectives: false } => f.write_str("the forward pass was slower than the baseline"),
            Self::Stalled(kind, StalledProcess::Rank(rank)) => {
                write!(f, "the process of rank {rank} {}", kind.predicate())
            }
            Self::Stalled(kind, process) => write!(f, "the {process}'s process {}", kind.predicate()),
        }
    }
}

/// One step's wall time, divided: `wall = Σ losses + prefill + heavy_decode + the lightest decode step's time`,
/// or else `wall = Σ losses + unexplained`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attribution {
    /// Time beyond the baseline, and whose fault it is.
    pub losses: Vec<(Culprit, Nanos)>,
    /// What the baseline expected of the step before it ran. Where it expected nothing, this is the step without its
    /// measured losses, so that an engine that is starved from its start still has slow steps to show.
    pub typical: Option<Arc<StepRecord>>,
    /// The normal cost of its prompt tokens.
    pub prefill: Nanos,
    /// The normal cost of its decode rows and their contexts, beyond the lightest decode step.
    pub heavy_decode: Nanos,
    /// The time of a shape that has no baseline, if the work in it cannot account for that.
    pub unexplained: Nanos,
}

impl Attribution {
    pub fn lost(&self) -> Nanos {
        self.losses.iter().map(|&(_, lost)| lost).sum()
    }

    /// The culprit of the largest loss.
    pub fn culprit(&self) -> Option<Culprit> {
        self.losses.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|&(culprit, _)| culprit)
    }
}

/// How much longer a step took than it should have. The module's documentation defines the terms.
struct Overrun {
    lag: Nanos,
    /// `None` if the baseline expects nothing of the step's shape.
    slowdown: Option<Nanos>,
}

impl Overrun {
    fn total(&self) -> Nanos {
        self.lag + self.slowdown.unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug)]
struct Starvation {
    rank: Option<usize>,
    /// The share of the steps' time for which the threads waited.
    share: f64,
}

/// What is remembered of one owner's waits for a core.
#[derive(Clone, Copy, Debug, Default)]
struct WaitHistory {
    /// Its share of steps that did not overrun. Threads that poll wait for each other's cores at no cost to a step.
    normal_share: f64,
    /// What the previous sample held beyond its steps' overruns. It may belong to the step that was then running.
    carried: Nanos,
}

impl WaitHistory {
    /// Takes in a sample, and gives the wait that is not normal: `max(0, waited − normal_share × wall) + carried`.
    fn excess(&mut self, waited: Nanos, wall: Nanos, overrun: Nanos) -> Nanos {
        let fresh = (waited - wall * self.normal_share).max(Nanos::ZERO);
        let excess = fresh + self.carried;
        self.carried = (fresh - overrun).max(Nanos::ZERO);
        let share = waited.share_of(wall);
        if overrun == Nanos::ZERO && share < STARVED_SHARE {
            self.normal_share += WAIT_SMOOTHING * (share - self.normal_share);
        }
        excess
    }
}

#[derive(Debug, Default)]
pub(crate) struct StepAttributor {
    baseline: Baseline,
    wait_histories: BTreeMap<Owner, WaitHistory>,
    /// Those of the scheduler and the ranks.
    stalls: RecentStalls,
}

impl StepAttributor {
    pub fn note_stall(&mut self, stall: Stall) {
        self.stalls.add(stall);
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// An attribution for each of `steps`, during which the threads had `waits`.
    pub fn attribute(&mut self, steps: &[&Arc<StepRecord>], waits: &CoreWaits) -> Vec<Attribution> {
        let starvation = self.starvation(steps, waits);
        let attribute = |step: &&Arc<StepRecord>| {
            let typical = self.baseline.typical_step(step.kind, &step.shape).map(Arc::new);
            let plausible = self.baseline.plausible_time(&step.shape);
            let losses = match starvation {
                Some(starvation) => self.starved_losses(step, starvation),
                None => self.losses(step, typical.as_deref()),
            };
            let rest = Nanos::from(step.wall_ns) - losses.iter().map(|&(_, lost)| lost).sum();
            let without_losses = || (!losses.is_empty()).then(|| Arc::new(step.scaled_to(rest.whole().max(1))));
            let typical = typical.or_else(without_losses);
            if rest > plausible {
                return Attribution { losses, typical, unexplained: rest, ..Attribution::default() };
            }
            let (prefill, heavy_decode) = self.divide_normal_time(&step.shape, rest);
            Attribution { losses, typical, prefill, heavy_decode, unexplained: Nanos::ZERO }
        };
        steps.iter().map(attribute).collect()
    }

    fn overrun(&self, step: &StepRecord) -> Overrun {
        let lag = Nanos::from(lags(step).map(|lag| lag.ns()).max().unwrap_or(0).min(step.wall_ns));
        let rest = Nanos::from(step.wall_ns) - lag;
        let slowdown = |expected: Expected| if rest > expected.limit { rest - expected.time } else { Nanos::ZERO };
        Overrun { lag, slowdown: self.baseline.expected(&step.shape).map(slowdown) }
    }

    /// Waits for a core explain the steps if their excess covers half of the steps' overruns. Without an overrun,
    /// they do if they are [`STARVED_SHARE`] of the time.
    fn starvation(&mut self, steps: &[&Arc<StepRecord>], waits: &CoreWaits) -> Option<Starvation> {
        let wall: Nanos = steps.iter().map(|step| Nanos::from(step.wall_ns)).sum();
        let overrun: Nanos = steps.iter().map(|step| self.overrun(step).total()).sum();
        let outside_ranks = steps.iter().map(|step| step.outside_ranks_ns()).sum();
        let waited = |owner: Owner| Nanos::from(waits[&owner].min(owner.map_or(outside_ranks, |_| u64::MAX)));

        let mut starved: Vec<(Owner, Nanos)> = Vec::new();
        for &owner in waits.keys() {
            let excess = self.wait_histories.entry(owner).or_default().excess(waited(owner), wall, overrun);
            let explains =
                if overrun > Nanos::ZERO { excess >= overrun / 2.0 } else { waited(owner) >= wall * STARVED_SHARE };
            if explains && waited(owner) + excess > Nanos::ZERO {
                starved.push((owner, excess));
            }
        }
        starved.sort_by(|a, b| b.1.total_cmp(&a.1));
        let &(most_starved, _) = starved.first()?;

        // A rank is named if it waited twice as long as any other. A starved rank also keeps the step loop
        // waiting, so the loop is left out of that comparison.
        let mut ranks = starved.iter().filter_map(|&(owner, excess)| Some((owner?, excess)));
        let has_peers = steps.iter().any(|step| step.ranks.len() > 1);
        let alone = ranks.next().filter(|&(_, excess)| has_peers && ranks.all(|(_, other)| excess >= other * 2.0));
        Some(Starvation { rank: alone.map(|(rank, _)| rank), share: waited(most_starved).share_of(wall).min(1.0) })
    }

    /// The baseline learns nothing from such a step. Where it expects nothing yet, the wait itself is the loss.
    fn starved_losses(&self, step: &StepRecord, starvation: Starvation) -> Vec<(Culprit, Nanos)> {
        let overrun = self.overrun(step);
        let waited = Nanos::from(step.wall_ns) * starvation.share;
        let lost = if overrun.slowdown.is_none() { overrun.total().max(waited) } else { overrun.total() };
        Vec::from_iter((lost > Nanos::ZERO).then_some((Culprit::Starved(starvation.rank), lost)))
    }

    fn losses(&mut self, step: &Arc<StepRecord>, typical: Option<&StepRecord>) -> Vec<(Culprit, Nanos)> {
        let overrun = self.overrun(step);
        if let Some(stall) = self.stall_in(step, &overrun) {
            return vec![stall];
        }

        // The step waited for the slowest rank, but each lagging rank would have held it up. They share
        // the lag in proportion to their own.
        let all_lags: Nanos = lags(step).map(|lag| Nanos::from(lag.ns())).sum();
        let share_of_lag = |ns: u64| overrun.lag * Nanos::from(ns).share_of(all_lags);
        let mut losses: Vec<(Culprit, Nanos)> =
            lags(step).map(|lag| (Culprit::Rank(lag.slow.rank, lag.phase()), share_of_lag(lag.ns()))).collect();
        if let Some(slowdown) = overrun.slowdown.filter(|&slowdown| slowdown > Nanos::ZERO) {
            // With no step of its kind to compare with, the largest part is the best guess.
            let nothing = step.scaled_to(0);
            losses.push((Culprit::of_growth(step, typical.unwrap_or(&nothing)), slowdown));
        }
        self.baseline.learn(step, overrun.lag);
        losses
    }

    /// The stall that covers half of the step's overrun, or half of a step that has no baseline. The baseline learns
    /// nothing from such a step.
    fn stall_in(&self, step: &StepRecord, overrun: &Overrun) -> Option<(Culprit, Nanos)> {
        let to_explain = if overrun.slowdown.is_some() { overrun.total() } else { step.wall_ns.into() };
        if to_explain == Nanos::ZERO {
            return None;
        }
        // A process that stalls while it waits for another costs the step nothing.
        let is_lagging = |rank| lags(step).any(|lag| lag.slow.rank == rank);
        let limit = |process| match process {
            StalledProcess::Rank(rank) if !is_lagging(rank) => to_explain - overrun.lag,
            StalledProcess::Scheduler if !step.ranks.is_empty() => step.outside_ranks_ns().into(),
            _ => Nanos::INFINITY,
        };
        let stall = self.stalls.longest_in(step.started, step.ended(), limit);
        let stall = stall.filter(|stall| stall.time > to_explain / 2.0)?;
        Some((Culprit::Stalled(stall.kind, stall.process), stall.time.min(to_explain)))
    }

    /// Divides the `normal` time of a step, its wall time less its losses, into prefill and heavy decode:
    ///
    /// - `decode` is what the baseline expects of its decode rows alone, and `prefill = normal − decode`.
    /// - `heavy_decode = decode × (1 − lightest decode step / expected decode)`. That share is the shape's and not
    ///   this step's, so that a light step's jitter is not taken for weight.
    fn divide_normal_time(&self, shape: &StepShape, normal: Nanos) -> (Nanos, Nanos) {
        let lightest = self.baseline.model().lightest_decode_ns().map(Nanos);
        let expected_decode = self.baseline.expected(&shape.without_prefill()).map(|expected| expected.time);
        let decode = match shape {
            StepShape { prompt_tokens: 0, .. } => normal,
            StepShape { decode_rows: 0, .. } => Nanos::ZERO,
            _ => expected_decode.or(lightest).unwrap_or_default().min(normal),
        };
        let light_share = lightest.map_or(1.0, |lightest| lightest.share_of(expected_decode.unwrap_or(decode)));
        (normal - decode, decode * (1.0 - light_share).max(0.0))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::measure::{RankReport, Snapshot, Span, StepKind, StepReport};
    use crate::steps::join::Joined;

    const MS: u64 = 1_000_000;

    /// Two ranks compute for these milliseconds and meet once, and `late_ms` passes in no phase.
    fn step(compute_ms: [u64; 2], late_ms: u64) -> StepRecord {
        let longest_ms = compute_ms[0].max(compute_ms[1]);
        let rank = |(ms, late_ms): (u64, u64)| {
            let times = [(Phase::Mlp, ms * MS), (Phase::Nccl, (longest_ms - ms + late_ms) * MS)];
            let mut snapshot = Snapshot::new();
            times.into_iter().for_each(|(phase, ns)| snapshot.add(phase, ns));
            let spans = times.map(|(phase, ns)| Span { activity: phase.into(), ns }).into();
            RankReport { step: 0, snapshot: Some(snapshot), spans }
        };
        let ns = (longest_ms + late_ms) * MS;
        let host = StepReport { round_trip_ns: ns, wall_ns: ns, ..StepReport::new(0, StepKind::Decode, 1, 1) };
        StepRecord::merge(0, &Joined { host, ranks: compute_ms.into_iter().zip([0, late_ms]).map(rank).collect() })
    }

    /// The losses in milliseconds, when the two ranks and the step loop waited `waits_ms` for a core.
    fn losses(attributor: &mut StepAttributor, step: &StepRecord, waits_ms: [u64; 3]) -> Vec<(Culprit, u64)> {
        let waits = [Some(0), Some(1), None].into_iter().zip(waits_ms.map(|ms| ms * MS)).collect();
        let attribution = attributor.attribute(&[&Arc::new(step.clone())], &waits).remove(0);
        attribution.losses.into_iter().map(|(culprit, ns)| (culprit, (ns.0 / MS as f64).round() as u64)).collect()
    }

    /// It is used to steps of 10 ms, during which the threads wait `waits_ms`.
    fn settled(waits_ms: [u64; 3]) -> StepAttributor {
        let mut attributor = StepAttributor::default();
        for _ in 0..100 {
            assert_eq!(losses(&mut attributor, &step([10, 10], 0), waits_ms), []);
        }
        attributor
    }

    #[test]
    fn waiting_for_a_core_outranks_a_slow_rank_and_names_the_rank_if_it_is_one() {
        let starved = |rank| vec![(Culprit::Starved(rank), 30)];
        assert_eq!(losses(&mut settled([0; 3]), &step([10, 40], 0), [1, 28, 0]), starved(Some(1)));
        assert_eq!(losses(&mut settled([0; 3]), &step([10, 10], 30), [0, 28, 9]), starved(Some(1)));
        assert_eq!(losses(&mut settled([0; 3]), &step([40, 40], 0), [25, 30, 0]), starved(None));
        assert_eq!(
            losses(&mut settled([0; 3]), &step([10, 40], 0), [1, 9, 0]),
            [(Culprit::Rank(1, Phase::Mlp.into()), 30)]
        );
    }

    #[test]
    fn waits_that_calm_steps_have_too_explain_nothing() {
        let mut attributor = settled([3, 3, 9]);
        assert_eq!(
            losses(&mut attributor, &step([10, 20], 0), [6, 6, 19]),
            [(Culprit::Rank(1, Phase::Mlp.into()), 10)]
        );
        assert_eq!(losses(&mut attributor, &step([20, 20], 0), [6, 6, 19]), [(Culprit::Part(Phase::Mlp.into()), 10)]);
    }

    #[test]
    fn a_wait_that_was_sampled_before_its_step_ended_still_explains_it_but_no_later_one() {
        let mut attributor = settled([0; 3]);
        assert_eq!(losses(&mut attributor, &step([10, 10], 0), [0, 30, 0]), []);
        assert_eq!(losses(&mut attributor, &step([10, 40], 0), [0; 3]), [(Culprit::Starved(Some(1)), 30)]);
        assert_eq!(losses(&mut attributor, &step([10, 40], 0), [0; 3]), [(Culprit::Rank(1, Phase::Mlp.into()), 30)]);
    }

    #[test]
    fn an_engine_that_is_starved_from_its_first_step_never_takes_that_for_its_baseline() {
        let mut attributor = StepAttributor::default();
        for _ in 0..100 {
            assert_eq!(losses(&mut attributor, &step([10, 10], 30), [0, 30, 0]), [(Culprit::Starved(Some(1)), 30)]);
        }
        let waits = [(Some(1), 30 * MS)].into_iter().collect();
        let attribution = attributor.attribute(&[&Arc::new(step([10, 10], 30))], &waits).remove(0);
        assert_eq!(attribution.typical.map(|typical| typical.wall_ns), Some(10 * MS));
    }

    #[test]
    fn time_in_no_phase_is_still_placed() {
        let late = [(Culprit::Forward { in_collectives: true }, 30)];
        assert_eq!(losses(&mut settled([0; 3]), &step([10, 10], 30), [0; 3]), late);
    }

    #[test]
    fn a_pause_of_the_process_accuses_no_rank() {
        let mut attributor = settled([0; 3]);
        let paused = step([10, 3_010], 0);
        attributor.note_stall(Stall::of_late_timer(paused.started, paused.started + Duration::from_secs(3)).unwrap());
        assert_eq!(
            losses(&mut attributor, &paused, [0; 3]),
            [(Culprit::Stalled(StallKind::Paused, StalledProcess::Engine), 3_000)]
        );
    }

    #[test]
    fn a_process_that_stalls_while_it_waits_for_a_slow_rank_does_not_take_the_blame() {
        let blamed = |process| {
            let mut attributor = settled([0; 3]);
            let slow = step([10, 610], 0);
            attributor
                .note_stall(Stall { process, ..Stall::new(StallKind::Gc, slow.started, Duration::from_millis(600)) });
            losses(&mut attributor, &slow, [0; 3])
        };
        let slow_rank = [(Culprit::Rank(1, Phase::Mlp.into()), 600)];
        assert_eq!([StalledProcess::Rank(0), StalledProcess::Scheduler].map(blamed), [slow_rank; 2]);
        assert_eq!(blamed(StalledProcess::Rank(1)), [(Culprit::Stalled(StallKind::Gc, StalledProcess::Rank(1)), 600)]);
    }
}
