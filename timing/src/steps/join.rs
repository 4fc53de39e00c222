//! Brings a step's reports together, in whatever order they come.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::measure::{RankReport, StepReport};

/// How long a step waits for its missing reports once a later step is whole.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A step with a report from its loop and from every rank, in rank order.
#[derive(Debug)]
pub(crate) struct Joined {
    pub host: StepReport,
    pub ranks: Vec<RankReport>,
}

#[derive(Debug)]
struct Partial {
    host: Option<StepReport>,
    ranks: Vec<Option<RankReport>>,
    /// When its first report was collected.
    opened: Instant,
    overtaken: Option<Instant>,
}

impl Partial {
    fn reports(&self) -> u64 {
        (usize::from(self.host.is_some()) + self.ranks.iter().flatten().count()) as u64
    }
}

/// Every report that goes in ends up in a [`Joined`] step, or is counted as lost.
#[derive(Debug)]
pub(crate) struct Join {
    ranks: usize,
    limit: usize,
    pending: BTreeMap<u64, Partial>,
    newest_whole: u64,
    lost: u64,
}

impl Join {
    /// Holds at most `limit` incomplete steps.
    pub fn new(ranks: usize, limit: usize) -> Self {
        Self { ranks, limit, pending: BTreeMap::new(), newest_whole: 0, lost: 0 }
    }

    pub fn add_host(&mut self, now: Instant, report: StepReport) -> Option<Joined> {
        self.add(now, report.step, |partial| partial.host.replace(report).is_some())
    }

    pub fn add_rank(&mut self, now: Instant, rank: usize, report: RankReport) -> Option<Joined> {
        self.add(now, report.step, |partial| partial.ranks[rank].replace(report).is_some())
    }

    /// Gives up on steps that were overtaken a while ago. Age alone is no reason: the step that
    /// takes longest is the one most worth explaining.
    pub fn expire(&mut self, now: Instant) {
        let expired = |_: &u64, partial: &mut Partial| now - *partial.overtaken.get_or_insert(now) >= TIMEOUT;
        let lost: u64 = self.pending.extract_if(..self.newest_whole, expired).map(|(_, step)| step.reports()).sum();
        self.lost += lost;
    }

    /// Gives up on what is left of the run before `started`, whose numbers are about to come again.
    pub fn start_run(&mut self, started: Instant) {
        let earlier = |_: &u64, partial: &mut Partial| partial.host.is_some() || partial.opened < started;
        let lost: u64 = self.pending.extract_if(.., earlier).map(|(_, step)| step.reports()).sum();
        self.lost += lost;
        self.newest_whole = 0;
    }

    /// Gives up on every incomplete step.
    pub fn clear(&mut self) {
        self.lost += std::mem::take(&mut self.pending).values().map(Partial::reports).sum::<u64>();
    }

    pub fn replace_ranks(&mut self, ranks: usize) {
        self.clear();
        self.ranks = ranks;
        self.newest_whole = 0;
    }

    /// How many reports were given up on, or replaced by a duplicate.
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// `place` stores a report and says whether it replaced one.
    fn add(&mut self, now: Instant, step: u64, place: impl FnOnce(&mut Partial) -> bool) -> Option<Joined> {
        let empty = || Partial { host: None, ranks: vec![None; self.ranks], opened: now, overtaken: None };
        let partial = self.pending.entry(step).or_insert_with(empty);
        self.lost += u64::from(place(partial));
        if partial.reports() > self.ranks as u64 {
            self.newest_whole = self.newest_whole.max(step);
            let Partial { host, ranks, .. } = self.pending.remove(&step)?;
            return Some(Joined { host: host?, ranks: ranks.into_iter().flatten().collect() });
        }
        if self.pending.len() > self.limit {
            self.lost += self.pending.pop_first()?.1.reports();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::measure::{Phase, Span, StepKind};

    const RANKS: usize = 3;

    /// Adds a report that carries its own step and sender. Sender `RANKS` is the step loop.
    fn add(join: &mut Join, step: u64, sender: usize) -> Option<Joined> {
        if sender == RANKS {
            return join.add_host(Instant::now(), StepReport::new(step, StepKind::Decode, 1, 1));
        }
        let spans = vec![Span { activity: Phase::Mlp.into(), ns: sender as u64 }];
        join.add_rank(Instant::now(), sender, RankReport { step, spans, ..RankReport::default() })
    }

    #[test]
    fn a_step_waits_until_well_after_it_is_overtaken() {
        let mut join = Join::new(RANKS, 8);
        let start = Instant::now();
        for (step, sender) in [(0, 0), (0, 1), (0, 2), (1, 0), (1, RANKS)] {
            assert!(add(&mut join, step, sender).is_none());
        }
        join.expire(start);
        join.expire(start + TIMEOUT * 100);
        assert_eq!((0..=RANKS).filter_map(|sender| add(&mut join, 2, sender)).count(), 1);

        join.expire(start + TIMEOUT * 100);
        assert!(add(&mut join, 0, RANKS).is_some());
        assert_eq!(join.lost(), 0);
        join.expire(start + TIMEOUT * 101);
        assert_eq!((join.lost(), join.pending.len()), (2, 0));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]

        #[test]
        fn any_order_joins_every_step(
            order in Just((0..20u64).flat_map(|step| (0..=RANKS).map(move |sender| (step, sender))).collect::<Vec<_>>()).prop_shuffle(),
        ) {
            let mut join = Join::new(RANKS, 20);
            let joined = order.into_iter().filter_map(|(step, sender)| add(&mut join, step, sender)).count();
            prop_assert_eq!((joined, join.lost()), (20, 0));
        }

        #[test]
        fn gaps_and_duplicates_mix_nothing_up_and_are_all_counted(
            reports in prop::collection::vec((0..10u64, 0..=RANKS), 0..200),
            limit in 1..12usize,
        ) {
            let mut join = Join::new(RANKS, limit);
            let mut used = 0;
            for &(step, sender) in &reports {
                if let Some(joined) = add(&mut join, step, sender) {
                    let found: Vec<_> = joined.ranks.iter().map(|rank| (rank.step, rank.spans[0].ns)).collect();
                    prop_assert_eq!((joined.host.step, found), (step, vec![(step, 0), (step, 1), (step, 2)]));
                    used += RANKS as u64 + 1;
                }
                prop_assert!(join.pending.len() <= limit);
            }
            join.clear();
            prop_assert_eq!(used + join.lost(), reports.len() as u64);
        }
    }
}
