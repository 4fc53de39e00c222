//! Who or what cost a step time.

use std::fmt;

use crate::events::stall::{Process, StallKind};
use crate::explain::stragglers::narrow;
use crate::measure::{Activity, Phase};
use crate::requests::cause::Cause;
use crate::steps::critical_path::PathPart;
use crate::steps::record::{RankRecord, StepRecord};
use crate::units::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Culprit {
    /// A process could not work.
    Stalled(StallKind, Process),
    /// This rank lagged, in this phase.
    Rank(usize, Activity),
    /// This rank's host started the step after the others had.
    LateRank(usize),
    /// This replica, which runs in lockstep with the engine, kept it waiting or had a far larger step.
    Replica(u32),
    /// This part grew on all ranks.
    Part(PathPart),
    /// This phase grew in the layers that were timed.
    Sampled(Phase),
    /// The forward pass grew outside any phase: in time that no phase names, or as ranks left collectives late.
    Forward { in_collectives: bool },
    /// An earlier run took less time for the same shape.
    Regression,
    /// The engine's peers take less time for the same shape.
    SlowReplica,
}

impl Culprit {
    /// The rank that is to blame, if it is one.
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Stalled(_, process) => process.rank(),
            Self::Rank(rank, _) | Self::LateRank(rank) => Some(rank),
            _ => None,
        }
    }

    /// The process that stalled, if it is one.
    pub fn process(self) -> Option<Process> {
        match self {
            Self::Stalled(kind, Process::Engine) if kind.is_sampled() && kind != StallKind::Gil => None,
            Self::Stalled(_, process) => Some(process),
            Self::Replica(replica) => Some(Process::Replica(replica)),
            _ => None,
        }
    }

    pub fn stall_kind(self) -> Option<StallKind> {
        if let Self::Stalled(kind, _) = self { Some(kind) } else { None }
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Rank(..) | Self::LateRank(_) => Cause::SlowRank,
            Self::Replica(_) => Cause::Lockstep,
            Self::Part(_) | Self::Sampled(_) | Self::Forward { .. } => Cause::SlowSteps,
            Self::Regression => Cause::Regression,
            Self::SlowReplica => Cause::SlowReplica,
            Self::Stalled(_, Process::Frontend(_)) => Cause::Frontend,
            Self::Stalled(kind, _) => match kind {
                StallKind::Paused => Cause::Paused,
                StallKind::Compile => Cause::Compile,
                StallKind::Grammar => Cause::Grammar,
                StallKind::Gc => Cause::Gc,
                StallKind::Gil => Cause::Gil,
                StallKind::PowerLimit | StallKind::ThermalLimit | StallKind::ClockLimit => Cause::Throttled,
                StallKind::CpuQuota | StallKind::CoreWait => Cause::CpuStarved,
                StallKind::EventLoop => Cause::Frontend,
            },
        }
    }

    /// Whether it was seen at work, or against other ranks or replicas, and not only inferred from a baseline.
    pub fn is_measured(self) -> bool {
        matches!(self, Self::Stalled(..) | Self::Rank(..) | Self::LateRank(_) | Self::Replica(_))
    }

    /// The phase or the part of the step in which the time was lost, if that is known.
    pub fn phase(self) -> Option<&'static str> {
        match self {
            Self::Stalled(..) | Self::Replica(_) | Self::Regression | Self::SlowReplica => None,
            Self::Rank(_, activity) => Some(activity.name()),
            Self::LateRank(_) => Some(PathPart::Barrier.name()),
            Self::Part(part) => Some(part.name()),
            Self::Sampled(phase) => Some(phase.name()),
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
                if let Some(phase) = sampled_growth(step, typical, growth(part)) {
                    return Self::Sampled(phase);
                }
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

/// The sampled phase whose growth, were it the same in all layers, would be over two thirds of `growth_ns`, and of the
/// growth of all sampled phases.
fn sampled_growth(step: &StepRecord, typical: &StepRecord, growth_ns: u64) -> Option<Phase> {
    let (now, before) = step.sampled.zip(typical.sampled)?;
    let growth = |phase| now.extrapolated_ns(phase).saturating_sub(before.extrapolated_ns(phase));
    let all_growth_ns = now.iter().map(|(phase, _)| growth(phase)).fold(0, u64::saturating_add).max(growth_ns);
    now.iter().map(|(phase, _)| phase).find(|&phase| growth(phase) > all_growth_ns / 3 * 2)
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stalled(kind, process) => write!(f, "{process} {}", kind.predicate()),
            Self::Rank(rank, phase) => write!(f, "rank {rank} was slow in {phase}"),
            Self::LateRank(rank) => write!(f, "the host of rank {rank} was late in starting its steps"),
            Self::Replica(replica) => write!(f, "replica {replica} held up the replicas that run in lockstep with it"),
            Self::Sampled(phase) => write!(f, "{phase} was slower than the baseline in the sampled layers"),
            Self::Part(PathPart::Other) => f.write_str("the step loop was slow in its own work between steps"),
            Self::Part(part) => write!(f, "{} was slower than the baseline", part.name()),
            Self::Forward { in_collectives: true } => f.write_str("ranks were late in leaving collectives"),
            Self::Forward { in_collectives: false } => f.write_str("the forward pass was slower than the baseline"),
            Self::Regression | Self::SlowReplica => f.write_str(self.cause().clause()),
        }
    }
}

/// The time that each culprit cost.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Losses(Vec<(Culprit, Nanos)>);

impl Losses {
    pub fn add(&mut self, culprit: Culprit, time: Nanos) {
        match self.0.iter_mut().find(|(known, _)| *known == culprit) {
            Some((_, sum)) => *sum += time,
            None if time > Nanos::ZERO => {
                // Thousands of these are kept, most with one culprit.
                self.0.reserve_exact(1);
                self.0.push((culprit, time));
            }
            None => {}
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Culprit, Nanos)> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> Nanos {
        self.of(|_| true)
    }

    /// The time lost to the culprits that are `wanted`.
    pub fn of(&self, wanted: impl Fn(Culprit) -> bool) -> Nanos {
        self.iter().filter(|&(culprit, _)| wanted(culprit)).map(|(_, time)| time).sum()
    }

    /// The culprits that are `wanted`, the costliest first.
    pub fn ranked(&self, wanted: impl Fn(Culprit) -> bool) -> Vec<(Culprit, Nanos)> {
        let mut ranked: Vec<_> = self.iter().filter(|&(culprit, _)| wanted(culprit)).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked
    }

    pub fn costliest(&self, wanted: impl Fn(Culprit) -> bool) -> Option<Culprit> {
        self.ranked(wanted).first().map(|&(culprit, _)| culprit)
    }
}
