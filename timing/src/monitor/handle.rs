//! Making a monitor, having it collect, and reading from it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;
use std::{fmt, io, thread};

use crossbeam_channel::unbounded;
use prometheus::TextEncoder;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use crate::config::{MonitorConfig, MonitorError};
use crate::explain::request::explain;
use crate::export::sinks::Sinks;
use crate::export::trace::chrome_trace;
use crate::health::Health;
use crate::lifecycle::Event;
use crate::metrics::measurement::Measurement;
use crate::monitor::aggregator::{Aggregator, Refresh};
use crate::monitor::overview::{Gauges, Overview, Restarts};
use crate::monitor::pipeline::{CollectMode, Published};
use crate::monitor::state::MonitorState;
use crate::requests::budget::SloStatus;
use crate::requests::record::RequestRecord;
use crate::steps::record::StepRecord;
use crate::sync::lock;
use crate::units::nanos;

/// Joins the reports of one engine's ranks, steps and requests into metrics and explanations.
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
pub struct Monitor(pub(super) Arc<MonitorState>);

/// Making and collecting.
impl Monitor {
    /// A monitor for steps that run on `ranks` ranks. It starts a thread only to write a file or to send spans.
    pub fn new(ranks: usize, config: MonitorConfig) -> Result<Self, MonitorError> {
        if config.channel_capacity == 0 {
            return Err(MonitorError::NoCapacity);
        }
        let sinks = Arc::new(Sinks::open(ranks, &config)?);
        Ok(Self(Arc::new(MonitorState::new(ranks, config, sinks)?)))
    }

    /// A monitor for another engine, with the same SLOs and its own metrics. It writes to the same
    /// record, logs and collector as this one.
    pub fn for_another_engine(&self, ranks: usize, model: &str) -> Self {
        let config = MonitorConfig { model: model.to_owned(), ..self.0.config.clone() };
        let state = MonitorState::new(ranks, config, Arc::clone(&self.0.sinks));
        Self(Arc::new(state.expect("these settings made a monitor before")))
    }

    /// Takes in the waiting reports, or has the [`Aggregator`]'s owner do so.
    ///
    /// It must run before [`MonitorConfig::channel_capacity`] steps have piled up. An `Engine` sees
    /// to that; without one, see [`collect_in_background`](Self::collect_in_background).
    pub fn collect_reports(&self) {
        self.0.pipeline.refresh(CollectMode::Collect, &self.0.published);
    }

    /// Gives the [`Aggregator`] to a thread of its own, until the last handle is dropped. It does nothing if
    /// the aggregator has an owner already.
    pub fn collect_in_background(&self) -> io::Result<()> {
        let (mailbox, refreshes) = unbounded();
        let Some(mut aggregator) = self.take_aggregator(move |refresh| drop(mailbox.send(refresh))) else {
            return Ok(());
        };
        let state = Arc::downgrade(&self.0);
        let collect = move || {
            while state.strong_count() > 0 {
                match refreshes.recv_timeout(Aggregator::PERIOD) {
                    Ok(refresh) => aggregator.answer(refresh),
                    Err(_) => aggregator.collect(),
                }
            }
        };
        thread::Builder::new().name("aggregator".into()).spawn(collect).map(drop)
    }

    /// Hands the collecting over to an actor of yours, unless another has it. Each time after the first counts as
    /// a restart of the aggregator.
    ///
    /// From then on a read sends its request through `mailbox`, which must not block. If the actor
    /// falls silent for a second, reads answer at once with what it last published.
    pub fn take_aggregator(&self, mailbox: impl Fn(Refresh) + Send + Sync + 'static) -> Option<Aggregator> {
        let aggregator = self.0.pipeline.take(Arc::new(mailbox))?;
        if self.0.has_had_aggregator.swap(true, Ordering::Relaxed) {
            self.0.counters.aggregator_restarts.inc();
        }
        Some(aggregator)
    }

    /// Takes in the waiting reports and writes out the HDR log and the record. Call it before exiting.
    /// It waits at most five seconds for each.
    pub fn flush(&self) -> io::Result<()> {
        self.0.pipeline.refresh(CollectMode::Flush, &self.0.published);
        self.0.sinks.flush()
    }
}

