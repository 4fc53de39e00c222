//! The running requests and the latest ended ones, in bounded memory.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::requests::choices::TrackedRequest;
use crate::requests::record::RequestRecord;

pub(crate) const RECENT_REQUESTS: usize = 10_000;

#[derive(Debug)]
struct Ended {
    arrived: Instant,
    /// When the aggregator learnt of its end.
    added: Instant,
    record: Arc<RequestRecord>,
}

#[derive(Debug, Default)]
pub(crate) struct RecentRequests {
    running: Vec<Weak<TrackedRequest>>,
    ended: VecDeque<Ended>,
    /// Whether any ended request has made room for a later one.
    pub has_forgotten: bool,
}

impl RecentRequests {
    pub fn add_running(&mut self, request: Weak<TrackedRequest>) {
        self.running.push(request);
    }

    /// Forgets those whose logs are gone.
    pub fn prune_running(&mut self) {
        self.running.retain(|request| request.strong_count() > 0);
    }

    pub fn running(&self) -> Vec<Arc<TrackedRequest>> {
        self.running.iter().filter_map(Weak::upgrade).collect()
    }

    /// It keeps one in `divisor` of the usual number.
    pub fn add_ended(&mut self, now: Instant, arrived: Instant, record: Arc<RequestRecord>, divisor: usize) {
        let excess = (self.ended.len() + 1).saturating_sub(RECENT_REQUESTS / divisor);
        self.has_forgotten |= excess > 0;
        self.ended.drain(..excess);
        self.ended.push_back(Ended { arrived, added: now.max(arrived), record });
    }

    /// The `last` that ended, oldest first.
    pub fn last(&self, last: usize) -> Vec<Arc<RequestRecord>> {
        self.ended.iter().skip(self.ended.len().saturating_sub(last)).map(|ended| Arc::clone(&ended.record)).collect()
    }

    /// Those that ended after `since`, newest first, each with when.
    pub fn ended_since(&self, since: impl Fn(Instant) -> bool) -> Vec<(Instant, Arc<RequestRecord>)> {
        let recent = self.ended.iter().rev().take_while(|ended| since(ended.added));
        recent.map(|ended| (ended.added, Arc::clone(&ended.record))).collect()
    }

    /// The latest to arrive of the ended requests with this id.
    pub fn find(&self, id: &str) -> Option<Arc<RequestRecord>> {
        let named = self.ended.iter().filter(|ended| ended.record.has_id(id));
        named.max_by_key(|ended| ended.arrived).map(|ended| Arc::clone(&ended.record))
    }
}
