//! One choice's timeline so far, as plain data.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::health::Hang;
use crate::requests::cause::CacheMiss;
use crate::requests::info::RequestInfo;
use crate::requests::part::{Part, Parts};
use crate::requests::slo::Indicator;
use crate::timestamp::Timestamp;
use crate::units::nanos;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// At a stop token or string.
    Stop,
    /// At its token limit.
    Length,
    /// The client left. Bad for each SLO whose threshold had passed by then.
    Cancelled,
    /// The engine had no room, or was not ready. Bad for every SLO on requests.
    Rejected,
    /// The request itself was at fault. Neither good nor bad.
    Invalid,
    /// The engine failed. Bad for every SLO that the request had yet to meet.
    Error,
}

impl Outcome {
    /// The labels, in the order of the variants.
    pub(crate) const NAMES: [&'static str; 6] = ["stop", "length", "cancelled", "rejected", "invalid", "error"];

    /// The value of the `outcome` label.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// A moment, and the parts up to it.
#[derive(Clone, Copy, Debug)]
struct Checkpoint {
    at: Instant,
    parts: Parts,
}

/// A span of a request's life, which one latency measures.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval {
    pub start: Instant,
    pub end: Instant,
    pub parts: Parts,
    /// How many events of its latency it holds: the gaps for `tpot`, and otherwise 1.
    pub events: u64,
}

impl Interval {
    fn between(start: &Checkpoint, end: &Checkpoint) -> Self {
        Self { start: start.at, end: end.at, parts: end.parts.since(&start.parts), events: 1 }
    }

    pub fn ns(&self) -> u64 {
        nanos(self.end - self.start)
    }

