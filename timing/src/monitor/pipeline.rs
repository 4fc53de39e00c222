//! The aggregator's work, as plain synchronous data: reports in, metrics and a published view out.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use prometheus::IntCounter;

use crate::description::EngineDescription;
use crate::events::stall::{ANY_FRONTEND, Process, Stall};
use crate::events::threads::WatchedThreads;
use crate::explain::attributor::StepAttributor;
use crate::explain::prediction_metrics::PredictionMetrics;
use crate::explain::regression::RunComparison;
use crate::explain::replicas::ReplicaComparison;
use crate::explain::request::Explainer;
use crate::explain::shape_times::LikeSteps;
use crate::explain::slow_steps::{OutlierLine, OutlierLog, SlowStep, SlowestSteps};
use crate::export::hdr_log::HdrLog;
use crate::export::record::line::Line;
use crate::export::record::periodic::PeriodicLines;
use crate::export::sinks::Sinks;
use crate::lifecycle::{Event, EventKind};
use crate::measure::RankInbox;
use crate::metrics::window::{Reading, Series};
use crate::monitor::event_log::EventLog;
use crate::requests::choices::TrackedRequest;
use crate::requests::log::{MAX_NOTICES, RequestNotice, RequestRegistry};
use crate::requests::metrics::LoadGauges;
use crate::requests::recent::RecentRequests;
use crate::requests::record::EndedRequest;
use crate::steps::history::History;
use crate::steps::inbox::StepInbox;
use crate::steps::metrics::StepMetrics;
use crate::steps::recent::{RecentSteps, TracedStep};
use crate::sync::lock;
use crate::units::readable;

/// A stall of this length is an event. So that they cannot crowd out the others, such events are at
/// least [`STALL_EVENT_INTERVAL`] apart, unless the later one is twice as long.
const MIN_STALL_EVENT: Duration = Duration::from_secs(1);
const STALL_EVENT_INTERVAL: Duration = Duration::from_secs(10);
/// A quarter of an hour of a busy engine's.
const KEPT_LIKE_STEPS: usize = 32;
/// A watcher's own monitor, and eight engines.
const ENGINES_KEPT_WHOLE: usize = 9;

/// What a pipeline is made of.
pub(super) struct PipelineParts {
    pub inbox: StepInbox,
    /// The channels of ranks that take the place of the inbox's.
    pub new_ranks: Receiver<Vec<RankInbox>>,
    pub stalls: Receiver<Stall>,
    pub is_remote: Arc<AtomicBool>,
    pub metrics: StepMetrics,
    pub replica: ReplicaComparison,
    pub predictions: PredictionMetrics,
    pub load: LoadGauges,
    pub registry: Arc<RequestRegistry>,
    pub explainer: Arc<Explainer>,
    pub events: Arc<EventLog>,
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
    engine: Arc<EngineDescription>,
    outlier: Option<OutlierLine>,
    warnings: Vec<String>,
}

impl LogLines {
    /// Returns whether there were any.
    pub fn write(self) -> bool {
        let has_lines = self.outlier.is_some() || !self.warnings.is_empty();
        let engine = self.engine.name.as_str();
        self.outlier.into_iter().for_each(|outlier| outlier.write(engine));
        self.warnings.iter().for_each(|warning| tracing::warn!(engine, "{warning}"));
        has_lines
    }
}

pub(crate) struct Pipeline {
    parts: PipelineParts,
    attributor: StepAttributor,
    run: RunComparison,
    outliers: OutlierLog,
    latest_stall_event: Option<Stall>,
    /// Still set at the next collection, it means that this one panicked.
    collecting: bool,
}

impl Pipeline {
    pub(super) fn new(parts: PipelineParts) -> Self {
        let mut pipeline = Self {
            attributor: StepAttributor::default(),
            run: RunComparison::new(parts.sinks.runs.clone(), Arc::clone(&parts.sinks.replicas)),
            outliers: OutlierLog::default(),
            latest_stall_event: None,
            collecting: false,
            parts,
        };
        pipeline.publish(Instant::now());
        pipeline
    }

