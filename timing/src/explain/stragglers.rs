//! Ranks that compute more slowly than their peers.

use std::sync::Arc;

use crate::measure::{Activity, Phase};
use crate::steps::record::{RankRecord, StepRecord};

/// A rank under this share of the fastest one's speed lags.
pub(super) const STRAGGLER: f64 = 0.75;
/// A straggler lags in at least this many steps, which hold at least this share of the time. One
/// hiccup names nobody, and neither does a delay that moves between ranks.
pub(crate) const MIN_STEPS: usize = 3;
const SHARE_OF_TIME: f64 = 0.6;

/// One rank's lag behind the fastest, in one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lag<'a> {
    pub slow: &'a RankRecord,
    fastest: &'a RankRecord,
}

impl Lag<'_> {
    pub fn ns(&self) -> u64 {
        self.slow.compute_ns - self.fastest.compute_ns
    }

    pub fn phase(&self) -> Activity {
        phase_with_most(self.ns(), |phase| excess(self.slow, self.fastest, phase))
    }

    fn times_slower(&self) -> f64 {
        self.slow.compute_ns as f64 / self.fastest.compute_ns.max(1) as f64
    }
}

/// The ranks that lag in `step`, among those whose collectives were timed.
pub(crate) fn lags(step: &StepRecord) -> impl Iterator<Item = Lag<'_>> {
    let fastest = step.ranks.iter().filter(|rank| rank.compute_ns > 0).min_by_key(|rank| rank.compute_ns);
    let lags = step.ranks.iter().filter_map(move |slow| Some(Lag { slow, fastest: fastest? }));
    lags.filter(|lag| lag.times_slower() * STRAGGLER > 1.0)
}

/// The ranks that started `step` so late that it was as if they lagged.
pub(crate) fn late_ranks(step: &StepRecord) -> impl Iterator<Item = &RankRecord> {
    let is_late = |rank: &&RankRecord| (rank.compute_ns + rank.late_ns) as f64 * STRAGGLER > rank.compute_ns as f64;
    step.ranks.iter().filter(|rank| rank.compute_ns > 0).filter(is_late)
}

/// A rank that keeps lagging.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Straggler {
    pub rank: usize,
    pub times_slower: f64,
    pub phase: Activity,
}

/// The stragglers of `steps`, the slowest first.
pub(crate) fn stragglers(steps: &[Arc<StepRecord>]) -> Vec<Straggler> {
    let ranks = steps.iter().map(|step| step.ranks.len()).max().unwrap_or(0);
    let mut by_rank = vec![(Vec::new(), 0); ranks];
    for step in steps {
        for lag in lags(step) {
            let (lags, wall_ns) = &mut by_rank[lag.slow.rank];
            lags.push(lag);
            *wall_ns += step.wall_ns;
        }
    }
    let needed_ns = SHARE_OF_TIME * steps.iter().map(|step| step.wall_ns as f64).sum::<f64>();
    // A rank that has lagged in every step so far need not be watched for more.
    let needed_steps = steps.len().min(MIN_STEPS);
    by_rank.retain(|(lags, wall_ns)| lags.len() >= needed_steps && *wall_ns as f64 >= needed_ns);
    let mut found: Vec<Straggler> = by_rank.into_iter().map(|(lags, _)| median_lag(lags)).collect();
    found.sort_by(|a, b| b.times_slower.total_cmp(&a.times_slower));
    found
}

fn median_lag(mut lags: Vec<Lag>) -> Straggler {
    let middle = lags.len() / 2;
    let median = *lags.select_nth_unstable_by(middle, |a, b| a.times_slower().total_cmp(&b.times_slower())).1;
    let phase = phase_with_most(median.ns(), |phase| {
        let mut each: Vec<u64> = lags.iter().map(|lag| excess(lag.slow, lag.fastest, phase)).collect();
        *each.select_nth_unstable(middle).1
    });
    Straggler { rank: median.slow.rank, times_slower: median.times_slower(), phase }
}

/// The phase with the most `excess`, or the forward pass as a whole if phases cannot account for `lag_ns`.
fn phase_with_most(lag_ns: u64, excess: impl Fn(Phase) -> u64) -> Activity {
    let computing = || Phase::TOP_LEVEL.into_iter().filter(|&phase| phase != Phase::Nccl);
    if computing().map(&excess).sum::<u64>() < lag_ns / 2 {
        return Activity::Forward;
    }
    narrow(computing().max_by_key(|&phase| excess(phase)).expect("some phases compute"), excess).into()
}

/// How much longer `phase` took on `slow` than on `fastest`.
fn excess(slow: &RankRecord, fastest: &RankRecord, phase: Phase) -> u64 {
    slow.estimated_ns(phase).saturating_sub(fastest.estimated_ns(phase))
}

/// The one of DeltaNet's phases that holds over three quarters of `phase`'s excess, or else `phase` itself.
pub(crate) fn narrow(phase: Phase, excess: impl Fn(Phase) -> u64) -> Phase {
    let explains = |&part: &Phase| part.top_level() == phase && excess(part) > excess(phase) / 4 * 3;
    Phase::DELTA.into_iter().find(explains).unwrap_or(phase)
}
