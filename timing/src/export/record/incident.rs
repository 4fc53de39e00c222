//! Incidents: each engine's episodes in words, joined where engines had the same trouble at the same time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::export::record::episodes::{Episode, WINDOW_SECONDS, episodes};
use crate::export::record::request_header::{RequestLines, sort_worst_first};
use crate::export::record::tally::{EngineTally, WORST_OF_INCIDENT, Worst};
use crate::export::record::timeline::Additive;
use crate::lifecycle::{Event, EventKind};
use crate::requests::cause::Cause;
use crate::requests::record::RequestRecord;
use crate::timestamp::Timestamp;

const MAX_INCIDENTS: usize = 100;
const MAX_EVENTS: usize = 20;
/// Things this close count as at the same time. Machines' clocks differ, and a stall is noted only after its end.
const SAME_TIME_SECONDS: u64 = 10;
/// Where incidents must be left out, a fault weighs as much as this many misses.
const MISSES_PER_FAULT: u64 = 100;
const FAULT_REMEDY: &str = "Read the log of the engine and of its machine from just before the event.";

/// Misses and events that an operator would look into as one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Incident {
    /// When its first late request arrived, or its first fault happened.
    pub began: Timestamp,
    /// When its last miss was over, or the engine was ready again.
    pub ended: Timestamp,
    /// The names of its engines.
    pub engines: Vec<String>,
    /// The tiers of the requests that missed.
    pub tiers: Vec<String>,
    /// How many requests missed an SLO.
    pub missed: u64,
    /// How many arrived on its engines, on each while that one was affected.
    pub requests: u64,
    /// The misses by the cause of their worst miss, the largest first.
    pub causes: Vec<IncidentCause>,
    /// Whether these are the misses that came again and again over a long time, rather than one burst.
    pub is_steady: bool,
    /// Those of its engines that hung or failed, and were not ready again in the period.
    #[serde(default)]
    pub unrecovered: Vec<String>,
    /// One sentence.
    pub summary: String,
    /// What to change about its first cause.
    pub remedies: Vec<String>,
    /// Up to three requests, the worst first. At least one has its first cause.
    pub worst: Vec<RequestRecord>,
    /// Up to 20 of its engines' events, oldest first.
    pub events: Vec<Event>,
    /// The change of settings that would have helped most, where a simulation has found one.
    pub best_change: Option<String>,
}

/// One cause of an [`Incident`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IncidentCause {
    /// The cause.
    pub cause: Cause,
    /// [`Cause::clause`].
    pub clause: String,
    /// How many requests missed for it.
    pub requests: u64,
}

/// Incidents of different engines join only if this is the same.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Story {
    Fault { kind: String },
    Burst(Option<Cause>),
    Steady { cause: Option<Cause>, window: u64 },
}

/// One engine's incidents, and how many minor ones were left out.
pub(crate) fn incidents_of(name: &str, engine: &EngineTally, events: &[Event]) -> (Vec<Incident>, u64) {
    let mut episodes = episodes(engine, events);
    let omitted = keep_gravest(&mut episodes, |episode| (gravity(episode.missed(), episode.has_fault), episode.began));
    (episodes.iter().map(|episode| Incident::new(name, engine, episode, events)).collect(), omitted)
}

/// Joins the incidents that tell the same story at the same time. Gives them oldest first, and how many were left out.
pub(crate) fn join_incidents(incidents: Vec<Incident>) -> (Vec<Incident>, u64) {
    let mut by_story: BTreeMap<Story, Vec<Incident>> = BTreeMap::new();
    for incident in incidents {
        by_story.entry(incident.story()).or_default().push(incident);
    }
    let mut all = Vec::new();
    for mut alike in by_story.into_values() {
        alike.sort_by(|a, b| (a.began, &a.engines).cmp(&(b.began, &b.engines)));
        let mut joined: Vec<Incident> = Vec::new();
        for incident in alike {
            match joined.last_mut().filter(|last| last.goes_on_in(&incident)) {
                Some(last) => last.join(incident),
                None => joined.push(incident),
            }
        }
        all.extend(joined);
    }
    let omitted = keep_gravest(&mut all, |incident| (incident.gravity(), incident.began));
    all.sort_by(|a, b| (a.began, &a.engines).cmp(&(b.began, &b.engines)));
    (all, omitted)
}

