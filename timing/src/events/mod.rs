//! What an engine says to its monitor, in memory or over a socket. `docs/protocol.md` gives the JSON.
//!
//! A rank's spans travel apart from these, on a channel or a connection of the rank's own.

pub(crate) mod stall;
pub(crate) mod threads;
pub(crate) mod tracker;
pub(crate) mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::events::stall::{Stack, Stall};
use crate::measure::{StepKind, StepReport, null_as_default};
use crate::requests::cause::CacheMiss;
use crate::requests::info::RequestInfo;
use crate::requests::part::Part;
use crate::requests::timeline::Outcome;
use crate::requests::trace_context::TraceContext;
use crate::timestamp::clock_reading;

/// The longest key, id or name that is taken from another process.
const MAX_NAME_BYTES: usize = 256;

pub(crate) fn check_names<'a>(mut names: impl Iterator<Item = &'a String>) -> Result<(), String> {
    if names.any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(format!("a key, id or name is over {MAX_NAME_BYTES} bytes"));
    }
    Ok(())
}

/// One thing that happened in an engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EngineEvent {
    /// A step has ended.
    Step(Box<Step>),
    /// What every request does from now on.
    Batch(Batch),
    /// How busy the engine is.
    Load {
        /// Requests in the batch.
        running: usize,
        /// Requests in the queue.
        waiting: usize,
        /// The share of the KV cache in use, if it is known.
        kv_usage: Option<f64>,
        /// The share of the recurrent-state slots in use, if it is known.
        state_usage: Option<f64>,
    },
    /// A process could not work for a while.
    Stall(Stall),
    /// A process's work is overdue, and this is where its code is.
    Stack(Stack),
    /// A request, or one choice of it, has reached the queue.
    Arrived(Box<Arrival>),
    /// A request has left the queue. Only the first counts.
    Admitted {
        /// Which one.
        request: RequestKey,
        /// When.
        #[serde(with = "clock_reading")]
        at: Instant,
        /// The tokens of its prompt, or 0 if another choice has counted them.
        prompt_tokens: u32,
        /// How many of those came from the prefix cache.
        #[serde(default, deserialize_with = "null_as_default")]
        cached_tokens: u32,
        /// Set if most of the others had been seen lately.
        cache: Option<CacheMiss>,
    },
    /// One request waits for something of its own, whatever the steps say, until its admission or the next such event.
    Blocked {
        /// Which one.
        request: RequestKey,
        /// From when.
        #[serde(with = "clock_reading")]
        at: Instant,
        /// [`Part::Grammar`] or [`Part::KvTransfer`], or `None` once the wait is over.
        part: Option<Part>,
    },
    /// Tokens were handed on.
    Tokens {
        /// A request's key once for each of its tokens.
        requests: Vec<RequestKey>,
        /// When.
        #[serde(with = "clock_reading")]
        at: Instant,
        /// When the step that made them ended. By default, the latest reported step that the request was in.
        #[serde(default, with = "clock_reading::optional")]
        step_ended: Option<Instant>,
    },
    /// A request was put back in the queue.
    Preempted {
        /// Which one.
        request: RequestKey,
        /// When.
        #[serde(with = "clock_reading")]
        at: Instant,
    },
    /// A request has ended.
    Ended {
        /// Which one.
        request: RequestKey,
        /// When.
        #[serde(with = "clock_reading")]
        at: Instant,
        /// How.
        outcome: Outcome,
    },
}

impl EngineEvent {
    /// Replaces every time in it, as when it moves from its sender's clock to ours.
    pub(crate) fn map_times(&mut self, map: impl Fn(Instant) -> Instant) {
        let (time, other) = match self {
            Self::Load { .. } => return,
            Self::Step(step) => (&mut step.report.started, None),
            Self::Batch(batch) => (&mut batch.started, None),
            Self::Stall(stall) => (&mut stall.at, None),
            Self::Stack(stack) => (&mut stack.at, None),
            Self::Arrived(arrival) => (&mut arrival.at, Some(&mut arrival.submitted)),
            Self::Tokens { at, step_ended, .. } => (at, step_ended.as_mut()),
            Self::Admitted { at, .. }
            | Self::Blocked { at, .. }
            | Self::Preempted { at, .. }
            | Self::Ended { at, .. } => (at, None),
        };
        for time in other.into_iter().chain([time]) {
            *time = map(*time);
        }
    }
}

/// The engine's own key for one sequence, unique among those that are open. In JSON it is a string.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum RequestKey {
    /// It costs no allocation.
    Number(u64),
    /// Any text.
    Name(String),
}

