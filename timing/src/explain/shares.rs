//! Shares one interval of a request's timeline out among the causes.
//!
//! The interval is cut where its intake ended and where it first ran, and each segment is divided by its parts and by what
//! the steps and the processes did meanwhile.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::events::stall::{ANY_FRONTEND, Process, Stall};
use crate::explain::attribution_history::{AttributionHistory, StepTotals};
use crate::explain::backlog::Delays;
use crate::explain::culprit::{Culprit, Losses};
use crate::explain::stalls::{CATCH_UP, stalled_times};
use crate::requests::cause::Cause;
use crate::requests::part::Part;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, RequestTimeline};
use crate::sync::lock;
use crate::units::Nanos;

/// The parts in which a request runs in steps.
pub(super) const RUNNING: [Part; 3] = [Part::Prefill, Part::Decode, Part::BesidePrefill];
/// The parts in which it waits for steps to make room, and the cause that each stands for.
const WAITS: [(Part, Cause); 4] = [
    (Part::QueuedBatch, Cause::BatchFull),
    (Part::QueuedMemory, Cause::KvFull),
    (Part::Preempted, Cause::KvFull),
    (Part::QueuedPrompts, Cause::OtherPrompts),
];
/// The parts that are a cause whatever the steps do.
const BLOCKED: [(Part, Cause); 3] =
    [(Part::Restart, Cause::Restart), (Part::Grammar, Cause::Grammar), (Part::KvTransfer, Cause::KvTransfer)];

/// One choice of a request, with what it takes to explain it.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub timeline: &'a RequestTimeline,
    /// The prompt tokens that were computed for all the choices of its request.
    pub own_prompt_tokens: usize,
    pub history: &'a Mutex<AttributionHistory>,
}

impl Subject<'_> {
    /// Whether `process` is the frontend that served it, as far as is known.
    pub fn is_own_frontend(&self, process: Process) -> bool {
        let own = self.timeline.info.frontend;
        process == Process::Frontend(own) || (process.is_frontend() && own == ANY_FRONTEND)
    }

    /// Whether the engine's own process took it from the client.
    pub fn has_no_separate_frontend(&self) -> bool {
        self.timeline.info.frontend == ANY_FRONTEND
    }
}

#[derive(Debug, Default)]
pub(super) struct Shares {
    by_cause: [Nanos; Cause::ALL.len()],
    /// What each culprit cost this request. `by_cause` includes it.
    pub losses: Losses,
    /// The steps during the interval.
    pub steps: StepTotals,
    pub backlog: Option<BacklogShare>,
}

/// What earlier delays added to a request's wait for room.
#[derive(Debug)]
pub(super) struct BacklogShare {
    /// When they began.
    pub since: Instant,
    /// The faults and the unknown time were taken from the wait, and the slowdowns stay with it.
    pub delays: Delays,
}

/// A segment's time that no step accounts for.
struct OutsideSteps {
    /// In steps that were never reported, or have not ended.
    running: Nanos,
    queued: Nanos,
    /// In intake and delivery.
    frontend: Nanos,
    /// The share of [`WAITS`] that lies outside steps.
    wait_share: f64,
}

impl Shares {
    pub fn new(subject: Subject, indicator: Indicator, interval: &Interval) -> Self {
        let mut shares = Self::default();
        for segment in subject.timeline.segments(interval) {
            let history = lock(subject.history);
            let steps = history.between(segment.start, segment.end);
            let stalls = history.stalls_between(segment.start, segment.end);
            let is_wait = WAITS.iter().any(|&(part, _)| segment.parts[part] > 0);
            let is_before_admission = RUNNING.iter().all(|&part| segment.parts[part] == 0);
            let backlog = history.backlog.behind(segment.start, segment.end).filter(|_| is_wait && is_before_admission);
            drop(history);
            shares.add_segment(&Segment { subject, indicator, interval: segment, steps: &steps, stalls });
            if let Some((delays, since)) = backlog {
                shares.reassign_wait(segment.ns().into(), delays, since);
            }
            shares.steps.add(&steps, 1.0);
        }
        shares
    }

