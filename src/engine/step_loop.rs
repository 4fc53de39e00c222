//! The scheduler's actor: plan, run, apply, and time each of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use ractor::thread_local::ThreadLocalActor;
use ractor::{ActorProcessingErr, ActorRef};

use super::command::Command;
use super::delivery::Delivery;
use super::error::EngineError;
use super::executor::Executor;
use super::rank::RankCommand;
use super::shared::Shared;
use super::watchdog::{CHECK_EVERY, Watchdog};
use crate::backend::Sampled;
use crate::monitor::{Load, StepRecorder};
use crate::scheduler::{Limits, Scheduler};
use crate::timing::{StepReport, nanos};

/// A step that the ranks have been sent and have not all replied to.
struct LaunchedStep {
    report: StepReport,
    dispatched: Instant,
}

#[derive(Clone, Copy)]
struct StepEnd {
    replied: Instant,
    applied: Instant,
}

pub(super) struct StepLoop {
    shared: Arc<Shared>,
    recorder: StepRecorder,
    scheduler: Scheduler,
    /// `None` while the supervisor rebuilds the ranks.
    executor: Option<Executor>,
    overlaps: bool,
    launched: VecDeque<LaunchedStep>,
    /// Set while the ranks finish the oldest launched step.
    watchdog: Option<Watchdog>,
    /// `None` if the loop has idled since its last step.
    last_end: Option<StepEnd>,
    /// Whether the last step was short enough to be worth polling for. A long step on the CPU
    /// needs this core more than it needs a quick wake-up.
    polls: bool,
    /// Whether a [`Command::Advance`] is in the mailbox.
    advancing: bool,
}

#[derive(Default)]
pub(super) struct StepLoopActor;

impl ThreadLocalActor for StepLoopActor {
    type Msg = Command;
    type State = StepLoop;
    type Arguments = (Arc<Shared>, Limits);

    async fn pre_start(
        &self,
        _: ActorRef<Command>,
        (shared, limits): Self::Arguments,
    ) -> Result<StepLoop, ActorProcessingErr> {
        Ok(StepLoop {
            recorder: shared.monitor.steps(),
            shared,
            scheduler: Scheduler::new(limits),
            executor: None,
            overlaps: false,
            launched: VecDeque::new(),
            watchdog: None,
            last_end: None,
            polls: true,
            advancing: false,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Command>,
        command: Command,
        state: &mut StepLoop,
    ) -> Result<(), ActorProcessingErr> {
        let mut busy = true;
        match command {
            Command::Submit(sequences) => sequences.into_iter().for_each(|sequence| state.scheduler.add(sequence)),
            Command::Cancel(id) => state.scheduler.cancel(id),
            Command::Attach { executor, limits, overlaps } => {
                state.detach();
                state.scheduler.reset(limits);
                state.executor = Some(executor);
                state.overlaps = overlaps;
            }
            Command::Advance => {
                state.advancing = false;
                busy = state.advance()?;
            }
        }
        if busy && !std::mem::replace(&mut state.advancing, true) {
            myself.cast(Command::Advance)?;
        }
        Ok(())
    }
}

impl StepLoop {
    /// Does the next piece of work, and says whether there is more.
    fn advance(&mut self) -> Result<bool, EngineError> {
        if self.watchdog.is_none() && self.executor.is_some() {
            self.dispatch();
        }
        // After the dispatch, so that waking the delivery thread happens under the next step.
        self.publish();
        if self.launched.is_empty() {
            self.last_end = None;
            self.recorder.set_running(None);
            return Ok(false);
        }
        self.await_replies()?;
        Ok(true)
    }

    /// Launches the next step if there is one, and has the oldest finished unless another can
    /// still be planned under it.
    fn dispatch(&mut self) {
        let started = Instant::now();
        let planned = self.scheduler.plan();
        let dispatched = Instant::now();
        let launch = planned.map(|(step, kind)| {
            let mut report = StepReport::new(step.number(), kind, step.rows().len(), step.tokens().len());
            report.started = started;
            report.prep_ns = nanos(dispatched - started);
            report.prep_hidden = !self.launched.is_empty();
            self.launched.push_back(LaunchedStep { report, dispatched });
            Arc::new(step)
        });
        let Some(executor) = &self.executor else { return };
        let Some(oldest) = self.launched.front() else { return };
        let finish = launch.is_none() || !self.overlaps || self.launched.len() > 1;
        executor.broadcast(&RankCommand { launch, finish });
        self.watchdog = finish.then(|| Watchdog::new(self.shared.config.step_timeout, dispatched));
        self.recorder.set_running(Some(self.last_end.map_or(oldest.report.started, |last| last.applied)));
    }

    /// Returns early from a long step, so that the mailbox and the ranks' marks are read.
    fn await_replies(&mut self) -> Result<(), EngineError> {
        let Some(executor) = &mut self.executor else { return Ok(()) };
        let Some(watchdog) = &mut self.watchdog else { return Ok(()) };
        let window = if self.polls { self.shared.config.poll_window.min(CHECK_EVERY) } else { Duration::ZERO };
        match executor.collect(window, Instant::now() + CHECK_EVERY) {
            Ok(results) => self.apply(results),
            Err(RecvTimeoutError::Timeout) => {
                self.polls = false;
                if let Some((rank, mark)) = watchdog.stuck_rank(executor.unfinished(), Instant::now()) {
                    return Err(EngineError::Hung { rank, activity: mark.activity });
                }
            }
            Err(RecvTimeoutError::Disconnected) => self.detach(),
        }
        Ok(())
    }

    fn apply(&mut self, results: Vec<Sampled>) {
        let replied = Instant::now();
        let LaunchedStep { mut report, dispatched } =
            self.launched.pop_front().expect("replies are to a launched step");
        self.watchdog = None;
        self.scheduler.apply(results);
        let applied = Instant::now();

        let last = self.last_end.replace(StepEnd { replied, applied });
        let round_trip = replied - last.map_or(dispatched, |last| last.replied.max(dispatched));
        report.started = last.map_or(report.started, |last| last.applied);
        report.round_trip_ns = nanos(round_trip);
        report.wall_ns = nanos(applied - report.started);
        self.recorder.record(report);
        self.polls = round_trip < self.shared.config.poll_window;
    }

    /// The gauges go first, so that a caller who has seen a request end finds it gone from them.
    fn publish(&mut self) {
        let scheduler = &mut self.scheduler;
        let mut load = Load::default();
        load.running = scheduler.running();
        load.waiting = scheduler.waiting();
        load.kv_usage = scheduler.page_usage();
        load.state_usage = scheduler.slot_usage();
        self.shared.monitor.set_load(load);
        self.shared.monitor.count_preemptions(scheduler.take_preemptions());
        let events = scheduler.take_events();
        if !events.is_empty() {
            self.shared.deliver(Delivery::Events(events, Instant::now()));
        }
    }

    /// Forgets the ranks and the steps that they had. The supervisor will bring new ones.
    fn detach(&mut self) {
        self.executor = None;
        self.watchdog = None;
        self.last_end = None;
        self.launched.clear();
    }
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        self.shared.monitor.set_load(Load::default());
    }
}
