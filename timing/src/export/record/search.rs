//! Finding one request by its id, which others may have had too.

use std::collections::BTreeMap;
use std::sync::Arc;

use memchr::memchr;
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use crate::export::record::file::Place;
use crate::export::record::request_header::{Period, RequestHeader, RequestLines, Stored};
use crate::requests::record::RequestRecord;
use crate::timestamp::Timestamp;

const MAX_NAMESAKES: usize = 64;

/// Describes a request. Of several that fit, the latest to arrive is meant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestQuery {
    /// Its own id, or its reply's.
    pub id: String,
    /// A period in which it ran.
    pub period: Period,
    /// Exactly when it arrived.
    pub arrived: Option<Timestamp>,
    /// The name of its engine.
    pub engine: Option<String>,
}

impl RequestQuery {
    /// Any request with this id that ran in `period`.
    pub fn new(id: &str, period: Period) -> Self {
        Self { id: id.to_owned(), period, arrived: None, engine: None }
    }
}

/// A request that was looked up. It serialises as `/debug/requests/ID`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Found {
    /// The request.
    #[serde(flatten)]
    pub request: RequestRecord,
    /// When the other requests with that id arrived, oldest first. These are the latest 64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namesakes: Vec<Timestamp>,
}

impl Found {
    /// The latest to arrive of what several sources found. A request that two of them have counts once.
    pub fn merge(found: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|found| (found.request.arrived, found.request.e2e_ns));
        let mut latest = found.pop()?;
        for other in found {
            let arrivals = other.namesakes.into_iter().chain([other.request.arrived]);
            latest.namesakes.extend(arrivals.filter(|&arrived| arrived != latest.request.arrived));
        }
        latest.namesakes.sort();
        latest.namesakes.dedup();
        Some(latest.with_latest_namesakes())
    }

    fn with_latest_namesakes(mut self) -> Self {
        self.namesakes.drain(..self.namesakes.len().saturating_sub(MAX_NAMESAKES));
        self
    }
}

/// A request's arrival and its engine.
type Key = (Timestamp, String);

pub(crate) struct Search<'a> {
    pub query: &'a RequestQuery,
    quoted_id: Finder<'static>,
    /// Whether one is in the period is known only when all its lines have been seen.
    candidates: BTreeMap<Key, RequestLines>,
}

impl<'a> Search<'a> {
    pub fn new(query: &'a RequestQuery) -> Self {
        Self { query, quoted_id: Finder::new(&format!("\"{}\"", query.id)).into_owned(), candidates: BTreeMap::new() }
    }

    pub fn add_line(&mut self, r#type: Option<&str>, line: &[u8], place: Place) {
        if matches!(r#type, Some("request" | "running"))
            && (self.quoted_id.find(line).is_some() || memchr(b'\\', line).is_some())
            && let Some(header) = RequestHeader::parse(line).filter(|header| header.ids().any(|id| id == self.query.id))
        {
            let summary = header.summary();
            let place = Stored::Record(place);
            let key = (summary.arrived, place.engine_or_default(&header.engine).to_owned());
            match self.candidates.get_mut(&key) {
                Some(lines) => lines.add(summary, place),
                None => self.insert(key, RequestLines::new(summary, place)),
            }
        }
    }

    /// `request` has the id. It replaces its own lines, since memory is never behind the record.
    pub fn add_from_memory(&mut self, request: Arc<RequestRecord>) {
        let summary = RequestHeader::of(&request).summary();
        self.insert((request.arrived, request.engine.clone()), RequestLines::new(summary, Stored::Memory(request)));
    }

    pub fn finish(mut self) -> Option<Found> {
        let request = self.candidates.remove(&self.best()?)?.load()?;
        let namesakes = self.candidates.into_keys().map(|(arrived, _)| arrived).collect();
        Some(Found { request, namesakes }.with_latest_namesakes())
    }

    fn insert(&mut self, key: Key, lines: RequestLines) {
        self.candidates.insert(key, lines);
        if self.candidates.len() > 4 * MAX_NAMESAKES {
            let best = self.best().and_then(|best| self.candidates.remove_entry(&best));
            while self.candidates.len() > MAX_NAMESAKES {
                self.candidates.pop_first();
            }
            self.candidates.extend(best);
        }
    }

    fn best(&self) -> Option<Key> {
        let query = self.query;
        let fits = |((arrived, engine), lines): &(&Key, &RequestLines)| {
            lines.is_in(query.period)
                && query.arrived.is_none_or(|wanted| wanted == *arrived)
                && query.engine.as_ref().is_none_or(|wanted| wanted == engine)
        };
        self.candidates.iter().rfind(fits).map(|(key, _)| key.clone())
    }
}
