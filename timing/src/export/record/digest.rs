//! What went wrong in a period, on any number of engines.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::explain::shape_times::{ReplicaTimes, ShapeTimes, SlowReplica};
use crate::export::record::coverage::Coverage;
use crate::export::record::incident::{Incident, incidents_of, join_incidents};
use crate::export::record::request_header::{Period, RequestLines, sort_worst_first};
use crate::export::record::scan::Scan;
use crate::export::record::tally::{EngineTally, Tally, WORST_OF_DIGEST};
use crate::export::record::timeline::{TimelineBucket, rebucket};
use crate::lifecycle::{Event, KEPT_EVENTS};
use crate::requests::cause::Cause;
use crate::requests::record::RequestRecord;
use crate::timestamp::Timestamp;

/// The requests and events of a period, summed up. A request with several choices counts once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// What to change about each of those causes, from its latest request on the engine where it was commonest.
    pub remedies: BTreeMap<Cause, Vec<String>>,
    /// The misses and the faults, grouped, oldest first. Of more than 100, these are the gravest.
    pub incidents: Vec<Incident>,
    /// How many lesser incidents are left out.
    pub omitted_incidents: u64,
    /// The requests by their arrival, in up to about 120 buckets of one length. Empty ones are left out.
    pub timeline: Vec<TimelineBucket>,
    /// The engines that had a request or an event, in the order of their names.
    pub engines: Vec<EngineCounts>,
    /// Those that were slower than their peers on the same shapes, the slowest first.
    pub slow_replicas: Vec<SlowReplica>,
    /// What that is found from. A digest carries it so that the engines of several servers can be compared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) like_steps: Vec<ReplicaTimes>,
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
    /// What each record or server covers.
    pub sources: Vec<Coverage>,
    /// The servers and records that were asked, and are not in the figures.
    pub unanswered: Vec<Unanswered>,
}

/// One engine's share of a [`Digest`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineCounts {
    /// It is empty if its record names no engine.
    pub name: String,
    /// How many requests it had.
    pub requests: u64,
    /// How many of those missed an SLO.
    pub missed: u64,
}

/// A server that did not answer, or a record that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unanswered {
    /// The server's URL, or the record's path.
    pub url: String,
    /// What went wrong.
    pub reason: String,
}

impl Digest {
    /// Sums up these requests and events. It has no `sources`.
    pub fn new(requests: &[RequestRecord], events: Vec<Event>, period: Period) -> Self {
        let mut scan = Scan::new(period);
        requests.iter().for_each(|request| scan.add_from_memory(Arc::new(request.clone())));
        events.into_iter().for_each(|event| scan.add_event(event));
        Self::of_tally(&scan.finish(), period)
    }

    /// Adds up digests of one `period` that have no request in common.
    pub fn merge(digests: impl IntoIterator<Item = Self>, period: Period) -> Self {
        let mut sum = Self::default();
        let mut most_misses: BTreeMap<Cause, u64> = BTreeMap::new();
        for mut part in digests {
            for (&cause, &requests) in &part.misses_by_cause {
                *sum.misses_by_cause.entry(cause).or_default() += requests;
                let is_commonest_here = most_misses.get(&cause).is_none_or(|&most| most < requests);
                if is_commonest_here && let Some(remedies) = part.remedies.remove(&cause) {
                    most_misses.insert(cause, requests);
                    sum.remedies.insert(cause, remedies);
                }
            }
            sum.append(part);
        }
        sum.condense(period);
        sum
    }

    /// Prepares the digests of several sources for [`merge`](Self::merge). Servers on one host have the same name by
    /// default. Where two such ran at the same time, they are compared as two replicas, each with its source after its name.
    pub fn tell_namesakes_apart(digests: &mut [Self]) {
        let mut by_name: BTreeMap<String, BTreeMap<usize, Coverage>> = BTreeMap::new();
        for (index, digest) in digests.iter().enumerate() {
            let busy = digest.engines.iter().filter(|engine| engine.requests > 0).map(|engine| &engine.name);
            let names = busy.chain(digest.like_steps.iter().map(|steps| &steps.engine));
            for (name, source) in names.filter(|name| !name.is_empty()).zip(digest.sources.first().into_iter().cycle())
            {
                by_name.entry(name.clone()).or_default().insert(index, source.clone());
            }
        }
        for (name, sources) in &by_name {
            let has_namesake = |(_, own): &(&usize, &Coverage)| sources.values().any(|other| own.ran_beside(other));
            for (&index, source) in sources.iter().filter(has_namesake) {
                let digest = &mut digests[index];
                for steps in digest.like_steps.iter_mut().filter(|steps| steps.engine == *name) {
                    steps.engine = format!("{name} ({})", source.name);
                }
                let note = format!("Its engine {name} counts as one with another of that name; give each a --name.");
                digest.sources[0].notes.push(note);
            }
        }
    }