impl From<String> for RequestKey {
    fn from(name: String) -> Self {
        Self::Name(name)
    }
}

impl From<&str> for RequestKey {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl From<RequestKey> for String {
    fn from(key: RequestKey) -> Self {
        key.to_string()
    }
}

impl fmt::Display for RequestKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// A step's report, and the requests that were in it unless [`Batch`] events say that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// Its shape and the step loop's times.
    #[serde(flatten)]
    pub report: StepReport,
    /// The requests that it prefilled.
    pub prefill: Option<Vec<RequestKey>>,
    /// The requests that it decoded. With neither list, it holds all that have been admitted.
    pub decode: Option<Vec<RequestKey>>,
    /// Why the others waited.
    pub waiting: Option<Part>,
    /// Each request whose draft tokens it verified, how many those were, and how many it accepted.
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub drafts: Vec<(RequestKey, u32, u32)>,
}

impl Step {
    /// Its report, which has at least the draft tokens that its requests had.
    pub(crate) fn whole_report(&self) -> StepReport {
        let drafted: usize = self.drafts.iter().map(|&(_, drafted, _)| drafted as usize).sum();
        StepReport { draft_tokens: self.report.draft_tokens.max(drafted), ..self.report }
    }

    /// The part in which its decoding requests spend it.
    pub(crate) fn decode_part(&self) -> Part {
        if self.report.kind == StepKind::Decode { Part::Decode } else { Part::BesidePrefill }
    }
}

/// The part that each request is in from `started` until the next batch. An engine that sends these as
/// its steps begin shows the parts of a request while a step still runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// The step's start, or the moment from which no step runs.
    #[serde(with = "clock_reading")]
    pub started: Instant,
    /// The requests that have a place in the batch.
    pub running: Vec<(RequestKey, Part)>,
    /// Why all others wait, those that arrive later included.
    pub waiting: Part,
}

/// A request as it reaches the queue. The choices of one request have the same id and `at`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "ArrivalFields", into = "ArrivalFields")]
pub struct Arrival {
    /// How later events name it.
    pub request: RequestKey,
    /// When its first byte came.
    pub at: Instant,
    /// When it had been read and tokenised.
    pub submitted: Instant,
    /// Its id, tier and trace.
    pub info: Arc<RequestInfo>,
}

/// An [`Arrival`] as it is written, with its text not yet checked.
#[derive(Serialize, Deserialize)]
struct ArrivalFields {
    request: String,
    #[serde(with = "clock_reading")]
    at: Instant,
    #[serde(default, with = "clock_reading::optional")]
    submitted: Option<Instant>,
    id: Option<String>,
    response_id: Option<String>,
    prompt_tokens: Option<u32>,
    tier: Option<String>,
    traceparent: Option<String>,
    tracestate: Option<String>,
}

impl TryFrom<ArrivalFields> for Arrival {
    type Error = String;

    /// The id, the tier and the trace are a client's text, so one that is malformed counts as none.
    fn try_from(fields: ArrivalFields) -> Result<Self, String> {
        check_names([&fields.id, &fields.response_id].into_iter().flatten().chain([&fields.request]))?;
        let tracestate = fields.tracestate.unwrap_or_default();
        let info = RequestInfo {
            response_id: fields.response_id,
            prompt_tokens: fields.prompt_tokens.map(|tokens| tokens as usize),
            tier: fields.tier.and_then(|name| name.parse().ok()).unwrap_or_default(),
            trace: fields.traceparent.and_then(|parent| TraceContext::parse(&parent, &tracestate)),
            ..RequestInfo::with_id(fields.id.as_ref().unwrap_or(&fields.request)).unwrap_or_default()
        };
        let submitted = fields.submitted.unwrap_or(fields.at);
        Ok(Self { request: fields.request.into(), at: fields.at, submitted, info: Arc::new(info) })
    }
}

impl From<Arrival> for ArrivalFields {
    fn from(Arrival { request, at, submitted, info, .. }: Arrival) -> Self {
        Self {
            request: request.into(),
            at,
            submitted: Some(submitted),
            id: Some(info.id.clone()),
            response_id: info.response_id.clone(),
            prompt_tokens: info.prompt_tokens.and_then(|tokens| tokens.try_into().ok()),
            tier: Some(info.tier.to_string()),
            traceparent: info.trace.as_ref().map(TraceContext::traceparent),
            tracestate: info.trace.as_ref().map(|trace| trace.state.clone()),
        }
    }
}
