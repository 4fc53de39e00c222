//! The aggregator's work, as plain synchronous data: reports in, metrics and a published view out.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus::IntCounter;

use crate::explain::slow_steps::{OutlierLine, OutlierLog, Peers, SlowStep};
use crate::export::hdr_log::HdrLog;
use crate::metrics::series::Series;
use crate::monitor::published::Published;
use crate::requests::budget::Budgets;
use crate::requests::log::RequestMetrics;
use crate::steps::inbox::{StepInbox, WholeStep};
use crate::steps::metrics::StepMetrics;
use crate::steps::recent::TracedStep;
use crate::sync::lock;

/// What a pipeline is made of.
pub(crate) struct Stages {
    pub inbox: StepInbox,
    pub metrics: StepMetrics,
    pub requests: Arc<RequestMetrics>,
    pub budgets: Arc<Budgets>,
    pub hdr_log: Option<HdrLog>,
    pub lost_reports: IntCounter,
    pub lost_intervals: IntCounter,
    pub published: Arc<Mutex<Published>>,
}

/// Whether a collection also ends the intervals that the files are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    Collect,
    Flush,
}

pub(crate) struct Pipeline {
    stages: Stages,
    peers: Peers,
    outliers: OutlierLog,
    /// Still set at the next collection, it means that this one panicked.
    collecting: bool,
}

impl Pipeline {
    pub fn new(stages: Stages) -> Self {
        let mut pipeline = Self { stages, peers: Peers::default(), outliers: OutlierLog::default(), collecting: false };
        pipeline.publish(Instant::now());
        pipeline
    }

    /// Takes in what has been sent and publishes the result. It never waits: files are written
    /// elsewhere, and a line for the log is returned.
    pub fn collect(&mut self, depth: Depth) -> Option<OutlierLine> {
        if std::mem::replace(&mut self.collecting, true) {
            self.stages.inbox.reset();
            self.peers = Peers::default();
        }
        let now = Instant::now();
        for step in self.stages.inbox.drain(now) {
            self.add_step(now, step);
        }
        self.stages.budgets.sample(now);
        self.publish(now);
        self.end_hdr_interval(depth);
        self.collecting = false;
        self.outliers.take_due()
    }

    pub fn latest_step(&self) -> Option<u64> {
        self.stages.inbox.latest_step()
    }

    fn add_step(&mut self, now: Instant, (record, reports): WholeStep) {
        self.stages.metrics.record(now, &record);
        let step = TracedStep { record: Arc::new(record), reports: reports.into() };
        let slow = self.peers.compare(now, &step);
        if let Some(outlier) = slow.as_ref().filter(|slow| SlowStep::is_outlier(slow)) {
            self.outliers.offer(outlier);
        }

        let mut published = lock(&self.stages.published);
        published.history.record(now, &step.record);
        published.recent.add(step);
        if let Some(slow) = slow {
            published.slowest.offer(slow);
        }
    }

    fn publish(&mut self, now: Instant) {
        let lost = &self.stages.lost_reports;
        lost.inc_by(self.stages.inbox.lost() - lost.get());
        let speed_ratios = self.stages.metrics.update_speed_ratios(now);
        let readings = self.stages.map_series(|series| series.read(now));

        let mut published = lock(&self.stages.published);
        published.speed_ratios = speed_ratios;
        published.readings = readings;
        published.at = Instant::now();
    }

    fn end_hdr_interval(&mut self, depth: Depth) {
        if !self.stages.hdr_log.as_ref().is_some_and(|log| depth == Depth::Flush || log.is_due()) {
            return;
        }
        let series = self.stages.map_series(Series::take_interval).into_iter().flatten().collect();
        if self.stages.hdr_log.as_mut().is_some_and(|log| !log.end_interval(series)) {
            self.stages.lost_intervals.inc();
        }
    }
}

impl Stages {
    fn map_series<T>(&mut self, visit: impl Fn(&mut Series) -> T) -> Vec<T> {
        let requests = self.requests.series().map(|series| visit(&mut lock(series)));
        requests.into_iter().chain(self.metrics.series.iter_mut().map(visit)).collect()
    }
}
