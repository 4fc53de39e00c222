//! A request with its choices. It arrives with the first of them and ends with the last, so the
//! aggregator and all that reads from it see one request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::requests::part::Parts;
use crate::requests::timeline::{Outcome, RequestTimeline};
use crate::sync::lock;

/// Beyond this many requests that wait for choices that were announced, the oldest ends without them.
const MAX_INCOMPLETE: usize = 10_000;

/// The arrival and the id, which the choices of one request share.
type Key = (Instant, String);

#[derive(Debug)]
pub(crate) struct TrackedRequest {
    key: Key,
    /// One for each log, in the order of their opening. A log that was dropped unfinished leaves `None`.
    timelines: Mutex<Vec<Option<RequestTimeline>>>,
}

impl TrackedRequest {
    pub fn arrived(&self) -> Instant {
        self.key.0
    }

    pub fn has_id(&self, id: &str) -> bool {
        lock(&self.timelines).iter().flatten().any(|timeline| timeline.info.has_id(id))
    }

    /// A copy, so that no token waits while they are explained.
    pub fn timelines(&self) -> Vec<RequestTimeline> {
        lock(&self.timelines).iter().flatten().cloned().collect()
    }

    /// The parts that its record would have now.
    pub fn parts(&self, now: Instant) -> Parts {
        let timelines = lock(&self.timelines);
        timelines
            .iter()
            .flatten()
            .map(|timeline| timeline.whole(now).parts)
            .max_by_key(Parts::total_ns)
            .unwrap_or_default()
    }

    /// Changes the timeline that the log number `index` writes.
    pub fn update<T>(&self, index: usize, change: impl FnOnce(&mut RequestTimeline) -> T) -> T {
        change(lock(&self.timelines)[index].as_mut().expect("a life lasts as long as its log"))
    }

    /// Whether [`RequestInfo::choices`](crate::RequestInfo::choices) announces more choices than have
    /// begun. One refusal stands for all of them.
    fn awaits_choices(&self) -> bool {
        let timelines = lock(&self.timelines);
        let choices = || timelines.iter().flatten().filter(|timeline| timeline.is_choice);
        let is_refused =
            choices().any(|timeline| matches!(timeline.outcome(), Some(Outcome::Rejected | Outcome::Invalid)));
        !is_refused && choices().any(|timeline| timelines.len() < timeline.info.choices)
    }
}

/// The requests that further choices can still join.
#[derive(Debug, Default)]
pub(crate) struct OpenRequests {
    /// Each with the number of its logs that are open.
    requests: BTreeMap<Key, (Arc<TrackedRequest>, usize)>,
    /// Those that have no open log, and wait for more choices.
    incomplete: BTreeSet<Key>,
}

impl OpenRequests {
    /// Adds `timeline` to its request, and gives its index there. The request is new if that is 0.
    pub fn open(&mut self, timeline: RequestTimeline) -> (Arc<TrackedRequest>, usize) {
        let key = (timeline.arrived, timeline.info.id.clone());
        self.incomplete.remove(&key);
        let new = |key: &Key| (Arc::new(TrackedRequest { key: key.clone(), timelines: Mutex::default() }), 0);
        let (request, open_logs) = self.requests.entry(key).or_insert_with_key(new);
        *open_logs += 1;
        let mut timelines = lock(&request.timelines);
        timelines.push(Some(timeline));
        (Arc::clone(request), timelines.len() - 1)
    }

    /// Closes the log number `index`, and gives the request that ends by that, if any does.
    pub fn close(&mut self, request: &TrackedRequest, index: usize) -> Option<Arc<TrackedRequest>> {
        lock(&request.timelines)[index].take_if(|timeline| timeline.ended.is_none());
        let (_, open_logs) = self.requests.get_mut(&request.key)?;
        *open_logs -= 1;
        if *open_logs > 0 {
            return None;
        }
        if !request.awaits_choices() {
            return self.end(&request.key);
        }
        self.incomplete.insert(request.key.clone());
        if self.incomplete.len() <= MAX_INCOMPLETE {
            return None;
        }
        let oldest = self.incomplete.pop_first()?;
        self.end(&oldest)
    }

    /// A request whose logs were all dropped unfinished has nothing to report.
    fn end(&mut self, key: &Key) -> Option<Arc<TrackedRequest>> {
        let (request, _) = self.requests.remove(key)?;
        let has_lives = lock(&request.timelines).iter().any(Option::is_some);
        has_lives.then_some(request)
    }
}
