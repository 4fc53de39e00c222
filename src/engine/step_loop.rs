//! The scheduler's actor: plan, run, apply, and time each of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use ractor::thread_local::ThreadLocalActor;
use ractor::{ActorProcessingErr, ActorRef};
use stepwatch_timing::{EngineEvent, HangDetector, Load, Nanos, Stall, StallKind, StepRecorder, StepReport, nanos};

use super::delivery::{Delivery, Update};
use super::error::EngineError;
use super::executor::{CHECK_INTERVAL, Executor};
use super::masks::MaskPool;
use super::rank::{POLL_WINDOW, RankCommand, name_this_thread};
use super::shared::{Command, EngineContext};
use crate::backend::{Sampled, Sampler};
use crate::scheduler::{
    DraftWork, Limits, Policy, RequestEvent, RequestId, Roster, ScheduledStep, Scheduler, Sequence,
};

/// How often the mailbox is read while every running request waits for its mask.
const MAILBOX_INTERVAL: Duration = Duration::from_millis(1);

/// A step's wait for masks is reported as a stall from this length.
const MIN_MASK_STALL: Duration = Duration::from_millis(1);

/// A step that the ranks have been sent and have not all replied to.
struct LaunchedStep {
    report: StepReport,
    dispatched: Instant,
    /// Each request's part in this step. It is sent to the delivery thread once the previous step has ended.
    roster: Option<Roster>,
}

#[derive(Clone, Copy)]
struct StepEnd {
    replied: Instant,
    applied: Instant,
}

pub(super) struct StepLoop {
    shared: Arc<EngineContext>,
    recorder: StepRecorder,
    scheduler: Scheduler,
    policy: Box<dyn Policy>,
    masks: MaskPool,
    /// Chooses the tokens that follow a constrained request's drafts.
    sampler: Sampler,
    /// `None` while the supervisor rebuilds the ranks.
    executor: Option<Executor>,
    overlaps: bool,
    launched: VecDeque<LaunchedStep>,
    /// Set while the ranks finish the oldest launched step.
    hang_detector: Option<HangDetector>,
    /// `None` if the loop has idled since its last step.
    last_end: Option<StepEnd>,
    /// The roster that was sent when the loop last idled, until the next step.
    idle_roster: Option<Roster>,
    /// How long the ranks took over the last step.
    last_round_trip: Duration,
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
    type Arguments = (Arc<EngineContext>, Limits);

