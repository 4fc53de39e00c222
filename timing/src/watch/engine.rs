//! One engine that is being watched: its processes' messages go in, and its monitor's events come out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::given::GivenMeasurements;
use super::parse::Refusal;
use super::peers::{Lease, Newcomer, Peers, Presence};
use super::reorder::{ArrivalTimes, REORDER_WINDOW, RemoteClock, ReorderBuffer};
use crate::events::stall::Process;
use crate::events::{EngineEvent, RequestKey};
use crate::health::{Hang, HangDetector, Health, MAX_CHECK_GAP, Position};
use crate::lifecycle::{Event, EventKind};
use crate::measure::{LockstepGroup, RankDetails, Span};
use crate::monitor::handle::Monitor;
use crate::monitor::writer::MonitorWriter;
use crate::remote::protocol::{Clock, Hello, Message, ProcessMessage, Role, Spans};
use crate::requests::metrics::Load;
use crate::requests::timeline::Outcome;

const MAX_OPEN_REQUESTS: usize = 65_536;
/// A request that nothing has mentioned for this long has lost its end.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);
/// An engine that is told to stop refuses new requests within this long.
const STOP_TAKES_EFFECT: Duration = Duration::from_secs(1);
/// A request's end waits at most this long for the step loop to report its last tokens, and an error this long for
/// the death that may be behind it.
const MAX_END_DELAY: Duration = Duration::from_secs(5);
const MAX_ERROR_DELAY: Duration = Duration::from_secs(2);

/// The end of a request, which a frontend may have reported before the engine's other processes have told their part.
struct EarlyEnd {
    event: EngineEvent,
    at: Instant,
    received: Instant,
    is_error: bool,
}

pub(super) struct WatchedEngine {
    pub monitor: Monitor,
    writer: MonitorWriter,
    peers: Peers,
    hang_detector: HangDetector,
    /// Steps and events about requests, which may come from several processes.
    request_events: ReorderBuffer<EngineEvent>,
    latest_tokens: Option<Instant>,
    latest_step: Option<Instant>,
    /// If the step loop reports tokens, the time up to which it has reported them.
    loop_tokens_until: Option<Instant>,
    early_ends: Vec<EarlyEnd>,
    arrival_times: ArrivalTimes,
    given: GivenMeasurements,
    /// The replicas that it may run in lockstep with, and its own number among them.
    lockstep: Option<(Arc<LockstepGroup>, u32)>,
    last_tick: Instant,
    logged_health: Health,
}

impl WatchedEngine {
    pub fn new(monitor: Monitor, step_timeout: Duration, lockstep: Option<(Arc<LockstepGroup>, u32)>) -> Self {
        let now = Instant::now();
        let writer = monitor.writer();
        writer.mark_remote();
        Self {
            monitor,
            writer,
            peers: Peers::new(step_timeout),
            hang_detector: HangDetector::new(step_timeout, now),
            request_events: ReorderBuffer::default(),
            latest_tokens: None,
            latest_step: None,
            loop_tokens_until: None,
            early_ends: Vec::new(),
            arrival_times: ArrivalTimes::default(),
            given: GivenMeasurements::new(),
            lockstep,
            last_tick: now,
            logged_health: Health::default(),
        }
    }

    /// Counts as a restart of `predecessor`, which had another id.
    pub fn succeed(&self, predecessor: &Self) {
        self.writer.count_engine_restarts(predecessor.writer.engine_restarts() + 1);
        let (name, earlier_name) = (self.monitor.name(), predecessor.monitor.name());
        let who = if name == earlier_name {
            "the engine".to_owned()
        } else {
            format!("{earlier_name}, or another engine in its place,")
        };
        self.note_restart(&who, &predecessor.monitor.health());
    }