    pub fn of(&self, cause: Cause) -> Nanos {
        self.by_cause[cause as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (Cause, Nanos)> {
        Cause::ALL.into_iter().zip(self.by_cause)
    }

    fn add(&mut self, cause: Cause, time: Nanos) {
        self.by_cause[cause as usize] += time.max(Nanos::ZERO);
    }

    fn add_loss(&mut self, culprit: Culprit, time: Nanos) {
        self.losses.add(culprit, time);
        self.add(culprit.cause(), time);
    }

    /// `delays` are those behind the request's `wait`, which is the first that has been added. The ones that happened
    /// during it have been charged already, so only as much moves as the wait's own causes still have too much.
    fn reassign_wait(&mut self, wait: Nanos, delays: Delays, since: Instant) {
        let symptoms = [Cause::BatchFull, Cause::KvFull, Cause::OtherPrompts];
        let of_symptoms: Nanos = symptoms.iter().map(|&cause| self.of(cause)).sum();
        let of_faults = delays.faults.total() + delays.unknown;
        let reassigned = (of_symptoms - (wait - of_faults)).max(Nanos::ZERO).min(of_faults);
        for cause in symptoms {
            self.by_cause[cause as usize] = self.of(cause) * (1.0 - reassigned.share_of(of_symptoms));
        }
        let mut moved = Delays::default();
        moved.add(&delays, reassigned.share_of(of_faults));
        moved.faults.iter().for_each(|(culprit, time)| self.add_loss(culprit, time));
        self.add(Cause::Unknown, moved.unknown);
        self.backlog = Some(BacklogShare { since, delays: Delays { slowdowns: delays.slowdowns, ..moved } });
    }

    /// A part that depends on steps gives up the share of its time that those steps lost. A wait whose reason the engine
    /// gave is measured, so it gives up only losses that were measured too, and time in which the engine stood still.
    fn add_segment(&mut self, segment: &Segment) {
        let StepTotals { wall, unexplained, frozen, prefill, ref losses, .. } = *segment.steps;
        let running = segment.sum(RUNNING);
        let waiting = segment.sum(WAITS.map(|(part, _)| part));
        let coverage = wall.share_of(running + waiting).min(1.0);
        let queued_in_steps = (wall - running - waiting).max(Nanos::ZERO).min(segment.part(Part::Queued));

        let measured = losses.of(Culprit::is_measured);
        let exposed_to_inferred = running + waiting * frozen.share_of(losses.total() - measured + unexplained).min(1.0);
        let mut charged = Losses::default();
        for (culprit, lost) in losses.iter() {
            let exposed = if culprit.is_measured() { running + waiting } else { exposed_to_inferred };
            charged.add(culprit, (exposed * coverage + queued_in_steps) * lost.share_of(wall));
        }
        let mut outside = OutsideSteps {
            running: running * (1.0 - coverage),
            queued: segment.part(Part::Queued) - queued_in_steps,
            frontend: segment.sum([Part::Intake, Part::Delivery]),
            wait_share: 1.0 - coverage,
        };
        segment.charge_engine_stalls(&mut charged, &mut outside, waiting);
        charged.iter().for_each(|(culprit, time)| self.add_loss(culprit, time));

        // A full batch keeps the engine stepping, so a wait while it ran no step has another reason.
        let idle_share = if wall > Nanos::ZERO { outside.wait_share } else { 0.0 };
        let wait_share = coverage * (1.0 - (measured + frozen).share_of(wall)) + outside.wait_share - idle_share;
        WAITS.into_iter().for_each(|(part, cause)| self.add(cause, segment.part(part) * wait_share));
        BLOCKED.into_iter().for_each(|(part, cause)| self.add(cause, segment.part(part)));

        let normal_share = (1.0 - (losses.total() + unexplained).share_of(wall)).max(0.0);
        let behind_prefill = queued_in_steps * prefill.share_of(wall);
        let queued = queued_in_steps * normal_share - behind_prefill + outside.queued;
        let undelivered_outside = outside.running.min(segment.undelivered() * (1.0 - coverage));
        let unaccounted = queued + undelivered_outside + waiting * idle_share;
        let undelivered = segment.undelivered() * coverage * normal_share;
        let engine_lost = losses.total().max(charged.total());
        let held_back = self.add_frontend(segment, outside.frontend, unaccounted + undelivered, engine_lost);
        let held_back_in_decode = (held_back - unaccounted).max(Nanos::ZERO);

        self.add(Cause::OtherPrompts, behind_prefill);
        self.add(Cause::Unknown, unaccounted - held_back);
        self.add(Cause::Unknown, outside.running - undelivered_outside);
        self.add(Cause::Unknown, (exposed_to_inferred * coverage + queued_in_steps) * unexplained.share_of(wall));
        self.add_running(segment, coverage * normal_share, held_back_in_decode);
    }

    /// Intake and delivery are the frontend's `own` time. Its stalls can also hold back `waiting` time, as far as the
    /// engine lost none, since a whole machine can stall. This gives how much of that they took.
    fn add_frontend(&mut self, segment: &Segment, own: Nanos, waiting: Nanos, engine_lost: Nanos) -> Nanos {
        let info = &segment.subject.timeline.info;
        let in_intake = |time: Duration| Nanos::from(time).min(segment.part(Part::Intake));
        let upload = in_intake(info.upload).min(own);
        let grammar_compile = in_intake(info.grammar_compile).min(own - upload);
        let own = own - upload - grammar_compile;
        self.add(Cause::Grammar, grammar_compile);

        let Interval { start, end, .. } = segment.interval;
        let is_intake = segment.part(Part::Intake) > Nanos::ZERO;
        // In the engine's own process, tokens are timed before they reach the threads that face clients.
        let can_hold_up = |process| is_intake || process != Process::Frontend(ANY_FRONTEND);
        let stalls = segment.stalls_of(|process| segment.subject.is_own_frontend(process) && can_hold_up(process));
        // A stall that was over earlier delayed no token, since the engine worked on and the frontend has caught up.
        let held_up_the_end = is_intake || stalls.iter().any(|stall| end < stall.ended() + CATCH_UP);
        let stalled = if held_up_the_end { stalled_times(&stalls, start, end) } else { Vec::new() };
        let all_stalled: Nanos = stalled.iter().map(|stalled| stalled.time).sum();
        let by_stalls = (all_stalled - engine_lost).min(own + upload + waiting).max(Nanos::ZERO);
        for stalled in stalled {
            self.add_loss(
                Culprit::Stalled(stalled.kind, stalled.process),
                by_stalls * stalled.time.share_of(all_stalled),
            );
        }
        // An engine may hand a token on only after its next step, so a late delivery by itself accuses nobody while steps run.
        let in_steps = (segment.steps.wall - segment.sum(RUNNING)).min(segment.part(Part::Delivery)).max(Nanos::ZERO);
        self.add(Cause::Frontend, own - by_stalls - in_steps);
        self.add(Cause::Unknown, in_steps.min(own - by_stalls));
        // The time that a body takes to arrive is its client's, or the network's.
        self.add(Cause::Unknown, upload.min(own + upload - by_stalls));
        (by_stalls - own - upload).max(Nanos::ZERO)
    }

    /// Divides the `normal_share` of the time in which the request ran:
    ///
    /// - `prefill` is the steps' prefill time, up to the time in `prefill` and `beside_prefill`. The request's own share
    ///   of it is its share of their prompt tokens, and of that, a cache miss takes the tokens that it lost.
    /// - `decode` is all that remains. Its heavy share is that of the steps: `heavy_decode / (normal wall − prefill)`.
    ///   Each draft that was accepted spared the request a light step, and that much is not heavy, except within one gap.
    fn add_running(&mut self, segment: &Segment, normal_share: f64, held_back: Nanos) {
        let StepTotals { wall, prefill, heavy_decode, unexplained, prompt_tokens, ref losses, .. } = *segment.steps;
        let own_tokens =
            if segment.part(Part::Prefill) > Nanos::ZERO { segment.subject.own_prompt_tokens as f64 } else { 0.0 };
        let all_prefill = (segment.sum([Part::Prefill, Part::BesidePrefill]) * normal_share).min(prefill);
        let own_prefill = (prefill * (own_tokens / prompt_tokens.max(1.0))).min(all_prefill);
        let lost_tokens = segment.subject.timeline.cache_miss.map_or(0.0, |miss| miss.lost_tokens as f64);
        let missed = own_prefill * (lost_tokens / own_tokens.max(1.0)).min(1.0);
        self.add(Cause::CacheMiss, missed);
        self.add(Cause::LongPrompt, own_prefill - missed);
        self.add(Cause::OtherPrompts, all_prefill - own_prefill);

        let decode = segment.sum(RUNNING) * normal_share - all_prefill - held_back;
        let heavy_share = heavy_decode.share_of(wall - losses.total() - unexplained - prefill).min(1.0);
        let timeline = segment.subject.timeline;
        let spared_steps = if segment.indicator == Indicator::Itl { 0.0 } else { timeline.accepted_tokens as f64 };
        let light_share = ((1.0 - heavy_share) * (1.0 + spared_steps / timeline.token_steps())).min(1.0);
        self.add(Cause::HeavySteps, decode * (1.0 - light_share));
        self.add(Cause::LongAnswer, decode * light_share);
    }
}

struct Segment<'a> {
    subject: Subject<'a>,
    indicator: Indicator,
    interval: Interval,
    steps: &'a StepTotals,
    /// Those of every process but the ranks, which can hold up nothing but steps.
    stalls: Vec<Stall>,
}

impl Segment<'_> {
    fn part(&self, part: Part) -> Nanos {
        self.interval.parts[part].into()
    }