    /// Takes in what has been sent and publishes the result. It never waits: files are written
    /// elsewhere, and the lines for the log are returned. `own_pause` says whether this process has been paused.
    pub fn collect(&mut self, mode: CollectMode, own_pause: impl FnOnce() -> Option<Stall>) -> LogLines {
        if std::mem::replace(&mut self.collecting, true) {
            self.parts.inbox.reset();
            self.attributor = StepAttributor::default();
        }
        let now = Instant::now();
        // Taken before the steps and explained after them, so that a request's last step is there.
        let notices: Vec<RequestNotice> = self.parts.notices.try_iter().take(MAX_NOTICES).collect();
        self.parts.replica.describe(self.parts.explainer.description());
        let regression = self.add_steps(now, own_pause);
        let slow_replica = self.compare_replicas(now);
        self.add_requests(now, notices);
        self.store_baseline(now, mode == CollectMode::Flush);
        self.store_like_steps(now, mode == CollectMode::Flush);
        self.take_new_ranks(now);
        self.parts.registry.budgets.sample(now);
        let mut warnings =
            self.parts.predictions.publish(now, self.attributor.baseline(), &self.parts.registry.budgets);
        warnings.extend(regression.into_iter().chain(slow_replica));
        self.publish(now);
        self.end_hdr_interval(mode);
        self.write_periodic_lines(now, mode);
        self.collecting = false;
        let outlier = self.outliers.take_due(now, mode == CollectMode::Flush);
        LogLines { engine: self.parts.explainer.description(), outlier, warnings }
    }

    pub fn latest_step(&self) -> Option<u64> {
        self.parts.inbox.latest_step()
    }

    /// Gives a warning if the steps have just shown this run to be a regression.
    fn add_steps(&mut self, now: Instant, own_pause: impl FnOnce() -> Option<Stall>) -> Option<String> {
        let traced = |(record, reports): (_, Vec<_>)| TracedStep { record: Arc::new(record), reports: reports.into() };
        let steps: Vec<TracedStep> = self.parts.inbox.drain(now).into_iter().map(traced).collect();
        // A stall is sent before the step that it held up, so those of these steps are here by now.
        let mut stalls: Vec<Stall> = self.parts.stalls.try_iter().collect();
        stalls.extend(steps.first().into_iter().flat_map(|first| self.parts.threads.sample(first.record.started)));
        stalls.extend(own_pause());
        if self.parts.is_remote.load(Ordering::Relaxed) {
            // A watcher's own stalls are none of the engine's.
            stalls.retain(|stall| ![Process::Engine, Process::Frontend(ANY_FRONTEND)].contains(&stall.process));
        }
        // A pause also blocks an event loop, and is the one that should become an event.
        stalls.sort_by_key(|stall| stall.kind);
        stalls.into_iter().for_each(|stall| self.add_stall(stall));
        if steps.is_empty() {
            return None;
        }
        steps.into_iter().for_each(|step| self.add_step(now, step));
        self.compare_runs(now)
    }

    fn add_stall(&mut self, stall: Stall) {
        lock(&self.parts.explainer.history).add_stall(stall);
        if !stall.process.is_frontend() {
            self.attributor.note_stall(stall);
        }
        let is_news = |latest: Stall| stall.at - latest.at >= STALL_EVENT_INTERVAL || stall.ns / 2 >= latest.ns;
        if !stall.kind.is_sampled() && stall.window() >= MIN_STALL_EVENT && self.latest_stall_event.is_none_or(is_news)
        {
            self.latest_stall_event = Some(stall);
            let message = format!("{} {} for {}", stall.process, stall.kind.predicate(), readable(stall.ns));
            self.parts.events.note(Event::new(EventKind::Stall, message));
        }
    }

    fn compare_runs(&mut self, now: Instant) -> Option<String> {
        let is_news = self.run.compare(self.attributor.baseline(), &self.parts.explainer.description(), now);
        self.attributor.earlier_run.clone_from(&self.run.earlier_run);
        self.attributor.faster_run = self.run.regression.as_ref().map(|regression| Arc::clone(&regression.faster_run));
        let clause = self.run.regression.as_ref()?.clause.clone();
        lock(&self.parts.explainer.history).regression = Some(clause.clone());
        is_news.then_some(clause).inspect(|clause| self.parts.events.note(Event::new(EventKind::Regression, clause)))
    }

    /// Gives a warning if the engine has just proved to be a slow replica.
    fn compare_replicas(&mut self, now: Instant) -> Option<String> {
        let is_news = self.parts.replica.compare(now);
        lock(&self.parts.published).replica_slowdown = self.parts.replica.present_slowdown();
        let summary = self.parts.replica.slow.as_ref()?.summary.clone();
        lock(&self.parts.explainer.history).slow_replica = Some(summary.clone());
        is_news
            .then_some(summary)
            .inspect(|summary| self.parts.events.note(Event::new(EventKind::SlowReplica, summary)))
    }

    fn store_baseline(&mut self, now: Instant, flush: bool) {
        let stored = self.run.take_due(self.attributor.baseline(), &self.parts.explainer.description(), now, flush);
        if let Some((stored, recorder)) = stored.zip(self.parts.sinks.recorder.as_ref()) {
            recorder.write(Line::Baseline(stored.into()));
        }
    }