    pub fn admit(&mut self, hello: &Hello, now: Instant) -> Result<Lease, Refusal> {
        let had_engine = !self.peers.members.is_empty();
        let known_ranks = self.peers.ranks;
        let loop_heard = self.peers.members.get(&Process::Scheduler).map_or(now, |peer| peer.heard);
        let (lease, newcomer) = self.peers.admit(hello, now)?;

        let is_new = newcomer == Newcomer::NewEngine;
        if is_new || (newcomer == Newcomer::Successor && lease.process == Process::Scheduler) {
            self.fail_requests(loop_heard, now);
            self.latest_step = None;
            self.writer.count_engine_restarts(had_engine.into());
        }
        if had_engine && newcomer != Newcomer::Member {
            let who = if is_new { "the engine".to_owned() } else { lease.process.to_string() };
            self.note_restart(&who, &self.monitor.health());
            self.lockstep.iter().for_each(|(group, _)| group.clear());
        }
        if let Some(ranks) = self.peers.ranks.filter(|_| is_new || known_ranks.is_none()) {
            self.writer.replace_ranks(ranks);
        }
        self.describe(hello, lease.process);
        self.judge_health(now);
        Ok(lease)
    }

    /// `bytes` is the length of the message's line.
    pub fn take(
        &mut self,
        lease: &Lease,
        clock: &RemoteClock,
        message: Message,
        bytes: usize,
        now: Instant,
    ) -> Result<(), Refusal> {
        let peer = self.peers.peer(lease).ok_or_else(|| Refusal::new("the watcher had given up on this process"))?;
        peer.heard = now;
        let place = |reading| clock.place(reading, now);
        match message {
            Message::OfProcess(ProcessMessage::Alive { now: reading, dropped, position, blocked_ns }) => {
                peer.blocked = Duration::from_nanos(blocked_ns);
                self.writer.count_dropped_reports(dropped.into());
                let has_moved = std::mem::replace(&mut peer.position, position) != position;
                if lease.process == Process::Scheduler && self.loop_tokens_until.is_some() {
                    self.loop_tokens_until = Some(place(reading));
                }
                if has_moved && lease.process == Process::Scheduler {
                    let running = position.filter(|position| !position.done);
                    let started = running.map(|Position { started, .. }| started.map_or(now, place));
                    self.monitor.steps().set_running(started);
                }
            }
            Message::OfProcess(ProcessMessage::Bye {}) => {}
            Message::OfProcess(ProcessMessage::Stopping {}) => self.expect_stop(now),
            Message::OfProcess(ProcessMessage::Spans(spans)) => self.take_spans(lease.process, spans),
            Message::Event(mut event) => {
                let arrived = if let EngineEvent::Arrived(arrival) = &event { Some(arrival.at) } else { None };
                event.map_times(place);
                if let (EngineEvent::Arrived(arrival), Some(reading)) = (&mut event, arrived) {
                    arrival.at = self.arrival_times.first_placed(lease.process, reading, arrival.at);
                }
                self.take_event(lease.process, event, bytes, now);
            }
        }
        Ok(())
    }

    pub fn release(&mut self, lease: &Lease, presence: Presence, now: Instant) {
        let presence = if self.peers.stopping_since.is_some() { Presence::Left } else { presence };
        let Some(peer) = self.peers.peer(lease) else { return };
        peer.presence = presence;
        peer.heard = now;
        if lease.process == Process::Scheduler {
            self.monitor.steps().set_running(None);
        }
        self.judge_health(now);
    }

    /// Passes on the events that nothing earlier can still come before.
    pub fn catch_up(&mut self, now: Instant) {
        while let Some(event) = self.request_events.take_due(now) {
            self.writer.send(event);
        }
    }

    /// Whatever happened before this time has been passed on. Later events are held, or may be on their way.
    fn known_until(&self, now: Instant) -> Instant {
        let held = self.request_events.earliest().into_iter().chain(self.early_ends.iter().map(|end| end.at));
        held.fold(now.checked_sub(REORDER_WINDOW).unwrap_or(now), Instant::min)
    }

    /// Passes on every event that is held.
    fn flush(&mut self, now: Instant) {
        self.release_ends(|_| true);
        self.catch_up(now + REORDER_WINDOW);
    }

    fn release_due_ends(&mut self, now: Instant) {
        let until = self.loop_tokens_until.filter(|_| self.loop_gone_since().is_none());
        let is_ready = self.monitor.health().is_ready();
        self.release_ends(|end| {
            let awaits_tokens = until.is_some_and(|until| until < end.at) && now - end.received < MAX_END_DELAY;
            let awaits_death = end.is_error && is_ready && now - end.received < MAX_ERROR_DELAY;
            !awaits_tokens && !awaits_death
        });
    }

