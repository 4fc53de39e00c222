//! Reading from a monitor.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use prometheus::TextEncoder;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use crate::description::OfEngine;
use crate::export::trace::chrome_trace;
use crate::health::Health;
use crate::lifecycle::Event;
use crate::metrics::measurement::Measurement;
use crate::monitor::overview::{Gauges, Overview};
use crate::monitor::pipeline::{CollectMode, Published};
use crate::monitor::state::MonitorState;
use crate::monitor::status::Restarts;
use crate::requests::budget::SloStatus;
use crate::requests::record::RequestRecord;
use crate::steps::record::StepRecord;
use crate::sync::lock;
use crate::units::nanos;

/// Reads one engine's metrics and explanations, and can write nothing. A [`Monitor`](crate::Monitor) dereferences to it.
///
/// Every read first takes in the reports sent so far, and none waits for a step.
#[derive(Clone, Debug)]
pub struct MonitorReader(pub(super) Arc<MonitorState>);

impl MonitorReader {
    /// The engine's name.
    pub fn name(&self) -> &str {
        &self.0.config.name
    }

    /// What the engine last said, or a watcher last judged, of its health. It never waits for a collection.
    pub fn health(&self) -> Health {
        lock(&self.0.health).clone()
    }

    /// The latest 256 events, oldest first.
    pub fn recent_events(&self) -> Vec<Event> {
        self.0.events.recent()
    }

    /// The `last` steps, oldest first. The latest 2,048 are kept.
    pub fn recent_steps(&self, last: usize) -> Vec<StepRecord> {
        self.shared_steps(last).into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The `last` requests that ended, oldest first. The latest 10,000 are kept.
    pub fn recent_requests(&self, last: usize) -> Vec<RequestRecord> {
        self.shared_requests(last).into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The request with this id, or whose reply has it, running or ended. Of several with one id it
    /// is the latest to arrive.
    pub fn find_request(&self, id: &str) -> Option<RequestRecord> {
        let published = self.current();
        let running = published.requests.running();
        let ended = published.requests.find(id);
        drop(published);

        let latest = running.iter().filter(|request| request.has_id(id)).max_by_key(|request| request.arrived());
        let explained = latest.and_then(|request| self.0.explainer.explain(&request.timelines(), Instant::now()));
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
        self.0.refresh(CollectMode::Collect);
        let now = Instant::now();
        let health = self.health();
        let exporter = lock(&self.0.exporter);
        let load = self.0.load.get();
        let is_watched = self.0.is_remote.load(Ordering::Relaxed);
        let reports_load = is_watched && !exporter.absent().contains(&Measurement::Load);
        let gauges = Gauges {
            engine: self.name().into(),
            model: exporter.model().into(),
            started: self.0.sinks.opened_at,
            uptime: now - self.0.origin,
            restarts: lock(&self.0.latest_restart)
                .map(|at| Restarts { count: self.0.counters.rank_restarts.get(), latest_ns_ago: nanos(now - at) }),
            health,
            is_watched,
            awaits_reports_on: *lock(&self.0.report_address),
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
        Overview::new(&self.0.published, &self.0.explainer.history, gauges, now)
    }

    /// Every metric, in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        TextEncoder.encode_to_string(&self.collect()).expect("each family has a name and a series")
    }

    pub(super) fn shared_steps(&self, last: usize) -> Vec<Arc<StepRecord>> {
        self.current().recent.last(last)
    }

    pub(super) fn shared_requests(&self, last: usize) -> Vec<Arc<RequestRecord>> {
        self.current().requests.last(last)
    }

    /// One of its steps as an element of `/debug/steps`, with null for what the engine does not measure.
    pub(super) fn step_json(&self, step: &StepRecord) -> serde_json::Result<String> {
        let named = OfEngine { engine: self.name().to_owned(), item: step };
        let absent = lock(&self.0.exporter).absent().to_vec();
        if absent.is_empty() {
            return serde_json::to_string(&named);
        }
        let mut object = serde_json::to_value(named)?;
        absent.iter().for_each(|measurement| measurement.remove_from_step(&mut object));
        Ok(object.to_string())
    }

    pub(super) fn current(&self) -> MutexGuard<'_, Published> {
        self.0.refresh(CollectMode::Collect);
        lock(&self.0.published)
    }
}

impl Collector for MonitorReader {
    fn desc(&self) -> Vec<&Desc> {
        self.0.descs.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let readings = self.current().readings.clone();
        let health = self.health();
        let exporter = lock(&self.0.exporter);
        if self.0.is_remote.load(Ordering::Relaxed) {
            exporter.set_engine_health(&health);
        }
        exporter.set_step_age(self.0.steps.current_step_age(Instant::now()));
        exporter.families(&readings)
    }
}
