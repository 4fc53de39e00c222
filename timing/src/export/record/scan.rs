//! Tallying lines, so that a request counts once however many lines it has.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};

use crate::explain::shape_times::LikeSteps;
use crate::export::record::coverage::Activity;
use crate::export::record::file::Place;
use crate::export::record::request_header::{Period, RequestHeader, RequestLines, Stored};
use crate::export::record::tally::{Counted, Tally};
use crate::lifecycle::Event;
use crate::requests::record::RequestRecord;

/// The lines of a request count once if fewer than half this many others end between them.
const GENERATION: usize = 28_000;
/// Further engines and tiers are counted under [`OTHER_NAMES`], so that no record can make a reader keep more.
const MAX_NAMES: usize = 1_024;
const OTHER_NAMES: &str = "(others)";

/// Requests by a hash of their id, engine and arrival.
pub(crate) type Requests = HashMap<u64, Counted>;

/// It is keyed, because ids are clients' text, and it is the same for every scan of a process.
pub(crate) fn hash_of(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

pub(crate) struct Scan {
    period: Period,
    tally: Tally,
    /// The requests that may yet get another line. When the first generation is full, the second is counted and forgotten.
    open: [Requests; 2],
    names: HashSet<Arc<str>>,
}

impl Scan {
    pub fn new(period: Period) -> Self {
        Self::resume(period, Requests::new())
    }

    /// Goes on with the requests that were `running` at a [`pause`](Self::pause).
    pub fn resume(period: Period, running: Requests) -> Self {
        Self { period, tally: Tally::default(), open: [running, Requests::new()], names: HashSet::new() }
    }

    /// `activity` and `see_request` learn of the line whether or not it is in the period.
    pub fn add_line(
        &mut self,
        r#type: Option<&str>,
        line: &[u8],
        place: Place,
        activity: &mut Activity,
        see_request: impl FnOnce(&RequestHeader),
    ) {
        let read = match r#type {
            Some("request" | "running") => RequestHeader::parse(line).map(|header| {
                activity.lacks_engines |= header.engine.is_empty();
                see_request(&header);
                let engine = self.add_request(&header, Stored::Record(place));
                activity.add_request(engine, &header.summary());
            }),
            Some("event") => serde_json::from_slice(line).ok().map(|mut event: Event| {
                let engine =
                    self.name(if event.engine.is_empty() { &place.file.default_engine } else { &event.engine });
                event.engine = engine.to_string();
                activity.add_event(engine, &event);
                self.add_event(event);
            }),
            Some("like_steps") => serde_json::from_slice(line).ok().map(|steps: LikeSteps| {
                activity.add_span(steps.started_at, steps.ended_at);
                self.add_like_steps(&steps);
            }),
            other => other.map(drop),
        };
        self.tally.unreadable_lines += u64::from(read.is_none());
    }

    pub fn add_from_memory(&mut self, request: Arc<RequestRecord>) {
        self.add_request(&RequestHeader::of(&request), Stored::Memory(Arc::clone(&request)));
    }

    pub fn add_event(&mut self, event: Event) {
        self.tally.add_event(event, self.period);
    }

    pub fn add_like_steps(&mut self, steps: &LikeSteps) {
        let engine = self.name(&steps.times.engine);
        self.tally.add_like_steps(engine, steps, self.period);
    }

    /// Gives the tally of the requests that have ended, and those that may yet end.
    pub fn pause(mut self) -> (Tally, Requests) {
        let mut running = Requests::new();
        for generation in std::mem::take(&mut self.open) {
            self.count_ended(generation, &mut running);
        }
        (self.tally, running)
    }

    pub fn finish(self) -> Tally {
        let period = self.period;
        let (mut tally, running) = self.pause();
        running.into_values().for_each(|request| tally.add_request(request, period));
        tally
    }

    /// Gives the name of its engine.
    fn add_request(&mut self, header: &RequestHeader, place: Stored) -> Arc<str> {
        let summary = header.summary();
        let engine = self.name(place.engine_or_default(&header.engine));
        let tier = self.name(&header.tier);
        let key = hash_of((&header.id, &engine, summary.arrived));
        let [newer, older] = &mut self.open;
        match newer.get_mut(&key).or_else(|| older.get_mut(&key)) {
            Some(request) => request.lines.add(summary, place),
            None => {
                newer.insert(
                    key,
                    Counted { engine: Arc::clone(&engine), tier, lines: RequestLines::new(summary, place) },
                );
            }
        }
        if self.open[0].len() >= GENERATION {
            let [newer, older] = std::mem::take(&mut self.open);
            let mut running = Requests::with_capacity(GENERATION);
            self.count_ended(older, &mut running);
            self.open = [running, newer];
        }
        engine
    }

    /// A running request stays open, since any number of others can end before it does.
    fn count_ended(&mut self, requests: Requests, running: &mut Requests) {
        for (key, request) in requests {
            if request.lines.summary.is_running && running.len() < GENERATION / 2 {
                running.insert(key, request);
            } else {
                self.tally.add_request(request, self.period);
            }
        }
    }

    fn name(&mut self, text: &str) -> Arc<str> {
        if let Some(name) = self.names.get(text) {
            return Arc::clone(name);
        }
        let name: Arc<str> = if self.names.len() < MAX_NAMES { text } else { OTHER_NAMES }.into();
        self.names.insert(Arc::clone(&name));
        name
    }
}