    async fn pre_start(
        &self,
        _: ActorRef<Command>,
        (shared, limits): Self::Arguments,
    ) -> Result<StepLoop, ActorProcessingErr> {
        name_this_thread("step-loop");
        shared.monitor.thread_watch(None).watch_this_thread();
        Ok(StepLoop {
            recorder: shared.monitor.steps(),
            policy: shared.config.policy(),
            shared,
            scheduler: Scheduler::new(limits),
            masks: MaskPool::new(),
            sampler: Sampler::new(),
            executor: None,
            overlaps: false,
            launched: VecDeque::new(),
            hang_detector: None,
            last_end: None,
            idle_roster: None,
            last_round_trip: Duration::ZERO,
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
            Command::Submit { sequences, shed } => {
                state.submit(sequences, &shed);
                state.request_masks();
            }
            Command::Cancel(id) => {
                state.scheduler.cancel(id);
                state.masks.cancel(id);
            }
            Command::Attach { executor, limits, overlaps } => {
                state.detach();
                state.scheduler.reset(limits);
                state.executor = Some(executor);
                state.overlaps = overlaps;
                state.idle_roster = Some(Roster::IDLE);
                state.deliver(Vec::new(), Some((Roster::IDLE, Instant::now())));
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
    fn submit(&mut self, sequences: Vec<Sequence>, shed: &Sender<Duration>) {
        let refusals = sequences.iter().map(|sequence| (sequence.id, RequestEvent::Shed)).collect();
        if let Err(retry_after) =
            self.scheduler.submit(&*self.policy, sequences, self.shared.scheduler_time(Instant::now()))
        {
            self.deliver(refusals, None);
            // The submitter is waiting for this.
            let _ = shed.send(Duration::from_nanos(retry_after.whole()));
        }
    }

    fn request_masks(&mut self) {
        if self.masks.submit(self.scheduler.take_mask_jobs(), self.last_round_trip) {
            self.masks.start_grace(self.last_round_trip);
        }
    }

    /// Gives the scheduler the masks that are ready, and says how long the next step was held up for them.
    ///
    /// A request's drafts need one mask after another, and all of them must fit in the one grace period.
    fn collect_masks(&mut self) -> Duration {
        let mut waited = Duration::ZERO;
        loop {
            if self.launched.is_empty() {
                waited += self.masks.wait_for_quick_masks();
            }
            for (id, result) in self.masks.take_results() {
                self.scheduler.set_mask(id, result, |logits, sample| self.sampler.sample(logits, sample));
            }
            if !self.masks.submit(self.scheduler.take_mask_jobs(), self.last_round_trip) {
                return waited;
            }
        }
    }

    /// Does the next piece of work, and says whether there is more.
    fn advance(&mut self) -> Result<bool, EngineError> {
        if self.hang_detector.is_none() && self.executor.is_some() {
            self.dispatch();
        }
        // Publishing follows the dispatch, so that the delivery thread is woken while the ranks run the next step.
        self.publish();
        if self.launched.is_empty() {
            self.last_end = None;
            self.recorder.set_running(None);
            return Ok(self.masks.wait_for_any_mask(MAILBOX_INTERVAL));
        }
        self.await_replies()?;
        Ok(true)
    }

    /// Launches the next step if there is one, and tells the ranks to finish the oldest, unless another step
    /// can still be planned while that one runs.
    fn dispatch(&mut self) {
        let started = Instant::now();
        let mask_wait = self.collect_masks();
        if mask_wait >= MIN_MASK_STALL {
            self.shared.monitor.writer().send(EngineEvent::Stall(Stall::new(StallKind::Grammar, started, mask_wait)));
        }
        let scheduled = self.scheduler.schedule(&mut *self.policy, self.shared.scheduler_time(started + mask_wait));
        let dispatched = Instant::now();
        let launch = scheduled.map(|ScheduledStep { step, kind, shape, forecast }| {
            let mut report = StepReport::new(step.number(), kind, step.rows().len(), step.tokens().len());
            report.started = started;
            report.prep_ns = nanos((dispatched - started).saturating_sub(mask_wait));
            report.host_sample_ns = nanos(mask_wait);
            report.decode_rows = Some(shape.decode_rows);
            report.decode_context = shape.decode_context;
            report.prompt_context = shape.prompt_context;
            report.forecast = forecast;
            report.prep_hidden = !self.launched.is_empty();
            self.launched.push_back(LaunchedStep { report, dispatched, roster: None });
            Arc::new(step)
        });
        let Some(executor) = &self.executor else { return };
        let Some(oldest) = self.launched.front() else { return };
        let finish = launch.is_none() || !self.overlaps || self.launched.len() > 1;
        let command = RankCommand { launch, finish };
        executor.broadcast(&command);
        self.hang_detector = finish.then(|| HangDetector::new(self.shared.config.step_timeout, dispatched));
        self.recorder.set_running(Some(self.start_of(oldest)));
        // The roster is built while the ranks run the step, so that it does not delay the step.
        if let Some(newest) = self.launched.back_mut().filter(|_| command.launch.is_some()) {
            newest.roster = Some(self.scheduler.roster());
        }
    }

    /// When the wall time of the oldest launched step began.
    fn start_of(&self, oldest: &LaunchedStep) -> Instant {
        self.last_end.map_or(oldest.report.started, |last| last.applied)
    }

    /// Returns early from a long step, so that the mailbox and the ranks' marks are read.
    fn await_replies(&mut self) -> Result<(), EngineError> {
        let Some(executor) = &mut self.executor else { return Ok(()) };
        let Some(hang_detector) = &mut self.hang_detector else { return Ok(()) };
        let window = if self.polls { POLL_WINDOW } else { Duration::ZERO };
        match executor.collect(window, Instant::now() + CHECK_INTERVAL) {
            Ok(results) => self.apply(results),
            Err(RecvTimeoutError::Timeout) => {
                self.polls = false;
                let step = self.launched.front().map_or(0, |oldest| oldest.report.step);
                if let Some(hang) = hang_detector.check(executor.positions(step), Instant::now()) {
                    return Err(EngineError::Hung(hang));
                }
            }
            Err(RecvTimeoutError::Disconnected) => self.detach(),
        }
        Ok(())
    }

    fn apply(&mut self, results: Vec<Sampled>) {
        let replied = Instant::now();
        let LaunchedStep { mut report, dispatched, .. } =
            self.launched.pop_front().expect("replies are to a launched step");
        self.hang_detector = None;
        let drafts = DraftWork::of(&results);
        self.scheduler.apply(results);
        self.request_masks();
        let applied = Instant::now();

        let last = self.last_end.replace(StepEnd { replied, applied });
        let round_trip = replied - last.map_or(dispatched, |last| last.replied.max(dispatched));
        report.started = last.map_or(report.started, |last| last.applied);
        report.round_trip_ns = nanos(round_trip);
        report.wall_ns = nanos(applied - report.started);
        report.draft_tokens = drafts.tokens();
        report.tokens += report.draft_tokens;
        let shape = report.shape();
        let wall = Nanos::from(applied - report.started);
        self.policy.observe(&shape, wall - drafts.time());
        let expected_of_drafts = self.scheduler.observe(&shape, &drafts, wall);
        report.forecast.iter_mut().for_each(|forecast| forecast.wall_ns += expected_of_drafts.whole());
        report.model_drafts = drafts.model_tokens();
        self.recorder.record(report);
        self.last_round_trip = round_trip;
        self.polls = round_trip < POLL_WINDOW;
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
        let events = scheduler.take_events();
        let roster = self.next_roster();
        if !events.is_empty() || roster.is_some() {
            self.deliver(events, roster);
        }
    }

    /// The roster of the running step, or of the time without one, if it has not been sent yet.
    fn next_roster(&mut self) -> Option<(Roster, Instant)> {
        if let Some(oldest) = self.launched.front() {
            let start = self.start_of(oldest);
            self.idle_roster = None;
            return Some((self.launched.front_mut()?.roster.take()?, start));
        }
        // While the ranks are rebuilt, the roster of the restart stands.
        self.executor.as_ref()?;
        let roster = self.scheduler.roster();
        let previous = self.idle_roster.replace(roster.clone());
        let since = self.last_end.map_or_else(Instant::now, |last| last.applied);
        (previous.as_ref() != Some(&roster)).then_some((roster, since))
    }

    fn deliver(&self, events: Vec<(RequestId, RequestEvent)>, roster: Option<(Roster, Instant)>) {
        let sent = Instant::now();
        let step_ended = self.last_end.map_or(sent, |last| last.applied);
        self.shared.deliver(Delivery::Update(Update { events, step_ended, roster, sent }));
    }

    /// Forgets the ranks and the steps that they had. The supervisor will bring new ones.
    fn detach(&mut self) {
        if self.executor.take().is_some() {
            let lost_since = self.launched.front().map_or_else(Instant::now, |oldest| self.start_of(oldest));
            let events = self.scheduler.take_events();
            self.deliver(events, Some((Roster::RESTART, lost_since)));
        }
        self.hang_detector = None;
        self.last_end = None;
        self.launched.clear();
    }
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        self.shared.monitor.set_load(Load::default());
    }
}
