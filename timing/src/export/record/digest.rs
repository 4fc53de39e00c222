//! What went wrong in a period, from any number of requests and in bounded memory.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use serde::Serialize;

use crate::export::record::request_header::{LineSummary, Period, RequestHeader, RequestLines};
use crate::lifecycle::{Event, KEPT_EVENTS};
use crate::requests::cause::Cause;
use crate::requests::record::RequestRecord;
use crate::timestamp::Timestamp;

/// How many requests each list names.
const LISTED: usize = 10;
/// The lines of a request count once if fewer than half this many others end between them.
const GENERATION: usize = 28_000;

/// The requests and events of a period, summed up. A request with several choices counts once.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Digest {
    /// How many requests there were.
    pub requests: u64,
    /// When the first of them arrived.
    pub first_arrived: Option<Timestamp>,
    /// When the last of them arrived.
    pub last_arrived: Option<Timestamp>,
    /// How many missed an SLO.
    pub missed: u64,
    /// Those, by the cause of their worst miss.
    pub misses_by_cause: BTreeMap<Cause, u64>,
    /// What to change about each of those causes, from its latest request.
    pub remedies: BTreeMap<Cause, Vec<String>>,
    /// The ten worst that ended: those that missed an SLO first, by the latency that missed it,
    /// and then the longest.
    pub worst: Vec<RequestRecord>,
    /// How many have no end, because they still run or the process was killed.
    pub unfinished: u64,
    /// The ten worst of those, as they were last seen.
    pub worst_unfinished: Vec<RequestRecord>,
    /// The latest 256 events, oldest first.
    pub events: Vec<Event>,
    /// Lines of a record that were torn or damaged, and so skipped.
    pub unreadable_lines: u64,
}

impl Digest {
    /// Sums up what a running monitor has kept.
    pub fn new(requests: &[RequestRecord], events: Vec<Event>, period: Period) -> Self {
        let mut builder = DigestBuilder::new(period);
        requests.iter().for_each(|request| builder.add_request(&RequestHeader::of(request), request));
        events.into_iter().for_each(|event| builder.add_event(event));
        builder.finish(|request| Some(request.clone()))
    }
}

/// A digest in the making. Of a request it keeps only a `Place`, from which it can be loaded.
pub(crate) struct DigestBuilder<Place> {
    period: Period,
    digest: Digest,
    /// The requests that may yet get another line, by a hash of id and arrival. When the first
    /// generation is full, the second is counted and forgotten.
    open: [HashMap<u64, RequestLines<Place>>; 2],
    hasher: RandomState,
    worst: Worst<Place>,
    worst_unfinished: Worst<Place>,
    latest_by_cause: BTreeMap<Cause, RequestLines<Place>>,
}

impl<Place: Clone> DigestBuilder<Place> {
    pub fn new(period: Period) -> Self {
        Self {
            period,
            digest: Digest::default(),
            open: Default::default(),
            hasher: RandomState::new(),
            worst: Worst(Vec::new()),
            worst_unfinished: Worst(Vec::new()),
            latest_by_cause: BTreeMap::new(),
        }
    }

    pub fn add_request(&mut self, header: &RequestHeader, place: Place) {
        let summary = header.summary();
        let key = self.hasher.hash_one((&header.id, summary.arrived));
        let [newer, older] = &mut self.open;
        match newer.get_mut(&key).or_else(|| older.get_mut(&key)) {
            Some(lines) => lines.add(summary, place),
            None => drop(newer.insert(key, RequestLines::new(summary, place))),
        }
        if self.open[0].len() >= GENERATION {
            self.start_generation();
        }
    }

    pub fn add_event(&mut self, event: Event) {
        if self.period.overlaps(event.at, 0) {
            self.digest.events.push(event);
        }
        if self.digest.events.len() >= 2 * KEPT_EVENTS {
            self.keep_latest_events();
        }
    }

    pub fn add_unreadable_line(&mut self) {
        self.digest.unreadable_lines += 1;
    }

    pub fn finish(mut self, load: impl Fn(Place) -> Option<RequestRecord>) -> Digest {
        for lines in std::mem::take(&mut self.open).into_iter().flat_map(HashMap::into_values) {
            self.count(lines);
        }
        self.keep_latest_events();
        let load_all = |worst: Worst<Place>| worst.0.into_iter().filter_map(|lines| lines.load(&load)).collect();
        let advice = |(cause, lines): (Cause, RequestLines<Place>)| Some((cause, lines.load(&load)?.advice()));
        let remedies = self.latest_by_cause.into_iter().filter_map(advice).collect();
        Digest {
            remedies,
            worst: load_all(self.worst),
            worst_unfinished: load_all(self.worst_unfinished),
            ..self.digest
        }
    }

    /// A running request stays open, since any number of others can end before it does.
    fn start_generation(&mut self) {
        self.open.swap(0, 1);
        for (key, lines) in std::mem::replace(&mut self.open[0], HashMap::with_capacity(GENERATION)) {
            if lines.summary.is_running && self.open[0].len() < GENERATION / 2 {
                self.open[0].insert(key, lines);
            } else {
                self.count(lines);
            }
        }
    }

    fn count(&mut self, lines: RequestLines<Place>) {
        if !lines.is_in(self.period) {
            return;
        }
        let summary = lines.summary;
        let digest = &mut self.digest;
        digest.requests += 1;
        digest.first_arrived = Some(digest.first_arrived.unwrap_or(summary.arrived).min(summary.arrived));
        digest.last_arrived = digest.last_arrived.max(Some(summary.arrived));
        if let Some(cause) = summary.cause {
            digest.missed += 1;
            *digest.misses_by_cause.entry(cause).or_default() += 1;
            if self.latest_by_cause.get(&cause).is_none_or(|latest| latest.summary.arrived < summary.arrived) {
                self.latest_by_cause.insert(cause, lines.clone());
            }
        }
        if summary.is_running {
            digest.unfinished += 1;
            self.worst_unfinished.offer(lines);
        } else {
            self.worst.offer(lines);
        }
    }

    fn keep_latest_events(&mut self) {
        let events = &mut self.digest.events;
        events.sort_by_key(|event| event.at);
        events.drain(..events.len().saturating_sub(KEPT_EVENTS));
    }
}

/// The worst requests so far, the very worst first.
struct Worst<Place>(Vec<RequestLines<Place>>);

impl<Place> Worst<Place> {
    fn offer(&mut self, lines: RequestLines<Place>) {
        let badness = |summary: &LineSummary| (summary.cause.is_some(), summary.felt_ns, summary.arrived);
        let position = self.0.partition_point(|kept| badness(&kept.summary) >= badness(&lines.summary));
        if position < LISTED {
            self.0.truncate(LISTED - 1);
            self.0.insert(position, lines);
        }
    }
}
