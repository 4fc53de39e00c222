//! The aggregator's work, as plain synchronous data: reports in, metrics and a published view out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crossbeam_channel::Receiver;
use prometheus::IntCounter;

use crate::events::Stall;
use crate::explain::core_waits::WatchedThreads;
use crate::explain::forecasts::Forecasts;
use crate::explain::judge::{Judge, Verdict};
use crate::explain::request::explain;
use crate::explain::slow_steps::{OutlierLine, OutlierLog, SlowStep};
use crate::export::hdr_log::HdrLog;
use crate::export::record::chronicle::Chronicle;
use crate::export::sinks::Sinks;
use crate::measure::RankInbox;
use crate::metrics::series::Series;
use crate::monitor::published::Published;
use crate::requests::choices::TrackedRequest;
use crate::requests::log::{Books, NOTICES, Notice};
use crate::requests::record::EndedRequest;
use crate::steps::inbox::StepInbox;
use crate::steps::metrics::StepMetrics;
use crate::steps::recent::TracedStep;
use crate::sync::lock;

/// What a pipeline is made of.
pub(crate) struct Stages {
    pub inbox: StepInbox,
    /// The channels of ranks that take the place of the inbox's.
    pub new_ranks: Receiver<Vec<RankInbox>>,
    pub stalls: Receiver<Stall>,
    pub is_remote: Arc<AtomicBool>,
    pub metrics: StepMetrics,
    pub forecasts: Forecasts,
    pub books: Arc<Books>,
    pub notices: Receiver<Notice>,
    pub threads: WatchedThreads,
    pub hdr_log: Option<HdrLog>,
    pub chronicle: Option<Chronicle>,
    pub sinks: Arc<Sinks>,
    pub lost_reports: IntCounter,
    pub published: Arc<Mutex<Published>>,
}

/// Whether a collection also ends the intervals that the files are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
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
    stages: Stages,
    judge: Judge,
    outliers: OutlierLog,
    /// Still set at the next collection, it means that this one panicked.
    collecting: bool,
}

impl Pipeline {
    pub fn new(stages: Stages) -> Self {
        let mut pipeline = Self { stages, judge: Judge::default(), outliers: OutlierLog::default(), collecting: false };
        pipeline.publish(Instant::now());
        pipeline
    }

    /// Takes in what has been sent and publishes the result. It never waits: files are written
    /// elsewhere, and the lines for the log are returned.
    pub fn collect(&mut self, depth: Depth) -> LogLines {
        if std::mem::replace(&mut self.collecting, true) {
            self.stages.inbox.reset();
            self.judge = Judge::default();
        }
        let now = Instant::now();
        // Taken before the steps and explained after them, so that a request's last step is there.
        let notices: Vec<Notice> = self.stages.notices.try_iter().take(NOTICES).collect();
        self.add_steps(now);
        self.add_requests(now, notices);
        self.take_new_ranks();
        self.stages.books.budgets.sample(now);
        let warnings = self.stages.forecasts.publish(now, self.judge.baseline(), &self.stages.books.budgets);
        self.publish(now);
        self.end_hdr_interval(depth);
        self.write_chronicle(now, depth);
        self.collecting = false;
        LogLines { outlier: self.outliers.take_due(now, depth == Depth::Flush), warnings }
    }

    pub fn latest_step(&self) -> Option<u64> {
        self.stages.inbox.latest_step()
    }

    /// This process has stalled, which is the engine's stall unless that runs elsewhere.
    pub fn note_own_stall(&mut self, stall: Stall) {
        if !self.stages.is_remote.load(Ordering::Relaxed) {
            self.judge.note_stall(stall);
        }
    }

    fn add_steps(&mut self, now: Instant) {
        let traced = |(record, reports): (_, Vec<_>)| TracedStep { record: Arc::new(record), reports: reports.into() };
        let steps: Vec<TracedStep> = self.stages.inbox.drain(now).into_iter().map(traced).collect();
        // A stall is sent before the step that it held up, so those of these steps are here by now.
        self.stages.stalls.try_iter().for_each(|stall| self.judge.note_stall(stall));
        if steps.is_empty() {
            return;
        }
        let records: Vec<_> = steps.iter().map(|step| &step.record).collect();
        let verdicts = self.judge.judge(&records, &self.stages.threads.sample());
        for (step, verdict) in steps.into_iter().zip(verdicts) {
            self.add_step(now, step, verdict);
        }
    }

