//! Turns a line into a message that is within the protocol's limits, or says what is wrong with it.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::events::{EngineEvent, check_names};
use crate::remote::protocol::{Hello, MAX_SPANS, Message, Opening, ProcessMessage, Role, Spans, VERSION};
use crate::requests::part::Part;

pub(super) const MAX_HELLO: usize = 4 << 10;
pub(super) const MAX_LINE: usize = 1 << 20;
const MAX_RANKS: usize = 256;
const MAX_REPLICA: u32 = 4_095;
const MAX_NS: u64 = 3_600_000_000_000;
const MAX_STALL_NS: u64 = 365 * 24 * MAX_NS;
const MAX_FRAMES: usize = 16;
/// A parser's message can quote the line.
const MAX_REASON: usize = 400;

/// Why a connection is closed. It is sent to the reporter, and is safe to log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Refusal(pub String);

impl Refusal {
    pub fn new(reason: impl AsRef<str>) -> Self {
        let printable = reason.as_ref().chars().map(|each| if each.is_control() { '\u{fffd}' } else { each });
        Self(printable.take(MAX_REASON).collect())
    }
}

pub(super) fn ensure(holds: bool, reason: impl FnOnce() -> String) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::new(reason())) }
}

/// Reads the next line that is not blank. A line that the stream's end cuts short is an `UnexpectedEof`.
pub(super) fn read_line(
    reader: &mut impl BufRead,
    limit: usize,
    line: &mut Vec<u8>,
) -> io::Result<Result<(), Refusal>> {
    loop {
        line.clear();
        reader.take(limit as u64 + 1).read_until(b'\n', line)?;
        match line.last() {
            Some(b'\n') if line.trim_ascii().is_empty() => {}
            Some(b'\n') => return Ok(Ok(())),
            _ if line.len() > limit => return Ok(Err(Refusal::new(format!("a line is over {} KiB", limit >> 10)))),
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

pub(super) fn hello(line: &[u8]) -> Result<Hello, Refusal> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let not_hello = |error| Refusal::new(format!("the first line must be a hello of the report protocol: {error}"));
    // A newer hello may differ in anything else.
    let Opening::Hello(Versioned { version }) = serde_json::from_slice(line).map_err(not_hello)?;
    ensure(version == VERSION, || format!("this watcher reads version {VERSION}, not {version}; upgrade stepwatch"))?;
    let Opening::Hello(mut hello): Opening = serde_json::from_slice(line).map_err(not_hello)?;
    // In a record, a request with an empty engine is one of version 0.1.0.
    hello.engine.take_if(|id| id.trim().is_empty());

    let names = [&hello.engine, &hello.run, &hello.model, &hello.device, &hello.software, &hello.software_version];
    let settings = hello.settings.iter().flat_map(|(flag, value)| [flag, value]);
    check_names(names.into_iter().flatten().chain([&hello.instance]).chain(settings)).map_err(Refusal::new)?;
    ensure(hello.ranks.is_some() || hello.role == Role::Frontend, || "a rank or a loop must give `ranks`".into())?;
    let ranks = hello.ranks.unwrap_or(0);
    ensure(ranks <= MAX_RANKS, || format!("{ranks} ranks are more than the limit of {MAX_RANKS}"))?;
    let has_place = hello.role != Role::Rank || hello.rank.is_some_and(|rank| rank < ranks);
    ensure(has_place, || format!("a rank must give a `rank` below `ranks`, which is {ranks}"))?;
    ensure(hello.replica.unwrap_or(0) <= MAX_REPLICA, || format!("`replica` is over the limit of {MAX_REPLICA}"))?;
    Ok(hello)
}

pub(super) fn message(line: &[u8], role: Role) -> Result<Message, Refusal> {
    let bad_line = |error| Refusal::new(format!("a bad line: {error}"));
    let not_of_process = match serde_json::from_slice(line) {
        Ok(message) => return check_process_message(&message, role).map(|()| Message::OfProcess(message)),
        Err(error) => error,
    };
    match serde_json::from_slice(line) {
        Ok(event) => check_event(&event, role).map(|()| Message::Event(event)),
        Err(not_an_event) => {
            // The error that helps is that of the message which the line names.
            let names: BTreeMap<String, IgnoredAny> = serde_json::from_slice(line).map_err(bad_line)?;
            let is_of_process = ProcessMessage::NAMES.into_iter().any(|name| names.contains_key(name));
            Err(bad_line(if is_of_process { not_of_process } else { not_an_event }))
        }
    }
}

fn check_process_message(message: &ProcessMessage, role: Role) -> Result<(), Refusal> {
    let ProcessMessage::Spans(Spans { step, spans, sampled, lockstep, .. }) = message else { return Ok(()) };
    ensure(role == Role::Rank, || "only a rank sends `spans`".into())?;
    ensure(spans.len() <= MAX_SPANS, || format!("a step has more than {MAX_SPANS} spans"))?;
    ensure(step.is_some() || lockstep.is_some(), || "`spans` must give its `step`".into())?;
    let is_possible = sampled.is_none_or(|sampling| sampling.is_possible());
    ensure(is_possible, || "`sampled` has more layers timed than there are".into())?;
    let total_ns = spans.iter().fold(0, |sum: u64, &(_, ns)| sum.saturating_add(ns));
    check_times(&[total_ns, lockstep.map_or(0, |lockstep| lockstep.ns)])
}

fn check_event(event: &EngineEvent, role: Role) -> Result<(), Refusal> {
    match event {
        EngineEvent::Stall(stall) => {
            let is_within_limit = stall.ns.max(stall.window_ns.unwrap_or(0)) <= MAX_STALL_NS;
            ensure(is_within_limit, || "a stall is over a year; times are nanoseconds".into())
        }
        EngineEvent::Stack(stack) => {
            ensure(stack.frames.len() <= MAX_FRAMES, || format!("a stack has more than {MAX_FRAMES} frames"))?;
            check_names(stack.frames.iter()).map_err(Refusal::new)
        }
        EngineEvent::Step(_) | EngineEvent::Batch(_) if role != Role::Loop => {
            Err(Refusal::new("only the loop sends `step` and `batch`"))
        }
        _ if role == Role::Rank => {
            Err(Refusal::new("a rank sends only `spans`, `stall`, `stack`, `alive`, `stopping` and `bye`"))
        }
        EngineEvent::Step(step) => {
            let report = &step.report;
            check_times(&[report.wall_ns, report.prep_ns, report.round_trip_ns])?;
            check_times(&[report.host_logits_ns, report.host_sample_ns])?;
            let counts =
                [report.rows, report.tokens, report.decode_rows.unwrap_or(0), step.whole_report().draft_tokens];
            ensure(counts.into_iter().all(|count| u32::try_from(count).is_ok()), || "a count is over 2^32".into())?;
            let are_possible = step.drafts.iter().all(|&(_, drafted, accepted)| accepted <= drafted);
            ensure(are_possible, || "`drafts` has more tokens accepted than drafted".into())?;
            let waits = [Part::QueuedBatch, Part::QueuedMemory, Part::QueuedPrompts, Part::Queued];
            let is_wait = step.waiting.is_none_or(|part| waits.contains(&part));
            ensure(is_wait, || format!("`waiting` must be one of {}", waits.map(Part::name).join(", ")))
        }
        EngineEvent::Load { kv_usage, state_usage, .. } => {
            let are_shares = [kv_usage, state_usage].into_iter().flatten().all(|usage| (0.0..=1.0).contains(usage));
            ensure(are_shares, || "`kv_usage` and `state_usage` must be from 0 to 1".into())
        }
        EngineEvent::Blocked { part, .. } => {
            let is_own_wait = matches!(part, None | Some(Part::Grammar | Part::KvTransfer));
            ensure(is_own_wait, || "a blocked request's `part` must be grammar or kv_transfer".into())
        }
        // An arrival was checked as it was read, and the others only look a key up.
        _ => Ok(()),
    }
}

fn check_times(times: &[u64]) -> Result<(), Refusal> {
    ensure(times.iter().all(|&ns| ns <= MAX_NS), || "a step is over an hour; times are nanoseconds".into())
}
