//! Divides each step's wall time into the time that its shape should take, and losses with a culprit each.
//!
//! For the time that is left of one step:
//!
//! - `lag` is how much longer the slowest rank computed than the fastest, or how late it started, if that is a straggler's.
//! - `slowdown` is `left − lag − expected`, if `left − lag` is over the baseline's limit, and otherwise 0.
//! - `overrun` is `lag + slowdown`.
//!
//! What was measured is charged first: stalls, then contention, then waits for other replicas, then `lag` to the ranks. Only what is left of `slowdown`
//! is inferred, and goes to the part of the step that grew.

use std::sync::Arc;

use crate::events::stall::{Process, Stall, StallKind};
use crate::explain::baseline::{Baseline, Expected};
use crate::explain::contention::{CONTENDED_SHARE, Contention, ContentionBudgets};
use crate::explain::cost_model::SETTLED_TOLERANCE;
use crate::explain::culprit::{Culprit, Losses};
use crate::explain::regression::{MIN_SHARED_STEPS, REGRESSION_RATIO};
use crate::explain::stalls::{RecentStalls, StalledTime, stalled_times};
use crate::explain::stragglers::{STRAGGLER, lags, late_ranks};
use crate::measure::StepShape;
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// A pause or a wait for the GIL is timed by a thread that sleeps, so its reported length can be short by this much.
const SAMPLING_ERROR: Nanos = Nanos(50e6);
/// A stall under this share of a step is not charged.
const MIN_STALL_SHARE: f64 = 0.1;
/// Nor is a wait for another replica under this share, since no two replicas have just the same work.
const MIN_LOCKSTEP_SHARE: f64 = 0.25;
/// A counter can overshoot, and a step that ended did run for some of its time.
const MAX_CONTENDED_SHARE: f64 = 0.95;
/// A rank that lags in this many steps in a row, while its peers are as starved as it is, is slow by itself.
const PERSISTENT_STEPS: u32 = 6;
/// No error of the baseline makes a step take this many times what it should, so such a step stood still.
const FREEZE_RATIO: f64 = 10.0;

/// One step's wall time, divided: `wall = Σ losses + prefill + heavy_decode + the lightest decode step's time`,
/// or else `wall = Σ losses + unexplained`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attribution {
    pub losses: Losses,
    /// What the baseline expected of the step before it ran.
    pub typical: Option<Arc<StepRecord>>,
    /// Whether the baseline was sound enough to call the step slow.
    pub has_baseline: bool,
    /// Whether it rested on a settled cell of clean steps.
    pub has_clean_baseline: bool,
    /// The normal cost of its prompt tokens.
    pub prefill: Nanos,
    /// The normal cost of its decode rows and their contexts, beyond the lightest decode step.
    pub heavy_decode: Nanos,
    /// The time of a shape that has no baseline, if the work in it cannot account for that.
    pub unexplained: Nanos,
    /// Its inferred loss or its unexplained time, if it took [`FREEZE_RATIO`] times what it should.
    pub frozen: Nanos,
}

/// A step's time while it is being divided.
struct Division<'a> {
    step: &'a StepRecord,
    losses: Losses,
    /// The time that no loss has taken. `lag` is a part of it.
    left: Nanos,
    lag: Nanos,
    /// Each rank that held the others up, and by how long.
    laggards: Vec<(Culprit, Nanos)>,
}

impl<'a> Division<'a> {
    fn new(step: &'a StepRecord) -> Self {
        let slow = lags(step).map(|lag| (Culprit::Rank(lag.slow.rank, lag.phase()), lag.ns().into()));
        let late = late_ranks(step).map(|rank| (Culprit::LateRank(rank.rank), rank.late_ns.into()));
        let laggards: Vec<(Culprit, Nanos)> = slow.chain(late).collect();
        let left = Nanos::from(step.wall_ns);
        let lag = laggards.iter().map(|&(_, lag)| lag).fold(Nanos::ZERO, Nanos::max).min(left);
        Self { step, losses: Losses::default(), left, lag, laggards }
    }

