//! One step, merged and explained.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::measure::{
    Activity, DecodeStepTiming, GraphMode, Lockstep, Phase, RankReport, SampledLayers, Sampling, Snapshot,
    StepForecast, StepKind, StepReport, StepShape,
};
use crate::steps::collectives::{CollectiveAttribution, attribute, time_in};
use crate::steps::critical_path::CriticalPath;
use crate::steps::join::Joined;
use crate::timestamp::Timestamp;

/// Where one step's time went. It serialises as an element of `/debug/steps`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// The step's number.
    pub step: u64,
    /// What its rows were doing.
    pub kind: StepKind,
    /// Sequences in the step.
    pub rows: usize,
    /// Tokens that it read, over all rows.
    pub tokens: usize,
    /// Its stages, and the ranks' phases max-merged.
    #[serde(flatten)]
    pub timing: DecodeStepTiming,
    /// From the previous step's end, or the start of prep after idling, until its tokens were applied.
    pub wall_ns: u64,
    /// The breakdown that adds up to the wall time.
    pub critical_path: CriticalPath,
    /// What each rank measured.
    pub ranks: Vec<RankRecord>,
    /// If only some layers were timed, one layer's time in each phase, on the rank where it took longest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sampled: Option<SampledLayers>,
    /// The least captured way in which any rank ran it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) graph: Option<GraphMode>,
    #[serde(skip)]
    pub(crate) lockstep: Lockstep,
    /// When the wall time began, by the wall clock.
    pub started_at: Timestamp,
    /// The work in it.
    #[serde(skip)]
    pub shape: StepShape,
    /// What the scheduler expected of it.
    #[serde(skip)]
    pub(crate) forecast: Option<StepForecast>,
    /// When the wall time began.
    #[serde(skip)]
    pub started: Instant,
    /// How often the step numbers had started again.
    #[serde(skip)]
    run: u64,
}

/// One rank's part in a step.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct RankRecord {
    /// The rank's number.
    pub rank: usize,
    /// Its forward pass, collectives included.
    pub forward_ns: u64,
    /// Its time in collectives, the logits gather included, spent waiting for other ranks.
    pub wait_ns: u64,
    /// How long all the others waited for it alone.
    pub blame_ns: u64,
    /// Its phases, when profiling.
    pub profile: Option<Snapshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sampled: Option<SampledLayers>,
    /// Its forward pass without its collectives, or zero if they were not told apart. It is an estimate if it sampled.
    #[serde(skip)]
    pub(crate) compute_ns: u64,
    /// How long after all the others it started the step.
    #[serde(skip)]
    pub(crate) late_ns: u64,
}

impl RankRecord {
    /// Its time in `phase`, extrapolated if it only sampled that. It serves to choose among phases.
    pub(crate) fn estimated_ns(&self, phase: Phase) -> u64 {
        let sampled_ns = self.sampled.map_or(0, |sampled| sampled.extrapolated_ns(phase));
        self.profile.map_or(0, |profile| profile.get(phase)).max(sampled_ns)
    }
}

impl StepRecord {
    /// Merges the ranks' reports through the thread's [`DecodeStepTiming`] holder, which must be
    /// clear, and leaves it so.
    pub(crate) fn merge(run: u64, joined: &Joined) -> Self {
        let attribution = attribute(&joined.ranks);
        let draft_ns = longest(&joined.ranks, |activity| activity == Activity::Draft);
        fill(&mut DecodeStepTiming::current().borrow_mut(), joined, &attribution, draft_ns);
        let timing = *DecodeStepTiming::current().borrow();
        DecodeStepTiming::clear();

        let compute_times = compute_times(&joined.ranks);
        let ranks = joined.ranks.iter().enumerate().map(|(rank, report)| RankRecord {
            rank,
            forward_ns: time_in(&report.spans, Activity::is_forward),
            wait_ns: attribution.wait_ns[rank],
            blame_ns: attribution.blame_ns[rank],
            profile: report.snapshot,
            sampled: report.details.sampling.map(|sampling| sampling.layers(&report.spans)),
            compute_ns: compute_times[rank],
            late_ns: attribution.late_start.filter(|&(late, _)| late == rank).map_or(0, |(_, ns)| ns),
        });
        let ranks: Vec<RankRecord> = ranks.collect();
        let details = || joined.ranks.iter().map(|rank| &rank.details);
        Self {
            critical_path: CriticalPath::new(&attribution.path, &timing, draft_ns, &joined.host),
            sampled: ranks.iter().filter_map(|rank| rank.sampled).reduce(SampledLayers::max),
            graph: details().filter_map(|details| details.graph).max(),
            lockstep: details().find_map(|details| Some(details.round.as_ref()?.resolve())).unwrap_or_default(),
            ranks,
            ..Self::premerged(run, &joined.host, timing)
        }
    }

    /// A step that its own loop merged. A max-merged profile is no breakdown, so it stays off the
    /// critical path.
    pub(crate) fn premerged(run: u64, host: &StepReport, timing: DecodeStepTiming) -> Self {
        let StepReport { step, kind, rows, tokens, wall_ns, started, .. } = *host;
        Self {
            step,
            kind,
            rows,
            tokens,
            timing,
            wall_ns,
            critical_path: CriticalPath::new(&Snapshot::new(), &timing, 0, host),
            ranks: Vec::new(),
            sampled: None,
            graph: None,
            lockstep: Lockstep::default(),
            started_at: Timestamp::of(started),
            shape: host.shape(),
            forecast: host.forecast,
            started,
            run,
        }
    }

