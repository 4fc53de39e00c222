//! The handle that engines report to and scrapers read from.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use prometheus::IntCounter;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use crate::config::{MonitorConfig, MonitorError};
use crate::explain::overview::Overview;
use crate::export::hdr_log::HdrLog;
use crate::export::prometheus::{Device, Exporter};
use crate::export::trace::chrome_trace;
use crate::measure::{RankRecorder, rank_channel};
use crate::metrics::catalog::Catalog;
use crate::metrics::series::{Reading, Series};
use crate::requests::budget::Budgets;
use crate::requests::load::Load;
use crate::requests::load::LoadGauges;
use crate::requests::log::RequestMetrics;
use crate::requests::log::{Outcome, RequestLog};
use crate::steps::pipeline::{Inboxes, Pipeline};
use crate::steps::record::StepRecord;
use crate::steps::recorder::StepRecorder;
use crate::sync::lock;

const NEVER: u64 = u64::MAX;

/// Joins the reports of ranks, steps and requests into metrics and explanations.
///
/// Clones share everything. It is a [`Collector`], so it can join any Prometheus registry. Every
/// read first takes in the reports sent so far, and none waits for a step.
///
/// ```
/// use stepwatch_timing::{StepKind, StepReport, Timeline};
/// use stepwatch_timing::{Monitor, MonitorConfig, Phase};
///
/// let monitor = Monitor::new(1, MonitorConfig::default())?;
///
/// // On the rank's thread:
/// let mut timeline = Timeline::new(true);
/// timeline.add(Phase::Mlp, 700);
/// monitor.rank(0).record(0, &mut timeline);
///
/// // In the step loop:
/// let mut report = StepReport::new(0, StepKind::Decode, 1, 1);
/// (report.round_trip_ns, report.wall_ns) = (750, 800);
/// monitor.steps().record(report);
///
/// let path = monitor.recent_steps(1)[0].critical_path;
/// assert_eq!(["mlp", "barrier", "other"].map(|part| path.get(part)), [700, 50, 50]);
/// # Ok::<(), stepwatch_timing::MonitorError>(())
/// ```
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

/// Locks are taken in the order of the fields.
pub(crate) struct Shared {
    hdr_log: Option<Mutex<HdrLog>>,
    pipeline: Mutex<Pipeline>,
    pub exporter: Mutex<Exporter>,
    descs: Vec<Desc>,
    ranks: Vec<RankRecorder>,
    pub steps: StepRecorder,
    requests: Arc<RequestMetrics>,
    pub budgets: Arc<Budgets>,
    pub load: LoadGauges,
    preemptions: IntCounter,
    restarts: IntCounter,
    pub model: String,
    origin: Instant,
    panic_after: AtomicU64,
}

impl Monitor {
    /// How often reports should be collected.
    pub const PERIOD: Duration = Duration::from_millis(20);

    /// A monitor for steps that run on `ranks` ranks. It starts no thread.
    pub fn new(ranks: usize, config: MonitorConfig) -> Result<Self, MonitorError> {
        if config.channel_capacity == 0 {
            return Err(MonitorError::NoCapacity);
        }
        let mut catalog = Catalog::default();
        let budgets = Arc::new(Budgets::new(&config.slos, &mut catalog)?);
        let open = |path| HdrLog::open(path).map_err(|cause| MonitorError::HdrLog { path: path.into(), cause });
        let hdr_log = config.hdr_log.as_deref().map(open).transpose()?.map(Mutex::new);

        let (capacity, dropped) = (config.channel_capacity, Arc::new(AtomicU64::new(0)));
        let (steps, host) = StepRecorder::new(capacity, Arc::clone(&dropped), Arc::clone(&budgets));
        let (recorders, inboxes) = (0..ranks).map(|_| rank_channel(capacity, Arc::clone(&dropped))).unzip();
        let pipeline = Pipeline::new(Inboxes { host, ranks: inboxes, dropped }, &config, &mut catalog);
        let requests = RequestMetrics::new(&mut catalog, Arc::clone(&budgets), hdr_log.is_some());
        let load = LoadGauges::new(&mut catalog);
        let preemptions = catalog.count("preemptions_total", "Requests put back in the queue to free memory.");
        let restarts = catalog.count("rank_restarts_total", "Times that the ranks were rebuilt after a failure.");
        let exporter = Exporter::new(catalog, ranks, &config);

        Ok(Self(Arc::new(Shared {
            hdr_log,
            pipeline: Mutex::new(pipeline),
            descs: exporter.descs(),
            exporter: Mutex::new(exporter),
            ranks: recorders,
            steps,
            requests: Arc::new(requests),
            budgets,
            load,
            preemptions,
            restarts,
            model: config.model,
            origin: Instant::now(),
            panic_after: AtomicU64::new(NEVER),
        })))
    }