    fn sum(&self, parts: impl IntoIterator<Item = Part>) -> Nanos {
        parts.into_iter().map(|part| self.part(part)).sum()
    }

    fn stalls_of(&self, wanted: impl Fn(Process) -> bool) -> Vec<Stall> {
        self.stalls.iter().copied().filter(|stall| wanted(stall.process)).collect()
    }

    /// The time in decode steps in which a token may have been ready. Every decode step makes a token, so a first token
    /// needs none of them, and a gap needs one.
    fn undelivered(&self) -> Nanos {
        let share = match self.indicator {
            Indicator::Ttft => 1.0,
            Indicator::Itl if self.steps.decoding_steps > 2.0 => 1.0 - 1.0 / self.steps.decoding_steps,
            _ => 0.0,
        };
        self.sum([Part::Decode, Part::BesidePrefill]) * share
    }

    /// The scheduler can also stall while no step runs, or while this request is in none. A stall that a step hid, as one
    /// that runs on a GPU can, cost nothing.
    fn charge_engine_stalls(&self, charged: &mut Losses, outside: &mut OutsideSteps, waiting: Nanos) {
        if self.part(Part::Intake) > Nanos::ZERO && !self.subject.has_no_separate_frontend() {
            return;
        }
        let Interval { start, end, .. } = self.interval;
        let idle = (Nanos::from(end - start) - self.steps.wall).max(Nanos::ZERO);
        let pool = outside.running + outside.queued + outside.frontend + waiting * outside.wait_share;
        let mut left = pool;
        for stalled in stalled_times(&self.stalls_of(|process| !process.is_frontend()), start, end) {
            let is_of_kind = |culprit: Culprit| culprit.stall_kind() == Some(stalled.kind);
            let not_hidden = stalled.time.min(idle + self.steps.losses.of(is_of_kind));
            let time = (not_hidden - charged.of(is_of_kind)).min(left).max(Nanos::ZERO);
            charged.add(Culprit::Stalled(stalled.kind, stalled.process), time);
            left = left - time;
        }
        let kept = if left < pool { left.share_of(pool) } else { 1.0 };
        outside.running = outside.running * kept;
        outside.queued = outside.queued * kept;
        outside.frontend = outside.frontend * kept;
        outside.wait_share *= kept;
    }
}
