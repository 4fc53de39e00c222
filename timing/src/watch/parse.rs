//! Turns a line into a message that is within the protocol's limits, or says what is wrong with it.

use std::io::{self, BufRead, Read};

use crate::remote::protocol::{Hello, MOST_SPANS, Opening, Report, Role, VERSION};
use serde::Deserialize;

use crate::Part;

pub(super) const MAX_HELLO: usize = 4 << 10;
pub(super) const MAX_LINE: usize = 1 << 20;
const MAX_RANKS: usize = 256;
const MAX_NAME: usize = 256;
const MAX_NS: u64 = 3_600_000_000_000;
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
    let Opening::Hello(hello): Opening = serde_json::from_slice(line).map_err(not_hello)?;

    check_names([&hello.engine, &hello.model, &hello.device].into_iter().flatten().chain([&hello.instance]))?;
    ensure(hello.ranks.is_some() || hello.role == Role::Frontend, || "a rank or a loop must give `ranks`".into())?;
    let ranks = hello.ranks.unwrap_or(0);
    ensure(ranks <= MAX_RANKS, || format!("{ranks} ranks are more than the limit of {MAX_RANKS}"))?;
    let has_place = hello.role != Role::Rank || hello.rank.is_some_and(|rank| rank < ranks);
    ensure(has_place, || format!("a rank must give a `rank` below `ranks`, which is {ranks}"))?;
    Ok(hello)
}

pub(super) fn report(line: &[u8], role: Role) -> Result<Report, Refusal> {
    let report = serde_json::from_slice(line).map_err(|error| Refusal::new(format!("a bad line: {error}")))?;
    check_sender(&report, role)?;
    match &report {
        Report::Alive { .. } | Report::Bye {} => {}
        Report::Spans { spans, .. } => {
            ensure(spans.len() <= MOST_SPANS, || format!("a step has more than {MOST_SPANS} spans"))?;
            check_times([spans.iter().fold(0, |sum: u64, &(_, ns)| sum.saturating_add(ns))])?;
        }
        Report::Step(step) => {
            check_times([step.wall_ns, step.prep_ns, step.round_trip_ns])?;
            check_times(step.logits_ns.into_iter().chain(step.sample_ns))?;
            let waits = [Part::QueuedBatch, Part::QueuedMemory, Part::QueuedPrompts, Part::Queued];
            let is_wait = step.waiting.is_none_or(|part| waits.contains(&part));
            ensure(is_wait, || format!("`waiting` must be one of {}", waits.map(Part::name).join(", ")))?;
        }
        Report::Load { kv_usage, .. } => {
            let is_share = kv_usage.is_none_or(|usage| (0.0..=1.0).contains(&usage));
            ensure(is_share, || "`kv_usage` must be from 0 to 1".into())?;
        }
        Report::Arrived(arrival) => {
            check_names([&arrival.id, &arrival.response_id].into_iter().flatten().chain([&arrival.request]))?;
        }
        // These only look a key up.
        Report::Admitted { .. } | Report::Tokens { .. } | Report::Preempted { .. } | Report::Ended { .. } => {}
    }
    Ok(report)
}

fn check_sender(report: &Report, role: Role) -> Result<(), Refusal> {
    match report {
        Report::Alive { .. } | Report::Bye {} => Ok(()),
        Report::Spans { .. } => ensure(role == Role::Rank, || "only a rank sends `spans`".into()),
        Report::Step(_) => ensure(role == Role::Loop, || "only the loop sends `step`".into()),
        _ => ensure(role != Role::Rank, || "a rank sends only `spans`, `alive` and `bye`".into()),
    }
}

fn check_names<'a>(mut names: impl Iterator<Item = &'a String>) -> Result<(), Refusal> {
    ensure(names.all(|name| name.len() <= MAX_NAME), || format!("a key, id or name is over {MAX_NAME} bytes"))
}

fn check_times(times: impl IntoIterator<Item = u64>) -> Result<(), Refusal> {
    ensure(times.into_iter().all(|ns| ns <= MAX_NS), || "a step is over an hour; times are nanoseconds".into())
}
