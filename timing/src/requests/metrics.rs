//! The metrics of requests: their latencies and tokens, and the load that they make.

use std::sync::Mutex;
use std::time::Instant;

use prometheus::{Counter, Gauge, Histogram, IntCounter};
use serde::Serialize;

use crate::metrics::catalog::{Catalog, REQUEST_BOUNDS};
use crate::metrics::window::Series;
use crate::requests::part::{Part, Parts};
use crate::requests::timeline::Outcome;
use crate::sync::lock;
use crate::units::seconds;

#[derive(Debug)]
pub(crate) struct Latency {
    buckets: Histogram,
    series: Mutex<Series>,
}

impl Latency {
    pub fn record(&self, at: Instant, ns: u64) {
        self.buckets.observe(seconds(ns));
        lock(&self.series).record(at, ns);
    }
}

#[derive(Debug)]
pub(crate) struct RequestMetrics {
    pub ttft: Latency,
    pub itl: Latency,
    pub tpot: Latency,
    pub e2e: Latency,
    pub queue: Latency,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub draft_tokens: IntCounter,
    pub accepted_tokens: IntCounter,
    pub unexplained: IntCounter,
    outcomes: [IntCounter; Outcome::NAMES.len()],
    parts: [Counter; Part::ALL.len()],
}

impl RequestMetrics {
    pub fn new(catalog: &mut Catalog, logged: bool) -> Self {
        let outcomes = catalog.counts("requests_total", "Requests that have ended.", &["outcome"]);
        let parts = catalog.totals("request_part_seconds_total", "Ended requests' time in each part.", &["part"]);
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
            prompt_tokens: catalog.count("prompt_tokens_total", "Prompt tokens of admitted requests."),
            cached_tokens: catalog.count("cached_prompt_tokens_total", "Prompt tokens found in the prefix cache."),
            generated_tokens: catalog.count("generated_tokens_total", "Tokens generated."),
            draft_tokens: catalog.count("draft_tokens_total", "Draft tokens that steps verified."),
            accepted_tokens: catalog.count("accepted_tokens_total", "Draft tokens that were accepted."),
            unexplained: catalog.count("explanations_dropped_total", "Ended requests that met a full channel."),
            outcomes: Outcome::NAMES.map(|name| outcomes.with_label_values(&[name])),
            parts: Part::ALL.map(|part| parts.with_label_values(&[part.name()])),
        }
    }

    pub fn count_end(&self, outcome: Outcome, parts: &Parts) {
        self.parts.iter().zip(parts.iter()).for_each(|(counter, (_, ns))| counter.inc_by(seconds(ns)));
        self.outcomes[outcome as usize].inc();
    }

    pub fn series(&self) -> [&Mutex<Series>; 5] {
        [&self.ttft, &self.itl, &self.tpot, &self.e2e, &self.queue].map(|latency| &latency.series)
    }
}

/// How busy the engine is. Usage leaves out cache entries that can be evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Load {
    /// Requests in the batch.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// The share of the KV cache in use, from 0 to 1.
    pub kv_usage: f64,
    /// The share of the recurrent-state slots in use, from 0 to 1.
    pub state_usage: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct LoadGauges {
    running: Gauge,
    waiting: Gauge,
    kv_usage: Gauge,
    state_usage: Gauge,
}

impl LoadGauges {
    pub fn new(catalog: &mut Catalog) -> Self {
        Self {
            running: catalog.gauge("requests_running", "Requests in the batch."),
            waiting: catalog.gauge("requests_waiting", "Requests in the queue."),
            kv_usage: catalog.gauge("kv_cache_usage_ratio", "The share of the KV cache that requests hold."),
            state_usage: catalog.gauge("state_slots_usage_ratio", "The share of the state slots that requests hold."),
        }
    }

    pub fn set(&self, load: Load) {
        self.running.set(load.running as f64);
        self.waiting.set(load.waiting as f64);
        self.kv_usage.set(load.kv_usage);
        self.state_usage.set(load.state_usage);
    }

    pub fn get(&self) -> Load {
        Load {
            running: self.running.get() as usize,
            waiting: self.waiting.get() as usize,
            kv_usage: self.kv_usage.get(),
            state_usage: self.state_usage.get(),
        }
    }
}
