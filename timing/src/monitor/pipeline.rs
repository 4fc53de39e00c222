//! The aggregator's work, as plain synchronous data: reports in, metrics and a published view out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crossbeam_channel::Receiver;
use prometheus::IntCounter;

use crate::events::{Stall, StalledProcess};
use crate::explain::attribution_history::AttributionHistory;
use crate::explain::attributor::{Attribution, StepAttributor};
use crate::explain::core_waits::WatchedThreads;
use crate::explain::prediction_metrics::PredictionMetrics;
use crate::explain::request::explain;
use crate::explain::slow_steps::{OutlierLine, OutlierLog, SlowStep, SlowestSteps};
use crate::export::hdr_log::HdrLog;
use crate::export::record::periodic::PeriodicLines;
use crate::export::sinks::Sinks;
use crate::measure::RankInbox;
use crate::metrics::window::{Reading, Series};
use crate::requests::choices::TrackedRequest;
use crate::requests::log::{MAX_NOTICES, RequestNotice, RequestRegistry};
use crate::requests::recent::RecentRequests;
use crate::requests::record::EndedRequest;
use crate::steps::history::History;
use crate::steps::inbox::StepInbox;
use crate::steps::metrics::StepMetrics;
use crate::steps::recent::{RecentSteps, TracedStep};
use crate::sync::lock;

/// What a pipeline is made of.
pub(crate) struct PipelineParts {
    pub inbox: StepInbox,
    /// The channels of ranks that take the place of the inbox's.
    pub new_ranks: Receiver<Vec<RankInbox>>,
    pub stalls: Receiver<Stall>,
    pub is_remote: Arc<AtomicBool>,
    pub metrics: StepMetrics,
    pub predictions: PredictionMetrics,
    pub registry: Arc<RequestRegistry>,
    pub notices: Receiver<RequestNotice>,
    pub threads: WatchedThreads,
    pub hdr_log: Option<HdrLog>,
    pub periodic_lines: Option<PeriodicLines>,
    pub sinks: Arc<Sinks>,
    pub lost_reports: IntCounter,
    pub published: Arc<Mutex<Published>>,
}

/// Whether a collection also ends the intervals that the files are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CollectMode {
    Collect,
    Flush,
}

/// A log can block, so these are written once no lock is held.
#[must_use]
pub(crate) struct LogLines {
    outlier: Option<OutlierLine>,
    warnings: Vec<String>,
}

