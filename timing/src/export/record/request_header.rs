//! As much of a request as it takes to pick it out and to rank it.

use std::borrow::Cow;

use serde::Deserialize;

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
            outcome: Cow::from(&record.outcome),
            arrived: record.arrived,
            ttft_ns: record.ttft_ns,
            max_itl_ns: record.max_itl_ns,
            e2e_ns: record.e2e_ns,
            missed: record.missed.iter().map(|label| Text(label.into())).collect(),
            cause: record.cause,
        }
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.id == id || self.response_id.as_ref().is_some_and(|Text(own)| own == id)
    }

    pub fn summary(&self) -> LineSummary {
        let felt_ns = match self.missed.first() {
            Some(Text(label)) if label.starts_with("ttft") => self.ttft_ns,
            Some(Text(label)) if label.starts_with("itl") => self.max_itl_ns,
            _ => None,
        };
        LineSummary {
            arrived: self.arrived,
            e2e_ns: self.e2e_ns,
            is_running: self.outcome == RequestRecord::RUNNING,
            cause: self.cause,
            felt_ns: felt_ns.unwrap_or(self.e2e_ns),
        }
    }
}

/// Where the lines of one request are: its end, or else the latest sight of it running. Earlier
/// versions wrote an end for each choice, and those are merged as a monitor merges choices.
#[derive(Clone)]
pub(crate) struct RequestLines<Place> {
    /// That of the line which explains the request.
    pub summary: LineSummary,
    longest_ns: u64,
    first: Place,
    further_choices: Vec<Place>,
}

impl<Place> RequestLines<Place> {
    pub fn new(summary: LineSummary, place: Place) -> Self {
        Self { summary, longest_ns: summary.e2e_ns, first: place, further_choices: Vec::new() }
    }

    /// Takes a later line with the same id and arrival.
    pub fn add(&mut self, line: LineSummary, place: Place) {
        if !self.summary.is_running && !line.is_running {
            self.add_choice(line, place);
        } else if !line.is_running || line.e2e_ns > self.longest_ns {
            *self = Self::new(line, place);
        }
    }

    fn add_choice(&mut self, line: LineSummary, place: Place) {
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

    pub fn load(self, load: impl Fn(Place) -> Option<RequestRecord>) -> Option<RequestRecord> {
        let lines: Vec<RequestRecord> = [self.first].into_iter().chain(self.further_choices).filter_map(load).collect();
        RequestRecord::merge(&lines)
    }
}
