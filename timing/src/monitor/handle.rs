//! The handle that engines report to and scrapers read from.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use std::{fmt, io, thread};

use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use crate::config::{MonitorConfig, MonitorError};
use crate::event::{Event, RecentEvents};
use crate::explain::core_waits::{ThreadWatch, WatchedThreads};
use crate::explain::forecasts::Forecasts;
use crate::explain::request::explain;
use crate::export::hdr_log::{HdrLog, Interval};
use crate::export::prometheus::{Device, Exporter};
use crate::export::record::chronicle::Chronicle;
use crate::export::record::line::Line;
use crate::export::record::recorder::Recorder;
use crate::export::sink::{Sink, Sinks};
use crate::export::telemetry::Telemetry;
use crate::export::trace::chrome_trace;
use crate::export::writer::Writer;
use crate::measure::RankRecorder;
use crate::metrics::catalog::Catalog;
use crate::metrics::figure::Figure;
use crate::metrics::series::Reading;
use crate::monitor::aggregator::{Aggregator, PipelineSlot, Refresh};
use crate::monitor::counters::Counters;
use crate::monitor::overview::{Gauges, Overview, Restarts};
use crate::monitor::pipeline::{Depth, Pipeline, Stages};
use crate::monitor::published::Published;
use crate::monitor::rank_channels::RankChannels;
use crate::requests::budget::{Budgets, Standing};
use crate::requests::info::RequestInfo;
use crate::requests::life::Outcome;
use crate::requests::load::{Load, LoadGauges};
use crate::requests::log::{Books, RequestLog};
use crate::requests::metrics::RequestMetrics;
use crate::requests::record::RequestRecord;
use crate::steps::inbox::StepInbox;
use crate::steps::metrics::StepMetrics;
use crate::steps::record::StepRecord;
use crate::steps::recorder::StepRecorder;
use crate::sync::lock;
use crate::timestamp::Timestamp;
use crate::units::nanos;

/// Joins the reports of ranks, steps and requests into metrics and explanations.
///
/// Clones share everything. It is a [`Collector`], so it can join any Prometheus registry. Every
/// read first takes in the reports sent so far, and none waits for a step.
///
/// ```
/// use stepwatch_timing::{Monitor, MonitorConfig, Phase, StepKind, StepReport, Timeline};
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
/// report.round_trip_ns = 750;
/// report.wall_ns = 800;
/// monitor.steps().record(report);
///
/// let path = monitor.recent_steps(1)[0].critical_path;
/// assert_eq!(["mlp", "barrier", "other"].map(|part| path.get(part)), [700, 50, 50]);
/// # Ok::<(), stepwatch_timing::MonitorError>(())
/// ```
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    ranks: RankChannels,
    steps: StepRecorder,
    books: Arc<Books>,
    thread_watch: ThreadWatch,
    load: LoadGauges,
    counters: Counters,
    pipeline: PipelineSlot,
    published: Arc<Mutex<Published>>,
    exporter: Mutex<Exporter>,
    descs: Vec<Desc>,
    hdr_log: Option<Writer<Interval>>,
    recorder: Option<Arc<Recorder>>,
    sinks: Sinks,
    events: Mutex<RecentEvents>,
    origin: Instant,
    started: Timestamp,
    latest_restart: Mutex<Option<Instant>>,
}

impl Monitor {
    /// A monitor for steps that run on `ranks` ranks. It starts a thread only to write a file or to send spans.
    pub fn new(ranks: usize, config: MonitorConfig) -> Result<Self, MonitorError> {
        let capacity = config.channel_capacity;
        if capacity == 0 {
            return Err(MonitorError::NoCapacity);
        }
        let mut catalog = Catalog::default();
        let budgets = Arc::new(Budgets::new(&config, &mut catalog)?);
        let open = |path| HdrLog::open(path).map_err(|cause| MonitorError::HdrLog { path: path.into(), cause });
        let hdr_log = config.hdr_log.as_deref().map(open).transpose()?;
        let hdr_writer = hdr_log.as_ref().map(|log| log.writer.clone());

        let overflowed = Arc::new(AtomicU64::new(0));
        let (steps, host) = StepRecorder::new(capacity, Arc::clone(&overflowed), Arc::clone(&budgets));
        let (rank_channels, new_ranks) = RankChannels::new(capacity, Arc::clone(&overflowed));
        let metrics = StepMetrics::new(&mut catalog, ranks, hdr_log.is_some());
        let (books, notices) = Books::new(RequestMetrics::new(&mut catalog, hdr_log.is_some()), budgets);
        let books = Arc::new(books);
        let (threads, thread_watch) = WatchedThreads::new();
        let load = LoadGauges::new(&mut catalog);
        let counters = Counters::new(&mut catalog);
        let recorder = Recorder::open(ranks, &config, counters.lost_record_lines.clone())?;
        let telemetry = Telemetry::open(&config, &mut catalog)?.map(|sink| Arc::new(sink) as Arc<dyn Sink>);
        let sinks: Sinks =
            recorder.clone().map(|recorder| recorder as Arc<dyn Sink>).into_iter().chain(telemetry).collect();
        let forecasts = Forecasts::new(&mut catalog);
        let published = Arc::new(Mutex::new(Published::new()));
        let pipeline = Pipeline::new(Stages {
            inbox: StepInbox::new(host, rank_channels.open(ranks), overflowed, capacity),
            new_ranks,
            metrics,
            forecasts,
            books: Arc::clone(&books),
            notices,
            threads,
            hdr_log,
            chronicle: recorder.clone().map(Chronicle::new),
            sinks: sinks.clone(),
            lost_reports: counters.lost_reports.clone(),
            lost_intervals: counters.lost_intervals.clone(),
            published: Arc::clone(&published),
        });
        let exporter = Exporter::new(catalog, ranks, &config);

        Ok(Self(Arc::new(Shared {
            ranks: rank_channels,
            steps,
            books,
            thread_watch,
            load,
            counters,
            pipeline: PipelineSlot::new(pipeline),
            published,
            descs: exporter.descs(),
            exporter: Mutex::new(exporter),
            hdr_log: hdr_writer,
            recorder,
            sinks,
            events: Mutex::default(),
            origin: Instant::now(),
            started: Timestamp::now(),
            latest_restart: Mutex::default(),
        })))
    }

