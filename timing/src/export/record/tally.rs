//! Each engine's requests and events, counted in bounded memory. Tallies add up exactly, in any order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::explain::shape_times::{LikeSteps, ShapeTimes};
use crate::export::record::request_header::{Period, RequestLines};
use crate::export::record::timeline::{Additive, Slots};
use crate::lifecycle::{Event, EventKind, KEPT_EVENTS};
use crate::requests::cause::Cause;
use crate::timestamp::Timestamp;

/// How many requests each of a digest's lists names.
pub(crate) const WORST_OF_DIGEST: usize = 10;
pub(crate) const WORST_OF_INCIDENT: usize = 3;
/// A busy engine's arrivals are then counted by the second over hours, and in 5 or 10 s over a day.
const MAX_COUNTS: usize = 32_768;
/// That is five causes in every minute of a day.
const MAX_MISS_SLOTS: usize = 8_192;
/// Misses in the same minute are never apart by the gap that ends an incident, so such slots lose nothing.
const MISS_SLOT_SECONDS: u64 = 60;
/// Stalls can be frequent, and must not push a fault out. So this many other events are kept beside the latest.
const MAX_LIFECYCLE_EVENTS: usize = 1_024;
/// An engine that has run with more sets of settings than this is compared under the first.
const MAX_CONFIGS: usize = 16;

/// A request, with what it is counted under.
#[derive(Clone, Debug)]
pub(crate) struct Counted {
    pub engine: Arc<str>,
    pub tier: Arc<str>,
    pub lines: RequestLines,
}

#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub engines: BTreeMap<Arc<str>, EngineTally>,
    pub unreadable_lines: u64,
}

impl Tally {
    /// It counts only if it is in `period`.
    pub fn add_request(&mut self, request: Counted, period: Period) {
        if request.lines.is_in(period) {
            self.engines.entry(request.engine).or_default().add_request(request.tier, request.lines);
        }
    }

    /// It counts only if it is in `period`.
    pub fn add_event(&mut self, event: Event, period: Period) {
        if period.overlaps(event.at, 0) {
            self.engines.entry(event.engine.as_str().into()).or_default().add_event(event);
        }
    }

    /// They count only if some of them are in `period`.
    pub fn add_like_steps(&mut self, engine: Arc<str>, steps: &LikeSteps, period: Period) {
        let is_in = period.until.is_none_or(|until| steps.started_at <= until);
        if is_in && period.since.is_none_or(|since| since <= steps.ended_at) {
            self.engines.entry(engine).or_default().add_like_steps(&steps.times.config, &steps.times.shapes);
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        self.unreadable_lines += other.unreadable_lines;
        for (name, engine) in &other.engines {
            self.engines.entry(Arc::clone(name)).or_default().add_all(engine);
        }
    }

    /// Roughly how much memory it takes.
    pub fn bytes(&self) -> usize {
        let of_engine = |engine: &EngineTally| {
            let requests = engine.worst.0.len() + engine.worst_unfinished.0.len() + engine.latest_by_cause.len();
            1_500
                + 40 * engine.counts.values.len()
                + 500 * (engine.misses.values.len() + engine.events.len())
                + 150 * requests
                + 40 * engine.like_steps.values().map(ShapeTimes::len).sum::<usize>()
        };
        self.engines.values().map(of_engine).sum()
    }
}

#[derive(Debug)]
pub(crate) struct EngineTally {
    /// The first and the last arrival.
    pub arrivals: Option<(Timestamp, Timestamp)>,
    pub unfinished: u64,
    /// By arrival. Under `None` are all requests, and under a cause those that missed for it.
    pub counts: Slots<Option<Cause>, u64>,
    /// By arrival.
    pub misses: Slots<Cause, Misses>,
    pub worst: Worst<WORST_OF_DIGEST>,
    pub worst_unfinished: Worst<WORST_OF_DIGEST>,
    pub latest_by_cause: BTreeMap<Cause, RequestLines>,
    /// By the digest of its model and settings, which a restart can change.
    pub like_steps: BTreeMap<String, ShapeTimes>,
    events: Vec<Event>,
}

impl Default for EngineTally {
    fn default() -> Self {
        Self {
            arrivals: None,
            unfinished: 0,
            counts: Slots::new(1, MAX_COUNTS),
            misses: Slots::new(MISS_SLOT_SECONDS, MAX_MISS_SLOTS),
            worst: Worst::default(),
            worst_unfinished: Worst::default(),
            latest_by_cause: BTreeMap::new(),
            like_steps: BTreeMap::new(),
            events: Vec::new(),
        }
    }
}

impl EngineTally {
    /// Oldest first.
    pub fn events(&self) -> Vec<Event> {
        kept_events(self.events.clone())
    }

