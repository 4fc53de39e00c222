//! Follows another engine's requests through its steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::remote::protocol::{Arrival, Step};

use super::reorder::{REORDER_WINDOW, ReorderBuffer};
use crate::PartTracker;
use crate::StepKind;
use crate::{Monitor, Outcome, Part, RequestInfo};

const MAX_OPEN: usize = 65_536;
/// A request that nothing has mentioned for this long has lost its end.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// Something that happened to requests that have arrived.
pub(super) enum RequestEvent {
    Step { step: Box<Step>, started: Instant },
    Admitted { request: String, prompt_tokens: u32, cached_tokens: u32 },
    Tokens(Vec<String>),
    Preempted(String),
    Ended(String, Outcome),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Waiting,
    Admitted,
    Answering,
}

struct Open {
    parts: PartTracker,
    stage: Stage,
    prompt_tokens: u32,
    /// The start of the first step that it was in, and the end of the latest.
    stepped: Option<(Instant, Instant)>,
    mentioned: Instant,
}

impl Open {
    fn place(&mut self, roster: u64, part: Part, started: Instant, ended: Instant) {
        self.parts.place(roster, part, started);
        self.stepped = Some((self.stepped.map_or(started, |(first, _)| first), ended));
    }

    fn admit(&mut self, at: Instant, prompt_tokens: u32, cached_tokens: u32) {
        if self.stage == Stage::Waiting {
            self.stage = Stage::Admitted;
            self.parts.log.admitted(at, prompt_tokens as usize, cached_tokens.min(prompt_tokens) as usize);
        }
    }

    fn token(&mut self, roster: u64, at: Instant) {
        self.admit(self.stepped.map_or(at, |(first, _)| first), self.prompt_tokens, 0);
        self.stage = Stage::Answering;
        self.parts.token(self.stepped.map_or(at, |(_, latest)| latest), at);
        if self.stepped.is_none() {
            self.parts.place(roster, Part::Decode, at);
        }
    }
}

pub(super) struct Requests {
    monitor: Monitor,
    open: HashMap<String, Open>,
    reorder: ReorderBuffer<RequestEvent>,
    /// How many steps have been taken in.
    roster: u64,
}

impl Requests {
    pub fn new(monitor: Monitor) -> Self {
        Self { monitor, open: HashMap::new(), reorder: ReorderBuffer::default(), roster: 0 }
    }

    /// Nothing comes before an arrival, so it is not held.
    pub fn arrive(&mut self, arrival: Arrival, at: Instant, submitted: Instant, now: Instant) {
        if self.open.contains_key(&arrival.request) {
            // The end of the key's previous request may still be held.
            self.catch_up(now + REORDER_WINDOW);
        }
        if self.open.remove(&arrival.request).is_some() || self.open.len() == MAX_OPEN {
            self.monitor.count_dropped_reports(1);
        }
        if self.open.len() == MAX_OPEN {
            return;
        }
        let mut info = RequestInfo::with_id(arrival.id.as_ref().unwrap_or(&arrival.request)).unwrap_or_default();
        info.response_id = arrival.response_id;
        info.prompt_tokens = arrival.prompt_tokens.map(|tokens| tokens as usize);
        let mut parts = PartTracker::new(self.monitor.request_with(Arc::new(info), at), at, submitted);
        parts.start_waiting(Part::Queued);
        let prompt_tokens = arrival.prompt_tokens.unwrap_or(0);
        let open = Open { parts, stage: Stage::Waiting, prompt_tokens, stepped: None, mentioned: now };
        self.open.insert(arrival.request, open);
    }

    pub fn hold(&mut self, event: RequestEvent, at: Instant, now: Instant, bytes: usize) {
        self.reorder.add(event, at, now, bytes);
        self.catch_up(now);
    }

    pub fn catch_up(&mut self, now: Instant) {
        while let Some((event, at)) = self.reorder.take_due(now) {
            self.apply(event, at);
        }
    }

    pub fn is_caught_up(&self) -> bool {
        self.reorder.is_empty()
    }

    pub fn forget_stale(&mut self, now: Instant) {
        let stale = self.open.extract_if(|_, open| now - open.mentioned >= FORGET_AFTER).count();
        self.monitor.count_dropped_reports(stale as u64);
    }

    /// Their engine went at `since`.
    pub fn fail_all(&mut self, since: Instant, now: Instant) {
        self.catch_up(now + REORDER_WINDOW);
        for (_, mut open) in self.open.drain() {
            open.parts.log.enter(Part::Restart, since);
            open.parts.log.finish(Outcome::Error, now);
        }
    }

    fn apply(&mut self, event: RequestEvent, at: Instant) {
        let roster = self.roster;
        match event {
            RequestEvent::Step { step, started } => self.step(&step, started),
            RequestEvent::Admitted { request, prompt_tokens, cached_tokens } => {
                if let Some(open) = self.find(&request, at).filter(|open| open.stage == Stage::Waiting) {
                    open.admit(at, prompt_tokens, cached_tokens);
                    open.parts.place(roster, Part::Prefill, at);
                }
            }
            RequestEvent::Tokens(requests) => {
                for request in &requests {
                    self.find(request, at).into_iter().for_each(|open| open.token(roster, at));
                }
            }
            RequestEvent::Preempted(request) => {
                self.monitor.count_preemptions(1);
                self.find(&request, at).into_iter().for_each(|open| open.parts.preempt());
            }
            RequestEvent::Ended(request, outcome) => {
                self.open.remove(&request).into_iter().for_each(|open| open.parts.log.finish(outcome, at));
            }
        }
    }

    /// A step that names no request is taken to hold all that have been admitted.
    fn step(&mut self, step: &Step, started: Instant) {
        self.roster += 1;
        let roster = self.roster;
        let ended = started + Duration::from_nanos(step.wall_ns);
        let decoding = if step.kind == StepKind::Decode { Part::Decode } else { Part::BesidePrefill };
        for (requests, part) in [(&step.prefill, Part::Prefill), (&step.decode, decoding)] {
            for request in requests.iter().flatten() {
                self.find(request, ended).into_iter().for_each(|open| open.place(roster, part, started, ended));
            }
        }
        let names_requests = step.prefill.is_some() || step.decode.is_some();
        for open in self.open.values_mut() {
            match open.stage {
                Stage::Admitted if !names_requests => open.place(roster, Part::Prefill, started, ended),
                Stage::Answering if !names_requests => open.place(roster, decoding, started, ended),
                _ => open.parts.wait_unless_placed(roster, step.waiting.unwrap_or(Part::Queued), started),
            }
        }
    }

    fn find(&mut self, request: &str, at: Instant) -> Option<&mut Open> {
        let open = self.open.get_mut(request)?;
        open.mentioned = open.mentioned.max(at);
        Some(open)
    }
}