    fn slowdown(&self, expected: Option<Expected>) -> Nanos {
        let rest = self.left - self.lag;
        expected.filter(|expected| rest > expected.limit).map_or(Nanos::ZERO, |expected| rest - expected.time)
    }

    fn overrun(&self, expected: Option<Expected>) -> Nanos {
        self.lag + self.slowdown(expected)
    }

    /// Whether a stall of `process` can be behind the lag.
    fn is_lagging(&self, process: Process) -> bool {
        let is_laggard = |rank| self.laggards.iter().any(|(culprit, _)| culprit.rank() == Some(rank));
        process == Process::Engine || process.rank().is_some_and(is_laggard)
    }

    /// How much of `time` can be due to `process`. A process that stalls while it waits for another costs the step nothing.
    fn within_reach_of(&self, process: Process, time: Nanos) -> Nanos {
        match process {
            _ if self.is_lagging(process) => time,
            Process::Scheduler if !self.step.ranks.is_empty() => time.min(self.step.outside_ranks_ns().into()),
            _ => (time - self.lag).max(Nanos::ZERO),
        }
    }

    fn charge(&mut self, culprit: Culprit, time: Nanos, is_of_lag: bool) {
        let time = time.min(if is_of_lag { self.left } else { self.left - self.lag });
        self.losses.add(culprit, time);
        self.left = self.left - time;
        if is_of_lag {
            self.lag = (self.lag - time).max(Nanos::ZERO);
        }
    }

    /// Each kind of stall goes to the process that it held up longest. If the scheduler stalled for about as long as a
    /// rank, they share a process or a machine, and the rank is not named.
    fn charge_stalls(&mut self, mut stalled: Vec<StalledTime>, clean: Option<Expected>) {
        stalled.sort_by_key(|stalled| stalled.kind);
        for of_kind in stalled.chunk_by(|a, b| a.kind == b.kind) {
            let explainable = if clean.is_some() { self.overrun(clean) } else { self.left };
            let cost = |stalled: &StalledTime| stalled.time.min(self.within_reach_of(stalled.process, explainable));
            let longest = of_kind.iter().max_by(|a, b| cost(a).total_cmp(&cost(b))).expect("a chunk is not empty");
            let time = cost(longest);
            let rest = self.within_reach_of(longest.process, explainable) - time;
            let is_whole = longest.kind == StallKind::Paused && clean.is_some() && rest <= SAMPLING_ERROR.min(time);
            let time = if is_whole { time + rest } else { time };
            let shared = of_kind.iter().find(|other| other.process == Process::Scheduler && other.time >= time / 2.0);
            if time >= Nanos::from(self.step.wall_ns) * MIN_STALL_SHARE {
                let culprit = Culprit::Stalled(longest.kind, shared.unwrap_or(longest).process);
                self.charge(culprit, time, self.is_lagging(longest.process));
            }
        }
    }

    /// A replica that stalls inside a collective also seems to wait there, so what has been charged already is left out.
    /// It gives the time that it charged.
    fn charge_lockstep(&mut self) -> Nanos {
        let Some((replica, wait_ns)) = self.step.lockstep.waited_for else { return Nanos::ZERO };
        let wait = (Nanos::from(wait_ns) - self.losses.total()).min(self.left - self.lag);
        if wait < Nanos::from(self.step.wall_ns) * MIN_LOCKSTEP_SHARE {
            return Nanos::ZERO;
        }
        self.charge(Culprit::Replica(replica), wait, false);
        wait
    }

