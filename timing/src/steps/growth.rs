//! Names what made one step slower than another.

use std::fmt;

use crate::measure::{Activity, Phase, RankReport};
use crate::steps::attribution::time_in;
use crate::steps::critical_path::PathPart;
use crate::steps::record::{RankRecord, StepRecord};
use crate::units::readable;

/// The part of the critical path that grew most, and the rank it grew on, if it belongs to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Growth {
    /// `None` is the forward pass as a whole, which is all that is known without profiling.
    pub part: Option<PathPart>,
    pub rank: Option<usize>,
    pub ns: u64,
}

impl Growth {
    pub fn find(slow: &StepRecord, reports: &[RankReport], typical: &StepRecord) -> Self {
        let growth = |part| slow.critical_path[part].saturating_sub(typical.critical_path[part]);
        let part = PathPart::ALL.into_iter().max_by_key(|&part| growth(part)).expect("a critical path has parts");
        let grew = Self { part: Some(part), rank: None, ns: growth(part) };
        // Logits and sampling are a rank's work, unless the step loop does them.
        let done_by = |wanted: Activity| {
            let times = reports.iter().map(|report| time_in(&report.spans, |activity| activity == wanted));
            let (rank, ns) = times.enumerate().max_by_key(|&(_, ns)| ns)?;
            (ns > grew.ns / 2).then_some(rank)
        };
        let forward_grew_ns = slow.timing.slowest_rank_ns.saturating_sub(typical.timing.slowest_rank_ns);

        match part {
            // A transfer is what even the last rank to arrive had to spend: nobody's own.
            PathPart::Phase(Phase::Nccl) => grew,
            PathPart::Phase(phase) => {
                let ranks = slow.ranks.iter().zip(&typical.ranks);
                ranks.max_by_key(|(slow, typical)| excess(slow, typical, phase)).map_or(grew, |(slow, typical)| {
                    let narrowed = narrow(phase, |part| excess(slow, typical, part));
                    Self { part: Some(narrowed.into()), rank: Some(slow.rank), ..grew }
                })
            }
            PathPart::Logits => Self { rank: done_by(Activity::Logits), ..grew },
            PathPart::Sample => Self { rank: done_by(Activity::Sample), ..grew },
            PathPart::Other if slow.timing.profile.is_none() && forward_grew_ns > grew.ns / 2 => {
                Self { part: None, ..grew }
            }
            PathPart::Prep | PathPart::Barrier | PathPart::Other => grew,
        }
    }

    pub fn part_name(&self) -> &'static str {
        self.part.map_or("forward", PathPart::name)
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.part == Some(PathPart::Other) { "time in no measured phase" } else { self.part_name() };
        write!(f, "{what} grew by {}", readable(self.ns))?;
        self.rank.map_or(Ok(()), |rank| write!(f, " on rank {rank}"))
    }
}

/// How much longer `phase` took in `slow` than in `usual`.
pub(crate) fn excess(slow: &RankRecord, usual: &RankRecord, phase: Phase) -> u64 {
    let time = |rank: &RankRecord| rank.profile.map_or(0, |profile| profile.get(phase));
    time(slow).saturating_sub(time(usual))
}

/// The part of `phase` that explains nearly all of its excess, or else `phase` itself.
pub(crate) fn narrow(phase: Phase, excess: impl Fn(Phase) -> u64) -> Phase {
    let explains = |&part: &Phase| part.top_level() == phase && excess(part) > excess(phase) / 4 * 3;
    Phase::DELTA.into_iter().find(explains).unwrap_or(phase)
}