    /// Engines are summed up one by one and then merged, so that it does not matter which of them share a source.
    pub(crate) fn of_tally(tally: &Tally, period: Period) -> Self {
        let engines = tally.engines.iter().map(|(name, engine)| Self::of_engine(name, engine, period));
        Self { unreadable_lines: tally.unreadable_lines, ..Self::merge(engines, period) }
    }

    fn of_engine(name: &str, engine: &EngineTally, period: Period) -> Self {
        let events = engine.events();
        let (incidents, omitted_incidents) = incidents_of(name, engine, &events);
        let load = |worst: &[RequestLines]| worst.iter().filter_map(RequestLines::load).collect();
        let advice = |(&cause, lines): (&Cause, &RequestLines)| Some((cause, lines.load()?.advice()));
        let like_steps = |(config, shapes): (&String, &ShapeTimes)| ReplicaTimes {
            engine: name.to_owned(),
            config: config.clone(),
            shapes: shapes.clone(),
        };
        let mut digest = Self {
            like_steps: engine.like_steps.iter().map(like_steps).collect(),
            first_arrived: engine.arrivals.map(|(first, _)| first),
            last_arrived: engine.arrivals.map(|(_, last)| last),
            remedies: engine.latest_by_cause.iter().filter_map(advice).collect(),
            incidents,
            omitted_incidents,
            worst: load(&engine.worst.0),
            unfinished: engine.unfinished,
            worst_unfinished: load(&engine.worst_unfinished.0),
            events,
            ..Self::default()
        };
        for (&(cause, second), &requests) in &engine.counts.values {
            let mut bucket = TimelineBucket::empty(second, engine.counts.seconds);
            if let Some(cause) = cause {
                bucket.add_misses(cause, requests);
                *digest.misses_by_cause.entry(cause).or_default() += requests;
            } else {
                bucket.requests = requests;
            }
            digest.requests += bucket.requests;
            digest.missed += bucket.missed;
            digest.timeline.push(bucket);
        }
        digest.engines = vec![EngineCounts { name: name.to_owned(), requests: digest.requests, missed: digest.missed }];
        digest.condense_timeline(period);
        digest
    }

    /// Adds the counts and the lists of `part`, but not what it has by cause.
    fn append(&mut self, part: Self) {
        self.requests += part.requests;
        self.first_arrived = self.first_arrived.into_iter().chain(part.first_arrived).min();
        self.last_arrived = self.last_arrived.max(part.last_arrived);
        self.missed += part.missed;
        self.incidents.extend(part.incidents);
        self.omitted_incidents += part.omitted_incidents;
        self.timeline.extend(part.timeline);
        self.engines.extend(part.engines);
        self.like_steps.extend(part.like_steps);
        self.worst.extend(part.worst);
        self.unfinished += part.unfinished;
        self.worst_unfinished.extend(part.worst_unfinished);
        self.events.extend(part.events);
        self.unreadable_lines += part.unreadable_lines;
        self.sources.extend(part.sources);
        self.unanswered.extend(part.unanswered);
    }

    /// Puts the lists in order, joins what belongs together in them, and cuts them to their lengths.
    fn condense(&mut self, period: Period) {
        let (incidents, omitted) = join_incidents(std::mem::take(&mut self.incidents));
        self.incidents = incidents;
        self.omitted_incidents += omitted;
        self.condense_timeline(period);
        self.engines.sort_by(|a, b| a.name.cmp(&b.name));
        self.engines.dedup_by(|later, kept| {
            let is_same = later.name == kept.name;
            if is_same {
                kept.requests += later.requests;
                kept.missed += later.missed;
            }
            is_same
        });
        self.compare_replicas();
        for worst in [&mut self.worst, &mut self.worst_unfinished] {
            sort_worst_first(worst);
            worst.truncate(WORST_OF_DIGEST);
        }
        self.events.sort_by_key(|event| event.at);
        self.events.drain(..self.events.len().saturating_sub(KEPT_EVENTS));
    }

    fn compare_replicas(&mut self) {
        self.like_steps.sort_by(|a, b| (&a.engine, &a.config).cmp(&(&b.engine, &b.config)));
        self.like_steps.dedup_by(|later, kept| {
            let is_same = later.engine == kept.engine && later.config == kept.config;
            if is_same {
                kept.shapes.add(&later.shapes);
            }
            is_same
        });
        self.slow_replicas = SlowReplica::among(&self.like_steps);
    }

    /// For showing it. It can then no longer be merged with another to compare their engines.
    pub fn without_like_steps(self) -> Self {
        Self { like_steps: Vec::new(), ..self }
    }

    fn condense_timeline(&mut self, period: Period) {
        if let Some((first, last)) = period.since.or(self.first_arrived).zip(period.until.or(self.last_arrived)) {
            self.timeline = rebucket(std::mem::take(&mut self.timeline), first..=last);
        }
    }
}
