//! Follows an engine's requests through its events, and decides which part each is in.
//!
//! An engine says who is in a step either as it begins, with a [`Batch`], or once it has ended, in its
//! [`Step`]. A request that is not named waits, for the reason that the engine gives. If a step names nobody, its kind
//! and each request's tokens say who was in it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::events::{Arrival, Batch, RequestKey, Step};
use crate::health::Hang;
use crate::measure::StepKind;
use crate::requests::cause::CacheMiss;
use crate::requests::log::{RequestLog, RequestRegistry};
use crate::requests::part::Part;
use crate::requests::timeline::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Waiting,
    Admitted,
    /// It has had a token.
    Decoding,
}

/// A step that did not say who was in it.
#[derive(Clone, Copy, Debug)]
struct UnlistedStep {
    batch: u64,
    started: Instant,
    ended: Instant,
    /// The part that its decode rows were in, if it had any.
    decode_part: Option<Part>,
}

#[derive(Debug)]
struct OpenRequest {
    log: RequestLog,
    submitted: Instant,
    stage: Stage,
    part: Part,
    /// Set from a preemption or a rank's failure until the next token. It overrides what the steps say.
    interruption: Option<Part>,
    /// What it alone waits for. This too overrides what the steps say.
    blocked_on: Option<Part>,
    last_token: Option<Instant>,
    /// Set while it is in no step, and the token of its latest decode step has not been handed on.
    awaits_delivery: bool,
    /// The number of the latest batch that it had a place in.
    last_batch: Option<u64>,
    /// When the first step that it was in began.
    first_step_start: Option<Instant>,
    /// When the latest step that it was in ended, if that step was reported afterwards and no token has
    /// been handed on since.
    last_step_end: Option<Instant>,
    /// As its arrival gave them, for an engine that reports no admission.
    prompt_tokens: usize,
    /// Its prompt and its tokens so far.
    context: u64,
    last_mentioned: Instant,
}

impl OpenRequest {
    fn enter(&mut self, part: Part, at: Instant) {
        let part = self.interruption.or(self.blocked_on).unwrap_or(part);
        if part != self.part {
            self.part = part;
            self.log.enter(part, at);
        }
    }

    fn run_in(&mut self, batch: u64, part: Part, started: Instant, ended: Option<Instant>) {
        self.blocked_on = None;
        self.end_delivery(started);
        self.last_batch = Some(batch);
        self.first_step_start.get_or_insert(started);
        self.last_step_end = ended;
        self.last_mentioned = self.last_mentioned.max(started);
        self.enter(part, started);
    }

    /// If the next step starts only after the token was handed on, the time between is the engine's.
    fn end_delivery(&mut self, next_step: Instant) {
        if let Some(delivered) = self.last_token.filter(|&at| self.part == Part::Delivery && at < next_step) {
            self.part = Part::Queued;
            self.log.enter(Part::Queued, delivered);
        }
    }

    fn wait(&mut self, part: Part, since: Instant) {
        self.end_delivery(since);
        // A request whose last token has been made needs no more room, though it stays open until that is handed on.
        let is_decoding = matches!(self.part, Part::Decode | Part::BesidePrefill);
        self.awaits_delivery |= is_decoding && self.last_step_end.is_some();
        let part = if self.awaits_delivery && part != Part::Restart { Part::Queued } else { part };
        // A request that had begun stays interrupted while its tokens are computed again.
        if part == Part::Restart && self.last_batch.is_some() {
            self.interruption = Some(part);
        }
        self.enter(part, since);
    }

    fn admit(&mut self, at: Instant, prompt_tokens: usize, cached_tokens: usize) {
        if self.stage == Stage::Waiting {
            self.stage = Stage::Admitted;
            self.context = prompt_tokens.max(self.prompt_tokens) as u64;
            self.blocked_on = None;
            self.log.admitted(at, prompt_tokens, cached_tokens.min(prompt_tokens));
        }
    }

    /// The time from the step's end to `at` is `delivery`, unless another step starts at that same end.
    fn token(&mut self, at: Instant, step_ended: Option<Instant>) {
        self.admit(self.first_step_start.unwrap_or(at), self.prompt_tokens, 0);
        self.stage = Stage::Decoding;
        self.context = self.context.saturating_add(1);
        self.interruption = None;
        self.awaits_delivery = false;
        let previous_token = self.last_token.replace(at);
        match (step_ended.or(self.last_step_end.take()), previous_token) {
            // An engine that overlaps its steps may hand a token on when a later step has begun already.
            (Some(step_ended), _) if step_ended > at => self.last_step_end = Some(step_ended),
            (Some(step_ended), _) => self.enter(Part::Delivery, step_ended),
            // No report of its step has come, so nothing says that the token was ready any sooner.
            (None, Some(previous)) if self.part == Part::Delivery && previous < at => {
                self.enter(Part::Decode, previous)
            }
            (None, _) => {}
        }
        self.log.token(at);
        if self.last_batch.is_none() {
            self.enter(Part::Decode, at);
        }
    }

