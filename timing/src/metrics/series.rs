//! The latencies that have recent quantiles and go in the interval log.

use std::time::Instant;

use crate::metrics::window::{Hdr, Window, new_hdr};
use crate::units::seconds;

pub(crate) const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

/// One named latency: its recent quantiles, and what the interval log has yet to write.
#[derive(Debug)]
pub(crate) struct Series {
    name: &'static str,
    window: Window<{ QUANTILES.len() }>,
    count: u64,
    sum_ns: u128,
    unlogged: Option<Hdr>,
}

/// A series as a scrape sees it. The count and sum run from the start.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Reading {
    pub name: &'static str,
    pub quantiles_ns: Option<[u64; QUANTILES.len()]>,
    pub count: u64,
    pub sum_seconds: f64,
}

impl Reading {
    /// A quantile without samples is NaN, as in Prometheus's own clients: zero would read as fast.
    pub fn quantiles_seconds(&self) -> [f64; QUANTILES.len()] {
        self.quantiles_ns.map_or([f64::NAN; QUANTILES.len()], |values| values.map(seconds))
    }
}

impl Series {
    pub fn new(name: &'static str, logged: bool) -> Self {
        Self { name, window: Window::new(QUANTILES), count: 0, sum_ns: 0, unlogged: logged.then(new_hdr) }
    }

    pub fn record(&mut self, now: Instant, ns: u64) {
        self.window.record(now, ns);
        self.count += 1;
        self.sum_ns += u128::from(ns);
        if let Some(unlogged) = &mut self.unlogged {
            unlogged.saturating_record(ns);
        }
    }

    pub fn read(&mut self, now: Instant) -> Reading {
        let quantiles_ns = self.window.quantiles(now);
        Reading { name: self.name, quantiles_ns, count: self.count, sum_seconds: self.sum_ns as f64 / 1e9 }
    }

    /// The samples since the last call, if the series is logged and has any.
    pub fn take_interval(&mut self) -> Option<(&'static str, Hdr)> {
        let unlogged = self.unlogged.as_mut().filter(|unlogged| !unlogged.is_empty())?;
        Some((self.name, std::mem::replace(unlogged, new_hdr())))
    }
}