impl LogLines {
    pub fn write(self) {
        self.outlier.into_iter().for_each(OutlierLine::write);
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

pub(crate) struct Pipeline {
    parts: PipelineParts,
    attributor: StepAttributor,
    outliers: OutlierLog,
    /// Still set at the next collection, it means that this one panicked.
    collecting: bool,
}

impl Pipeline {
    pub fn new(parts: PipelineParts) -> Self {
        let mut pipeline =
            Self { parts, attributor: StepAttributor::default(), outliers: OutlierLog::default(), collecting: false };
        pipeline.publish(Instant::now());
        pipeline
    }

    /// Takes in what has been sent and publishes the result. It never waits: files are written
    /// elsewhere, and the lines for the log are returned.
    pub fn collect(&mut self, mode: CollectMode) -> LogLines {
        if std::mem::replace(&mut self.collecting, true) {
            self.parts.inbox.reset();
            self.attributor = StepAttributor::default();
        }
        let now = Instant::now();
        // Taken before the steps and explained after them, so that a request's last step is there.
        let notices: Vec<RequestNotice> = self.parts.notices.try_iter().take(MAX_NOTICES).collect();
        self.add_steps(now);
        self.add_requests(now, notices);
        self.take_new_ranks();
        self.parts.registry.budgets.sample(now);
        let warnings = self.parts.predictions.publish(now, self.attributor.baseline(), &self.parts.registry.budgets);
        self.publish(now);
        self.end_hdr_interval(mode);
        self.write_periodic_lines(now, mode);
        self.collecting = false;
        LogLines { outlier: self.outliers.take_due(now, mode == CollectMode::Flush), warnings }
    }

    pub fn latest_step(&self) -> Option<u64> {
        self.parts.inbox.latest_step()
    }

    /// This process has stalled, which is the engine's stall unless that runs elsewhere.
    pub fn note_own_stall(&mut self, stall: Stall) {
        if !self.parts.is_remote.load(Ordering::Relaxed) {
            self.attributor.note_stall(stall);
        }
    }

    fn add_steps(&mut self, now: Instant) {
        let traced = |(record, reports): (_, Vec<_>)| TracedStep { record: Arc::new(record), reports: reports.into() };
        let steps: Vec<TracedStep> = self.parts.inbox.drain(now).into_iter().map(traced).collect();
        // A stall is sent before the step that it held up, so those of these steps are here by now.
        for stall in self.parts.stalls.try_iter() {
            match stall.process {
                StalledProcess::Frontend => lock(&self.parts.published).attributions.frontend_stalls.add(stall),
                _ => self.attributor.note_stall(stall),
            }
        }
        if steps.is_empty() {
            return;
        }
        let records: Vec<_> = steps.iter().map(|step| &step.record).collect();
        let attributions = self.attributor.attribute(&records, &self.parts.threads.sample());
        for (step, attribution) in steps.into_iter().zip(attributions) {
            self.add_step(now, step, attribution);
        }
    }

    fn add_step(&mut self, now: Instant, step: TracedStep, attribution: Attribution) {
        self.parts.metrics.record(now, &step.record);
        self.parts.predictions.add_step(now, &step.record, attribution.typical.as_deref());
        let slow = SlowStep::find(&step, &attribution, self.attributor.baseline(), now);
        let outlier = slow.as_ref().filter(|slow| slow.is_outlier());
        if let Some(outlier) = outlier {
            self.outliers.offer(outlier);
        }
        if let Some(periodic_lines) = &mut self.parts.periodic_lines {
            periodic_lines.add_step(&step.record, outlier);
        }

        let mut published = lock(&self.parts.published);
        published.history.record(now, &step.record);
        published.attributions.add(&step.record, attribution);
        published.recent.add(step);
        if let Some(slow) = slow {
            published.slowest.offer(slow);
        }
    }

    fn add_requests(&mut self, now: Instant, notices: Vec<RequestNotice>) {
        if notices.is_empty() {
            return;
        }
        for notice in notices {
            match notice {
                RequestNotice::Arrived(request) => self.start_request(request),
                RequestNotice::Ended(request) => self.end_request(now, &request),
            }
        }
        lock(&self.parts.published).requests.prune_running();
    }

    fn start_request(&mut self, request: Weak<TrackedRequest>) {
        if let Some(periodic_lines) = &mut self.parts.periodic_lines {
            periodic_lines.add_running(&request);
        }
        lock(&self.parts.published).requests.add_running(request);
    }

    fn end_request(&mut self, now: Instant, request: &TrackedRequest) {
        let PipelineParts { registry, sinks, published, .. } = &self.parts;
        let steps = |start, end| lock(published).attributions.between(start, end);
        let timelines = request.timelines();
        let Some(explained) = explain(&timelines, &registry.budgets, steps, now) else { return };
        explained.misses.iter().for_each(|&(budget, cause)| budget.count_miss(cause));
        let record = Arc::new(explained.record);
        let model = lock(published).model.clone();
        sinks.request_ended(&EndedRequest {
            model: &model,
            info: &timelines[0].info,
            record: &record,
            timelines: &timelines,
        });
        lock(published).requests.add_ended(now, request.arrived(), record);
    }

    /// Another engine's steps say nothing of this one's baseline.
    fn take_new_ranks(&mut self) {
        let Some(ranks) = self.parts.new_ranks.try_iter().last() else { return };
        self.parts.metrics.replace_ranks(ranks.len());
        self.parts.inbox.replace_ranks(ranks);
        self.attributor = StepAttributor::default();
    }

    fn publish(&mut self, now: Instant) {
        let lost = &self.parts.lost_reports;
        lost.inc_by(self.parts.inbox.lost() - lost.get());
        self.parts.metrics.update_speed_ratios(now);
        let readings = self.parts.map_series(|series| series.read(now));

        let mut published = lock(&self.parts.published);
        published.readings = readings;
        published.at = Instant::now();
    }

    fn write_periodic_lines(&mut self, now: Instant, mode: CollectMode) {
        let PipelineParts { periodic_lines: Some(periodic_lines), registry, published, .. } = &mut self.parts else {
            return;
        };
        let steps = |start, end| lock(published).attributions.between(start, end);
        periodic_lines.write_due(now, mode == CollectMode::Flush, |timelines| {
            Some(explain(timelines, &registry.budgets, steps, now)?.record)
        });
    }

    fn end_hdr_interval(&mut self, mode: CollectMode) {
        if !self.parts.hdr_log.as_ref().is_some_and(|log| mode == CollectMode::Flush || log.is_due()) {
            return;
        }
        let series = self.parts.map_series(Series::take_interval).into_iter().flatten().collect();
        if self.parts.hdr_log.as_mut().is_some_and(|log| !log.end_interval(series)) {
            self.parts.sinks.lost_intervals.inc();
        }
    }
}

impl PipelineParts {
    fn map_series<T>(&mut self, visit: impl Fn(&mut Series) -> T) -> Vec<T> {
        let requests = self.registry.metrics.series().map(|series| visit(&mut lock(series)));
        requests.into_iter().chain(self.metrics.series.iter_mut().map(visit)).collect()
    }
}

/// The aggregator adds to this, and readers copy out of it. Neither holds its lock for more than
/// that, and no step or token ever takes it. It outlives a failed aggregator.
#[derive(Debug)]
pub(crate) struct Published {
    /// The model's name as the engine gave it.
    pub model: String,
    /// When the latest collection ended.
    pub at: Instant,
    pub readings: Vec<Reading>,
    pub recent: RecentSteps,
    pub slowest: SlowestSteps,
    pub history: History,
    pub attributions: AttributionHistory,
    pub requests: RecentRequests,
}

impl Published {
    pub fn new(model: &str) -> Self {
        Self {
            model: model.to_owned(),
            at: Instant::now(),
            readings: Vec::new(),
            recent: RecentSteps::default(),
            slowest: SlowestSteps::default(),
            history: History::new(),
            attributions: AttributionHistory::default(),
            requests: RecentRequests::default(),
        }
    }

    /// Every step whose timelines are kept, once and in order.
    pub fn traced(&self) -> Vec<TracedStep> {
        let slowest = self.slowest.all().into_iter().map(|slow| slow.step);
        let mut steps: Vec<TracedStep> = slowest.chain(self.recent.traced().cloned()).collect();
        steps.sort_by_key(|step| step.record.order());
        steps.dedup_by_key(|step| step.record.order());
        steps
    }
}