    /// A first token shows that the latest `prefill` step had this request, and that the `latest` step, if it is still
    /// running, does not prefill it any more.
    fn first_unlisted_token(
        &mut self,
        at: Instant,
        step_ended: Option<Instant>,
        prefill: Option<UnlistedStep>,
        latest: UnlistedStep,
    ) {
        if let Some(step) = prefill.filter(|step| self.last_batch.is_none() && step.started >= self.submitted) {
            self.run_in(step.batch, Part::Prefill, step.started, Some(step.ended));
        }
        self.token(at, step_ended);
        if latest.ended > at {
            self.run_in(latest.batch, latest.decode_part.unwrap_or(Part::Delivery), at, Some(latest.ended));
        }
    }
}

#[derive(Debug)]
pub(crate) struct RequestTracker {
    registry: Arc<RequestRegistry>,
    open: HashMap<RequestKey, OpenRequest>,
    /// How many batches there have been.
    batches: u64,
    /// Whether the engine sends [`Batch`] events. Its steps then say nothing of its requests.
    announces_batches: bool,
    /// Why the requests that are not in the latest batch wait.
    waiting: Part,
    /// When that batch ended, if it has.
    batch_end: Option<Instant>,
    /// The latest step, if it named no requests.
    unlisted: Option<UnlistedStep>,
    /// The latest such step that prefilled.
    unlisted_prefill: Option<UnlistedStep>,
}

impl RequestTracker {
    pub fn new(registry: Arc<RequestRegistry>) -> Self {
        Self {
            registry,
            open: HashMap::new(),
            batches: 0,
            announces_batches: false,
            waiting: Part::Queued,
            batch_end: None,
            unlisted: None,
            unlisted_prefill: None,
        }
    }

    pub fn open_requests(&self) -> usize {
        self.open.len()
    }

    pub fn is_open(&self, key: &RequestKey) -> bool {
        self.open.contains_key(key)
    }

    /// Returns false if the key was still in use. The request that had it has lost its end, and is forgotten.
    pub fn arrive(&mut self, arrival: Arrival) -> bool {
        let Arrival { request: key, at, submitted, info } = arrival;
        let mut request = OpenRequest {
            prompt_tokens: info.prompt_tokens.unwrap_or(0),
            log: RequestLog::new(Arc::clone(&self.registry), info, at),
            submitted,
            stage: Stage::Waiting,
            part: Part::Intake,
            interruption: None,
            blocked_on: None,
            last_token: None,
            awaits_delivery: false,
            last_batch: None,
            first_step_start: None,
            last_step_end: None,
            context: 0,
            last_mentioned: submitted,
        };
        request.log.enter(Part::Intake, at);
        request.enter(self.waiting_at(submitted), submitted);
        self.open.insert(key, request).is_none()
    }

    pub fn admit(
        &mut self,
        key: &RequestKey,
        at: Instant,
        prompt_tokens: u32,
        cached_tokens: u32,
        cache: Option<CacheMiss>,
    ) {
        let announces_batches = self.announces_batches;
        let Some(request) = self.find(key, at).filter(|request| request.stage == Stage::Waiting) else { return };
        request.admit(at, prompt_tokens as usize, cached_tokens as usize);
        cache.into_iter().for_each(|miss| request.log.missed_cache(miss));
        // Its first step will be heard of only when that has ended.
        if !announces_batches {
            request.enter(Part::Prefill, at);
        }
    }

    pub fn token(&mut self, key: &RequestKey, at: Instant, step_ended: Option<Instant>) {
        let (latest, prefill) = (self.unlisted, self.unlisted_prefill);
        let Some(request) = self.find(key, at) else { return };
        match latest.filter(|_| request.stage != Stage::Decoding) {
            Some(latest) => request.first_unlisted_token(at, step_ended, prefill, latest),
            None => request.token(at, step_ended),
        }
    }

    pub fn block(&mut self, key: &RequestKey, at: Instant, part: Option<Part>) {
        let waiting = self.waiting_at(at);
        if let Some(request) = self.find(key, at).filter(|request| request.blocked_on != part) {
            request.blocked_on = part;
            request.enter(waiting, at);
        }
    }

    pub fn preempt(&mut self, key: &RequestKey, at: Instant) {
        if let Some(request) = self.find(key, at) {
            request.interruption.get_or_insert(Part::Preempted);
        }
    }

    /// `failure` is the hang or the crash that ended it.
    pub fn end(&mut self, key: &RequestKey, outcome: Outcome, at: Instant, failure: Option<Hang>) {
        if let Some(mut request) = self.open.remove(key) {
            failure.into_iter().for_each(|failure| request.log.fail_with(failure));
            request.log.finish(outcome, at);
        }
    }

