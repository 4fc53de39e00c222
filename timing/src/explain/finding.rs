//! Says in a sentence what an operator should know first.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::measure::Phase;
use crate::requests::budget::Standing;
use crate::steps::critical_path::{CriticalPath, PathPart};
use crate::steps::growth::{excess, narrow};
use crate::steps::record::StepRecord;
use crate::units::nanos;
use crate::units::readable;

/// A rank under this speed ratio is a straggler.
const STRAGGLER: f64 = 0.75;
/// Fewer steps than this name nobody: the first ones warm caches up.
const ENOUGH_STEPS: usize = 10;
const STALLED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Idle,
    Healthy,
    Trouble,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    level: Level,
    pub headline: String,
    /// Whole sentences that back the headline up.
    details: Vec<String>,
    straggler: Option<usize>,
}

/// What a finding is drawn from.
pub(crate) struct Evidence<'a> {
    /// The latest steps of the last minute, all of one kind.
    pub steps: &'a [Arc<StepRecord>],
    pub speed_ratios: &'a [f64],
    pub standings: &'a [Standing],
    pub current_step_age: Duration,
}

impl Evidence<'_> {
    pub fn finding(&self) -> Finding {
        let straggler = self.straggler();
        let waiting = straggler.map(|(rank, _)| self.cost_of(rank));
        let mut troubles = (self.stall().into_iter())
            .chain(straggler.map(|(rank, fastest)| self.accuse(rank, fastest)))
            .chain(self.burn());
        let mut breakdown = self.breakdown();
        let (level, headline) = match (troubles.next(), self.steps.last()) {
            (Some(trouble), _) => (Level::Trouble, trouble),
            (None, None) => (Level::Idle, "no steps in the last minute".into()),
            (None, Some(_)) if self.compares_ranks() => (Level::Healthy, "no rank is a straggler".into()),
            (None, Some(_)) => (Level::Healthy, breakdown.take().unwrap_or_default()),
        };
        let details = waiting.into_iter().chain(troubles).chain(breakdown).map(|clause| sentence(&clause)).collect();
        Finding { level, headline, details, straggler: straggler.map(|(rank, _)| rank) }
    }

    fn compares_ranks(&self) -> bool {
        self.steps.len() >= ENOUGH_STEPS
            && self.steps.iter().all(|step| step.ranks.len() > 1 && step.timing.profile.is_some())
    }

    /// The slowest rank, if it is a straggler, and the fastest.
    fn straggler(&self) -> Option<(usize, usize)> {
        let by_speed = |a: &usize, b: &usize| self.speed_ratios[*a].total_cmp(&self.speed_ratios[*b]);
        let ranks = 0..self.speed_ratios.len();
        let slowest = ranks.clone().min_by(by_speed)?;
        let fastest = ranks.max_by(by_speed)?;
        (self.compares_ranks() && self.speed_ratios[slowest] < STRAGGLER).then_some((slowest, fastest))
    }

    fn accuse(&self, rank: usize, fastest: usize) -> String {
        let usual_excess = |phase| {
            let of_step = |step: &Arc<StepRecord>| excess(&step.ranks[rank], &step.ranks[fastest], phase);
            let mut each: Vec<u64> = self.steps.iter().map(of_step).collect();
            *each.select_nth_unstable(self.steps.len() / 2).1
        };
        let computing = Phase::TOP_LEVEL.into_iter().filter(|&phase| phase != Phase::Nccl);
        let phase = computing.max_by_key(|&phase| usual_excess(phase)).expect("some phases compute");
        format!("rank {rank} is {:.1}× slower, in {}", 1.0 / self.speed_ratios[rank], narrow(phase, usual_excess))
    }

    fn cost_of(&self, rank: usize) -> String {
        let blame_ns = self.steps.iter().map(|step| step.ranks[rank].blame_ns).sum::<u64>() / self.steps.len() as u64;
        format!("the others wait {} a step for rank {rank}", readable(blame_ns))
    }

    fn stall(&self) -> Option<String> {
        let age = self.current_step_age;
        (age >= STALLED).then(|| format!("the current step has been running for {}", readable(nanos(age))))
    }

    fn burn(&self) -> Option<String> {
        let burns = self.standings.iter().filter_map(|standing| Some((&standing.slo, standing.burn_5m?)));
        let (slo, burn) = burns.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, burn)| burn > 1.0)?;
        Some(format!("the objective {slo} is burning its budget {burn:.1}× too fast"))
    }

    fn breakdown(&self) -> Option<String> {
        let latest = self.steps.last()?;
        let mut path = CriticalPath::default();
        let count = self.steps.len() as u64;
        self.steps.iter().for_each(|step| path.add(&step.critical_path));
        let wall_ns = self.steps.iter().map(|step| step.wall_ns).sum::<u64>() / count;
        let takes = format!("a {} step takes {}", latest.kind.name(), readable(wall_ns));
        if latest.timing.profile.is_none() || latest.ranks.is_empty() {
            return Some(takes);
        }
        let (part, ns) = path.parts().max_by_key(|&(_, ns)| ns)?;
        let part = if part == PathPart::Other { "no measured phase" } else { part.name() };
        Some(format!("{takes}, {:.0}% of it in {part}", 100.0 * ns as f64 / path.total_ns().max(1) as f64))
    }
}

fn sentence(clause: &str) -> String {
    let (first, rest) = clause.split_at(1);
    format!("{}{rest}.", first.to_uppercase())
}
