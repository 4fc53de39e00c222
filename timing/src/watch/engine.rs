//! All that is known of the one engine that is being watched.

use std::time::{Duration, Instant};

use crate::remote::protocol::{Clock, Hello, Position, Report, Step};

use super::clock::RemoteClock;
use super::health::EngineState;
use super::parse::Refusal;
use super::peers::{CONTESTED, Lease, Newcomer, Peers, Presence, Process};
use super::requests::{RequestEvent, Requests};
use crate::{Activity, Phase, Span, StepReport};
use crate::{Event, EventKind, Figure, Load, Monitor};

pub(super) struct WatchedEngine {
    monitor: Monitor,
    peers: Peers,
    requests: Requests,
    absent: Vec<Figure>,
    /// When the engine's first process came.
    since: Instant,
    state: EngineState,
}

impl WatchedEngine {
    pub fn new(monitor: Monitor, step_timeout: Duration) -> Self {
        let peers = Peers::new(step_timeout);
        let since = Instant::now();
        monitor.set_absent(&Figure::ALL);
        monitor.set_engine_up(false);
        let requests = Requests::new(monitor.clone());
        Self { state: EngineState::of(&peers, since), monitor, peers, requests, absent: Figure::ALL.into(), since }
    }

    pub fn admit(&mut self, hello: &Hello, now: Instant) -> Result<Lease, Refusal> {
        let had_engine = !self.peers.members.is_empty();
        let known_ranks = self.peers.ranks;
        let loop_heard = self.peers.members.get(&Process::Loop).map_or(now, |peer| peer.heard);
        let has_stepped = || {
            let latest = self.monitor.recent_steps(1).pop();
            latest.is_some_and(|step| step.started + Duration::from_nanos(step.wall_ns) >= self.since)
        };
        let (lease, newcomer) = self.peers.admit(hello, now, has_stepped)?;

        let is_new = newcomer == Newcomer::NewEngine;
        if is_new || (newcomer == Newcomer::Successor && lease.process == Process::Loop) {
            self.requests.fail_all(loop_heard, now);
        }
        if had_engine && newcomer != Newcomer::Member {
            let who = if is_new { "the engine".to_owned() } else { lease.process.to_string() };
            self.monitor.count_restart();
            self.monitor.note_event(Event::new(EventKind::Restart, format!("{who} was started again")));
        }
        if is_new {
            self.since = now;
        }
        if let Some(ranks) = self.peers.ranks.filter(|_| is_new || known_ranks.is_none()) {
            self.monitor.replace_ranks(ranks);
        }
        self.describe(hello, &lease.process);
        Ok(lease)
    }

    /// `bytes` is the length of the report's line.
    pub fn take(
        &mut self,
        lease: &Lease,
        clock: &RemoteClock,
        report: Report,
        bytes: usize,
        now: Instant,
    ) -> Result<(), Refusal> {
        let replaced =
            if self.peers.is_contested(now) { CONTESTED } else { "another process has taken this one's place" };
        self.peers.peer(lease).ok_or_else(|| Refusal::new(replaced))?.heard = now;
        let place = |reading| clock.place(reading, now);
        let mut hold = |event, at| self.requests.hold(event, place(at), now, bytes);
        match report {
            Report::Alive { dropped, position, .. } => {
                self.monitor.count_dropped_reports(dropped.unwrap_or(0).into());
                self.note_position(lease, position, clock, now);
            }
            Report::Bye {} => {}
            Report::Spans { step, spans } => self.take_spans(&lease.process, step, &spans),
            Report::Step(step) => {
                let started = place(step.started);
                self.take_step(&step, started);
                // By the end of its prep, so that it follows the admissions that made it.
                let planned =
                    started + Duration::from_nanos(if step.prep_hidden == Some(true) { 0 } else { step.prep_ns });
                self.requests.hold(RequestEvent::Step { step, started }, planned, now, bytes);
            }
            Report::Load { running, waiting, kv_usage } => self.take_load(running, waiting, kv_usage),
            Report::Arrived(arrival) => {
                let at = place(arrival.at);
                let submitted = arrival.submitted.map_or(at, place);
                self.note_given([Figure::Requests]);
                self.requests.arrive(*arrival, at, submitted, now);
            }
            Report::Admitted { request, at, prompt_tokens, cached_tokens } => {
                hold(RequestEvent::Admitted { request, prompt_tokens, cached_tokens: cached_tokens.unwrap_or(0) }, at);
            }
            Report::Tokens { at, requests } => hold(RequestEvent::Tokens(requests), at),
            Report::Preempted { request, at } => hold(RequestEvent::Preempted(request), at),
            Report::Ended { request, at, outcome } => hold(RequestEvent::Ended(request, outcome), at),
        }
        Ok(())
    }