    fn release_ends(&mut self, is_due: impl Fn(&EarlyEnd) -> bool) {
        let due: Vec<EarlyEnd> = self.early_ends.extract_if(.., |end| is_due(end)).collect();
        for EarlyEnd { event, at, received, .. } in due {
            self.request_events.add(event, self.after_tokens(at), received, 0);
        }
    }

    /// The sender's clock may have been corrected since the last token, which must still come before an end.
    fn after_tokens(&self, at: Instant) -> Instant {
        self.latest_tokens.map_or(at, |tokens| tokens.max(at))
    }

    pub fn is_caught_up(&self) -> bool {
        self.request_events.is_empty() && self.early_ends.is_empty()
    }

    pub fn expect_stop(&mut self, now: Instant) {
        self.peers.stopping_since = Some(now);
    }

    pub fn is_connected(&self) -> bool {
        self.peers.members.values().any(|peer| peer.presence == Presence::Connected)
    }

    /// Passes on all that is held. The requests of a loop that has gone will have no other end.
    pub fn drain(&mut self, now: Instant) {
        self.flush(now);
        if let Some(since) = self.loop_gone_since() {
            self.fail_requests(since, now);
        }
    }

    /// When its last process went or fell silent, if none is left.
    pub fn gone_since(&self, now: Instant) -> Option<Instant> {
        let last_heard = self.peers.members.values().map(|peer| peer.heard).max();
        last_heard.filter(|_| self.peers.is_vacant(now))
    }

    /// Ends all that is open. A silent process that speaks again is refused, and connects afresh.
    pub fn retire(&mut self, now: Instant) {
        self.fail_requests(self.gone_since(now).unwrap_or(now), now);
        self.peers.members.clear();
        self.monitor.end_intervals();
        self.writer.retire();
    }

    /// Only a restart after a fault counts against the ranks.
    fn note_restart(&self, who: &str, before: &Health) {
        if *before == Health::Stopped {
            self.writer.note(Event::new(EventKind::Start, format!("{who} was started again after a stop")));
        } else {
            self.writer.note_restart(format!("{who} was started again"));
        }
    }

    fn loop_gone_since(&self) -> Option<Instant> {
        let step_loop = self.peers.members.get(&Process::Scheduler)?;
        (step_loop.presence != Presence::Connected).then_some(step_loop.heard)
    }

    /// Does what falls due with time. It gives the engine's health if that has changed since the last call.
    pub fn tick(&mut self, now: Instant) -> Option<Health> {
        let gap = now - std::mem::replace(&mut self.last_tick, now);
        if gap > MAX_CHECK_GAP {
            // The watcher itself was paused, so the engine's silence says nothing.
            self.peers.members.values_mut().for_each(|peer| peer.heard = (peer.heard + gap).min(now));
        }
        self.release_due_ends(now);
        self.catch_up(now);
        self.writer.note_known_until(self.known_until(now));
        let forgotten = self.writer.requests().forget_stale(REQUEST_TIMEOUT, now);
        self.writer.count_dropped_reports(forgotten as u64);
        // A loop whose connection broke may yet come back with its requests.
        if let Some(since) = self.loop_gone_since().filter(|&since| now - since >= self.peers.timeout) {
            self.fail_requests(since, now);
            self.writer.set_load(Load::default());
        }
        self.judge_health(now);
        let health = self.monitor.health();
        (std::mem::replace(&mut self.logged_health, health.clone()) != health).then_some(health)
    }

    fn judge_health(&mut self, now: Instant) {
        let hang = self.hang_detector.check(self.peers.positions(), now);
        let frozen = self.peers.has_frozen_frontend(now).then_some(Health::Frozen);
        let health = self.peers.incomplete(now).or(hang.map(Health::Hung)).or(frozen).unwrap_or(Health::Ready);
        self.writer.set_health(health);
    }

    fn fail_requests(&mut self, since: Instant, now: Instant) {
        self.flush(now);
        if self.monitor.health() == Health::Stopped {
            return self.writer.requests().stop_all(since);
        }
        let gone = || Hang { rank: None, reason: "the step loop has gone".to_owned() };
        let failure = self.monitor.health().failure().unwrap_or_else(gone);
        self.writer.requests().fail_all(&failure, since, now);
    }