fn gravity(missed: u64, has_fault: bool) -> u64 {
    missed + if has_fault { MISSES_PER_FAULT } else { 0 }
}

/// Gives how many it dropped.
fn keep_gravest<T>(items: &mut Vec<T>, gravity: impl Fn(&T) -> (u64, Timestamp)) -> u64 {
    items.sort_by_cached_key(|item| Reverse(gravity(item)));
    items.drain(MAX_INCIDENTS.min(items.len())..).count() as u64
}

impl Incident {
    /// Ranks incidents where not all can be shown. It is the number of misses, and a hundred more for a fault.
    pub fn gravity(&self) -> u64 {
        gravity(self.missed, self.fault().is_some())
    }

    fn new(name: &str, engine: &EngineTally, episode: &Episode, events: &[Event]) -> Self {
        let &Episode { began, ended, is_steady, .. } = episode;
        let causes = ranked(episode.slots.iter().map(|&(cause, misses)| (cause, misses.requests)));
        let mut of_first_cause = Worst::<WORST_OF_INCIDENT>::default();
        let mut of_others = of_first_cause.clone();
        for &(cause, misses) in &episode.slots {
            if cause == causes[0].cause { &mut of_first_cause } else { &mut of_others }.add(&misses.worst);
        }
        let tiers = episode.slots.iter().flat_map(|(_, misses)| &misses.tiers);
        let is_its_own = |event: &&Event| {
            let is_near = began.second() <= event.at.second() + SAME_TIME_SECONDS
                && event.at.second() <= ended.second() + SAME_TIME_SECONDS;
            let explains = [EventKind::Stall, EventKind::Regression, EventKind::SlowReplica, EventKind::Dropped]
                .into_iter()
                .any(|kind| event.is(kind));
            let is_routine = event.is(EventKind::Ready) && !episode.has_fault;
            !is_steady && !is_routine && ((began..=ended).contains(&event.at) || (is_near && explains))
        };
        let is_outage = |event: &&Event| event.is(EventKind::Hang) || event.is(EventKind::Failure);
        let latest_change = events.iter().rfind(|event| is_outage(event) || event.is(EventKind::Ready));
        let is_unrecovered = latest_change.is_some_and(|event| is_outage(&event) && is_its_own(&event));
        let mut incident = Self {
            began,
            ended,
            engines: vec![name.to_owned()],
            tiers: distinct(tiers.map(ToString::to_string)),
            missed: episode.missed(),
            requests: engine.requests_between(began, ended),
            causes,
            is_steady,
            unrecovered: Vec::from_iter(is_unrecovered.then(|| name.to_owned())),
            summary: String::new(),
            remedies: Vec::new(),
            worst: of_first_cause.0.iter().chain(&of_others.0).filter_map(RequestLines::load).collect(),
            events: events.iter().filter(is_its_own).cloned().collect(),
            best_change: None,
        };
        incident.describe();
        incident
    }

    fn first_cause(&self) -> Option<Cause> {
        self.causes.first().map(|first| first.cause)
    }

    fn fault(&self) -> Option<&Event> {
        self.events.iter().find(|event| event.is_fault())
    }

    fn story(&self) -> Story {
        match self.fault() {
            Some(fault) => Story::Fault { kind: fault.kind.clone() },
            None if self.is_steady => {
                Story::Steady { cause: self.first_cause(), window: self.began.second() / WINDOW_SECONDS }
            }
            None => Story::Burst(self.first_cause()),
        }
    }

    /// In a large fleet some engine always has a burst, and those must not chain up without end.
    fn goes_on_in(&self, later: &Self) -> bool {
        let latest_start = (self.ended.second() + SAME_TIME_SECONDS).min(self.began.second() + WINDOW_SECONDS);
        self.is_steady || later.began.second() <= latest_start
    }

