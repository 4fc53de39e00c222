//! Follows one engine's speed by shape: for the engines beside it in this process, for Prometheus, and for the record.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus::{Counter, CounterVec, IntCounter, IntCounterVec};

use crate::backoff::Backoff;
use crate::description::EngineDescription;
use crate::explain::shape_times::{LikeSteps, ReplicaTimes, SLOW_REPLICA_RATIO, ShapeKey, ShapeTimes, SlowReplica};
use crate::metrics::catalog::Catalog;
use crate::steps::record::StepRecord;
use crate::sync::lock;
use crate::timestamp::Timestamp;

/// How many shapes of each kind have series. A new one takes the place of one that has not run for this long.
const MAX_SHAPES: usize = 128;
const SHAPE_RETENTION: Duration = Duration::from_secs(600);
/// A step counts as at most this many times its shape's recent mean, so that one freeze makes no slow replica.
const MAX_STEP_RATIO: f64 = 10.0;
/// A recent mean is over about this many steps.
const RECENT_STEPS: f64 = 16.0;
/// In the comparison, a step counts half as much after this long.
const HALF_LIFE: Duration = Duration::from_secs(60);
const MAX_COMPARE_WAIT: Duration = Duration::from_secs(2);
const MAX_STORE_WAIT: Duration = Duration::from_secs(30);
/// A slow replica stays one down to this ratio, so that it is not named again and again.
const RECOVERED_RATIO: f64 = 1.25;

/// The recent steps of each engine in this process, by its name.
#[derive(Debug, Default)]
pub(crate) struct Replicas(Mutex<BTreeMap<String, Arc<ReplicaTimes>>>);

impl Replicas {
    pub fn len(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn contains(&self, engine: &str) -> bool {
        lock(&self.0).contains_key(engine)
    }

    pub fn add(&self, engine: &str) {
        lock(&self.0).insert(engine.to_owned(), Arc::default());
    }

    pub fn remove(&self, engine: &str) {
        lock(&self.0).remove(engine);
    }

    /// Replaces an engine's steps unless it has been removed, and gives those of all engines.
    fn exchange(&self, own: &ReplicaTimes) -> Vec<Arc<ReplicaTimes>> {
        let fresh = Arc::new(own.clone());
        let mut all = lock(&self.0);
        all.get_mut(&own.engine).into_iter().for_each(|known| *known = Arc::clone(&fresh));
        all.values().cloned().collect()
    }
}

#[derive(Debug)]
struct ShapeSeries {
    steps: IntCounter,
    seconds: Counter,
    recent_ns: f64,
    last_step: Instant,
}

/// The series from which a Prometheus rule compares engines in different processes.
#[derive(Debug)]
struct ShapeMetrics {
    steps: IntCounterVec,
    seconds: CounterVec,
    series: BTreeMap<ShapeKey, ShapeSeries>,
}

impl ShapeMetrics {
    fn new(catalog: &mut Catalog) -> Self {
        let labels = ["config", "shape"];
        Self {
            steps: catalog.counts("shape_steps_total", "Steps of one shape, for comparing replicas.", &labels),
            seconds: catalog.totals("shape_seconds_total", "The wall time of those steps.", &labels),
            series: BTreeMap::new(),
        }
    }

    /// Gives the time that the step counts with. A shape's first step does not count, since it may warm something up.
    fn count(&mut self, config: &str, shape: ShapeKey, wall_ns: u64, now: Instant) -> Option<f64> {
        let Some(series) = self.series.get_mut(&shape) else {
            self.add_series(config, shape, wall_ns, now);
            return None;
        };
        let ns = (wall_ns as f64).min(series.recent_ns * MAX_STEP_RATIO);
        series.recent_ns += (ns - series.recent_ns) / RECENT_STEPS;
        series.last_step = now;
        series.steps.inc();
        series.seconds.inc_by(ns / 1e9);
        Some(ns)
    }

    fn add_series(&mut self, config: &str, shape: ShapeKey, wall_ns: u64, now: Instant) {
        let of_kind = || self.series.iter().filter(|(other, _)| other.is_decode == shape.is_decode);
        if of_kind().count() >= MAX_SHAPES {
            let is_unused = |(_, series): &(_, &ShapeSeries)| now - series.last_step >= SHAPE_RETENTION;
            let Some((&unused, _)) = of_kind().find(is_unused) else { return };
            self.series.remove(&unused);
            let labels = [config, &unused.to_string()];
            self.steps.remove_label_values(&labels).expect("the shape had a series");
            self.seconds.remove_label_values(&labels).expect("the shape had a series");
        }
        let labels = [config, &shape.to_string()];
        let series = ShapeSeries {
            steps: self.steps.with_label_values(&labels),
            seconds: self.seconds.with_label_values(&labels),
            recent_ns: wall_ns.max(1) as f64,
            last_step: now,
        };
        self.series.insert(shape, series);
    }

