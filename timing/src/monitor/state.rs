//! All that one engine's monitor holds, and how its parts are connected.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_channel::{Sender, bounded, unbounded};
use prometheus::IntCounter;
use prometheus::core::Desc;

use crate::config::{MonitorConfig, MonitorError};
use crate::description::EngineDescription;
use crate::events::stall::Stall;
use crate::events::threads::{ThreadWatch, WatchedThreads};
use crate::events::tracker::RequestTracker;
use crate::explain::prediction_metrics::PredictionMetrics;
use crate::explain::replicas::ReplicaComparison;
use crate::explain::request::Explainer;
use crate::export::hdr_log::HdrLog;
use crate::export::prometheus::Exporter;
use crate::export::record::periodic::PeriodicLines;
use crate::export::sinks::Sinks;
use crate::health::Health;
use crate::measure::{RankInbox, RankRecorder, allocating_rank_channel, rank_channel};
use crate::monitor::aggregator::PipelineSlot;
use crate::monitor::event_log::EventLog;
use crate::monitor::pipeline::{CollectMode, Pipeline, PipelineParts, Published};
use crate::requests::budget::Budgets;
use crate::requests::log::RequestRegistry;
use crate::requests::metrics::{LoadGauges, RequestMetrics};
use crate::steps::inbox::StepInbox;
use crate::steps::metrics::StepMetrics;
use crate::steps::recorder::StepRecorder;
use crate::sync::lock;

/// How many stalls can wait between two collections.
const MAX_STALLS: usize = 4_096;
/// How many reports of a watched rank can. Its connection has the aggregator collect before it has sent that many.
pub(crate) const WATCHED_RANK_CAPACITY: usize = 256;

pub struct MonitorState {
    pub(super) config: MonitorConfig,
    pub(super) sinks: Arc<Sinks>,
    pub(super) origin: Instant,

    pub(super) ranks: Mutex<Vec<RankRecorder>>,
    /// Takes the channels of another engine's ranks to the pipeline.
    new_ranks: Sender<Vec<RankInbox>>,
    pub(super) steps: StepRecorder,
    pub(super) stalls: Sender<Stall>,
    pub(super) thread_watch: ThreadWatch,
    /// Reports that found their channel full, or were lost before they came here.
    pub(super) dropped_reports: Arc<AtomicU64>,

    pub(super) registry: Arc<RequestRegistry>,
    pub(super) requests: Mutex<RequestTracker>,
    pub(super) load: LoadGauges,
    pub(super) counters: Counters,
    pub(super) health: Mutex<Health>,
    pub(super) events: Arc<EventLog>,
    pub(super) explainer: Arc<Explainer>,
    pub(super) latest_restart: Mutex<Option<Instant>>,
    /// Whether the engine is in other processes. A pause of this one is then none of the engine's.
    pub(super) is_remote: Arc<AtomicBool>,
    /// Where engines report, if this is a watcher's own monitor.
    pub(super) report_address: Mutex<Option<SocketAddr>>,

    pub(super) pipeline: PipelineSlot,
    pub(super) has_had_aggregator: AtomicBool,
    pub(super) published: Arc<Mutex<Published>>,
    pub(super) exporter: Mutex<Exporter>,
    pub(super) descs: Vec<Desc>,
}

pub(super) struct Counters {
    pub preemptions: IntCounter,
    pub rank_restarts: IntCounter,
    pub engine_restarts: IntCounter,
    pub aggregator_restarts: IntCounter,
    pub lost_reports: IntCounter,
}