    /// The recorder for `rank`'s thread. A restarted rank may ask again.
    ///
    /// # Panics
    /// If the monitor has no such rank.
    pub fn rank(&self, rank: usize) -> RankRecorder {
        self.0.ranks[rank].clone()
    }

    /// The recorder for the step loop.
    pub fn steps(&self) -> StepRecorder {
        self.0.steps.clone()
    }

    /// Names the device that `rank` runs on, in `rank_info` and on the live page.
    ///
    /// # Panics
    /// If the monitor has no such rank.
    pub fn describe_rank(&self, rank: usize, device: &str, gpu_uuid: Option<&str>) {
        let device = Device { device: device.into(), gpu_uuid: gpu_uuid.unwrap_or_default().into() };
        lock(&self.0.exporter).describe_rank(rank, device);
    }

    /// Starts timing a request.
    pub fn request(&self, arrived: Instant) -> RequestLog {
        RequestLog::new(Arc::clone(&self.0.requests), arrived)
    }

    /// Counts a request that never started, as [`Outcome::Rejected`] or [`Outcome::Invalid`].
    pub fn count_refusal(&self, outcome: Outcome) {
        let now = Instant::now();
        self.request(now).finish(outcome, now);
    }

    /// Sets the load gauges. It takes no lock, so every step can call it.
    pub fn set_load(&self, load: Load) {
        self.0.load.set(load);
    }

    /// Counts requests that were put back in the queue. It takes no lock.
    pub fn count_preemptions(&self, n: u64) {
        self.0.preemptions.inc_by(n);
    }

    /// Counts one rebuilding of the ranks.
    pub fn count_restart(&self) {
        self.0.restarts.inc();
    }

    /// Takes in the waiting reports, and writes the HDR log when an interval is due.
    ///
    /// It must run before [`MonitorConfig::channel_capacity`] steps have piled up. An `Engine` sees
    /// to that; without one, see [`collect_in_background`](Self::collect_in_background).
    pub fn collect_reports(&self) {
        drop(self.0.drained());
        // A failure has been logged, and the next interval tries again.
        let _ = self.0.write_hdr_log(HdrLog::is_due);
    }

    /// Starts a thread that collects reports every 20 ms, until the last handle is dropped.
    pub fn collect_in_background(&self) -> io::Result<()> {
        let shared = Arc::downgrade(&self.0);
        let collect = move || {
            while shared.upgrade().map(|shared| Self(shared).collect_reports()).is_some() {
                thread::sleep(Self::PERIOD);
            }
        };
        thread::Builder::new().name("stepwatch-collect".into()).spawn(collect).map(drop)
    }

    /// Takes in the waiting reports and writes out the HDR log. Call it before exiting.
    pub fn flush(&self) -> io::Result<()> {
        drop(self.0.drained());
        self.0.write_hdr_log(|_| true)
    }

    /// The `last` steps, oldest first. The latest 2,048 are kept.
    pub fn recent_steps(&self, last: usize) -> Vec<StepRecord> {
        let steps = self.0.drained().flight.recent(last);
        steps.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The recent and the slowest steps as Chrome trace JSON, with a track for each rank.
    pub fn chrome_trace(&self) -> String {
        let steps = self.0.drained().flight.traced();
        chrome_trace(&steps, self.0.ranks.len(), self.0.origin)
    }

    /// What the live page shows.
    pub fn overview(&self) -> Overview {
        Overview::new(&self.0)
    }

    /// Every metric, in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        self.shared_metrics_text().to_string()
    }

