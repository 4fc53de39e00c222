//! What an engine calls as a request goes along.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::health::Hang;
use crate::requests::budget::{Budgets, TierBudgets};
use crate::requests::cause::{CacheMiss, Cause};
use crate::requests::choices::{OpenRequests, TrackedRequest};
use crate::requests::info::RequestInfo;
use crate::requests::metrics::RequestMetrics;
use crate::requests::part::Part;
use crate::requests::slo::Indicator;
use crate::requests::tier::Tier;
use crate::requests::timeline::{Outcome, RequestTimeline};
use crate::sync::lock;
use crate::units::nanos;

/// How many arrivals and ends can wait between two collections.
pub(crate) const MAX_NOTICES: usize = 16_384;

/// Tells the aggregator of a request, which it finds the cause for.
#[derive(Debug)]
pub(crate) enum RequestNotice {
    Arrived(Weak<TrackedRequest>),
    /// A choice was admitted after a wait for room.
    Admitted {
        submitted: Instant,
        at: Instant,
    },
    /// This keeps the request visible as a running one until it has been explained.
    Ended(Arc<TrackedRequest>),
}

/// Where every request's log counts.
#[derive(Debug)]
pub(crate) struct RequestRegistry {
    pub metrics: RequestMetrics,
    pub budgets: Arc<Budgets>,
    open: Mutex<OpenRequests>,
    notices: Sender<RequestNotice>,
}

impl RequestRegistry {
    pub fn new(metrics: RequestMetrics, budgets: Arc<Budgets>) -> (Self, Receiver<RequestNotice>) {
        let (notices, inbox) = bounded(MAX_NOTICES);
        (Self { metrics, budgets, open: Mutex::default(), notices }, inbox)
    }

    fn report_end(&self, request: Arc<TrackedRequest>) {
        if self.notices.try_send(RequestNotice::Ended(Arc::clone(&request))).is_ok() {
            return;
        }
        // A miss is counted even when nobody is there to find its cause.
        for timeline in request.timelines() {
            for (budget, _) in self.budgets.of(timeline.info.tier).missed_by(&timeline, Instant::now()) {
                budget.count_miss(Cause::Unknown);
            }
        }
        self.metrics.unexplained.inc();
    }
}

/// Times one request, or one choice of it. Dropped without [`finish`](Self::finish), it counts no outcome.
///
/// Unless [`enter`](Self::enter) says more, the request is `queued` until it is admitted, in
/// `prefill` until its first token, and then in `decode`.
#[derive(Debug)]
pub struct RequestLog {
    registry: Arc<RequestRegistry>,
    request: Arc<TrackedRequest>,
    /// Which of the request's timelines this writes.
    index: usize,
    tier: Tier,
    engine_names_parts: bool,
}

impl RequestLog {
    pub(crate) fn new(registry: Arc<RequestRegistry>, info: Arc<RequestInfo>, arrived: Instant) -> Self {
        let tier = info.tier;
        let timeline = RequestTimeline::new(info, arrived);
        let (request, index) = lock(&registry.open).open(timeline);
        if index == 0 {
            // A full channel hides the request only until it ends.
            let _ = registry.notices.try_send(RequestNotice::Arrived(Arc::downgrade(&request)));
        }
        Self { registry, request, index, tier, engine_names_parts: false }
    }

    /// This times work that the request waits for but that is none of its choices, such as reading
    /// its body.
    pub fn mark_auxiliary(&mut self) {
        self.request.update(self.index, |timeline| timeline.is_choice = false);
    }

    /// The request is in `part` from `at` on. That may be in the past, even before its latest token,
    /// but counts as no earlier than the previous call's.
    pub fn enter(&mut self, part: Part, at: Instant) {
        self.engine_names_parts = true;
        self.request.update(self.index, |timeline| timeline.enter(part, at));
    }

    /// The request left the queue. Call it once, even if the request is preempted later.
    pub fn admitted(&mut self, at: Instant, prompt_tokens: usize, cached_tokens: usize) {
        let submitted = self.request.update(self.index, |timeline| {
            timeline.prompt_tokens = timeline.prompt_tokens.max(prompt_tokens);
            timeline.admitted_tokens = prompt_tokens;
            timeline.cached_tokens = cached_tokens;
            if !self.engine_names_parts {
                timeline.enter(Part::Prefill, at);
            }
            timeline.waiting_for_room_since(at)
        });
        // Half of the channel is kept for arrivals and ends, which matter more.
        if let Some(submitted) = submitted.filter(|_| self.registry.notices.len() < MAX_NOTICES / 2) {
            let _ = self.registry.notices.try_send(RequestNotice::Admitted { submitted, at });
        }
        let metrics = &self.registry.metrics;
        metrics.queue.record(at, nanos(at - self.request.arrived()));
        metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
    }

