//! Request latencies, outcomes and token counts.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus::{Histogram, IntCounter};

use crate::metrics::catalog::{Catalog, REQUEST_BOUNDS};
use crate::metrics::series::Series;
use crate::requests::budget::Budgets;
use crate::requests::slo::Indicator;
use crate::sync::lock;
use crate::units::nanos;
use crate::units::seconds;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// At a stop token or string.
    Stop,
    /// At its token limit.
    Length,
    /// The client left. Neither good nor bad for an objective.
    Cancelled,
    /// The engine had no room, or was not ready. Bad for every objective on requests.
    Rejected,
    /// The request itself was at fault. Neither good nor bad.
    Invalid,
    /// The engine failed. Bad for every objective that the request had yet to meet.
    Error,
}

impl Outcome {
    /// The labels, in the order of the variants.
    const NAMES: [&'static str; 6] = ["stop", "length", "cancelled", "rejected", "invalid", "error"];
}

#[derive(Debug)]
struct Latency {
    buckets: Histogram,
    series: Mutex<Series>,
}

impl Latency {
    fn record(&self, at: Instant, ns: u64) {
        self.buckets.observe(seconds(ns));
        lock(&self.series).record(at, ns);
    }
}

#[derive(Debug)]
pub(crate) struct RequestMetrics {
    ttft: Latency,
    itl: Latency,
    tpot: Latency,
    e2e: Latency,
    queue: Latency,
    outcomes: [IntCounter; Outcome::NAMES.len()],
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
    budgets: Arc<Budgets>,
}

impl RequestMetrics {
    pub fn new(catalog: &mut Catalog, budgets: Arc<Budgets>, logged: bool) -> Self {
        let mut latency = |series, name, help| Latency {
            buckets: catalog.histogram(name, help, REQUEST_BOUNDS),
            series: Mutex::new(Series::new(series, logged)),
        };
        Self {
            ttft: latency("ttft", "time_to_first_token_seconds", "From a request's arrival to its first token."),
            itl: latency("itl", "inter_token_latency_seconds", "Each gap between two tokens of a request."),
            tpot: latency("tpot", "time_per_output_token_seconds", "A completed request's mean gap between tokens."),
            e2e: latency("e2e", "request_seconds", "From a completed request's arrival to its end."),
            queue: latency("queue", "queue_seconds", "From a request's arrival to its first admission."),
            outcomes: {
                let outcomes = catalog.counts("requests_total", "Requests that have ended.", &["outcome"]);
                Outcome::NAMES.map(|name| outcomes.with_label_values(&[name]))
            },
            prompt_tokens: catalog.count("prompt_tokens_total", "Prompt tokens of admitted requests."),
            cached_tokens: catalog.count("cached_prompt_tokens_total", "Prompt tokens found in the prefix cache."),
            generated_tokens: catalog.count("generated_tokens_total", "Tokens generated."),
            budgets,
        }
    }

    pub fn series(&self) -> [&Mutex<Series>; 5] {
        [&self.ttft, &self.itl, &self.tpot, &self.e2e, &self.queue].map(|latency| &latency.series)
    }
}

/// Times one request. Dropped without [`finish`](Self::finish), it counts no outcome.
#[derive(Debug)]
pub struct RequestLog {
    metrics: Arc<RequestMetrics>,
    arrived: Instant,
    /// When the first and the latest token came.
    stream: Option<(Instant, Instant)>,
    gaps: u64,
    /// Whether it has met every objective that is judged once for a request.
    good: bool,
}

impl RequestLog {
    pub(crate) fn new(metrics: Arc<RequestMetrics>, arrived: Instant) -> Self {
        Self { metrics, arrived, stream: None, gaps: 0, good: true }
    }

    /// The request left the queue. Call it once, even if the request is preempted later.
    pub fn admitted(&mut self, at: Instant, prompt_tokens: usize, cached_tokens: usize) {
        self.metrics.queue.record(at, nanos(at - self.arrived));
        self.metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        self.metrics.cached_tokens.inc_by(cached_tokens as u64);
    }

    /// The request got a token.
    pub fn token(&mut self, at: Instant) {
        let metrics = &*self.metrics;
        metrics.generated_tokens.inc();
        if let Some((_, latest)) = &mut self.stream {
            let gap = nanos(at - std::mem::replace(latest, at));
            metrics.itl.record(at, gap);
            metrics.budgets.judge(Indicator::Itl, gap);
            self.gaps += 1;
        } else {
            let ttft = nanos(at - self.arrived);
            metrics.ttft.record(at, ttft);
            self.good &= metrics.budgets.judge(Indicator::Ttft, ttft);
            self.stream = Some((at, at));
        }
    }

    /// The request ended.
    pub fn finish(mut self, outcome: Outcome, at: Instant) {
        match outcome {
            Outcome::Stop | Outcome::Length => self.complete(at),
            Outcome::Rejected | Outcome::Error => self.fail(),
            Outcome::Cancelled | Outcome::Invalid => {}
        }
        self.metrics.outcomes[outcome as usize].inc();
    }

    fn complete(&mut self, at: Instant) {
        let metrics = &*self.metrics;
        if let Some(tpot) = self.stream.and_then(|(first, latest)| nanos(latest - first).checked_div(self.gaps)) {
            metrics.tpot.record(at, tpot);
            self.good &= metrics.budgets.judge(Indicator::Tpot, tpot);
        }
        let e2e = nanos(at - self.arrived);
        metrics.e2e.record(at, e2e);
        self.good &= metrics.budgets.judge(Indicator::E2e, e2e);
        metrics.budgets.goodput.count(self.good);
    }

    fn fail(&self) {
        let budgets = &self.metrics.budgets;
        if self.stream.is_none() {
            budgets.miss(Indicator::Ttft);
        }
        [Indicator::Itl, Indicator::Tpot, Indicator::E2e].into_iter().for_each(|owed| budgets.miss(owed));
        budgets.goodput.count(false);
    }
}