    fn join(&mut self, other: Self) {
        self.began = self.began.min(other.began);
        self.ended = self.ended.max(other.ended);
        self.engines = distinct(self.engines.drain(..).chain(other.engines));
        self.tiers = distinct(self.tiers.drain(..).chain(other.tiers));
        self.unrecovered = distinct(self.unrecovered.drain(..).chain(other.unrecovered));
        self.missed += other.missed;
        self.requests += other.requests;
        self.causes = ranked(self.causes.iter().chain(&other.causes).map(|share| (share.cause, share.requests)));
        self.worst.extend(other.worst);
        self.events.extend(other.events);
        // It was found for one part alone.
        self.best_change = None;
        self.describe();
    }

    /// Cuts its lists to their lengths, and puts it in words.
    fn describe(&mut self) {
        self.events.sort_by_key(|event| (!event.is_fault(), event.at));
        self.events.truncate(MAX_EVENTS);
        self.events.sort_by_key(|event| event.at);

        sort_worst_first(&mut self.worst);
        let example = self.worst.iter().position(|request| request.cause == self.first_cause());
        // The advice of these requests only leads back to the incident's events.
        let is_of_fault = matches!(self.first_cause(), Some(Cause::Failed | Cause::Restart | Cause::Unknown))
            && self.fault().is_some();
        self.remedies = match example {
            Some(example) if !is_of_fault => self.worst[example].advice(),
            _ => self.fault().map(|_| FAULT_REMEDY.to_owned()).into_iter().collect(),
        };
        if let Some(example) = example.filter(|&example| example >= WORST_OF_INCIDENT) {
            self.worst.swap(example, WORST_OF_INCIDENT - 1);
        }
        self.worst.truncate(WORST_OF_INCIDENT);
        self.summary = self.sentence();
    }

    fn sentence(&self) -> String {
        let place = match &self.engines[..] {
            [name] if name.is_empty() => String::new(),
            [name] => format!(" on {name}"),
            [first, second] => format!(" on {first} and {second}"),
            names => format!(" on {} engines", names.len()),
        };
        let noun = if self.requests == 1 { "request" } else { "requests" };
        let misses = format!("{} of {} {noun} missed an SLO", self.missed, self.requests);
        let reason = self.reason();
        let Some(fault) = self.fault() else {
            let opening = if self.is_steady { "Over a long stretch, " } else { "" };
            return format!("{opening}{misses}{place}{reason}.");
        };
        let what = if fault.is(EventKind::Hang) {
            "a hang"
        } else if fault.is(EventKind::Restart) {
            "a restart after a fault"
        } else if fault.is(EventKind::Killed) {
            "a restart after the stepwatch process was killed"
        } else {
            "a failure"
        };
        let outcome = if self.missed == 0 { String::new() } else { format!(", and {misses}{reason}") };
        format!("There was {what}{place}{outcome}.")
    }

    /// The clause that ends a sentence on its misses. It says "mostly" only of a cause that has most of them.
    fn reason(&self) -> String {
        let Some(first) = self.causes.first() else { return String::new() };
        let extent = match first.requests {
            all if all == self.missed => "",
            most if 2 * most > self.missed => "mostly ",
            _ => "for several causes, most often ",
        };
        match first.cause {
            Cause::Unknown => format!(", {extent}with no cause that the evidence names"),
            _ => format!(", {extent}because {}", first.clause),
        }
    }
}

fn ranked(misses: impl Iterator<Item = (Cause, u64)>) -> Vec<IncidentCause> {
    let mut sums: BTreeMap<Cause, u64> = BTreeMap::new();
    misses.for_each(|(cause, requests)| *sums.entry(cause).or_default() += requests);
    let named = |(cause, requests): (Cause, u64)| IncidentCause { cause, clause: cause.clause().to_owned(), requests };
    let mut causes: Vec<IncidentCause> = sums.into_iter().map(named).collect();
    causes.sort_by_key(|share| Reverse(share.requests));
    causes
}

fn distinct(names: impl Iterator<Item = String>) -> Vec<String> {
    names.collect::<BTreeSet<_>>().into_iter().collect()
}
