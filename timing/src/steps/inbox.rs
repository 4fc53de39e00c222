//! Drains the channels of the ranks and the step loop into whole steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crossbeam_channel::Receiver;

use crate::measure::{DecodeStepTiming, RankInbox, RankReport, StepReport};
use crate::steps::join::{Join, Joined};
use crate::steps::record::StepRecord;
use crate::steps::recorder::HostReport;

/// A step, and the reports of its ranks.
pub(crate) type WholeStep = (StepRecord, Vec<RankReport>);

#[derive(Debug)]
pub(crate) struct StepInbox {
    host: Receiver<HostReport>,
    ranks: Vec<RankInbox>,
    /// The senders' count of reports that did not fit.
    overflowed: Arc<AtomicU64>,
    capacity: usize,
    join: Join,
    /// The step loop's latest report.
    latest: Option<StepReport>,
    /// How often the step numbers have started again.
    run: u64,
}

impl StepInbox {
    /// Each channel holds `capacity` reports.
    pub fn new(host: Receiver<HostReport>, ranks: Vec<RankInbox>, overflowed: Arc<AtomicU64>, capacity: usize) -> Self {
        // One sender can be a whole channel ahead of another, and more with overlapping steps.
        let join = Join::new(ranks.len(), 2 * capacity + 8);
        Self { host, ranks, overflowed, capacity, join, latest: None, run: 0 }
    }

    /// The steps that are made whole by what was sent before the call. It returns however fast more comes.
    pub fn drain(&mut self, now: Instant) -> Vec<WholeStep> {
        // A step loop may call this with its own holder half filled.
        let callers_timing = DecodeStepTiming::current().take();
        let mut whole = Vec::new();
        for _ in 0..self.capacity {
            if !self.take_one_of_each(now, &mut whole) {
                break;
            }
        }
        DecodeStepTiming::current().replace(callers_timing);
        self.join.expire(now);
        whole
    }

    /// Gives up on the ranks that it had, and on their steps.
    pub fn replace_ranks(&mut self, ranks: Vec<RankInbox>) {
        self.join.replace_ranks(ranks.len());
        self.ranks = ranks;
    }

    /// Gives up on the steps that are half joined.
    pub fn reset(&mut self) {
        self.join.clear();
    }

    /// How many reports met a full channel, or belong to a step that never became whole.
    pub fn lost(&self) -> u64 {
        self.overflowed.load(Ordering::Relaxed) + self.join.lost()
    }

    pub fn latest_step(&self) -> Option<u64> {
        self.latest.map(|report| report.step)
    }

    /// Reads the channels in turn, so that few steps are incomplete at a time. The step loop's comes
    /// first, since it is the one that shows a new run.
    fn take_one_of_each(&mut self, now: Instant, whole: &mut Vec<WholeStep>) -> bool {
        let host = self.host.try_recv().ok();
        let mut took = host.is_some();
        if let Some((report, timing)) = host {
            self.notice_new_run(report);
            match timing {
                Some(timing) => whole.push((StepRecord::premerged(self.run, &report, timing), Vec::new())),
                None => whole.extend(self.join.add_host(now, report).map(|joined| self.merge(joined))),
            }
        }
        for rank in 0..self.ranks.len() {
            let Some(report) = self.ranks[rank].take() else { continue };
            took = true;
            whole.extend(self.join.add_rank(now, rank, report).map(|joined| self.merge(joined)));
        }
        took
    }

    /// A later step with a number no higher means that the engine has started counting again.
    fn notice_new_run(&mut self, report: StepReport) {
        if self.latest.replace(report).is_some_and(|last| report.step <= last.step && report.started > last.started) {
            self.run += 1;
            self.join.start_run(report.started);
        }
    }

    fn merge(&self, joined: Joined) -> WholeStep {
        (StepRecord::merge(self.run, &joined), joined.ranks)
    }
}
