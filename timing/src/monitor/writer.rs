//! Writing an engine's events, and what is known of it as a whole, to its monitor.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use crate::description::Settings;
use crate::events::tracker::RequestTracker;
use crate::events::writer::{Destination, EventWriter};
use crate::events::{EngineEvent, RequestKey};
use crate::export::prometheus::Device;
use crate::health::{Health, Position};
use crate::lifecycle::{Event, EventKind};
use crate::metrics::measurement::Measurement;
use crate::monitor::pipeline::CollectMode;
use crate::monitor::state::MonitorState;
use crate::requests::metrics::Load;
use crate::requests::timeline::Outcome;
use crate::sync::lock;

/// Writes an engine's events to a [`Monitor`](crate::Monitor) in the same process. It can read nothing, and never waits for a reader.
pub type MonitorWriter = EventWriter<Arc<MonitorState>>;

/// This is the one place where an event takes effect, whichever way it came.
impl Destination for Arc<MonitorState> {
    fn send(&self, event: EngineEvent) {
        let requests = || lock(&self.requests);
        let count_drop = || self.dropped_reports.fetch_add(1, Ordering::Relaxed);
        match event {
            EngineEvent::Step(step) => {
                let mut report = step.whole_report();
                if report.decode_context == 0 {
                    report.decode_context = requests().decode_context(&step);
                }
                self.steps.record(report);
                requests().end_step(&step);
            }
            EngineEvent::Batch(batch) => requests().start_batch(&batch),
            EngineEvent::Load { running, waiting, kv_usage, state_usage } => {
                let [kv_usage, state_usage] = [kv_usage, state_usage].map(Option::unwrap_or_default);
                self.load.set(Load { running, waiting, kv_usage, state_usage });
            }
            EngineEvent::Stack(stack) => lock(&self.explainer.history).add_stack(stack),
            EngineEvent::Stall(stall) => {
                if self.stalls.try_send(stall).is_err() {
                    count_drop();
                }
            }
            EngineEvent::Arrived(arrival) => {
                if !requests().arrive(*arrival) {
                    count_drop();
                }
            }
            EngineEvent::Admitted { request, at, prompt_tokens, cached_tokens, cache } => {
                requests().admit(&request, at, prompt_tokens, cached_tokens, cache);
            }
            EngineEvent::Blocked { request, at, part } => requests().block(&request, at, part),
            EngineEvent::Tokens { requests: keys, at, step_ended } => {
                let mut requests = requests();
                keys.iter().for_each(|key| requests.token(key, at, step_ended));
            }
            EngineEvent::Preempted { request, at } => {
                self.counters.preemptions.inc();
                requests().preempt(&request, at);
            }
            EngineEvent::Ended { request, at, outcome } => {
                let was_cut_short = matches!(outcome, Outcome::Error | Outcome::Cancelled);
                let failure = was_cut_short.then(|| lock(&self.health).failure()).flatten();
                requests().end(&request, outcome, at, failure);
            }
        }
    }

    fn set_position(&self, position: Position) {
        self.steps.set_running(position.started.filter(|_| !position.done));
    }
}

/// What is known of the engine as a whole. A watcher works these out from its connections.
impl MonitorWriter {
    /// Sets what [`MonitorReader::health`](crate::MonitorReader::health) gives, and notes the event if that is a change.
    pub fn set_health(&self, health: Health) {
        let mut current = lock(&self.0.health);
        if *current != health {
            // Before anyone can see the change, since whoever sees an ending flushes the record.
            health.event().into_iter().for_each(|event| self.note(event));
            *current = health;
        }
    }

    /// Keeps `event` among the latest, and adds it to the record. It never waits for the disk.
    pub fn note(&self, event: Event) {
        self.0.events.note(event);
    }

    /// Counts one restart of the ranks, and notes why.
    pub fn note_restart(&self, reason: String) {
        self.0.counters.rank_restarts.inc();
        *lock(&self.0.latest_restart) = Some(Instant::now());
        self.note(Event::new(EventKind::Restart, reason));
    }

    /// Counts the drafts that a step verified for a request, where the step's report does not list them.
    pub fn verified(&self, request: &RequestKey, drafted: u32, accepted: u32) {
        lock(&self.0.requests).verified(request, drafted, accepted);
    }

    /// Names the device that `rank` runs on, in `rank_info` and on the live page.
    ///
    /// # Panics
    /// If the monitor has no such rank.
    pub fn describe_rank(&self, rank: usize, device: &str, gpu_uuid: Option<&str>) {
        let device = Device { device: device.into(), gpu_uuid: gpu_uuid.unwrap_or_default().into() };
        lock(&self.0.exporter).describe_rank(rank, device);
    }

    /// Says what software the engine is, such as `vllm 0.36.0`, and what it is set to besides
    /// [`MonitorConfig::settings`](crate::MonitorConfig::settings).
    pub fn describe_engine(&self, software: &str, settings: Settings) {
        self.0.explainer.describe(|description| {
            software.clone_into(&mut description.software);
            description.settings = self.0.config.settings.clone().into_iter().chain(settings).collect();
        });
    }

    /// Says how many pages the KV cache has, and of how many tokens, for routers that size their caches by it.
    pub fn describe_cache(&self, page_tokens: usize, pages: usize) {
        lock(&self.0.exporter).describe_cache(page_tokens, pages);
    }

    /// Counts lines that the program's log had to drop. It takes no lock.
    pub fn count_dropped_log_lines(&self, lines: u64) {
        self.0.sinks.lost_log_lines.inc_by(lines);
    }

    pub(crate) fn describe_model(&self, model: &str) {
        lock(&self.0.exporter).describe_model(model);
        self.0.explainer.describe(|description| model.clone_into(&mut description.model));
    }

    pub(crate) fn note_known_until(&self, until: Instant) {
        self.0.explainer.note_known_until(until);
    }

    pub(crate) fn describe_listener(&self, address: SocketAddr) {
        *lock(&self.0.report_address) = Some(address);
    }

    pub(crate) fn count_engine_restarts(&self, restarts: u64) {
        self.0.counters.engine_restarts.inc_by(restarts);
    }

    pub(crate) fn engine_restarts(&self) -> u64 {
        self.0.counters.engine_restarts.get()
    }

    /// The engine is in other processes, and has yet to report anything.
    pub(crate) fn mark_remote(&self) {
        self.0.is_remote.store(true, Ordering::Relaxed);
        self.set_absent(&Measurement::all());
    }

    /// Says which figures the engine does not give. The metrics and the page then leave them out.
    pub(crate) fn set_absent(&self, absent: &[Measurement]) {
        lock(&self.0.exporter).set_absent(absent);
    }

    /// Makes ready for another engine, with `ranks` ranks. Their recorders must be asked for afresh.
    pub(crate) fn replace_ranks(&self, ranks: usize) {
        // Held throughout, so that no scrape sees the ranks of two engines.
        let mut exporter = lock(&self.0.exporter);
        self.0.reopen_rank_channels(ranks);
        self.0.refresh(CollectMode::Collect);
        exporter.replace_ranks(ranks);
        self.0.explainer.describe(|description| description.ranks = ranks);
    }

    /// The engine has gone for good, and is no other's peer.
    pub(crate) fn retire(&self) {
        self.0.sinks.replicas.remove(&self.0.config.name);
    }

    pub(crate) fn count_dropped_reports(&self, reports: u64) {
        self.0.dropped_reports.fetch_add(reports, Ordering::Relaxed);
    }

    pub(crate) fn requests(&self) -> MutexGuard<'_, RequestTracker> {
        lock(&self.0.requests)
    }
}
