//! Divides each step's time into what its shape usually takes, and what was lost to whom.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::events::Stall;
use crate::explain::baseline::Baseline;
use crate::explain::core_waits::{CoreWaits, Owner};
use crate::explain::stragglers::{lags, narrow};
use crate::measure::{Activity, Phase, StepShape};
use crate::steps::critical_path::PathPart;
use crate::steps::record::StepRecord;
use crate::units::nanos;

/// Threads that wait for a core this share of the time are starved, whatever is usual.
const STARVED_SHARE: f64 = 0.4;
/// How quickly the usual share of waiting follows calm steps.
const FOLLOW: f64 = 1.0 / 16.0;

/// Who or what cost a step time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Culprit {
    /// Threads had no core: those of this rank, if they were mostly one rank's.
    Starved(Option<usize>),
    /// This rank lagged, in this phase.
    Rank(usize, Activity),
    /// This part grew on all ranks.
    Part(PathPart),
    /// The forward pass grew outside any phase: it was not profiled, or ranks left collectives late.
    Forward { profiled: bool },
    /// A process stood still: this rank's own, or the one that the step loop is in.
    Paused(Option<usize>),
}

impl Culprit {
    /// The rank that is to blame, if it is one.
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Starved(rank) | Self::Paused(rank) => rank,
            Self::Rank(rank, _) => Some(rank),
            Self::Part(_) | Self::Forward { .. } => None,
        }
    }

    /// The phase or the part of the step in which the time was lost, if that is known.
    pub fn phase(self) -> Option<&'static str> {
        match self {
            Self::Starved(_) | Self::Paused(_) => None,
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
                Self::Forward { profiled: phases_ns > 0 }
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
            Self::Part(part) => write!(f, "{} was slower than usual", part.name()),
            Self::Forward { profiled: true } => f.write_str("ranks were late in leaving collectives"),
            Self::Forward { profiled: false } => f.write_str("the forward pass was slower than usual"),
            Self::Paused(Some(rank)) => write!(f, "the process of rank {rank} was paused"),
            Self::Paused(None) => f.write_str("the whole process was paused"),
        }
    }
}

/// One step's wall time, divided. What is left is the time of the lightest decode step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attribution {
    /// Time beyond the usual, and whose fault it is.
    pub losses: Vec<(Culprit, f64)>,
    /// What the baseline expected of the step before it ran, if it expected anything.
    pub typical: Option<Arc<StepRecord>>,
    /// The usual time of reading its prompt tokens.
    pub prompt_ns: f64,
    /// The usual time of its decode rows and their contexts, beyond the lightest decode step.
    pub heavy_ns: f64,
}

impl Attribution {
    pub fn culprit(&self) -> Option<Culprit> {
        self.losses.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|&(culprit, _)| culprit)
    }
}

/// How much longer a step took than it should have.
struct Overrun {
    /// Behind the fastest rank.
    lag_ns: f64,
    /// Beyond the usual for its shape, the lag aside. `None` if nothing is usual yet.
    slowdown_ns: Option<f64>,
}

impl Overrun {
    fn ns(&self) -> f64 {
        self.lag_ns + self.slowdown_ns.unwrap_or(0.0)
    }
}

#[derive(Clone, Copy, Debug)]
struct Starvation {
    rank: Option<usize>,
    /// The share of the steps' time for which the threads waited.
    share: f64,
}

/// An owner's waits for a core.
#[derive(Clone, Copy, Debug, Default)]
struct Waiting {
    /// Its share of calm steps: threads that poll wait for each other's cores at no cost to a step.
    usual_share: f64,
    /// What the previous sample held beyond its steps' overruns. It may belong to the step then running.
    unspent_ns: f64,
}

#[derive(Debug, Default)]
pub(crate) struct StepAttributor {
    baseline: Baseline,
    waiting: BTreeMap<Owner, Waiting>,
    /// The latest pause of each process.
    pauses: BTreeMap<Owner, Stall>,
}

