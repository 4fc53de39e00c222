//! Drains the channels and takes each whole step through to the metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crossbeam_channel::Receiver;
use prometheus::IntCounter;

use crate::config::MonitorConfig;
use crate::measure::{DecodeStepTiming, RankInbox, RankReport};
use crate::metrics::catalog::Catalog;
use crate::steps::history::History;
use crate::steps::join::{Join, Joined};
use crate::steps::metrics::StepMetrics;
use crate::steps::recent::FlightRecorder;
use crate::steps::record::StepRecord;
use crate::steps::recorder::HostReport;

/// The reading ends of the channels, and their senders' count of reports that did not fit.
#[derive(Debug)]
pub(crate) struct Inboxes {
    pub host: Receiver<HostReport>,
    pub ranks: Vec<RankInbox>,
    pub dropped: Arc<AtomicU64>,
}

#[derive(Debug)]
pub(crate) struct Pipeline {
    inboxes: Inboxes,
    capacity: usize,
    join: Join,
    dropped: IntCounter,
    /// The highest step that the step loop has reported.
    pub newest_step: Option<u64>,
    pub metrics: StepMetrics,
    pub history: History,
    pub flight: FlightRecorder,
}

impl Pipeline {
    pub fn new(inboxes: Inboxes, config: &MonitorConfig, catalog: &mut Catalog) -> Self {
        let (ranks, capacity) = (inboxes.ranks.len(), config.channel_capacity);
        Self {
            inboxes,
            capacity,
            // One sender can be a whole channel ahead of another, and more with overlapping steps.
            join: Join::new(ranks, 2 * capacity + 8),
            metrics: StepMetrics::new(catalog, ranks, config.hdr_log.is_some()),
            dropped: catalog.count("timing_dropped_total", "Timing reports lost to a full channel or a partial step."),
            newest_step: None,
            history: History::new(),
            flight: FlightRecorder::default(),
        }
    }

    /// Takes in everything that was sent before the call, and returns however fast more comes.
    pub fn drain(&mut self, now: Instant) {
        // A step loop may call this with its own holder half filled.
        let callers_timing = DecodeStepTiming::current().take();
        for _ in 0..self.capacity {
            if !self.take_one_of_each(now) {
                break;
            }
        }
        DecodeStepTiming::current().replace(callers_timing);
        self.join.expire(now);
        self.count_losses();
    }

    /// Forgets the steps that are half joined.
    pub fn reset(&mut self) {
        self.join.clear();
        self.count_losses();
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.get()
    }

    /// Reads the channels in turn, so that few steps are incomplete at a time.
    fn take_one_of_each(&mut self, now: Instant) -> bool {
        let mut took = false;
        for rank in 0..self.inboxes.ranks.len() {
            let Some(report) = self.inboxes.ranks[rank].take() else { continue };
            took = true;
            let joined = self.join.add_rank(rank, report);
            self.merge(now, joined);
        }
        let Ok((host, timing)) = self.inboxes.host.try_recv() else { return took };
        self.newest_step = self.newest_step.max(Some(host.step));
        if let Some(timing) = timing {
            self.record(now, StepRecord::premerged(&host, timing), Vec::new());
        } else {
            let joined = self.join.add_host(host);
            self.merge(now, joined);
        }
        true
    }

    fn merge(&mut self, now: Instant, joined: Option<Joined>) {
        if let Some(joined) = joined {
            self.record(now, StepRecord::merge(&joined), joined.ranks);
        }
    }

    fn record(&mut self, now: Instant, record: StepRecord, reports: Vec<RankReport>) {
        self.metrics.record(now, &record);
        self.history.record(now, &record);
        self.flight.record(now, record, reports);
    }

    fn count_losses(&self) {
        let lost = self.inboxes.dropped.load(Ordering::Relaxed) + self.join.lost();
        self.dropped.inc_by(lost - self.dropped.get());
    }
}