    /// The step waited for the slowest rank, but each lagging rank would have held it up. They share the lag in proportion
    /// to their own.
    fn charge_lag(&mut self) {
        let all_lags: Nanos = self.laggards.iter().map(|&(_, lag)| lag).sum();
        let lag = self.lag;
        for (culprit, own) in std::mem::take(&mut self.laggards) {
            self.charge(culprit, lag * own.share_of(all_lags), true);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct StepAttributor {
    baseline: Baseline,
    /// The baseline of the run that this one is compared with.
    pub earlier_run: Option<Arc<Baseline>>,
    /// The same, while this run is known to be slower.
    pub faster_run: Option<Arc<Baseline>>,
    /// How many times longer than its peers the engine takes, while it is a slow replica.
    pub replica_slowdown: Option<f64>,
    /// Those of the scheduler and the ranks.
    stalls: RecentStalls,
    budgets: ContentionBudgets,
    /// The rank that lagged most in the latest step, and for how many steps in a row it has.
    laggard: Option<(usize, u32)>,
}

impl StepAttributor {
    pub fn note_stall(&mut self, stall: Stall) {
        if stall.kind.is_sampled() { self.budgets.add(stall) } else { self.stalls.add(stall) }
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// Steps must come in order, and each after the stalls in it.
    pub fn attribute(&mut self, step: &Arc<StepRecord>) -> Attribution {
        let expected = self.baseline.expected(&step.shape);
        let clean = expected.filter(|expected| expected.is_clean);
        let typical = self.baseline.typical_step(step.kind, &step.shape).map(Arc::new);
        let plausible = self.plausible_time(&step.shape);

        let mut division = Division::new(step);
        let stalls: Vec<Stall> = self.stalls.between(step.started, step.ended()).collect();
        division.charge_stalls(stalled_times(&stalls, step.started, step.ended()), clean);
        let own_time = division.left - division.lag;
        let doubt = self.charge_contention(&mut division, expected);
        let contended = own_time - (division.left - division.lag);
        let is_clean = division.losses.is_empty();
        let own_time = own_time - division.charge_lockstep();
        division.charge_lag();

        let should_take = expected.map_or(plausible, |expected| expected.time);
        let is_frozen = should_take > Nanos::ZERO && division.left - doubt >= should_take * FREEZE_RATIO;
        let frozen = if is_frozen { division.left - doubt - should_take } else { Nanos::ZERO };
        if let Some(expected) = expected.filter(|expected| division.left - doubt > expected.limit) {
            // With no step of its kind to compare with, the largest part is the best guess.
            let of_growth = || Culprit::of_growth(step, typical.as_deref().unwrap_or(&step.scaled_to(0)));
            let culprit = step.lockstep.heavier.map_or_else(of_growth, Culprit::Replica);
            division.charge(culprit, division.left - doubt - expected.time, false);
        }
        self.baseline.learn(step, own_time, contended, is_clean);
        let [has_baseline, has_clean_baseline] = [expected, clean].map(|expected| expected.is_some());
        let attribution = Attribution { typical, has_baseline, has_clean_baseline, frozen, ..Attribution::default() };
        if division.left - doubt > plausible {
            return Attribution { unexplained: division.left, losses: division.losses, ..attribution };
        }
        let (prefill, heavy_decode) = self.divide_normal_time(&step.shape, division.left);
        let normal = division.left;
        self.charge_slow_replica(&mut division);
        self.charge_regression(&mut division);
        let [prefill, heavy_decode] = [prefill, heavy_decode].map(|time| time * division.left.share_of(normal));
        Attribution { losses: division.losses, prefill, heavy_decode, ..attribution }
    }

    /// An earlier run also bounds a shape until this one has had enough steps of it to show a regression.
    fn plausible_time(&self, shape: &StepShape) -> Nanos {
        let plausible = self.baseline.plausible_time(shape);
        let is_undecided = self.faster_run.is_none() && u64::from(self.baseline.steps_of(shape)) < MIN_SHARED_STEPS;
        let earlier = self.earlier_run.as_ref().filter(|_| is_undecided).and_then(|run| run.expected(shape));
        let clean = earlier.filter(|earlier| earlier.is_clean);
        clean.map_or(plausible, |earlier| plausible.min(earlier.time * REGRESSION_RATIO))
    }

    /// Gives the time that contention may have cost beyond what was charged, of which nothing may be inferred.
    fn charge_contention(&mut self, division: &mut Division, expected: Option<Expected>) -> Nanos {
        let step = division.step;
        let contentions = self.budgets.during(step);
        let is_slow_by_itself = self.is_slow_by_itself(division, &contentions);
        let own_lag = if is_slow_by_itself { division.lag } else { Nanos::ZERO };
        let overrun = division.overrun(expected.or_else(|| self.baseline.rough(&step.shape))) - own_lag;
        self.budgets.spend(step, &contentions, overrun);

        let reach = |contention: &Contention, time| division.within_reach_of(contention.process, time);
        let share =
            |contention: &Contention| contention.spread.min(reach(contention, division.left)).share_of(division.left);
        let has_clean_baseline = expected.is_some_and(|expected| expected.is_clean);
        let contended = most_specific(&contentions, share).filter(|found| share(found) >= CONTENDED_SHARE);
        if let Some(contended) = contended.filter(|_| !has_clean_baseline) {
            // There is nothing clean to compare with, so the stall itself is the loss.
            let culprit = name(&contentions, contended, step);
            let lost = (division.left - own_lag) * share(&contended).min(MAX_CONTENDED_SHARE);
            // Processes that wait in turn lose more together than any one of them shows.
            let beyond_bound = division.left - own_lag - self.baseline.clean_bound(&step.shape);
            let lost = if beyond_bound <= lost * 2.0 { lost.max(beyond_bound) } else { lost };
            let is_behind_lag =
                |other: &Contention| division.is_lagging(other.process) && other.available >= division.lag / 2.0;
            let is_of_lag = !is_slow_by_itself && contentions.iter().any(is_behind_lag);
            let lost = if is_of_lag { lost.max(division.lag) } else { lost };
            division.charge(culprit, lost, is_of_lag);
            return (contended.available - lost).max(Nanos::ZERO);
        }

        let cost =
            |contention: &Contention| contention.available.min(reach(contention, overrun + own_lag)).min(overrun);
        let Some(found) = most_specific(&contentions, |contention| cost(contention).0) else { return Nanos::ZERO };
        // A thread that waits also holds up those that depend on it, and ranks that wait at different times add up.
        let together: Nanos = contentions.iter().filter(|other| other.kind == found.kind).map(cost).sum();
        let is_most = cost(&found) >= overrun / 2.0 || together >= overrun;
        // A wait for the GIL holds up no other thread, so it takes no more than it may have been measured short by.
        let is_whole = is_most && (found.kind != StallKind::Gil || overrun - cost(&found) <= SAMPLING_ERROR);
        let lost = if is_whole { overrun } else { cost(&found) };
        if lost >= Nanos::from(step.wall_ns) * MIN_STALL_SHARE {
            let is_of_lag = !is_slow_by_itself && (lost == overrun || division.is_lagging(found.process));
            division.charge(name(&contentions, found, step), lost, is_of_lag);
        }
        Nanos::ZERO
    }

    /// Contention that falls on all ranks alike does not explain why the same one lags every time.
    fn is_slow_by_itself(&mut self, division: &Division, contentions: &[Contention]) -> bool {
        let worst = division.laggards.iter().max_by(|a, b| a.1.total_cmp(&b.1)).and_then(|(culprit, _)| culprit.rank());
        let streak =
            |rank| self.laggard.filter(|&(last, _)| last == rank).map_or(1, |(_, steps)| steps.saturating_add(1));
        self.laggard = worst.map(|rank| (rank, streak(rank)));
        let Some((laggard, _)) = self.laggard.filter(|&(_, steps)| steps >= PERSISTENT_STEPS) else { return false };
        let step = division.step;
        let stalled = |rank: usize| {
            let own = contentions.iter().filter(|contention| contention.process == Process::Rank(rank));
            own.map(|contention| contention.spread).fold(Nanos::ZERO, Nanos::max)
        };
        let rate = |rank: usize| stalled(rank).share_of(step.ranks[rank].compute_ns.into()).min(1.0);
        // The most that a rank can have run for. Ranks that share their cores with unequal crowds differ only in their waits.
        let running =
            |rank: usize| step.ranks[rank].compute_ns as f64 * (1.0 - stalled(rank).share_of(step.wall_ns.into()));
        let mut ranks = 0..step.ranks.len();
        ranks.clone().all(|rank| rate(rank) >= rate(laggard) / 2.0)
            && ranks.any(|rank| running(rank) < running(laggard) * STRAGGLER)
    }

    /// An engine that became slow has lost that time against its own baseline already, and nothing is left to charge.
    fn charge_slow_replica(&self, division: &mut Division) {
        let on_peers = self.replica_slowdown.map(|slowdown| Nanos::from(division.step.wall_ns) / slowdown);
        if let Some(on_peers) = on_peers.filter(|&on_peers| division.left > on_peers * SETTLED_TOLERANCE) {
            division.charge(Culprit::SlowReplica, division.left - on_peers, false);
        }
    }

    fn charge_regression(&self, division: &mut Division) {
        let earlier = self.faster_run.as_ref().and_then(|run| run.rough(&division.step.shape));
        if let Some(earlier) = earlier.filter(|earlier| division.left > earlier.time * SETTLED_TOLERANCE) {
            division.charge(Culprit::Regression, division.left - earlier.time, false);
        }
    }

    /// Divides the `normal` time of a step, its wall time less its losses, into prefill and heavy decode:
    ///
    /// - `decode` is what the baseline expects of its decode rows alone, and `prefill = normal − decode`.
    /// - `heavy_decode = decode × (1 − lightest decode step / expected decode)`. That share is the shape's and not
    ///   this step's, so that a light step's jitter is not taken for weight.
    fn divide_normal_time(&self, shape: &StepShape, normal: Nanos) -> (Nanos, Nanos) {
        let lightest = self.baseline.lightest_decode();
        let expected_decode = self.baseline.rough(&shape.without_prefill()).map(|expected| expected.time);
        let decode = match shape {
            StepShape { prompt_tokens: 0, .. } => normal,
            StepShape { decode_rows: 0, .. } => Nanos::ZERO,
            _ => expected_decode.or(lightest).unwrap_or_default().min(normal),
        };
        let light_share = lightest.map_or(1.0, |lightest| lightest.share_of(expected_decode.unwrap_or(decode)));
        (normal - decode, decode * (1.0 - light_share).max(0.0))
    }
}

/// The largest by `size`. A quota's throttling is also counted as waiting for a core, and says more.
fn most_specific(contentions: &[Contention], size: impl Fn(&Contention) -> f64) -> Option<Contention> {
    let weight =
        |contention: &Contention| size(contention) * if contention.kind == StallKind::CpuQuota { 1.5 } else { 1.0 };
    contentions.iter().copied().max_by(|a, b| weight(a).total_cmp(&weight(b)))
}

/// A rank is named if it lost twice as much as any other. A starved rank also keeps the step loop waiting, so the loop
/// is compared only with a lone rank, whose process it may be.
fn name(contentions: &[Contention], found: Contention, step: &StepRecord) -> Culprit {
    let is_peer = |other: &&Contention| {
        let is_compared = other.process.rank().is_some() || step.ranks.len() == 1 || found.kind == StallKind::CpuQuota;
        other.kind == found.kind && other.process != found.process && is_compared
    };
    let is_alone = contentions.iter().filter(is_peer).all(|other| found.spread >= other.spread * 2.0);
    Culprit::Stalled(found.kind, if is_alone { found.process } else { Process::Engine })
}

#[cfg(test)]
mod tests;
