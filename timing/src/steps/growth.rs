//! Names what made one step slower than another.

use std::fmt;

use crate::measure::{Phase, RankReport};
use crate::steps::attribution::time_in;
use crate::steps::record::{RankRecord, StepRecord};
use crate::units::readable;

/// The part of the critical path that grew most, and the rank it grew on, if it belongs to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cause {
    pub phase: &'static str,
    pub rank: Option<usize>,
    pub grew_ns: u64,
}

impl Cause {
    pub fn find(slow: &StepRecord, reports: &[RankReport], typical: &StepRecord) -> Self {
        let parts = slow.critical_path.iter().zip(typical.critical_path.0);
        let growth = parts.map(|((part, ns), usual)| (part, ns.saturating_sub(usual)));
        let (part, grew_ns) = growth.max_by_key(|&(_, grew)| grew).expect("a critical path has parts");
        let forward_grew = slow.timing.slowest_rank_ns.saturating_sub(typical.timing.slowest_rank_ns);

        let (phase, rank) = match part.parse() {
            // A transfer is what even the last rank to arrive had to spend: nobody's own.
            Ok(Phase::Nccl) => (part, None),
            Ok(phase) => {
                let ranks = slow.ranks.iter().zip(&typical.ranks);
                let culprit = ranks.max_by_key(|(slow, typical)| excess(slow, typical, phase));
                let narrowed = culprit.map_or(phase, |(slow, usual)| narrow(phase, |part| excess(slow, usual, part)));
                (narrowed.name(), culprit.map(|(slow, _)| slow.rank))
            }
            Err(_) if part == "other" && slow.timing.profile.is_none() && forward_grew > grew_ns / 2 => {
                ("forward", None)
            }
            // Logits and sampling are a rank's work, unless the step loop does them.
            Err(_) => {
                let times = reports.iter().map(|report| time_in(&report.spans, |activity| activity.name() == part));
                let longest = times.enumerate().max_by_key(|&(_, ns)| ns);
                (part, longest.filter(|&(_, ns)| ns > grew_ns / 2).map(|(rank, _)| rank))
            }
        };
        Self { phase, rank, grew_ns }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.phase == "other" { "time in no measured phase" } else { self.phase };
        write!(f, "{what} grew by {}", readable(self.grew_ns))?;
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