    fn clear(&mut self) {
        self.steps.reset();
        self.seconds.reset();
        self.series.clear();
    }
}

#[derive(Debug)]
pub(crate) struct ReplicaComparison {
    replicas: Arc<Replicas>,
    metrics: ShapeMetrics,
    /// What `recent.config` was made from.
    description: Arc<EngineDescription>,
    /// Its steps and its peers', both aged.
    recent: ReplicaTimes,
    peers: ShapeTimes,
    aged_at: Instant,
    compare: Backoff,
    /// The recent means of its steps that were like some of its peers', and of what the peers took for those.
    latest_ns: (f64, f64),
    /// Its steps that [`take_due`](Self::take_due) has yet to give, and when they ran.
    unstored: ShapeTimes,
    unstored_span: Option<(Timestamp, Timestamp)>,
    store: Backoff,
    pub slow: Option<SlowReplica>,
}

impl ReplicaComparison {
    pub fn new(catalog: &mut Catalog, replicas: Arc<Replicas>) -> Self {
        Self {
            replicas,
            metrics: ShapeMetrics::new(catalog),
            description: Arc::default(),
            recent: ReplicaTimes::default(),
            peers: ShapeTimes::default(),
            aged_at: Instant::now(),
            compare: Backoff::new(MAX_COMPARE_WAIT),
            latest_ns: (0.0, 0.0),
            unstored: ShapeTimes::default(),
            unstored_span: None,
            store: Backoff::new(MAX_STORE_WAIT),
            slow: None,
        }
    }

    /// Starts afresh if the engine now has another model or other settings.
    pub fn describe(&mut self, description: Arc<EngineDescription>) {
        if Arc::ptr_eq(&description, &self.description) {
            return;
        }
        let config = description.config_digest().unwrap_or_default();
        if config != self.recent.config {
            self.metrics.clear();
            self.unstored = ShapeTimes::default();
            self.unstored_span = None;
            self.recent = ReplicaTimes { engine: description.name.clone(), config, ..ReplicaTimes::default() };
            self.start_run();
        }
        self.description = description;
    }

    /// The steps so far say nothing of an engine that has been started again.
    pub fn start_run(&mut self) {
        self.recent.shapes = ShapeTimes::default();
        self.peers = ShapeTimes::default();
        self.latest_ns = (0.0, 0.0);
        self.slow = None;
        self.compare = Backoff::new(MAX_COMPARE_WAIT);
        self.store = Backoff::new(MAX_STORE_WAIT);
    }

    pub fn add_step(&mut self, step: &StepRecord, now: Instant) {
        let Some(shape) = ShapeKey::of(step.kind, &step.shape).filter(|_| !self.recent.config.is_empty()) else {
            return;
        };
        let Some(ns) = self.metrics.count(&self.recent.config, shape, step.wall_ns, now) else { return };
        self.recent.shapes.add_step(shape, ns);
        self.unstored.add_step(shape, ns);
        let started_at = self.unstored_span.map_or(step.started_at, |(started_at, _)| started_at);
        self.unstored_span = Some((started_at, step.started_at.after(step.wall_ns)));
        if let Some(peer_ns) = self.peers.peer_ns(shape) {
            let (own, peers) = &mut self.latest_ns;
            *own += (ns - *own) / RECENT_STEPS;
            *peers += (peer_ns - *peers) / RECENT_STEPS;
        }
    }

    /// How many times slower than its peers it is in its latest steps, while it is a slow replica and has not just recovered.
    pub fn present_slowdown(&self) -> Option<f64> {
        let (own_ns, peer_ns) = self.latest_ns;
        (self.slow.is_some() && own_ns > peer_ns * RECOVERED_RATIO).then(|| own_ns / peer_ns)
    }

    /// It returns true if the engine has just proved to be a slow replica.
    pub fn compare(&mut self, now: Instant) -> bool {
        let is_idle = self.recent.shapes.is_empty() && self.slow.is_none();
        if is_idle || !self.compare.is_due(now) {
            return false;
        }
        self.compare.restart(now);
        let elapsed = now - std::mem::replace(&mut self.aged_at, now);
        self.recent.shapes.age(0.5_f64.powf(elapsed.min(MAX_COMPARE_WAIT).div_duration_f64(HALF_LIFE)));
        let all = self.replicas.exchange(&self.recent);
        let (shapes, peers) = self.recent.peers_among(all.iter().map(Arc::as_ref));
        self.peers = shapes;

        let was_slow = self.slow.is_some();
        let limit = if was_slow { RECOVERED_RATIO } else { SLOW_REPLICA_RATIO };
        let times_slower = self.recent.shapes.times_slower_than(&self.peers).filter(|&ratio| ratio >= limit);
        self.slow = times_slower.map(|times_slower| SlowReplica::new(&self.recent.engine, times_slower, peers));
        self.slow.is_some() && !was_slow
    }

    /// Its steps since the last call that gave any, if that is due. With `flush` it is.
    pub fn take_due(&mut self, now: Instant, flush: bool) -> Option<LikeSteps> {
        let (started_at, ended_at) = self.unstored_span.take_if(|_| flush || self.store.is_due(now))?;
        self.store.restart(now);
        let ReplicaTimes { engine, config, .. } = &self.recent;
        let shapes = std::mem::take(&mut self.unstored);
        let times = ReplicaTimes { engine: engine.clone(), config: config.clone(), shapes };
        Some(LikeSteps { started_at, ended_at, times })
    }
}