    /// The value that an SLO judges.
    pub fn latency_ns(&self) -> u64 {
        self.ns() / self.events
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RequestTimeline {
    pub info: Arc<RequestInfo>,
    pub arrived: Instant,
    /// Read once, so that all its records agree even if the clock is set.
    pub arrived_by_clock: Timestamp,
    /// False for other work that the request waits for, whose tokens are not its output.
    pub is_choice: bool,
    /// Those of the whole request, where they are known.
    pub prompt_tokens: usize,
    /// The prompt tokens that were reported at its admission, of which `cached_tokens` are a part.
    pub admitted_tokens: usize,
    pub cached_tokens: usize,
    pub cache_miss: Option<CacheMiss>,
    pub output_tokens: u64,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    pub ended: Option<(Outcome, Instant)>,
    /// The hang or the crash that ended it.
    pub failure: Option<Arc<Hang>>,
    /// Whether an orderly stop of its engine ended it.
    pub was_stopped: bool,
    /// The parts before `current`.
    settled: Checkpoint,
    current: Part,
    /// The start of its first step.
    first_run: Option<Checkpoint>,
    first_token: Option<Checkpoint>,
    latest_token: Option<Checkpoint>,
    longest_gap: Option<Interval>,
}

impl RequestTimeline {
    pub fn new(info: Arc<RequestInfo>, arrived: Instant) -> Self {
        Self {
            prompt_tokens: info.prompt_tokens.unwrap_or(0),
            info,
            arrived,
            arrived_by_clock: Timestamp::of(arrived),
            is_choice: true,
            admitted_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            draft_tokens: 0,
            accepted_tokens: 0,
            cache_miss: None,
            ended: None,
            failure: None,
            was_stopped: false,
            settled: Checkpoint { at: arrived, parts: Parts::default() },
            current: Part::Queued,
            first_run: None,
            first_token: None,
            latest_token: None,
            longest_gap: None,
        }
    }

    /// A time before the previous part began counts as that moment, so that the parts always add up.
    pub fn enter(&mut self, part: Part, at: Instant) {
        self.settled = self.checkpoint(at);
        self.current = part;
        if matches!(part, Part::Prefill | Part::Decode | Part::BesidePrefill) {
            self.first_run.get_or_insert(self.settled);
        }
    }

    /// Notes a token, and gives the gap before it unless it is the first.
    pub fn token(&mut self, at: Instant) -> Option<u64> {
        let token = Checkpoint { at, ..self.checkpoint(at) };
        self.output_tokens += 1;
        self.first_token.get_or_insert(token);
        let previous = self.latest_token.replace(token)?;
        let gap_ns = nanos(at - previous.at);
        if self.longest_gap.is_none_or(|longest| longest.ns() < gap_ns) {
            self.longest_gap = Some(Interval::between(&previous, &token));
        }
        Some(gap_ns)
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.ended.map(|(outcome, _)| outcome)
    }

    /// The steps that gave it tokens. There are fewer than its tokens if drafts were accepted.
    pub fn token_steps(&self) -> f64 {
        (self.output_tokens as f64 - self.accepted_tokens as f64).max(1.0)
    }

    /// Cuts an interval that starts at its arrival at the end of its intake and at the start of its first step.
    pub fn segments(&self, interval: &Interval) -> Vec<Interval> {
        if interval.start > self.arrived {
            return vec![*interval];
        }
        let intake_ns = interval.parts[Part::Intake];
        let mut submitted = Checkpoint { at: self.arrived + Duration::from_nanos(intake_ns), parts: Parts::default() };
        submitted.parts[Part::Intake] = intake_ns;
        let end = Checkpoint { at: interval.end, parts: interval.parts };
        let first_run =
            self.first_run.filter(|first_run| (submitted.at..end.at).contains(&first_run.at)).unwrap_or(end);
        let cuts = [self.arrival(), submitted, first_run, end];
        cuts.windows(2).map(|pair| Interval::between(&pair[0], &pair[1])).filter(|segment| segment.ns() > 0).collect()
    }

    /// When it joined the queue, if it has had to wait for room before `now`.
    pub fn waiting_for_room_since(&self, now: Instant) -> Option<Instant> {
        let parts = self.checkpoint(now).parts;
        let for_room_ns = parts[Part::QueuedBatch] + parts[Part::QueuedMemory] + parts[Part::QueuedPrompts];
        now.checked_sub(Duration::from_nanos(for_room_ns + parts[Part::Queued])).filter(|_| for_room_ns > 0)
    }

    pub fn ttft_ns(&self) -> Option<u64> {
        self.first_token.map(|first| nanos(first.at - self.arrived))
    }

    pub fn max_itl_ns(&self) -> Option<u64> {
        self.longest_gap.map(|gap| gap.ns())
    }

    /// From its arrival to its end, or to `now` while it runs.
    pub fn whole(&self, now: Instant) -> Interval {
        Interval::between(&self.arrival(), &self.last(now))
    }

    /// What `indicator` measures. Where the request is still waiting for a token, or was when it
    /// was cut short, that wait counts as if the token came at once.
    pub fn interval(&self, indicator: Indicator, now: Instant) -> Option<Interval> {
        let last = self.last(now);
        let wait = self.wait_for_token(now);
        match indicator {
            Indicator::Ttft => Some(Interval::between(&self.arrival(), &self.first_token.unwrap_or(last))),
            Indicator::Itl => self.longest_gap.into_iter().chain(wait).max_by_key(Interval::ns),
            Indicator::Tpot => {
                let gaps = self.output_tokens.checked_sub(1)? + u64::from(wait.is_some());
                let end = if wait.is_some() { last } else { self.latest_token? };
                (gaps > 0).then_some(Interval { events: gaps, ..Interval::between(&self.first_token?, &end) })
            }
            Indicator::E2e => Some(self.whole(now)),
            Indicator::Step => None,
        }
    }

    /// Since its latest token, if another is or was owed.
    pub fn wait_for_token(&self, now: Instant) -> Option<Interval> {
        let is_complete = matches!(self.outcome(), Some(Outcome::Stop | Outcome::Length));
        Some(Interval::between(&self.latest_token.filter(|_| !is_complete)?, &self.last(now)))
    }

    fn arrival(&self) -> Checkpoint {
        Checkpoint { at: self.arrived, parts: Parts::default() }
    }

    fn last(&self, now: Instant) -> Checkpoint {
        if let Some((_, at)) = self.ended {
            return self.checkpoint(at);
        }
        let delivered = self.latest_token.filter(|token| self.current == Part::Delivery && token.at >= self.settled.at);
        let Some(token) = delivered else { return self.checkpoint(now) };
        // Its token has been handed on, so it waits for a step that has not been reported yet, and not for the frontend.
        let mut parts = self.checkpoint(token.at).parts;
        parts[Part::Decode] += nanos(now - token.at);
        Checkpoint { at: now.max(token.at), parts }
    }

    fn checkpoint(&self, at: Instant) -> Checkpoint {
        let mut parts = self.settled.parts;
        parts[self.current] += nanos(at - self.settled.at);
        Checkpoint { at: at.max(self.settled.at), parts }
    }
}