    /// Whether it is a decode step that ran outside the engine's graphs. Large prefills never run in one.
    pub(crate) fn fell_out_of_graph(&self) -> bool {
        self.kind == StepKind::Decode && self.graph == Some(GraphMode::Eager)
    }

    pub(crate) fn ended(&self) -> Instant {
        self.started + Duration::from_nanos(self.wall_ns)
    }

    /// The wall time for which no rank was in its forward pass. It is all that the step loop's own delays can cost.
    pub(crate) fn outside_ranks_ns(&self) -> u64 {
        self.wall_ns.saturating_sub(self.timing.slowest_rank_ns)
    }

    /// The same step as if every part of it had run at the speed that gives `wall_ns`.
    pub(crate) fn scaled_to(&self, wall_ns: u64) -> Self {
        let factor = wall_ns as f64 / self.wall_ns.max(1) as f64;
        let scale = |ns: u64| (ns as f64 * factor).round() as u64;
        let scale_profile = |profile: Snapshot| profile.map(scale);
        let DecodeStepTiming { prep_ns, forward_ns, slowest_rank_ns, tp_barrier_ns, logits_ns, sample_ns, profile } =
            self.timing;
        let timing = DecodeStepTiming {
            prep_ns: scale(prep_ns),
            forward_ns: scale(forward_ns),
            slowest_rank_ns: scale(slowest_rank_ns),
            tp_barrier_ns: scale(tp_barrier_ns),
            logits_ns: scale(logits_ns),
            sample_ns: scale(sample_ns),
            profile: profile.map(scale_profile),
        };
        let sampled = self.sampled.map(|sampled| sampled.map(scale));
        // No rank ever ran the scaled step.
        Self { timing, wall_ns, critical_path: self.critical_path.map(scale), sampled, ranks: Vec::new(), ..*self }
    }

    /// Sorts steps in the order in which they ran.
    pub(crate) fn order(&self) -> (u64, u64) {
        (self.run, self.step)
    }
}

/// A rank that samples waits unseen in the collectives of its other layers. That wait is taken to be the time by which
/// those layers would be quicker on it than on the slowest rank. One that sampled fewer layers than the others cannot be
/// compared with them.
fn compute_times(ranks: &[RankReport]) -> Vec<u64> {
    let untimed_ns = |rank: &RankReport| rank.details.sampling.map(|sampling| sampling.untimed_ns(&rank.spans));
    let slowest_ns = ranks.iter().filter_map(untimed_ns).max().unwrap_or(0);
    let most_layers = ranks.iter().filter_map(|rank| rank.details.sampling.as_ref().map(Sampling::timed_layers)).max();
    let without_unseen_wait = |rank: &RankReport| {
        if rank.details.sampling.is_some_and(|sampling| Some(sampling.timed_layers()) < most_layers) {
            return 0;
        }
        let unnamed_ns = time_in(&rank.spans, |activity| activity == Activity::Forward);
        let wait_ns = untimed_ns(rank).map_or(0, |own_ns| (slowest_ns - own_ns).min(unnamed_ns));
        compute_ns(rank).saturating_sub(wait_ns)
    };
    ranks.iter().map(without_unseen_wait).collect()
}

fn compute_ns(report: &RankReport) -> u64 {
    let collective = Activity::Phase(Phase::Nccl);
    let has = |activity| report.spans.iter().any(|span| span.activity == activity);
    // A kernel that fuses the all-reduce hides the rank's waiting in `forward`.
    let is_told_apart = has(collective) || (report.snapshot.is_some() && !has(Activity::Forward));
    if is_told_apart { time_in(&report.spans, |activity| activity.is_forward() && activity != collective) } else { 0 }
}

/// The most time that any rank spent in the `wanted` activities.
fn longest(ranks: &[RankReport], wanted: fn(Activity) -> bool) -> u64 {
    ranks.iter().map(|rank| time_in(&rank.spans, wanted)).max().unwrap_or(0)
}

fn fill(timing: &mut DecodeStepTiming, joined: &Joined, attribution: &CollectiveAttribution, draft_ns: u64) {
    let Joined { host, ranks } = joined;
    let logits_ns = attribution.gather_ns + longest(ranks, |activity| activity == Activity::Logits);
    let sample_ns = longest(ranks, |activity| activity == Activity::Sample);

    timing.prep_ns = host.prep_ns;
    timing.forward_ns = host.round_trip_ns.saturating_sub(logits_ns + sample_ns + draft_ns);
    // Where no rank reports, nothing can be called a barrier.
    timing.slowest_rank_ns = if ranks.is_empty() { timing.forward_ns } else { longest(ranks, Activity::is_forward) };
    timing.tp_barrier_ns = timing.forward_ns.saturating_sub(timing.slowest_rank_ns);
    timing.logits_ns = logits_ns + host.host_logits_ns;
    timing.sample_ns = sample_ns + host.host_sample_ns;
    for snapshot in ranks.iter().filter_map(|rank| rank.snapshot.as_ref()) {
        timing.profile.get_or_insert_default().max_with(snapshot);
    }
}