    pub fn release(&mut self, lease: &Lease, presence: Presence, now: Instant) {
        let Some(peer) = self.peers.peer(lease) else { return };
        peer.presence = presence;
        peer.heard = now;
        if lease.process == Process::Loop {
            self.monitor.steps().set_running(None);
        }
    }

    pub fn catch_up(&mut self, now: Instant) {
        self.requests.catch_up(now);
    }

    pub fn is_caught_up(&self) -> bool {
        self.requests.is_caught_up()
    }

    pub fn state(&self, now: Instant) -> EngineState {
        EngineState::of(&self.peers, now)
    }

    /// Does what falls due with time. Gives the engine's state if it has changed.
    pub fn tick(&mut self, now: Instant) -> Option<EngineState> {
        self.requests.catch_up(now);
        self.requests.forget_stale(now);
        // A loop whose connection broke may yet come back with its requests.
        let gone = self.peers.members.get(&Process::Loop).filter(|peer| peer.presence != Presence::Connected);
        if let Some(since) = gone.map(|peer| peer.heard).filter(|&since| now - since >= self.peers.timeout) {
            self.requests.fail_all(since, now);
            self.monitor.set_load(Load::default());
        }

        let state = self.state(now);
        if state == self.state {
            return None;
        }
        self.monitor.set_engine_up(state == EngineState::Ready);
        state.event().into_iter().for_each(|event| self.monitor.note_event(event));
        self.state = state.clone();
        Some(state)
    }

    fn describe(&self, hello: &Hello, process: &Process) {
        if let Some(model) = &hello.model {
            self.monitor.describe_model(model);
        }
        if let Process::Rank(rank) = *process {
            let clock = if hello.clock == Some(Clock::Device) { "device clock" } else { "host clock" };
            let device = hello.device.as_ref().map_or_else(|| clock.into(), |device| format!("{device} ({clock})"));
            self.monitor.describe_rank(rank, &device, None);
        }
    }

    fn note_position(&mut self, lease: &Lease, position: Option<Position>, clock: &RemoteClock, now: Instant) {
        let Some(peer) = self.peers.peer(lease).filter(|peer| peer.position != position) else { return };
        peer.position = position;
        peer.moved = now;
        if lease.process == Process::Loop {
            let running = position.filter(|position| position.done != Some(true));
            let started = running.map(|position| position.started.map_or(now, |reading| clock.place(reading, now)));
            self.monitor.steps().set_running(started);
        }
    }

    fn take_spans(&mut self, process: &Process, step: u64, spans: &[(Activity, u64)]) {
        let Process::Rank(rank) = *process else { return };
        self.monitor.rank(rank).record_spans(step, spans.iter().map(|&(activity, ns)| Span { activity, ns }));
        let shown = spans.iter().map(|(activity, _)| match activity {
            Activity::Phase(Phase::Nccl) => Figure::Collectives,
            Activity::Phase(_) => Figure::Phases,
            Activity::Gather | Activity::Logits => Figure::Logits,
            Activity::Sample => Figure::Sample,
            _ => Figure::Ranks,
        });
        // A lone rank has no collectives, so its zeros are true.
        let alone = (self.peers.ranks == Some(1)).then_some(Figure::Collectives);
        self.note_given(shown.chain(alone).chain([Figure::Ranks]));
    }

    fn take_step(&mut self, step: &Step, started: Instant) {
        let mut report = StepReport::new(step.step, step.kind, step.rows as usize, step.tokens as usize);
        report.started = started;
        report.wall_ns = step.wall_ns;
        report.prep_ns = step.prep_ns;
        report.prep_hidden = step.prep_hidden.unwrap_or(false);
        report.round_trip_ns = step.round_trip_ns;
        report.host_logits_ns = step.logits_ns.unwrap_or(0);
        report.host_sample_ns = step.sample_ns.unwrap_or(0);
        report.decode_rows = step.decode_rows.map(|rows| rows as usize);
        report.decode_context = step.decode_context.unwrap_or(0);
        report.prompt_context = step.prompt_context.unwrap_or(0);
        self.monitor.steps().record(report);
        self.note_given(step.logits_ns.map(|_| Figure::Logits));
        self.note_given(step.sample_ns.map(|_| Figure::Sample));
    }

    fn take_load(&mut self, running: u32, waiting: u32, kv_usage: Option<f64>) {
        let mut load = Load::default();
        load.running = running as usize;
        load.waiting = waiting as usize;
        load.kv_usage = kv_usage.unwrap_or(0.0);
        self.monitor.set_load(load);
        self.note_given([Figure::Load].into_iter().chain(kv_usage.map(|_| Figure::KvUsage)));
    }

    fn note_given(&mut self, figures: impl IntoIterator<Item = Figure>) {
        for figure in figures {
            if self.absent.contains(&figure) {
                self.absent.retain(|&absent| absent != figure);
                self.monitor.set_absent(&self.absent);
            }
        }
    }
}
