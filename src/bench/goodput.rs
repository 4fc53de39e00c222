//! How one replay of a trace went.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use stepwatch_timing::{Cause, Part, RequestRecord, SloStatus, readable};

use super::Subject;
use crate::analysis::spread::Mean;

type Latency = fn(&RequestRecord) -> Option<u64>;

const LATENCIES: [(&str, Latency); 4] = [
    ("ttft", |request| request.ttft_ns),
    ("tpot", |request| (request.e2e_ns - request.ttft_ns?).checked_div(request.output_tokens - 1)),
    ("max_itl", |request| request.max_itl_ns),
    ("e2e", |request| is_served(request).then_some(request.e2e_ns)),
];

#[derive(Serialize)]
pub struct ReplayResult {
    /// Requests a second. If all arrive at once, this is infinite, which JSON writes as null.
    rate: f64,
    requests: usize,
    refused: usize,
    /// The share of requests that were served and met their `ttft`, `tpot` and `e2e` SLOs.
    goodput: f64,
    /// Whether every SLO was met.
    pub holds: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub highest_rate: Option<f64>,
    tokens_per_second: f64,
    /// Each SLO's share of good events, if it had any events.
    objectives: BTreeMap<String, Option<f64>>,
    latencies: BTreeMap<&'static str, Quantiles>,
    /// The mean nanoseconds that a request spent in each part.
    parts: BTreeMap<&'static str, f64>,
    misses_by_cause: BTreeMap<Cause, usize>,
    #[serde(flatten)]
    subject: Subject,
    spread: BTreeMap<&'static str, Option<f64>>,
}

#[derive(Serialize)]
struct Quantiles {
    mean_ns: f64,
    p50_ns: u64,
    p90_ns: u64,
    p99_ns: u64,
}

fn is_served(request: &RequestRecord) -> bool {
    request.output_tokens > 0
}

/// One long gap is a bad `itl` event, but does not make the request bad.
fn is_good(request: &RequestRecord) -> bool {
    is_served(request) && request.missed.iter().all(|slo| slo.starts_with("itl"))
}

impl ReplayResult {
    pub fn new(
        subject: Subject,
        rate: f64,
        took: Duration,
        requests: &[RequestRecord],
        before: &[SloStatus],
        after: Vec<SloStatus>,
    ) -> Self {
        let served = || requests.iter().filter(|request| is_served(request));
        let goodput: Mean = requests.iter().map(|request| f64::from(is_good(request))).collect();
        let tokens: u64 = served().map(|request| request.prompt_tokens + request.output_tokens).sum();
        let mut result = Self {
            rate,
            requests: requests.len(),
            refused: requests.len() - served().count(),
            goodput: goodput.value(),
            holds: true,
            highest_rate: None,
            tokens_per_second: tokens as f64 / took.as_secs_f64(),
            objectives: BTreeMap::new(),
            latencies: BTreeMap::new(),
            parts: BTreeMap::new(),
            misses_by_cause: BTreeMap::new(),
            subject,
            spread: BTreeMap::from([("goodput", goodput.spread())]),
        };
        before.iter().zip(after).for_each(|(before, after)| result.add_slo(before, after));
        for (name, latency) in LATENCIES {
            result.add_latency(name, requests.iter().filter_map(latency).collect());
        }
        for part in Part::ALL {
            let mean: Mean = requests.iter().map(|request| request.parts[part] as f64).collect();
            result.parts.insert(part.name(), mean.value());
            result.spread.insert(part.name(), mean.spread());
        }
        for cause in requests.iter().filter_map(|request| request.cause) {
            *result.misses_by_cause.entry(cause).or_default() += 1;
        }
        result
    }

    fn add_slo(&mut self, before: &SloStatus, after: SloStatus) {
        let good = after.good - before.good;
        let events = good + after.bad - before.bad;
        let share = (events > 0).then(|| good as f64 / events as f64);
        self.holds &= share.is_none_or(|share| share >= after.objective);
        self.objectives.insert(after.slo, share);
    }

    fn add_latency(&mut self, name: &'static str, mut times: Vec<u64>) {
        if times.is_empty() {
            return;
        }
        let mean: Mean = times.iter().map(|&ns| ns as f64).collect();
        times.sort_unstable();
        let [p50_ns, p90_ns, p99_ns] = [50, 90, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
        self.latencies.insert(name, Quantiles { mean_ns: mean.value(), p50_ns, p90_ns, p99_ns });
        self.spread.insert(name, mean.spread());
    }
}

impl fmt::Display for ReplayResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let pace = if self.rate.is_finite() { format!("{:.3} a second", self.rate) } else { "once".into() };
        writeln!(
            f,
            "{} requests at {pace}: {:.1}% good, {} refused",
            self.requests,
            100.0 * self.goodput,
            self.refused
        )?;
        writeln!(f, "  {:.1} tokens a second, in and out", self.tokens_per_second)?;
        for (slo, share) in &self.objectives {
            let share = share.map_or("no events".into(), |share| format!("{:.1}% good", 100.0 * share));
            writeln!(f, "  {slo}: {share}")?;
        }
        writeln!(f, "  {:<9}{:>10}{:>10}{:>10}", "", "p50", "p90", "p99")?;
        for (name, times) in LATENCIES.iter().filter_map(|(name, _)| self.latencies.get_key_value(name)) {
            let [p50, p90, p99] = [times.p50_ns, times.p90_ns, times.p99_ns].map(readable);
            writeln!(f, "  {name:<9}{p50:>10}{p90:>10}{p99:>10}")?;
        }
        for (cause, misses) in &self.misses_by_cause {
            writeln!(f, "  {misses} missed because {} ({cause})", cause.clause())?;
        }
        Ok(())
    }
}
