//! A rank's bounded, lock-free line to the aggregator.
//!
//! Span buffers circulate: a full one goes out with each report and an empty one comes back. The
//! reader polls and never blocks on the channel, so sending wakes nobody. A watcher's threads may
//! allocate, and have hundreds of ranks, so their channels have no buffers in store.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::lockstep::ReplicaRound;
use super::timeline::{SPAN_CAPACITY, sum_phases};
use super::{Activity, GraphMode, Phase, Sampling, Snapshot, Span, Timeline};

/// One rank's half of a step.
#[derive(Clone, Debug, Default)]
pub(crate) struct RankReport {
    pub step: u64,
    /// It has no time for a phase that was only sampled.
    pub snapshot: Option<Snapshot>,
    pub spans: Vec<Span>,
    pub details: RankDetails,
}

/// What a watched rank may say of a step besides its spans.
#[derive(Clone, Debug, Default)]
pub(crate) struct RankDetails {
    pub sampling: Option<Sampling>,
    pub graph: Option<GraphMode>,
    pub round: Option<ReplicaRound>,
}

impl RankDetails {
    /// Whether the spans hold all of the step's time in `phase`.
    pub fn is_whole(&self, phase: Phase) -> bool {
        self.sampling.is_none() || !Sampling::covers(phase)
    }
}

/// Sends one rank's timelines to the aggregator.
#[derive(Clone, Debug)]
pub struct RankRecorder {
    reports: Sender<RankReport>,
    spare: Option<Receiver<Vec<Span>>>,
    dropped: Arc<AtomicU64>,
}

impl RankRecorder {
    /// Closes `timeline`, reports it as this rank's part of `step`, and leaves it empty.
    ///
    /// Never waits: when the channel is full, the report is dropped and counted.
    pub fn record(&self, step: u64, timeline: &mut Timeline) {
        timeline.close();
        self.send(|empty| {
            let snapshot = timeline.snapshot();
            RankReport { step, snapshot, spans: std::mem::replace(&mut timeline.spans, empty), ..RankReport::default() }
        });
        timeline.clear();
    }

    /// Reports spans that were measured elsewhere. They have a profile if any is of a phase that computes.
    pub fn record_spans(&self, step: u64, measured: impl IntoIterator<Item = Span>) {
        self.record_with(step, measured, RankDetails::default());
    }

    pub(crate) fn record_with(&self, step: u64, measured: impl IntoIterator<Item = Span>, details: RankDetails) {
        self.send(|mut spans| {
            spans.clear();
            spans.extend(measured);
            let computes = |span: &Span| matches!(span.activity, Activity::Phase(phase) if phase != Phase::Nccl);
            let snapshot = spans.iter().any(computes).then(|| sum_phases(&spans).only(|phase| details.is_whole(phase)));
            RankReport { step, snapshot, spans, details }
        });
    }

    fn send(&self, report: impl FnOnce(Vec<Span>) -> RankReport) {
        let buffer = self.spare.as_ref().map_or(Some(Vec::new()), |spare| spare.try_recv().ok());
        let sent = buffer.is_some_and(|buffer| self.reports.try_send(report(buffer)).is_ok());
        if !sent {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// The aggregator's end of one rank's channel.
#[derive(Debug)]
pub(crate) struct RankInbox {
    reports: Receiver<RankReport>,
    spare: Option<Sender<Vec<Span>>>,
}

impl RankInbox {
    /// Takes the oldest waiting report. Its buffer goes straight back to the rank, so a reader
    /// that fails cannot shrink the channel.
    pub fn take(&self) -> Option<RankReport> {
        let report = self.reports.try_recv().ok()?;
        let Some(spare) = &self.spare else { return Some(report) };
        let copy = report.clone();
        // Cannot be full: it has room for every buffer there is.
        let _ = spare.try_send(report.spans);
        Some(copy)
    }
}

/// A channel that holds `capacity` reports, and counts in `dropped` those that do not fit. Sending never allocates.
pub(crate) fn rank_channel(capacity: usize, dropped: Arc<AtomicU64>) -> (RankRecorder, RankInbox) {
    let (recorder, inbox) = allocating_rank_channel(capacity, dropped);
    let (spare_sender, spare) = bounded(capacity);
    for _ in 0..capacity {
        spare_sender.try_send(Vec::with_capacity(SPAN_CAPACITY)).expect("the channel was made this large");
    }
    (RankRecorder { spare: Some(spare), ..recorder }, RankInbox { spare: Some(spare_sender), ..inbox })
}

/// The same for a rank in another process. Each report's spans are allocated as it is sent.
pub(crate) fn allocating_rank_channel(capacity: usize, dropped: Arc<AtomicU64>) -> (RankRecorder, RankInbox) {
    let (report_sender, reports) = bounded(capacity);
    (RankRecorder { reports: report_sender, spare: None, dropped }, RankInbox { reports, spare: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_channel_drops_and_counts_until_it_is_read() {
        let dropped = Arc::new(AtomicU64::new(0));
        let (recorder, inbox) = rank_channel(2, Arc::clone(&dropped));
        let mut timeline = Timeline::new(true);
        let mut record = |step| {
            timeline.add(Phase::Mlp, step + 100);
            recorder.record(step, &mut timeline);
        };
        let drain = || -> Vec<(u64, u64)> {
            std::iter::from_fn(|| inbox.take()).map(|report| (report.step, report.snapshot.unwrap().mlp_ns)).collect()
        };

        (0..5).for_each(&mut record);
        assert_eq!(drain(), [(0, 100), (1, 101)]);
        (5..7).for_each(&mut record);
        assert_eq!(drain(), [(5, 105), (6, 106)]);
        assert_eq!(dropped.load(Ordering::Relaxed), 3);
    }
}