    /// How many requests arrived from `began` to `ended`, to the nearest slot.
    pub fn requests_between(&self, began: Timestamp, ended: Timestamp) -> u64 {
        self.counts.within(None, began.second()..=ended.second()).sum()
    }

    fn add_request(&mut self, tier: Arc<str>, lines: RequestLines) {
        let summary = lines.summary;
        let second = summary.arrived.second();
        self.arrivals = widened(self.arrivals, Some((summary.arrived, summary.arrived)));
        self.counts.add(None, second, &1);
        if let Some(cause) = summary.cause {
            let ended = summary.arrived.after(summary.missed_within_ns);
            let worst = Worst(vec![lines.clone()]);
            let miss = Misses { requests: 1, began: summary.arrived, ended, tiers: vec![tier], worst };
            self.counts.add(Some(cause), second, &1);
            self.misses.add(cause, second, &miss);
            self.offer_latest(cause, &lines);
        }
        if summary.is_running {
            self.unfinished += 1;
            self.worst_unfinished.offer(&lines);
        } else {
            self.worst.offer(&lines);
        }
    }

    fn add_event(&mut self, event: Event) {
        self.events.push(event);
        if self.events.len() >= 2 * (KEPT_EVENTS + MAX_LIFECYCLE_EVENTS) {
            self.events = kept_events(std::mem::take(&mut self.events));
        }
    }

    fn add_like_steps(&mut self, config: &str, shapes: &ShapeTimes) {
        if self.like_steps.len() < MAX_CONFIGS || self.like_steps.contains_key(config) {
            self.like_steps.entry(config.to_owned()).or_default().add(shapes);
        }
    }

    fn add_all(&mut self, other: &Self) {
        other.like_steps.iter().for_each(|(config, shapes)| self.add_like_steps(config, shapes));
        self.arrivals = widened(self.arrivals, other.arrivals);
        self.unfinished += other.unfinished;
        self.counts.add_all(&other.counts);
        self.misses.add_all(&other.misses);
        self.worst.add(&other.worst);
        self.worst_unfinished.add(&other.worst_unfinished);
        other.latest_by_cause.iter().for_each(|(&cause, lines)| self.offer_latest(cause, lines));
        other.events.iter().for_each(|event| self.add_event(event.clone()));
    }

    fn offer_latest(&mut self, cause: Cause, lines: &RequestLines) {
        if self.latest_by_cause.get(&cause).is_none_or(|latest| latest.summary.arrived < lines.summary.arrived) {
            self.latest_by_cause.insert(cause, lines.clone());
        }
    }
}

/// The shortest span that holds both.
pub(crate) fn widened(
    a: Option<(Timestamp, Timestamp)>,
    b: Option<(Timestamp, Timestamp)>,
) -> Option<(Timestamp, Timestamp)> {
    a.into_iter().chain(b).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

fn kept_events(mut events: Vec<Event>) -> Vec<Event> {
    events.sort_by_key(|event| event.at);
    let latest = events.split_off(events.len().saturating_sub(KEPT_EVENTS));
    events.retain(|event| !event.is(EventKind::Stall) && !event.is(EventKind::Dropped));
    events.drain(..events.len().saturating_sub(MAX_LIFECYCLE_EVENTS));
    events.extend(latest);
    events
}

/// The requests of one slot that missed for one cause.
#[derive(Clone, Debug)]
pub(crate) struct Misses {
    pub requests: u64,
    pub began: Timestamp,
    pub ended: Timestamp,
    pub tiers: Vec<Arc<str>>,
    pub worst: Worst<WORST_OF_INCIDENT>,
}

impl Additive for Misses {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.began = self.began.min(other.began);
        self.ended = self.ended.max(other.ended);
        for tier in &other.tiers {
            if !self.tiers.contains(tier) {
                self.tiers.push(Arc::clone(tier));
            }
        }
        self.worst.add(&other.worst);
    }
}

/// The worst requests so far, the very worst first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Worst<const COUNT: usize>(pub Vec<RequestLines>);

impl<const COUNT: usize> Worst<COUNT> {
    fn offer(&mut self, lines: &RequestLines) {
        let rank = |lines: &RequestLines| Reverse(lines.summary.badness());
        let position = self.0.partition_point(|kept| rank(kept) <= rank(lines));
        if position < COUNT {
            self.0.truncate(COUNT - 1);
            self.0.insert(position, lines.clone());
        }
    }
}

impl<const COUNT: usize> Additive for Worst<COUNT> {
    fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|lines| self.offer(lines));
    }
}