    /// Most of the prompt tokens that it did not find cached had been seen lately.
    pub fn missed_cache(&mut self, miss: CacheMiss) {
        self.request.update(self.index, |timeline| timeline.cache_miss = Some(miss));
    }

    /// A step verified `drafted` of its draft tokens, and `accepted` of them were right.
    pub(crate) fn verified(&mut self, drafted: u32, accepted: u32) {
        self.request.update(self.index, |timeline| {
            timeline.draft_tokens += u64::from(drafted);
            timeline.accepted_tokens += u64::from(accepted);
        });
    }

    pub(crate) fn mark_stopped(&mut self) {
        self.request.update(self.index, |timeline| timeline.was_stopped = true);
    }

    pub(crate) fn fail_with(&mut self, failure: Hang) {
        self.request.update(self.index, |timeline| timeline.failure = Some(Arc::new(failure)));
    }

    /// The request got a token. Tokens with the same `at` are one delivery, and have no gap between them.
    pub fn token(&mut self, at: Instant) {
        let metrics = &self.registry.metrics;
        let gap_ns = self.request.update(self.index, |timeline| {
            if !self.engine_names_parts && timeline.output_tokens == 0 {
                timeline.enter(Part::Decode, at);
            }
            timeline.token(at)
        });
        metrics.generated_tokens.inc();
        let (indicator, latency, ns) = match gap_ns {
            Some(0) => return,
            Some(gap_ns) => (Indicator::Itl, &metrics.itl, gap_ns),
            None => (Indicator::Ttft, &metrics.ttft, nanos(at - self.request.arrived())),
        };
        latency.record(at, ns);
        self.budgets().judge(indicator, ns);
    }

    /// The request ended.
    pub fn finish(self, outcome: Outcome, at: Instant) {
        let timeline = self.request.update(self.index, |timeline| {
            timeline.ended = Some((outcome, at));
            timeline.clone()
        });
        match outcome {
            Outcome::Stop | Outcome::Length => self.complete(&timeline, at),
            Outcome::Rejected | Outcome::Error => self.fail(&timeline),
            Outcome::Cancelled => self.abandon(&timeline, at),
            Outcome::Invalid => {}
        }
        let registry = Arc::clone(&self.registry);
        // Whoever sees the outcome counted must find the request among the ended ones.
        drop(self);
        registry.metrics.count_end(outcome, &timeline.whole(at).parts);
    }

    fn budgets(&self) -> &TierBudgets {
        self.registry.budgets.of(self.tier)
    }

    fn complete(&self, timeline: &RequestTimeline, at: Instant) {
        let metrics = &self.registry.metrics;
        let budgets = self.budgets();
        for (indicator, latency) in [(Indicator::Tpot, &metrics.tpot), (Indicator::E2e, &metrics.e2e)] {
            if let Some(interval) = timeline.interval(indicator, at) {
                latency.record(at, interval.latency_ns());
                budgets.judge(indicator, interval.latency_ns());
            }
        }
        budgets.goodput.count(!self.misses_goodput(timeline, at));
    }

    fn fail(&self, timeline: &RequestTimeline) {
        let budgets = self.budgets();
        let first = (timeline.output_tokens == 0).then_some(Indicator::Ttft);
        for owed in first.into_iter().chain([Indicator::Itl, Indicator::Tpot, Indicator::E2e]) {
            budgets.judge(owed, u64::MAX);
        }
        budgets.goodput.count(false);
    }

    /// A client that gives up on a slow request has felt the miss. One that leaves in time says nothing.
    fn abandon(&self, timeline: &RequestTimeline, at: Instant) {
        let budgets = self.budgets();
        let waits = [
            (Indicator::Ttft, timeline.interval(Indicator::Ttft, at).filter(|_| timeline.output_tokens == 0)),
            (Indicator::Itl, timeline.wait_for_token(at)),
            (Indicator::Tpot, timeline.interval(Indicator::Tpot, at)),
            (Indicator::E2e, timeline.interval(Indicator::E2e, at)),
        ];
        for (indicator, wait) in waits {
            wait.into_iter().for_each(|wait| budgets.judge_if_bad(indicator, wait.latency_ns()));
        }
        if self.misses_goodput(timeline, at) {
            budgets.goodput.count(false);
        }
    }

    /// One long gap is a bad `itl` event, but does not make the request bad.
    fn misses_goodput(&self, timeline: &RequestTimeline, at: Instant) -> bool {
        self.budgets().missed_by(timeline, at).any(|(budget, _)| budget.slo.indicator != Indicator::Itl)
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let ended = lock(&self.registry.open).close(&self.request, self.index);
        if let Some(request) = ended {
            self.registry.report_end(request);
        }
    }
}
