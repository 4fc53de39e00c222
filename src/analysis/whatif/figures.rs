//! How some requests fared, in the record or in a replay.

use serde::Serialize;
use stepwatch::simulator::SloTargets;
use stepwatch_timing::replay::RecordedRequest;
use stepwatch_timing::{Nanos, Outcome};

/// A request within this share of a threshold, on either side, counts in part towards [`Figures::robust_share`].
const MARGIN: f64 = 0.25;

/// What it takes for a request to count as a success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// As in the monitor, it was served and met its `ttft`, `tpot` and `e2e`.
    Goodput,
    /// It also met its `itl`.
    MetEverySlo,
}

impl Measure {
    pub const ALL: [Self; 2] = [Self::Goodput, Self::MetEverySlo];
}

/// A request's latencies. For one that was cut short, the wait until then counts as if a token had come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Latencies {
    pub ttft: Nanos,
    pub max_itl: Nanos,
    /// It has none with a single token.
    pub tpot: Option<Nanos>,
    pub e2e: Nanos,
}

/// One request's result.
pub struct Verdict {
    /// By [`Measure`], its worst latency over that one's threshold. It has succeeded if that is under 1.
    ratios: [f64; 2],
    outcome: Outcome,
    latencies: Latencies,
}

impl Verdict {
    pub fn of_record(request: &RecordedRequest) -> Self {
        let ttft = Nanos::from(request.ttft_ns.unwrap_or(request.e2e_ns));
        let e2e = Nanos::from(request.e2e_ns);
        let gaps = request.output_tokens as f64 / request.choices as f64 - 1.0;
        let latencies =
            Latencies { ttft, e2e, tpot: (gaps >= 1.0).then(|| (e2e - ttft) / gaps), ..Latencies::default() };
        let ratios =
            [request.has_missed_goodput, request.has_missed].map(|missed| if missed { f64::INFINITY } else { 0.0 });
        Self { ratios, outcome: request.outcome, latencies }
    }

    pub fn of_replay(outcome: Outcome, latencies: Latencies, targets: &SloTargets) -> Self {
        let Latencies { ttft, max_itl, tpot, e2e } = latencies;
        let pairs = [(ttft, targets.ttft), (tpot.unwrap_or_default(), targets.tpot), (e2e, targets.e2e)];
        let worst = pairs.into_iter().map(|(latency, threshold)| latency.share_of(threshold)).fold(0.0, f64::max);
        Self { ratios: [worst, worst.max(max_itl.share_of(targets.itl))], outcome, latencies }
    }

    /// `None` for a client that left in time, which says nothing.
    fn ratio(&self, measure: Measure) -> Option<f64> {
        let ratio = self.ratios[measure as usize];
        match self.outcome {
            Outcome::Stop | Outcome::Length => Some(ratio),
            Outcome::Cancelled => (ratio >= 1.0).then_some(f64::INFINITY),
            _ => Some(f64::INFINITY),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Figures {
    goodput: f64,
    met_every_slo: f64,
    /// The medians are over the requests that were served to their ends.
    pub ttft_p50_ns: Option<u64>,
    pub tpot_p50_ns: Option<u64>,
    pub e2e_p50_ns: Option<u64>,
    #[serde(skip)]
    robust_shares: [f64; 2],
}

impl Figures {
    /// Each verdict comes with its weight.
    pub fn new(verdicts: &[(Verdict, f64)]) -> Self {
        let mean = |measure: Measure, value: fn(f64) -> f64| {
            let counted = || verdicts.iter().filter_map(|(verdict, weight)| Some((verdict.ratio(measure)?, *weight)));
            let total: f64 = counted().map(|(_, weight)| weight).sum();
            if total == 0.0 { 1.0 } else { counted().map(|(ratio, weight)| value(ratio) * weight).sum::<f64>() / total }
        };
        let median = |latency: fn(&Latencies) -> Option<Nanos>| {
            let served =
                verdicts.iter().filter(|(verdict, _)| matches!(verdict.outcome, Outcome::Stop | Outcome::Length));
            weighted_median(
                served.filter_map(|(verdict, weight)| Some((latency(&verdict.latencies)?, *weight))).collect(),
            )
        };
        let [goodput, met_every_slo] = Measure::ALL.map(|measure| mean(measure, |ratio| f64::from(ratio < 1.0)));
        Self {
            goodput,
            met_every_slo,
            ttft_p50_ns: median(|latencies| Some(latencies.ttft)),
            tpot_p50_ns: median(|latencies| latencies.tpot),
            e2e_p50_ns: median(|latencies| Some(latencies.e2e)),
            robust_shares: Measure::ALL
                .map(|measure| mean(measure, |ratio| ((1.0 + MARGIN - ratio) / (2.0 * MARGIN)).clamp(0.0, 1.0))),
        }
    }

    /// The share of requests that succeeded.
    pub fn share(&self, measure: Measure) -> f64 {
        match measure {
            Measure::Goodput => self.goodput,
            Measure::MetEverySlo => self.met_every_slo,
        }
    }

    /// The same with thresholds that are blurred. It tells a change that only just works from one with room to spare.
    pub fn robust_share(&self, measure: Measure) -> f64 {
        self.robust_shares[measure as usize]
    }
}

fn weighted_median(mut times: Vec<(Nanos, f64)>) -> Option<u64> {
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = times.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    let median = times.into_iter().find(|(_, weight)| {
        left -= weight;
        left <= 0.0
    });
    median.map(|(time, _)| time.whole())
}
