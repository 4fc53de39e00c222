//! Reads a series' values without building its names and labels.

use prometheus::core::Metric;
use prometheus::{Counter, Gauge, Histogram, IntCounter};

use crate::metrics::series::Reading;

pub(crate) enum Source {
    Count(IntCounter),
    Total(Counter),
    Gauge(Gauge),
    Histogram {
        histogram: Histogram,
        bounds: usize,
    },
    /// The reading at this index.
    Recent(usize),
}

impl Source {
    /// Brings the first of `values` up to date, in the text format's order. Says how many are its own.
    pub fn update(&self, readings: &[Reading], values: &mut [f64]) -> usize {
        match self {
            Self::Count(count) => fill(values, [count.get() as f64]),
            Self::Total(total) => fill(values, [total.get()]),
            Self::Gauge(gauge) => fill(values, [gauge.get()]),
            Self::Histogram { histogram, bounds } => {
                // After the bounds come the `+Inf` bucket, which equals the count, the sum and the count.
                if values[*bounds] != histogram.get_sample_count() as f64 {
                    let metric = histogram.metric();
                    let now = metric.get_histogram();
                    let buckets = now.get_bucket().iter().map(|bucket| bucket.cumulative_count() as f64);
                    let count = now.get_sample_count() as f64;
                    fill(values, buckets.chain([count, now.get_sample_sum(), count]));
                }
                bounds + 3
            }
            Self::Recent(index) => {
                let reading = &readings[*index];
                fill(values, reading.quantiles_seconds().into_iter().chain([reading.sum_seconds, reading.count as f64]))
            }
        }
    }
}

fn fill(values: &mut [f64], with: impl IntoIterator<Item = f64>) -> usize {
    let mut filled = 0;
    for value in with {
        values[filled] = value;
        filled += 1;
    }
    filled
}