    pub fn start_batch(&mut self, batch: &Batch) {
        self.announces_batches = true;
        self.unlisted = None;
        let running = batch.running.iter().map(|(key, part)| (key, *part));
        self.apply_batch(running, batch.waiting, batch.started, None);
    }

    /// The contexts of the requests that `step` decoded, in all. It is for an engine that does not report them, whose steps
    /// with long contexts would otherwise pass for slow ones.
    pub fn decode_context(&self, step: &Step) -> u64 {
        let add = |sum: u64, request: &OpenRequest| sum.saturating_add(request.context);
        let sum = match &step.decode {
            _ if step.report.kind == StepKind::Prefill => 0,
            Some(keys) => keys.iter().filter_map(|key| self.open.get(key)).fold(0, add),
            None => self.open.values().filter(|request| request.stage == Stage::Decoding).fold(0, add),
        };
        sum.min(u32::MAX.into())
    }

    pub fn verified(&mut self, key: &RequestKey, drafted: u32, accepted: u32) {
        self.registry.metrics.draft_tokens.inc_by(drafted.into());
        self.registry.metrics.accepted_tokens.inc_by(accepted.into());
        self.open.get_mut(key).into_iter().for_each(|request| request.log.verified(drafted, accepted));
    }

    pub fn end_step(&mut self, step: &Step) {
        step.drafts.iter().for_each(|(key, drafted, accepted)| self.verified(key, *drafted, *accepted));
        if self.announces_batches {
            return;
        }
        let started = step.report.started;
        let ended = started + Duration::from_nanos(step.report.wall_ns);
        let mut running = Vec::new();
        self.unlisted = None;
        if step.prefill.is_none() && step.decode.is_none() {
            let prefills = step.report.kind != StepKind::Decode;
            let decode_part = (step.report.kind != StepKind::Prefill).then(|| step.decode_part());
            self.unlisted = Some(UnlistedStep { batch: self.batches + 1, started, ended, decode_part });
            if prefills {
                self.unlisted_prefill = self.unlisted;
            }
            let part_of = |stage| match stage {
                Stage::Waiting => None,
                Stage::Admitted => prefills.then_some(Part::Prefill),
                Stage::Decoding => Some(step.decode_part()),
            };
            running.extend(self.open.iter().filter_map(|(key, request)| Some((key.clone(), part_of(request.stage)?))));
        }
        let prefill = step.prefill.iter().flatten().map(|key| (key, Part::Prefill));
        let decode = step.decode.iter().flatten().map(|key| (key, step.decode_part()));
        let running = running.iter().map(|(key, part)| (key, *part)).chain(prefill).chain(decode);
        self.apply_batch(running, step.waiting.unwrap_or(Part::Queued), started, Some(ended));
    }

    /// Ends every request with an error, because its engine went at `since`. The next engine starts afresh.
    pub fn fail_all(&mut self, failure: &Hang, since: Instant, now: Instant) {
        for (_, mut request) in self.open.drain() {
            request.log.enter(Part::Restart, since);
            request.log.fail_with(failure.clone());
            request.log.finish(Outcome::Error, now);
        }
        *self = Self::new(Arc::clone(&self.registry));
    }

    /// Ends every request with an error that no fault is behind, because its engine was stopped `at` that time.
    pub fn stop_all(&mut self, at: Instant) {
        for (_, mut request) in self.open.drain() {
            request.log.mark_stopped();
            request.log.finish(Outcome::Error, at);
        }
        *self = Self::new(Arc::clone(&self.registry));
    }

    /// Forgets the requests that no event has mentioned for `timeout`, and says how many they were.
    pub fn forget_stale(&mut self, timeout: Duration, now: Instant) -> usize {
        self.open.extract_if(|_, request| now - request.last_mentioned >= timeout).count()
    }

    fn apply_batch<'a>(
        &mut self,
        running: impl Iterator<Item = (&'a RequestKey, Part)>,
        waiting: Part,
        started: Instant,
        ended: Option<Instant>,
    ) {
        self.batches += 1;
        self.waiting = waiting;
        self.batch_end = ended;
        let batch = self.batches;
        for (key, part) in running {
            if let Some(request) = self.open.get_mut(key) {
                request.run_in(batch, part, started, ended);
            }
        }
        for request in self.open.values_mut().filter(|request| request.last_batch != Some(batch)) {
            request.wait(waiting, started);
        }
    }

    /// Why a request that is in no step waits at this time.
    fn waiting_at(&self, at: Instant) -> Part {
        if self.batch_end.is_none_or(|end| at < end) { self.waiting } else { Part::Queued }
    }

    fn find(&mut self, key: &RequestKey, at: Instant) -> Option<&mut OpenRequest> {
        let request = self.open.get_mut(key)?;
        request.last_mentioned = request.last_mentioned.max(at);
        Some(request)
    }
}