    fn add_step(&mut self, now: Instant, step: TracedStep, verdict: Verdict) {
        self.stages.metrics.record(now, &step.record);
        self.stages.forecasts.add_step(now, &step.record, verdict.typical.as_deref());
        let slow = SlowStep::find(&step, &verdict, self.judge.baseline(), now);
        let outlier = slow.as_ref().filter(|slow| slow.is_outlier());
        if let Some(outlier) = outlier {
            self.outliers.offer(outlier);
        }
        if let Some(chronicle) = &mut self.stages.chronicle {
            chronicle.add_step(&step.record, outlier);
        }

        let mut published = lock(&self.stages.published);
        published.history.record(now, &step.record);
        published.ledger.add(&step.record, verdict);
        published.recent.add(step);
        if let Some(slow) = slow {
            published.slowest.offer(slow);
        }
    }

    fn add_requests(&mut self, now: Instant, notices: Vec<Notice>) {
        if notices.is_empty() {
            return;
        }
        for notice in notices {
            match notice {
                Notice::Arrived(request) => self.start_request(request),
                Notice::Ended(request) => self.end_request(now, &request),
            }
        }
        lock(&self.stages.published).requests.prune_running();
    }

    fn start_request(&mut self, request: Weak<TrackedRequest>) {
        if let Some(chronicle) = &mut self.stages.chronicle {
            chronicle.add_running(&request);
        }
        lock(&self.stages.published).requests.add_running(request);
    }

    fn end_request(&mut self, now: Instant, request: &TrackedRequest) {
        let Stages { books, sinks, published, .. } = &self.stages;
        let steps = |start, end| lock(published).ledger.between(start, end);
        let lives = request.lives();
        let Some(explained) = explain(&lives, &books.budgets, steps, now) else { return };
        explained.misses.iter().for_each(|&(budget, cause)| budget.count_miss(cause));
        let record = Arc::new(explained.record);
        let model = lock(published).model.clone();
        sinks.request_ended(&EndedRequest { model: &model, info: &lives[0].info, record: &record, lives: &lives });
        lock(published).requests.add_ended(now, request.arrived(), record);
    }

    /// Another engine's steps say nothing of what is usual for this one.
    fn take_new_ranks(&mut self) {
        let Some(ranks) = self.stages.new_ranks.try_iter().last() else { return };
        self.stages.metrics.replace_ranks(ranks.len());
        self.stages.inbox.replace_ranks(ranks);
        self.judge = Judge::default();
    }

    fn publish(&mut self, now: Instant) {
        let lost = &self.stages.lost_reports;
        lost.inc_by(self.stages.inbox.lost() - lost.get());
        self.stages.metrics.update_speed_ratios(now);
        let readings = self.stages.map_series(|series| series.read(now));

        let mut published = lock(&self.stages.published);
        published.readings = readings;
        published.at = Instant::now();
    }

    fn write_chronicle(&mut self, now: Instant, depth: Depth) {
        let Stages { chronicle: Some(chronicle), books, published, .. } = &mut self.stages else { return };
        let steps = |start, end| lock(published).ledger.between(start, end);
        chronicle
            .write_due(now, depth == Depth::Flush, |lives| Some(explain(lives, &books.budgets, steps, now)?.record));
    }

    fn end_hdr_interval(&mut self, depth: Depth) {
        if !self.stages.hdr_log.as_ref().is_some_and(|log| depth == Depth::Flush || log.is_due()) {
            return;
        }
        let series = self.stages.map_series(Series::take_interval).into_iter().flatten().collect();
        if self.stages.hdr_log.as_mut().is_some_and(|log| !log.end_interval(series)) {
            self.stages.sinks.lost_intervals.inc();
        }
    }
}

impl Stages {
    fn map_series<T>(&mut self, visit: impl Fn(&mut Series) -> T) -> Vec<T> {
        let requests = self.books.metrics.series().map(|series| visit(&mut lock(series)));
        requests.into_iter().chain(self.metrics.series.iter_mut().map(visit)).collect()
    }
}