    /// The recorder for `rank`'s thread. A restarted rank may ask again.
    ///
    /// # Panics
    /// If the monitor has no such rank.
    pub fn rank(&self, rank: usize) -> RankRecorder {
        self.0.ranks.recorder(rank)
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

    /// Names the model, where that was not known at the start.
    pub fn describe_model(&self, model: &str) {
        lock(&self.0.exporter).describe_model(model);
    }

    /// Says how many pages the KV pool has, and of how many tokens, for routers that size their caches by it.
    pub fn describe_cache(&self, page_tokens: usize, pages: usize) {
        lock(&self.0.exporter).describe_cache(page_tokens, pages);
    }

    /// Makes ready for another engine, with `ranks` ranks. Their recorders must be asked for afresh.
    pub fn replace_ranks(&self, ranks: usize) {
        // Held throughout, so that no scrape lays out series that are about to go.
        let mut exporter = lock(&self.0.exporter);
        self.0.ranks.replace(ranks);
        self.collect_reports();
        exporter.replace_ranks(ranks);
    }

    /// Says which figures the engine does not give. The metrics and the page then leave them out.
    pub fn set_absent(&self, absent: &[Figure]) {
        lock(&self.0.exporter).set_absent(absent);
    }

    /// What [`set_absent`](Self::set_absent) was last given.
    pub fn absent(&self) -> Vec<Figure> {
        lock(&self.0.exporter).absent().into()
    }

    /// Exports whether an engine in other processes is whole and makes progress.
    pub fn set_engine_up(&self, is_up: bool) {
        lock(&self.0.exporter).set_engine_up(is_up);
    }

    /// For the threads that do `rank`'s work, or with `None` for the step loop's.
    pub fn thread_watch(&self, rank: Option<usize>) -> ThreadWatch {
        self.0.thread_watch.of(rank)
    }

    /// Starts timing a request, under a random id.
    pub fn request(&self, arrived: Instant) -> RequestLog {
        self.request_with(Arc::default(), arrived)
    }

    /// Starts timing a request, or one choice of it. Choices have the same id and arrival. They make one
    /// request if each starts before the others have ended, or if [`RequestInfo::choices`] counts them.
    pub fn request_with(&self, info: Arc<RequestInfo>, arrived: Instant) -> RequestLog {
        RequestLog::new(Arc::clone(&self.0.books), info, arrived)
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
        self.0.counters.preemptions.inc_by(n);
    }

    /// Counts one rebuilding of the ranks.
    pub fn count_restart(&self) {
        self.0.counters.rank_restarts.inc();
        *lock(&self.0.latest_restart) = Some(Instant::now());
    }

    /// Keeps `event` among the latest, and adds it to the record. It never waits for the disk.
    pub fn note_event(&self, event: Event) {
        if let Some(recorder) = &self.0.recorder {
            recorder.write(Line::Event(event.clone().into()));
        }
        lock(&self.0.events).add(event);
    }

    /// The latest 256 events, oldest first.
    pub fn recent_events(&self) -> Vec<Event> {
        lock(&self.0.events).all()
    }

    /// Counts one restart of the [`Aggregator`]'s owner.
    pub fn count_aggregator_restart(&self) {
        self.0.counters.aggregator_restarts.inc();
    }

    /// Counts lines that the program's log had to drop. It takes no lock.
    pub fn count_dropped_log_lines(&self, n: u64) {
        self.0.counters.lost_log_lines.inc_by(n);
    }

    /// Counts reports that were lost before they came here. It takes no lock.
    pub fn count_dropped_reports(&self, n: u64) {
        self.0.ranks.count_dropped(n);
    }

    /// Takes in the waiting reports, and ends the HDR log's interval when it is due.
    ///
    /// It must run before [`MonitorConfig::channel_capacity`] steps have piled up. An `Engine` sees
    /// to that; without one, see [`collect_in_background`](Self::collect_in_background).
    pub fn collect_reports(&self) {
        self.0.pipeline.refresh(Depth::Collect, &self.0.published);
    }

    /// Starts a thread that collects reports every 20 ms, until the last handle is dropped.
    pub fn collect_in_background(&self) -> io::Result<()> {
        let shared = Arc::downgrade(&self.0);
        let collect = move || {
            while shared.upgrade().map(|shared| Self(shared).collect_reports()).is_some() {
                thread::sleep(Aggregator::PERIOD);
            }
        };
        thread::Builder::new().name("stepwatch-collect".into()).spawn(collect).map(drop)
    }

    /// Hands the collecting over to an actor of yours, unless another has it.
    ///
    /// From then on a read sends its request through `mailbox`, which must not block. If the actor
    /// falls silent for a second, reads answer at once with what it last published.
    pub fn take_aggregator(&self, mailbox: impl Fn(Refresh) + Send + Sync + 'static) -> Option<Aggregator> {
        self.0.pipeline.take(Arc::new(mailbox))
    }

    /// Takes in the waiting reports and writes out the HDR log and the record. Call it before exiting.
    /// It waits at most five seconds for each.
    pub fn flush(&self) -> io::Result<()> {
        self.0.pipeline.refresh(Depth::Flush, &self.0.published);
        let hdr_log = self.0.hdr_log.as_ref().map_or(Ok(()), Writer::flush);
        hdr_log.and(self.0.sinks.flush())
    }

    /// The `last` steps, oldest first. The latest 2,048 are kept.
    pub fn recent_steps(&self, last: usize) -> Vec<StepRecord> {
        let steps = self.current().recent.last(last);
        steps.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The `last` requests that ended, oldest first. The latest 10,000 are kept.
    pub fn recent_requests(&self, last: usize) -> Vec<RequestRecord> {
        let requests = self.current().requests.last(last);
        requests.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The request with this id, or whose reply has it, running or ended. Of several with one id it
    /// is the latest to arrive.
    pub fn find_request(&self, id: &str) -> Option<RequestRecord> {
        let published = self.current();
        let running = published.requests.running();
        let ended = published.requests.find(id);
        drop(published);

        let now = Instant::now();
        let steps = |start, end| lock(&self.0.published).ledger.between(start, end);
        let latest = running.iter().filter(|request| request.has_id(id)).max_by_key(|request| request.arrived());
        let explained = latest.and_then(|request| explain(&request.lives(), &self.0.books.budgets, steps, now));
        let records = explained.map(|explained| explained.record).into_iter().chain(ended.map(Arc::unwrap_or_clone));
        records.max_by_key(|record| record.arrived)
    }

    /// How each objective stands.
    pub fn standings(&self) -> Vec<Standing> {
        self.0.books.budgets.standings(Instant::now())
    }

    /// The recent and the slowest steps as Chrome trace JSON, with a track for each rank.
    pub fn chrome_trace(&self) -> String {
        let steps = self.current().traced();
        chrome_trace(&steps, self.0.ranks.count(), self.0.origin)
    }

    /// What the live page shows.
    pub fn overview(&self) -> Overview {
        self.collect_reports();
        let now = Instant::now();
        let exporter = lock(&self.0.exporter);
        let gauges = Gauges {
            model: exporter.model().into(),
            started: self.0.started,
            uptime: now - self.0.origin,
            restarts: lock(&self.0.latest_restart)
                .map(|at| Restarts { count: self.0.counters.rank_restarts.get(), latest_ns_ago: nanos(now - at) }),
            devices: exporter.devices().into(),
            absent: exporter.absent().into(),
            load: self.0.load.get(),
            dropped: self.0.counters.lost_reports.get(),
            slos: self.0.books.budgets.standings(now),
            goodput: self.0.books.budgets.goodput(),
            current_step_age: self.0.steps.current_step_age(now),
        };
        drop(exporter);
        Overview::new(&self.0.published, gauges, now)
    }

    /// Every metric, in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        self.shared_metrics_text().to_string()
    }

    /// [`metrics_text`](Self::metrics_text) without a copy.
    pub fn shared_metrics_text(&self) -> Arc<String> {
        self.scrape(Exporter::text)
    }

    fn current(&self) -> MutexGuard<'_, Published> {
        self.collect_reports();
        lock(&self.0.published)
    }

    fn scrape<T>(&self, export: impl FnOnce(&mut Exporter, &[Reading]) -> T) -> T {
        let readings = self.current().readings.clone();
        let mut exporter = lock(&self.0.exporter);
        exporter.set_step_age(self.0.steps.current_step_age(Instant::now()));
        export(&mut exporter, &readings)
    }
}

impl Collector for Monitor {
    fn desc(&self) -> Vec<&Desc> {
        self.0.descs.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.scrape(|exporter, readings| exporter.families(readings))
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.0.ranks.count();
        f.debug_struct("Monitor")
            .field("model", &lock(&self.0.exporter).model())
            .field("ranks", &ranks)
            .finish_non_exhaustive()
    }
}