/// Reading.
impl Monitor {
    /// What the engine last said, or a watcher last judged, of its health. It never waits for a collection.
    pub fn health(&self) -> Health {
        lock(&self.0.health).clone()
    }

    /// The latest 256 events, oldest first.
    pub fn recent_events(&self) -> Vec<Event> {
        lock(&self.0.events).all()
    }

    /// [`recent_steps`](Self::recent_steps) as a JSON list, with null for what the engine does not measure.
    pub fn recent_steps_json(&self, last: usize) -> serde_json::Result<String> {
        let steps = self.recent_steps(last);
        let absent = lock(&self.0.exporter).absent().to_vec();
        if absent.is_empty() {
            return serde_json::to_string(&steps);
        }
        let measured = steps.iter().map(|step| {
            let mut step = serde_json::to_value(step)?;
            absent.iter().for_each(|measurement| measurement.remove_from_step(&mut step));
            Ok(step.to_string())
        });
        Ok(format!("[{}]", measured.collect::<serde_json::Result<Vec<_>>>()?.join(",")))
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
        let steps = |start, end| lock(&self.0.published).attributions.between(start, end);
        let latest = running.iter().filter(|request| request.has_id(id)).max_by_key(|request| request.arrived());
        let explained = latest.and_then(|request| explain(&request.timelines(), &self.0.registry.budgets, steps, now));
        let records = explained.map(|explained| explained.record).into_iter().chain(ended.map(Arc::unwrap_or_clone));
        records.max_by_key(|record| record.arrived)
    }

    /// Each SLO's counts and burn rates.
    pub fn slo_statuses(&self) -> Vec<SloStatus> {
        self.0.registry.budgets.slo_statuses(Instant::now())
    }

    /// The recent and the slowest steps as Chrome trace JSON, with a track for each rank.
    pub fn chrome_trace(&self) -> String {
        let steps = self.current().traced();
        chrome_trace(&steps, lock(&self.0.ranks).len(), self.0.origin)
    }

    /// What the live page shows.
    pub fn overview(&self) -> Overview {
        self.collect_reports();
        let now = Instant::now();
        let exporter = lock(&self.0.exporter);
        let load = self.0.load.get();
        let reports_load = self.0.is_remote.load(Ordering::Relaxed) && !exporter.absent().contains(&Measurement::Load);
        let gauges = Gauges {
            model: exporter.model().into(),
            started: self.0.started,
            uptime: now - self.0.origin,
            restarts: lock(&self.0.latest_restart)
                .map(|at| Restarts { count: self.0.counters.rank_restarts.get(), latest_ns_ago: nanos(now - at) }),
            devices: exporter.devices().into(),
            absent: exporter.absent().into(),
            load,
            max_requests: reports_load.then(|| load.running.saturating_add(load.waiting)),
            dropped: self.0.counters.lost_reports.get(),
            slos: self.0.registry.budgets.slo_statuses(now),
            goodput: self.0.registry.budgets.goodput(),
            current_step_age: self.0.steps.current_step_age(now),
        };
        drop(exporter);
        Overview::new(&self.0.published, gauges, now)
    }

    /// Every metric, in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        TextEncoder.encode_to_string(&self.collect()).expect("each family has a name and a series")
    }

    fn current(&self) -> MutexGuard<'_, Published> {
        self.collect_reports();
        lock(&self.0.published)
    }
}

impl Collector for Monitor {
    fn desc(&self) -> Vec<&Desc> {
        self.0.descs.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let readings = self.current().readings.clone();
        let is_ready = self.health().is_ready();
        let exporter = lock(&self.0.exporter);
        if self.0.is_remote.load(Ordering::Relaxed) {
            exporter.set_engine_up(is_ready);
        }
        exporter.set_step_age(self.0.steps.current_step_age(Instant::now()));
        exporter.families(&readings)
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = lock(&self.0.ranks).len();
        f.debug_struct("Monitor")
            .field("model", &lock(&self.0.exporter).model())
            .field("ranks", &ranks)
            .finish_non_exhaustive()
    }
}
