//! Reading from all the engines that one process knows.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use prometheus::TextEncoder;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;

use crate::export::prometheus::with_engine_labels;
use crate::health::Health;
use crate::lifecycle::Event;
use crate::monitor::reader::MonitorReader;
use crate::requests::recent::RECENT_REQUESTS;
use crate::requests::record::RequestRecord;
use crate::steps::recent::RECENT_STEPS;
use crate::sync::lock;

/// How many engines that have gone for good keep their requests and events in memory.
const MAX_RETIRED: usize = 8;

/// Reads the engines of a [`Watcher`](crate::Watcher) as they come and go, or one monitor alone. Clones share everything.
#[derive(Clone, Debug)]
pub struct FleetReader {
    /// The process's own monitor. It stands for the engine while there is no other.
    own: MonitorReader,
    engines: Arc<Mutex<Engines>>,
}

#[derive(Debug, Default)]
struct Engines {
    /// In the order of their names.
    current: Vec<MonitorReader>,
    retired: VecDeque<MonitorReader>,
}

impl From<MonitorReader> for FleetReader {
    fn from(own: MonitorReader) -> Self {
        Self { own, engines: Arc::default() }
    }
}

impl FleetReader {
    /// The engines, in the order of their names. There is always one.
    pub fn engines(&self) -> Vec<MonitorReader> {
        let current = lock(&self.engines).current.clone();
        if current.is_empty() { vec![self.own.clone()] } else { current }
    }

    /// The engine of this name alone.
    pub fn only(&self, name: &str) -> Option<Self> {
        self.engines().into_iter().find(|engine| engine.name() == name).map(Self::from)
    }

    /// Why traffic should not be sent here, if there is a reason. One engine among several may have been stopped.
    pub fn unready(&self) -> Option<String> {
        let engines = self.engines();
        let healths: Vec<Health> = engines.iter().map(MonitorReader::health).collect();
        if let [health] = &healths[..] {
            return (!health.is_ready()).then(|| health.to_string());
        }
        let have_all_stopped = healths.iter().all(|health| *health == Health::Stopped);
        let counts = |health: &Health| !health.is_ready() && (*health != Health::Stopped || have_all_stopped);
        let unready = engines.iter().zip(&healths).filter(|(_, health)| counts(health));
        let reasons: Vec<String> = unready.map(|(engine, health)| format!("{}: {health}", engine.name())).collect();
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    /// Every metric, in Prometheus's text format. With several engines, each series has an `engine` label.
    pub fn metrics_text(&self) -> String {
        TextEncoder.encode_to_string(&self.families()).expect("each family has a name and a series")
    }

    /// The `last` requests that ended in any engine, oldest first, and 10,000 at most.
    pub fn recent_requests(&self, last: usize) -> Vec<RequestRecord> {
        let last = last.min(RECENT_REQUESTS);
        let of_each = self.monitors().iter().map(|monitor| monitor.shared_requests(last)).collect();
        let requests = latest(of_each, last, |request| request.arrived.after(request.e2e_ns));
        requests.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The latest 256 events of each engine and of the process itself, oldest first.
    pub fn recent_events(&self) -> Vec<Event> {
        latest(self.monitors().iter().map(MonitorReader::recent_events).collect(), usize::MAX, |event| event.at)
    }

    /// The `last` steps of all engines as a JSON list, oldest first, and 2,048 at most. It has null for what an engine
    /// does not measure.
    pub fn recent_steps_json(&self, last: usize) -> serde_json::Result<String> {
        let last = last.min(RECENT_STEPS);
        let engines = self.engines();
        let of_engine = |engine| MonitorReader::shared_steps(engine, last).into_iter().map(move |step| (engine, step));
        let steps =
            latest(engines.iter().map(|engine| of_engine(engine).collect()).collect(), last, |(_, step)| step.started);
        let objects = steps.iter().map(|(engine, step)| engine.step_json(step));
        Ok(format!("[{}]", objects.collect::<serde_json::Result<Vec<_>>>()?.join(",")))
    }

    /// How each engine is doing, as a JSON list. Its layout follows the live page and may change.
    pub fn statuses_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Vec::from_iter(self.engines().iter().map(|engine| engine.overview().status)))
    }

    pub(crate) fn add(&self, engine: MonitorReader) {
        let current = &mut lock(&self.engines).current;
        current.push(engine);
        current.sort_by(|a, b| a.name().cmp(b.name()));
    }

    /// The engine no longer has metrics or a health.
    pub(crate) fn retire(&self, name: &str) {
        let Engines { current, retired } = &mut *lock(&self.engines);
        retired.extend(current.extract_if(.., |engine| engine.name() == name));
        retired.drain(..retired.len().saturating_sub(MAX_RETIRED));
    }

    fn families(&self) -> Vec<MetricFamily> {
        match &self.engines()[..] {
            [engine] => engine.collect(),
            engines => with_engine_labels(engines.iter().map(|engine| (engine.name(), engine.collect()))),
        }
    }

    /// Whether the requests and events of some engines may have been dropped with those engines.
    pub(super) fn may_have_forgotten_engines(&self) -> bool {
        lock(&self.engines).retired.len() == MAX_RETIRED
    }

    /// The process's own, then the retired from the earliest on, and then the current ones.
    pub(super) fn monitors(&self) -> Vec<MonitorReader> {
        let engines = lock(&self.engines);
        [&self.own].into_iter().chain(&engines.retired).chain(&engines.current).cloned().collect()
    }
}

/// The `last` items of several lists. A list that is alone keeps its own order.
fn latest<T, K: Ord>(mut lists: Vec<Vec<T>>, last: usize, time: impl Fn(&T) -> K) -> Vec<T> {
    lists.retain(|list| !list.is_empty());
    let are_several = lists.len() > 1;
    let mut items: Vec<T> = lists.into_iter().flatten().collect();
    if are_several {
        items.sort_by_key(time);
    }
    items.split_off(items.len().saturating_sub(last))
}