impl StepAttributor {
    pub fn note_stall(&mut self, stall: Stall) {
        self.pauses.insert(stall.rank, stall);
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// An attribution for each of `steps`, during which the threads had `waits`.
    pub fn attribute(&mut self, steps: &[&Arc<StepRecord>], waits: &CoreWaits) -> Vec<Attribution> {
        let starvation = self.starvation(steps, waits);
        let attribution = |step: &&Arc<StepRecord>| {
            let typical = self.baseline.typical_step(step.kind, &step.shape).map(Arc::new);
            let losses = match starvation {
                Some(starvation) => self.starved_losses(step, starvation),
                None => self.losses(step, typical.as_deref()),
            };
            let usual_ns = step.wall_ns as f64 - losses.iter().map(|(_, ns)| ns).sum::<f64>();
            Attribution { losses, typical, ..self.divide_usual(&step.shape, usual_ns) }
        };
        steps.iter().map(attribution).collect()
    }

    fn overrun(&self, step: &StepRecord) -> Overrun {
        let lag_ns = lags(step).map(|lag| lag.ns()).max().unwrap_or(0).min(step.wall_ns) as f64;
        let rest_ns = step.wall_ns as f64 - lag_ns;
        let usual = self.baseline.expected(&step.shape);
        Overrun {
            lag_ns,
            slowdown_ns: usual.map(|usual| if rest_ns > usual.limit_ns { rest_ns - usual.ns } else { 0.0 }),
        }
    }

    /// Waits for a core explain the steps if they cover half of their overruns, or are plainly large.
    fn starvation(&mut self, steps: &[&Arc<StepRecord>], waits: &CoreWaits) -> Option<Starvation> {
        let wall_ns = steps.iter().map(|step| step.wall_ns as f64).sum::<f64>().max(1.0);
        let overrun_ns: f64 = steps.iter().map(|step| self.overrun(step).ns()).sum();
        let host_ns: f64 =
            steps.iter().map(|step| step.wall_ns.saturating_sub(step.timing.slowest_rank_ns) as f64).sum();

        // The step loop's waits cost only the time for which no rank was working.
        let waited_ns = |owner: &Owner| (waits[owner] as f64).min(if owner.is_none() { host_ns } else { f64::MAX });

        let mut unusual: Vec<(Owner, f64)> = Vec::new();
        for &owner in waits.keys() {
            let waited_ns = waited_ns(&owner);
            let share = waited_ns / wall_ns;
            let waiting = self.waiting.entry(owner).or_default();
            let fresh_ns = (waited_ns - waiting.usual_share * wall_ns).max(0.0);
            let unusual_ns = fresh_ns + std::mem::replace(&mut waiting.unspent_ns, (fresh_ns - overrun_ns).max(0.0));
            if overrun_ns == 0.0 && share < STARVED_SHARE {
                waiting.usual_share += FOLLOW * (share - waiting.usual_share);
            }
            let explains = if overrun_ns > 0.0 { unusual_ns >= overrun_ns / 2.0 } else { share >= STARVED_SHARE };
            if explains {
                unusual.push((owner, unusual_ns));
            }
        }
        unusual.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (most_delayed, _) = unusual.first()?;

        // A starved rank is also what keeps the step loop waiting, so only ranks are compared.
        let mut ranks = unusual.iter().filter_map(|&(owner, ns)| Some((owner?, ns)));
        let has_peers = steps.iter().any(|step| step.ranks.len() > 1);
        let alone = ranks.next().filter(|&(_, ns)| has_peers && ranks.all(|(_, others_ns)| ns >= 2.0 * others_ns));
        Some(Starvation { rank: alone.map(|(rank, _)| rank), share: (waited_ns(most_delayed) / wall_ns).min(1.0) })
    }

    /// Such a step teaches the model nothing. Where nothing is usual yet, the wait itself is the loss.
    fn starved_losses(&self, step: &StepRecord, starvation: Starvation) -> Vec<(Culprit, f64)> {
        let overrun = self.overrun(step);
        let waited_ns = if overrun.slowdown_ns.is_none() { starvation.share * step.wall_ns as f64 } else { 0.0 };
        let lost_ns = overrun.ns().max(waited_ns);
        Vec::from_iter((lost_ns > 0.0).then_some((Culprit::Starved(starvation.rank), lost_ns)))
    }

    fn losses(&mut self, step: &Arc<StepRecord>, typical: Option<&StepRecord>) -> Vec<(Culprit, f64)> {
        let overrun = self.overrun(step);
        if let Some(pause) = self.pause_in(step).filter(|_| overrun.slowdown_ns.is_none_or(|_| overrun.ns() > 0.0)) {
            return vec![pause];
        }

        // The step waited for the slowest, but each of the lagging ranks would have held it up.
        let all_lags_ns: f64 = lags(step).map(|lag| lag.ns() as f64).sum();
        let mut losses: Vec<(Culprit, f64)> = lags(step)
            .map(|lag| (Culprit::Rank(lag.slow.rank, lag.phase()), overrun.lag_ns * lag.ns() as f64 / all_lags_ns))
            .collect();
        if let Some(ns) = overrun.slowdown_ns.filter(|&ns| ns > 0.0) {
            // With no step of its kind to compare with, the largest part is the best guess.
            let nothing = step.scaled_to(0);
            losses.push((Culprit::of_growth(step, typical.unwrap_or(&nothing)), ns));
        }
        self.baseline.learn(step, overrun.lag_ns);
        losses
    }

    /// The pause that took most of `step`, if one did. A rank is named only if no other process was paused with it.
    fn pause_in(&self, step: &StepRecord) -> Option<(Culprit, f64)> {
        let overlap_ns = |pause: &Stall| nanos(pause.ended().min(step.ended()) - pause.at.max(step.started));
        let pauses: Vec<&Stall> = self.pauses.values().filter(|pause| overlap_ns(pause) > step.wall_ns / 2).collect();
        let paused_ns = pauses.iter().copied().map(overlap_ns).max()?;
        let rank = if let [only] = pauses[..] { only.rank } else { None };
        Some((Culprit::Paused(rank), paused_ns as f64))
    }

    fn divide_usual(&self, shape: &StepShape, usual_ns: f64) -> Attribution {
        let lightest_ns = self.baseline.model().lightest_decode_ns();
        let decoding = self.baseline.expected(&shape.without_prefill());
        let decoding_ns = decoding.map(|usual| usual.ns);
        let decode_ns = match shape {
            StepShape { prompt_tokens: 0, .. } => usual_ns,
            StepShape { decode_rows: 0, .. } => 0.0,
            _ => decoding_ns.or(lightest_ns).unwrap_or(0.0).min(usual_ns),
        };
        // The share is the shape's, so that a light step's jitter is not taken for weight.
        let light_share =
            lightest_ns.map_or(1.0, |lightest_ns| lightest_ns / decoding_ns.unwrap_or(decode_ns).max(1.0));
        let heavy_ns = decode_ns * (1.0 - light_share).max(0.0);
        Attribution { prompt_ns: usual_ns - decode_ns, heavy_ns, ..Attribution::default() }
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
        attribution.losses.into_iter().map(|(culprit, ns)| (culprit, (ns / MS as f64).round() as u64)).collect()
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
    fn an_engine_that_is_starved_from_its_first_step_never_finds_that_usual() {
        let mut attributor = StepAttributor::default();
        for _ in 0..100 {
            assert_eq!(losses(&mut attributor, &step([10, 10], 30), [0, 30, 0]), [(Culprit::Starved(Some(1)), 30)]);
        }
    }

    #[test]
    fn time_in_no_phase_is_still_placed() {
        let late = [(Culprit::Forward { profiled: true }, 30)];
        assert_eq!(losses(&mut settled([0; 3]), &step([10, 10], 30), [0; 3]), late);
    }

    #[test]
    fn a_pause_of_the_process_accuses_no_rank() {
        let mut attributor = settled([0; 3]);
        let paused = step([10, 3_010], 0);
        attributor.note_stall(Stall::of_late_timer(paused.started, paused.started + Duration::from_secs(3)).unwrap());
        assert_eq!(losses(&mut attributor, &paused, [0; 3]), [(Culprit::Paused(None), 3_000)]);
    }
}