    /// The same without a copy.
    pub fn shared_metrics_text(&self) -> Arc<String> {
        self.0.scrape(Exporter::text)
    }

    /// Makes one [`tick`](Self::tick) panic once `step` has been reported.
    pub fn panic_after(&self, step: u64) {
        self.0.panic_after.store(step, Ordering::Relaxed);
    }

    /// The aggregator actor's work. The injected panic strikes with the lock held, as a bug would.
    pub fn tick(&self) {
        self.collect_reports();
        let pipeline = lock(&self.0.pipeline);
        if pipeline.newest_step >= Some(self.0.panic_after.load(Ordering::Relaxed)) {
            self.panic_after(NEVER);
            panic!("injected panic in the aggregator");
        }
    }

    /// After a panic in [`tick`](Self::tick): drops what was half joined, and counts the loss.
    pub fn recover(&self) {
        lock(&self.0.pipeline).reset();
    }
}

impl Shared {
    pub fn drained(&self) -> MutexGuard<'_, Pipeline> {
        let mut pipeline = lock(&self.pipeline);
        let now = Instant::now();
        pipeline.drain(now);
        self.budgets.sample(now);
        pipeline
    }

    pub fn readings(&self, pipeline: &mut Pipeline, now: Instant) -> Vec<Reading> {
        self.map_series(pipeline, |series| series.read(now))
    }

    /// The pipeline stays locked throughout, so that every family has seen the same steps.
    fn scrape<T>(&self, export: impl FnOnce(&mut Exporter, &[Reading]) -> T) -> T {
        let mut pipeline = self.drained();
        let now = Instant::now();
        pipeline.metrics.update_speed_ratios(now);
        let readings = self.readings(&mut pipeline, now);
        let mut exporter = lock(&self.exporter);
        exporter.set_step_age(self.steps.current_step_age(now));
        export(&mut exporter, &readings)
    }

    fn map_series<T>(&self, pipeline: &mut Pipeline, visit: impl Fn(&mut Series) -> T) -> Vec<T> {
        let requests = self.requests.series().map(|series| visit(&mut lock(series)));
        requests.into_iter().chain(pipeline.metrics.series.iter_mut().map(visit)).collect()
    }

    /// The pipeline is released before the write, so that a slow disk holds up no scrape.
    fn write_hdr_log(&self, is_due: impl Fn(&HdrLog) -> bool) -> io::Result<()> {
        let Some(mut log) = self.hdr_log.as_ref().map(lock).filter(|log| is_due(log)) else { return Ok(()) };
        let intervals = self.map_series(&mut lock(&self.pipeline), Series::take_interval);
        log.write(&intervals.into_iter().flatten().collect::<Vec<_>>())
    }
}

impl Collector for Monitor {
    fn desc(&self) -> Vec<&Desc> {
        self.0.descs.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.0.scrape(|exporter, readings| exporter.families(readings))
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.0.ranks.len();
        f.debug_struct("Monitor").field("model", &self.0.model).field("ranks", &ranks).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::{StepKind, StepReport, Timeline};

    #[test]
    fn a_failed_tick_loses_only_half_joined_steps_and_counts_them() {
        let monitor = Monitor::new(1, MonitorConfig::default()).unwrap();
        let report = |step| monitor.steps().record(StepReport::new(step, StepKind::Decode, 1, 1));
        monitor.panic_after(1);
        monitor.rank(0).record(0, &mut Timeline::new(true));
        report(0);
        monitor.tick();

        report(1);
        assert!(thread::scope(|scope| scope.spawn(|| monitor.tick()).join()).is_err());
        assert!(monitor.metrics_text().contains("stepwatch_timing_dropped_total 0\n"));
        monitor.recover();
        monitor.tick();
        assert!(monitor.metrics_text().contains("stepwatch_timing_dropped_total 1\n"));
        assert_eq!(monitor.recent_steps(9).len(), 1);
    }
}