    fn store_like_steps(&mut self, now: Instant, flush: bool) {
        let Some(steps) = self.parts.replica.take_due(now, flush) else { return };
        if let Some(recorder) = &self.parts.sinks.recorder {
            recorder.write(Line::LikeSteps(steps.clone().into()));
        }
        let kept = &mut lock(&self.parts.published).like_steps;
        kept.push_back(Arc::new(steps));
        kept.drain(..kept.len().saturating_sub(KEPT_LIKE_STEPS));
    }

    fn add_step(&mut self, now: Instant, step: TracedStep) {
        self.parts.replica.add_step(&step.record, now);
        self.attributor.replica_slowdown = self.parts.replica.present_slowdown();
        let attribution = self.attributor.attribute(&step.record);
        self.parts.metrics.record(now, &step.record);
        self.parts.predictions.add_step(now, &step.record, attribution.typical.as_deref());
        let slow = SlowStep::find(&step, &attribution, self.attributor.baseline(), now);
        let outlier = slow.as_ref().filter(|slow| slow.is_outlier());
        if let Some(outlier) = outlier {
            self.outliers.offer(outlier);
        }
        if let Some(periodic_lines) = &mut self.parts.periodic_lines {
            periodic_lines.add_step(&step.record, &attribution, outlier, self.parts.load.get().kv_usage);
        }

        lock(&self.parts.explainer.history).add(&step.record, attribution);
        let divisor = self.parts.retention_divisor();
        let mut published = lock(&self.parts.published);
        published.history.record(now, &step.record);
        published.recent.add(step, divisor);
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
                RequestNotice::Admitted { submitted, at } => {
                    lock(&self.parts.explainer.history).add_admission(submitted, at)
                }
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
        let PipelineParts { explainer, sinks, published, .. } = &self.parts;
        let timelines = request.timelines();
        let Some(explained) = explainer.explain(&timelines, now) else { return };
        explained.misses.iter().for_each(|&(budget, cause)| budget.count_miss(cause));
        let record = Arc::new(explained.record);
        sinks.request_ended(&EndedRequest {
            model: &explainer.description().model,
            info: &timelines[0].info,
            record: &record,
            timelines: &timelines,
        });
        let divisor = self.parts.retention_divisor();
        lock(published).requests.add_ended(now, request.arrived(), record, divisor);
    }

    /// Another engine's steps say nothing of this one's baseline.
    fn take_new_ranks(&mut self, now: Instant) {
        let Some(ranks) = self.parts.new_ranks.try_iter().last() else { return };
        self.parts.metrics.replace_ranks(ranks.len());
        self.parts.inbox.replace_ranks(ranks);
        lock(&self.parts.published).recent.start_run();
        self.store_baseline(now, true);
        self.run = RunComparison::new(self.parts.sinks.runs.clone(), Arc::clone(&self.parts.sinks.replicas));
        self.parts.replica.start_run();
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
        let PipelineParts { periodic_lines: Some(periodic_lines), explainer, .. } = &mut self.parts else { return };
        periodic_lines
            .write_due(now, mode == CollectMode::Flush, |timelines| Some(explainer.explain(timelines, now)?.record));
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
    /// What each engine's lists of recent steps and requests are divided by, so that a fleet's take bounded memory.
    fn retention_divisor(&self) -> usize {
        self.sinks.replicas.len().div_ceil(ENGINES_KEPT_WHOLE).max(1)
    }

    fn map_series<T>(&mut self, visit: impl Fn(&mut Series) -> T) -> Vec<T> {
        let requests = self.registry.metrics.series().map(|series| visit(&mut lock(series)));
        requests.into_iter().chain(self.metrics.series.iter_mut().map(visit)).collect()
    }
}

/// The aggregator adds to this, and readers copy out of it. Neither holds its lock for more than
/// that, and no step or token ever takes it. It outlives a failed aggregator.
#[derive(Debug)]
pub(crate) struct Published {
    /// When the latest collection ended.
    pub at: Instant,
    pub readings: Vec<Reading>,
    pub recent: RecentSteps,
    pub slowest: SlowestSteps,
    pub history: History,
    pub requests: RecentRequests,
    /// How many times longer than its peers the engine takes, while it is a slow replica.
    pub replica_slowdown: Option<f64>,
    pub like_steps: VecDeque<Arc<LikeSteps>>,
}

impl Published {
    pub fn new() -> Self {
        Self {
            at: Instant::now(),
            readings: Vec::new(),
            recent: RecentSteps::default(),
            slowest: SlowestSteps::default(),
            history: History::new(),
            requests: RecentRequests::default(),
            replica_slowdown: None,
            like_steps: VecDeque::new(),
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
