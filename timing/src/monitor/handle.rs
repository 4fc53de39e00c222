//! Making a monitor, having it collect, and handing out its writers and its reader.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;
use std::{io, thread};

use crossbeam_channel::unbounded;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use crate::config::{MonitorConfig, MonitorError};
use crate::events::threads::ThreadWatch;
use crate::events::writer::EventWriter;
use crate::export::sinks::Sinks;
use crate::lifecycle::Event;
use crate::measure::RankRecorder;
use crate::monitor::aggregator::{Aggregator, Refresh};
use crate::monitor::pipeline::CollectMode;
use crate::monitor::reader::MonitorReader;
use crate::monitor::state::MonitorState;
use crate::monitor::writer::MonitorWriter;
use crate::requests::info::RequestInfo;
use crate::requests::log::RequestLog;
use crate::requests::metrics::Load;
use crate::requests::timeline::Outcome;
use crate::steps::recorder::StepRecorder;
use crate::sync::lock;

/// Joins the reports of one engine's ranks, steps and requests into metrics and explanations.
///
/// It hands out the recorders and the [`MonitorWriter`] that write to it, and dereferences to its [`MonitorReader`].
/// Clones share everything. It is a [`Collector`], so it can join any Prometheus registry.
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
#[derive(Clone, Debug)]
pub struct Monitor(MonitorReader);

/// Making and collecting.
impl Monitor {
    /// A monitor for steps that run on `ranks` ranks. It starts a thread only to write a file or to send spans.
    pub fn new(ranks: usize, config: MonitorConfig) -> Result<Self, MonitorError> {
        if config.channel_capacity == 0 {
            return Err(MonitorError::NoCapacity);
        }
        let sinks = Arc::new(Sinks::open(ranks, &config)?);
        Ok(Self(MonitorReader(Arc::new(MonitorState::new(ranks, config, sinks)?))))
    }

    /// A monitor for another engine, with the same settings and its own metrics. It writes to the same
    /// record, logs and collector as this one.
    pub fn for_another_engine(&self, name: &str, ranks: usize) -> Self {
        let config = MonitorConfig { name: name.to_owned(), ..self.state().config.clone() };
        let state = MonitorState::new(ranks, config, Arc::clone(&self.state().sinks));
        Self(MonitorReader(Arc::new(state.expect("these settings made a monitor before"))))
    }

    /// Takes in the waiting reports, or has the [`Aggregator`]'s owner do so.
    ///
    /// It must run before [`MonitorConfig::channel_capacity`] steps have piled up. An `Engine` sees
    /// to that; without one, see [`collect_in_background`](Self::collect_in_background).
    pub fn collect_reports(&self) {
        self.state().refresh(CollectMode::Collect);
    }

    /// Gives the [`Aggregator`] to a thread of its own, until the last handle is dropped. It does nothing if
    /// the aggregator has an owner already.
    pub fn collect_in_background(&self) -> io::Result<()> {
        let (mailbox, refreshes) = unbounded();
        let Some(mut aggregator) = self.take_aggregator(move |refresh| drop(mailbox.send(refresh))) else {
            return Ok(());
        };
        let state = Arc::downgrade(self.state());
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
        let aggregator = self.state().pipeline.take(Arc::new(mailbox))?;
        if self.state().has_had_aggregator.swap(true, Ordering::Relaxed) {
            self.state().counters.aggregator_restarts.inc();
        }
        Some(aggregator)
    }

    /// Takes in the waiting reports and writes out the HDR log and the record. Call it before exiting.
    /// It waits at most five seconds for each.
    pub fn flush(&self) -> io::Result<()> {
        self.end_intervals();
        self.state().sinks.flush()
    }

    /// Takes in the waiting reports, and queues the lines that would otherwise wait for their interval's end.
    pub(crate) fn end_intervals(&self) {
        self.state().refresh(CollectMode::Flush);
    }

    fn state(&self) -> &Arc<MonitorState> {
        &self.0.0
    }
}

/// Handing out the ways to write and to read.
impl Monitor {
    /// A handle that can only read, as for routes that serve the figures.
    pub fn reader(&self) -> MonitorReader {
        self.0.clone()
    }

    /// The writer for an engine that says what happens as [`EngineEvent`](crate::EngineEvent)s.
    pub fn writer(&self) -> MonitorWriter {
        EventWriter(Arc::clone(self.state()))
    }

    /// The recorder for `rank`'s thread. A restarted rank may ask again.
    ///
    /// # Panics
    /// If the monitor has no such rank.
    pub fn rank(&self, rank: usize) -> RankRecorder {
        lock(&self.state().ranks)[rank].clone()
    }

    /// The recorder for the step loop.
    pub fn steps(&self) -> StepRecorder {
        self.state().steps.clone()
    }

    /// For the threads that do `rank`'s work, or with `None` for the step loop's.
    pub fn thread_watch(&self, rank: Option<usize>) -> ThreadWatch {
        self.state().thread_watch.of(rank)
    }

    /// Starts timing a request, under a random id.
    pub fn request(&self, arrived: Instant) -> RequestLog {
        self.request_with(Arc::default(), arrived)
    }

    /// Starts timing a request, or one choice of it. Choices have the same id and arrival, and make one account.
    pub fn request_with(&self, info: Arc<RequestInfo>, arrived: Instant) -> RequestLog {
        RequestLog::new(Arc::clone(&self.state().registry), info, arrived)
    }

    /// Counts a request that never started, as [`Outcome::Rejected`] or [`Outcome::Invalid`].
    pub fn count_refusal(&self, outcome: Outcome) {
        let now = Instant::now();
        self.request(now).finish(outcome, now);
    }

    /// Keeps `event` among the latest, and adds it to the record. It never waits for the disk.
    pub fn note_event(&self, event: Event) {
        self.writer().note(event);
    }

    /// Sets the load gauges. It takes no lock, so every step can call it.
    pub fn set_load(&self, load: Load) {
        self.state().load.set(load);
    }
}

impl Deref for Monitor {
    type Target = MonitorReader;

    fn deref(&self) -> &MonitorReader {
        &self.0
    }
}

impl Collector for Monitor {
    fn desc(&self) -> Vec<&Desc> {
        self.0.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.0.collect()
    }
}
