//! Follows which part of its life a request is in.

use std::time::Instant;

use crate::requests::log::RequestLog;
use crate::requests::part::Part;

/// A request's log, and what decides its part besides the steps' rosters.
#[doc(hidden)]
pub struct PartTracker {
    pub log: RequestLog,
    submitted: Instant,
    current: Part,
    /// Set from a preemption or a rank's failure until the next token, whatever the steps do meanwhile.
    interruption: Option<Part>,
    /// The number of the latest roster that gave it a place.
    placed_in: Option<u64>,
}

impl PartTracker {
    /// For a request that was being taken in from `arrived` until `submitted`.
    pub fn new(mut log: RequestLog, arrived: Instant, submitted: Instant) -> Self {
        log.enter(Part::Intake, arrived);
        Self { log, submitted, current: Part::Intake, interruption: None, placed_in: None }
    }

    pub fn start_waiting(&mut self, part: Part) {
        self.enter(part, self.submitted);
    }

    /// Roster number `roster` gives it a place from `at`.
    pub fn place(&mut self, roster: u64, part: Part, at: Instant) {
        self.placed_in = Some(roster);
        self.enter(self.interruption.unwrap_or(part), at);
    }

    /// It waits from `at`, unless roster number `roster` gave it a place.
    pub fn wait_unless_placed(&mut self, roster: u64, part: Part, at: Instant) {
        if part == Part::Restart && self.placed_in.is_some() {
            self.interruption = Some(part);
        }
        if self.placed_in != Some(roster) {
            self.enter(self.interruption.unwrap_or(part), at);
        }
    }

    pub fn preempt(&mut self) {
        self.interruption.get_or_insert(Part::Preempted);
    }

    /// A step that `ended` made a token, which is `handed_on` now. If another step follows, it starts
    /// at that same end, and so leaves nothing to `delivery`.
    pub fn token(&mut self, ended: Instant, handed_on: Instant) {
        self.interruption = None;
        // Another engine may hand a token on when a later step has begun already.
        if ended <= handed_on {
            self.enter(Part::Delivery, ended);
        }
        self.log.token(handed_on);
    }

    fn enter(&mut self, part: Part, at: Instant) {
        if std::mem::replace(&mut self.current, part) != part {
            self.log.enter(part, at);
        }
    }
}
