//! The scheduler's actor: plan, run, apply, and time each of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use ractor::thread_local::ThreadLocalActor;
use ractor::{ActorProcessingErr, ActorRef};

use super::crew::Ranks;
use super::delivery::Delivery;
use super::rank::Order;
use super::watchdog::Watchdog;
use super::{EngineError, Shared};
use crate::backend::Sampled;
use crate::monitor::{Load, StepRecorder};
use crate::scheduler::{Limits, RequestId, Scheduler, Sequence};
use crate::timing::{StepReport, nanos};

/// How often a long step is interrupted to read the mailbox and the ranks' marks.
const CHECK_EVERY: Duration = Duration::from_millis(25);

pub(super) enum Command {
    Submit(Vec<Sequence>),
    Cancel(RequestId),
    /// Work with these ranks from now on.
    Attach {
        ranks: Ranks,
        limits: Limits,
        overlaps: bool,
    },
    /// Sent to itself while there is work, so that other commands get their turn between steps.
    Advance,
}

/// A step that has been dispatched.
struct Flight {
    report: StepReport,
    dispatched: Instant,
}

pub(super) struct StepLoop {
    shared: Arc<Shared>,
    recorder: StepRecorder,
    scheduler: Scheduler,
    /// `None` while the supervisor rebuilds them.
    ranks: Option<Ranks>,
    overlaps: bool,
    flights: VecDeque<Flight>,
    /// Set while the ranks finish the oldest flight.
    watchdog: Option<Watchdog>,
    /// When the last step's replies were in and when they were applied, unless the loop has idled since.
    last_end: Option<(Instant, Instant)>,
    /// Whether the last step was short enough to be worth polling for. A long step on the CPU
    /// needs this core more than it needs a quick wake-up.
    polls: bool,
    advancing: bool,
}

#[derive(Default)]
pub(super) struct SchedulerActor;

impl ThreadLocalActor for SchedulerActor {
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
            ranks: None,
            overlaps: false,
            flights: VecDeque::new(),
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
            Command::Attach { ranks, limits, overlaps } => {
                state.detach();
                state.scheduler.reset(limits);
                (state.ranks, state.overlaps) = (Some(ranks), overlaps);
            }
            Command::Advance => (state.advancing, busy) = (false, state.advance()?),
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
        if self.watchdog.is_none() && self.ranks.is_some() {
            self.dispatch();
        }
        // After the dispatch, so that waking the delivery thread happens under the next step.
        self.publish();
        if self.flights.is_empty() {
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
            (report.started, report.prep_ns) = (started, nanos(dispatched - started));
            report.prep_hidden = !self.flights.is_empty();
            self.flights.push_back(Flight { report, dispatched });
            Arc::new(step)
        });
        let (Some(ranks), Some(oldest)) = (&self.ranks, self.flights.front()) else { return };
        let finish = launch.is_none() || !self.overlaps || self.flights.len() > 1;
        ranks.send(&Order { launch, finish });
        self.watchdog = finish.then(|| Watchdog::new(self.shared.config.step_timeout, dispatched));
        self.recorder.set_running(Some(self.last_end.map_or(oldest.report.started, |(_, applied)| applied)));
    }

    fn await_replies(&mut self) -> Result<(), EngineError> {
        let (Some(ranks), Some(watchdog)) = (&mut self.ranks, &mut self.watchdog) else { return Ok(()) };
        let window = if self.polls { self.shared.config.poll_window.min(CHECK_EVERY) } else { Duration::ZERO };
        match ranks.join(window, Instant::now() + CHECK_EVERY) {
            Ok(results) => self.apply(results),
            Err(RecvTimeoutError::Timeout) => {
                self.polls = false;
                watchdog.check(ranks.marks.read(), Instant::now())?;
            }
            Err(RecvTimeoutError::Disconnected) => self.detach(),
        }
        Ok(())
    }

    fn apply(&mut self, results: Vec<Sampled>) {
        let replied = Instant::now();
        let Flight { mut report, dispatched } = self.flights.pop_front().expect("replies are to a flight");
        self.watchdog = None;
        self.scheduler.apply(results);
        let applied = Instant::now();

        let (last_replied, started) = self.last_end.replace((replied, applied)).unwrap_or((dispatched, report.started));
        let round_trip = replied - dispatched.max(last_replied);
        (report.started, report.round_trip_ns, report.wall_ns) = (started, nanos(round_trip), nanos(applied - started));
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
        (self.ranks, self.watchdog, self.last_end) = (None, None, None);
        self.flights.clear();
    }
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        self.shared.monitor.set_load(Load::default());
    }
}
