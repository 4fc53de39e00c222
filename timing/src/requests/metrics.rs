//! What requests add to the metrics.

use std::sync::Mutex;
use std::time::Instant;

use prometheus::{Counter, Histogram, IntCounter};

use crate::metrics::catalog::{Catalog, REQUEST_BOUNDS};
use crate::metrics::series::Series;
use crate::requests::life::Outcome;
use crate::requests::part::{Part, Parts};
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