impl MonitorState {
    pub(super) fn new(ranks: usize, config: MonitorConfig, sinks: Arc<Sinks>) -> Result<Self, MonitorError> {
        let mut catalog = sinks.catalog.clone();
        let mut count = |name, help| catalog.count(name, help);
        let counters = Counters {
            preemptions: count("preemptions_total", "Requests put back in the queue to free memory."),
            rank_restarts: count("rank_restarts_total", "Times that the ranks were rebuilt after a failure."),
            engine_restarts: count("engine_restarts_total", "Times that a watched engine was started again."),
            aggregator_restarts: count("aggregator_restarts_total", "Times that the aggregator was restarted."),
            lost_reports: count("timing_dropped_total", "Timing reports lost to a full channel or a partial step."),
        };
        let budgets = Arc::new(Budgets::new(&config, &mut catalog)?);
        let keeps_intervals = sinks.hdr_log.is_some();
        let (registry, notices) =
            RequestRegistry::new(RequestMetrics::new(&mut catalog, keeps_intervals), Arc::clone(&budgets));
        let registry = Arc::new(registry);

        let MonitorConfig { name, model, settings, .. } = config.clone();
        let description = EngineDescription { name, model, settings, ranks, software: String::new() };
        let explainer = Arc::new(Explainer::new(Arc::clone(&budgets), description));
        let events = Arc::new(EventLog::new(config.name.clone(), sinks.recorder.clone()));

        let capacity = config.channel_capacity;
        let dropped_reports = Arc::new(AtomicU64::new(0));
        let (steps, step_reports) = StepRecorder::new(capacity, Arc::clone(&dropped_reports), budgets);
        let (recorders, rank_inboxes) =
            (0..ranks).map(|_| rank_channel(capacity, Arc::clone(&dropped_reports))).unzip();
        let (new_ranks, new_rank_inboxes) = unbounded();
        let (stalls, stall_inbox) = bounded(MAX_STALLS);
        let (threads, thread_watch) = WatchedThreads::new();
        let is_remote = Arc::new(AtomicBool::new(false));
        let published = Arc::new(Mutex::new(Published::new()));
        let load = LoadGauges::new(&mut catalog);
        let pipeline = Pipeline::new(PipelineParts {
            inbox: StepInbox::new(step_reports, rank_inboxes, Arc::clone(&dropped_reports), capacity),
            new_ranks: new_rank_inboxes,
            stalls: stall_inbox,
            is_remote: Arc::clone(&is_remote),
            metrics: StepMetrics::new(&mut catalog, ranks, keeps_intervals),
            replica: ReplicaComparison::new(&mut catalog, Arc::clone(&sinks.replicas)),
            predictions: PredictionMetrics::new(&mut catalog),
            load: load.clone(),
            registry: Arc::clone(&registry),
            explainer: Arc::clone(&explainer),
            events: Arc::clone(&events),
            notices,
            threads,
            hdr_log: sinks.hdr_log.as_ref().map(HdrLog::for_engine),
            periodic_lines: sinks.recorder.clone().map(|recorder| PeriodicLines::new(config.name.clone(), recorder)),
            sinks: Arc::clone(&sinks),
            lost_reports: counters.lost_reports.clone(),
            published: Arc::clone(&published),
        });
        sinks.replicas.add(&config.name);
        let exporter = Exporter::new(catalog, ranks, &config);

        Ok(Self {
            config,
            sinks,
            origin: Instant::now(),
            ranks: Mutex::new(recorders),
            new_ranks,
            steps,
            stalls,
            thread_watch,
            dropped_reports,
            requests: Mutex::new(RequestTracker::new(Arc::clone(&registry))),
            registry,
            load,
            counters,
            health: Mutex::default(),
            events,
            explainer,
            latest_restart: Mutex::default(),
            is_remote,
            report_address: Mutex::default(),
            pipeline: PipelineSlot::new(pipeline),
            has_had_aggregator: AtomicBool::new(false),
            published,
            descs: exporter.descs(),
            exporter: Mutex::new(exporter),
        })
    }

    /// Brings what is published up to date with the reports sent so far.
    pub(super) fn refresh(&self, mode: CollectMode) {
        self.pipeline.refresh(mode, &self.published);
    }

    /// Makes new channels for `ranks` watched ranks. The pipeline changes to them at its next collection.
    pub(super) fn reopen_rank_channels(&self, ranks: usize) {
        let open = |_| allocating_rank_channel(WATCHED_RANK_CAPACITY, Arc::clone(&self.dropped_reports));
        let (recorders, inboxes) = (0..ranks).map(open).unzip();
        *lock(&self.ranks) = recorders;
        self.new_ranks.send(inboxes).expect("the pipeline lives as long as its monitor");
    }
}

impl std::fmt::Debug for MonitorState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MonitorState").field("model", &self.config.model).finish_non_exhaustive()
    }
}
