//! As much of a request as it takes to pick it out and to rank it.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use crate::export::record::file::Place;
use crate::requests::cause::Cause;
use crate::requests::record::{RequestRecord, explanation_rank};
use crate::timestamp::Timestamp;

/// More choices than any request has. It bounds what a damaged record can make a reader keep.
const MAX_CHOICE_LINES: usize = 4096;

/// A span of wall-clock time. The default is all time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    /// Its start, if it has one.
    pub since: Option<Timestamp>,
    /// Its end, if it has one.
    pub until: Option<Timestamp>,
}

impl Period {
    /// Whether any of the request's life lies in the period.
    pub fn touches(&self, request: &RequestRecord) -> bool {
        self.overlaps(request.arrived, request.e2e_ns)
    }

    pub(crate) fn overlaps(&self, start: Timestamp, length_ns: u64) -> bool {
        self.until.is_none_or(|until| start <= until) && self.since.is_none_or(|since| since <= start.after(length_ns))
    }
}

/// A few keys of a [`RequestRecord`], borrowed from its line.
#[derive(Deserialize)]
pub(crate) struct RequestHeader<'a> {
    #[serde(borrow)]
    pub id: Cow<'a, str>,
    #[serde(borrow)]
    response_id: Option<Text<'a>>,
    #[serde(borrow, default)]
    pub engine: Cow<'a, str>,
    #[serde(borrow, default)]
    pub tier: Cow<'a, str>,
    #[serde(borrow)]
    outcome: Cow<'a, str>,
    arrived: Timestamp,
    ttft_ns: Option<u64>,
    max_itl_ns: Option<u64>,
    e2e_ns: u64,
    #[serde(borrow)]
    missed: Vec<Text<'a>>,
    cause: Option<Cause>,
}

/// serde borrows a `Cow` only where it is a field by itself.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// What it takes to count and rank a line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LineSummary {
    pub arrived: Timestamp,
    pub e2e_ns: u64,
    pub is_running: bool,
    pub cause: Option<Cause>,
    /// The latency that its worst miss is about, or else its whole time.
    pub felt_ns: u64,
    /// How long after its arrival its worst miss was over, at the latest.
    pub missed_within_ns: u64,
}

impl LineSummary {
    /// The worst request is the one for which this is highest.
    pub fn badness(&self) -> (bool, u64, Timestamp) {
        (self.cause.is_some(), self.felt_ns, self.arrived)
    }
}

/// Puts the worst first.
pub(crate) fn sort_worst_first(requests: &mut [RequestRecord]) {
    requests.sort_by_cached_key(|request| std::cmp::Reverse(RequestHeader::of(request).summary().badness()));
}

impl<'a> RequestHeader<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        // Checked once, this is quicker than for each string.
        serde_json::from_str(str::from_utf8(line).ok()?).ok()
    }

    pub fn of(record: &'a RequestRecord) -> Self {
        Self {
            id: Cow::from(&record.id),
            response_id: record.response_id.as_ref().map(|id| Text(id.into())),
            engine: Cow::from(&record.engine),
            tier: Cow::from(&record.tier),
            outcome: Cow::from(&record.outcome),
            arrived: record.arrived,
            ttft_ns: record.ttft_ns,
            max_itl_ns: record.max_itl_ns,
            e2e_ns: record.e2e_ns,
            missed: record.missed.iter().map(|label| Text(label.into())).collect(),
            cause: record.cause,
        }
    }

    /// Its own id, and its reply's.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        [&self.id].into_iter().chain(self.response_id.as_ref().map(|Text(id)| id)).map(Cow::as_ref)
    }

    pub fn summary(&self) -> LineSummary {
        let (felt_ns, missed_within_ns) = match self.missed.first() {
            Some(Text(label)) if label.starts_with("ttft") => (self.ttft_ns, self.ttft_ns),
            Some(Text(label)) if label.starts_with("itl") => (self.max_itl_ns, None),
            _ => (None, None),
        };
        LineSummary {
            arrived: self.arrived,
            e2e_ns: self.e2e_ns,
            is_running: self.outcome == RequestRecord::RUNNING,
            cause: self.cause,
            felt_ns: felt_ns.unwrap_or(self.e2e_ns),
            missed_within_ns: missed_within_ns.unwrap_or(self.e2e_ns),
        }
    }
}

/// Where the whole of a request's line is.
#[derive(Clone, Debug)]
pub(crate) enum Stored {
    Record(Place),
    Memory(Arc<RequestRecord>),
}

impl Stored {
    /// `engine`, or if the line names none, the one that its file stands for.
    pub fn engine_or_default<'a>(&'a self, engine: &'a str) -> &'a str {
        match self {
            Self::Record(place) if engine.is_empty() => &place.file.default_engine,
            _ => engine,
        }
    }

    fn load(&self) -> Option<RequestRecord> {
        let request: RequestRecord = match self {
            Self::Record(place) => place.load()?,
            Self::Memory(request) => RequestRecord::clone(request),
        };
        Some(RequestRecord { engine: self.engine_or_default(&request.engine).to_owned(), ..request })
    }
}

/// Where the lines of one request are: its end, or else the latest sight of it running. Earlier
/// versions wrote an end for each choice, and those are merged as a monitor merges choices.
#[derive(Clone, Debug)]
pub(crate) struct RequestLines {
    /// That of the line which explains the request.
    pub summary: LineSummary,
    longest_ns: u64,
    first: Stored,
    further_choices: Vec<Stored>,
}

impl RequestLines {
    pub fn new(summary: LineSummary, place: Stored) -> Self {
        Self { summary, longest_ns: summary.e2e_ns, first: place, further_choices: Vec::new() }
    }

    /// `None` if the request is in memory.
    pub fn place(&self) -> Option<&Place> {
        match &self.first {
            Stored::Record(place) => Some(place),
            Stored::Memory(_) => None,
        }
    }

    /// Takes a later line with the same id and arrival.
    pub fn add(&mut self, line: LineSummary, place: Stored) {
        if !self.summary.is_running && !line.is_running {
            self.add_choice(line, place);
        } else if !line.is_running || line.e2e_ns > self.longest_ns {
            *self = Self::new(line, place);
        }
    }

    fn add_choice(&mut self, line: LineSummary, place: Stored) {
        if explanation_rank(line.cause, line.e2e_ns) >= explanation_rank(self.summary.cause, self.summary.e2e_ns) {
            self.summary = line;
        }
        self.longest_ns = self.longest_ns.max(line.e2e_ns);
        if self.further_choices.len() < MAX_CHOICE_LINES {
            self.further_choices.push(place);
        }
    }

    pub fn is_in(&self, period: Period) -> bool {
        period.overlaps(self.summary.arrived, self.longest_ns)
    }

    pub fn load(&self) -> Option<RequestRecord> {
        let places = [&self.first].into_iter().chain(&self.further_choices);
        let lines: Vec<RequestRecord> = places.filter_map(Stored::load).collect();
        RequestRecord::merge(&lines)
    }
}