    fn describe(&self, hello: &Hello, process: Process) {
        if let Some(model) = &hello.model {
            self.writer.describe_model(model);
        }
        if hello.role == Role::Loop {
            let software: Vec<&str> =
                [&hello.software, &hello.software_version].into_iter().flatten().map(String::as_str).collect();
            self.writer.describe_engine(&software.join(" "), hello.settings.clone());
        }
        if let Process::Rank(rank) = process {
            let clock = if hello.clock == Some(Clock::Device) { "device clock" } else { "host clock" };
            let device = hello.device.as_ref().map_or_else(|| clock.into(), |device| format!("{device} ({clock})"));
            self.writer.describe_rank(rank, &device, None);
        }
    }

    fn take_event(&mut self, sender: Process, mut event: EngineEvent, bytes: usize, now: Instant) {
        self.given.add_event(&event);
        self.publish_absent();
        let happened = match &mut event {
            EngineEvent::Load { .. } => return self.writer.send(event),
            EngineEvent::Stall(stall) => {
                stall.process = sender;
                return self.writer.send(event);
            }
            EngineEvent::Stack(stack) => {
                stack.process = sender;
                return self.writer.send(event);
            }
            // A step is held too, so that the stalls of every process in it come first.
            EngineEvent::Step(step) => {
                let report = step.report;
                // At the end of its prep, so that it follows the admissions that made it.
                let at = report.started + Duration::from_nanos(if report.prep_hidden { 0 } else { report.prep_ns });
                // A correction of the loop's clock must not swap two steps, which would look like a new run.
                *self.latest_step.insert(self.latest_step.map_or(at, |latest| latest.max(at)))
            }
            EngineEvent::Batch(batch) => batch.started,
            EngineEvent::Arrived(arrival) => {
                // An engine that still takes new requests has ignored the order to stop.
                self.peers.stopping_since.take_if(|since| arrival.at - *since >= STOP_TAKES_EFFECT);
                if let Process::Frontend(frontend) = sender {
                    Arc::make_mut(&mut arrival.info).frontend = frontend;
                }
                // Nothing comes before an arrival, so it is not held.
                if self.make_room_for(&arrival.request, now) {
                    self.writer.send(event);
                }
                return;
            }
            EngineEvent::Tokens { at, .. } => {
                self.latest_tokens = self.latest_tokens.max(Some(*at));
                if sender == Process::Scheduler {
                    self.loop_tokens_until.get_or_insert(*at);
                }
                *at
            }
            &mut EngineEvent::Ended { at, outcome, .. } => {
                let is_error = outcome == Outcome::Error;
                let may_be_early = sender.is_frontend() && (is_error || self.loop_tokens_until.is_some());
                if may_be_early && self.early_ends.len() < MAX_OPEN_REQUESTS {
                    return self.early_ends.push(EarlyEnd { event, at, received: now, is_error });
                }
                self.after_tokens(at)
            }
            EngineEvent::Admitted { at, .. } | EngineEvent::Blocked { at, .. } | EngineEvent::Preempted { at, .. } => {
                *at
            }
        };
        self.request_events.add(event, happened, now, bytes);
        self.catch_up(now);
    }

    /// Returns false, and counts the loss, if too many requests are open.
    fn make_room_for(&mut self, key: &RequestKey, now: Instant) -> bool {
        let is_reused = self.writer.requests().is_open(key);
        if is_reused {
            // The end of the key's previous request may still be held.
            self.flush(now);
        }
        let has_room = is_reused || self.writer.requests().open_requests() < MAX_OPEN_REQUESTS;
        self.writer.count_dropped_reports(u64::from(!has_room));
        has_room
    }

    fn take_spans(&mut self, sender: Process, Spans { step, spans, sampled, graph, lockstep }: Spans) {
        let round = self.lockstep.as_ref().zip(lockstep).map(|((group, replica), report)| group.add(*replica, report));
        let Some((rank, step)) = sender.rank().zip(step) else { return };
        let details = RankDetails { sampling: sampled, graph, round };
        self.given.add_spans(&spans, &details, self.peers.ranks == Some(1) && lockstep.is_none());
        self.publish_absent();
        let spans = spans.into_iter().map(|(activity, ns)| Span { activity, ns });
        self.monitor.rank(rank).record_with(step, spans, details);
    }

    fn publish_absent(&mut self) {
        if let Some(absent) = self.given.take_change() {
            self.writer.set_absent(absent);
        }
    }
}
