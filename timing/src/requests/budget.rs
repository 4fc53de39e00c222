//! Counts good and bad events against each objective, and how fast its error budget burns.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus::{IntCounter, IntCounterVec};
use serde::Serialize;

use crate::config::MonitorError;
use crate::metrics::catalog::Catalog;
use crate::requests::slo::Indicator;
use crate::requests::slo::Slo;
use crate::sync::lock;
use crate::units::nanos;
use crate::units::seconds;

const SHORT_WINDOW: Duration = Duration::from_secs(5 * 60);
const LONG_WINDOW: Duration = Duration::from_secs(60 * 60);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);

/// Good and bad events, counted with atomics alone: the step loop counts here too.
#[derive(Debug)]
pub(crate) struct Tally {
    good: IntCounter,
    bad: IntCounter,
}

impl Tally {
    fn new(events: &IntCounterVec, slo: &str) -> Self {
        Self { good: events.with_label_values(&[slo, "good"]), bad: events.with_label_values(&[slo, "bad"]) }
    }

    pub fn count(&self, good: bool) {
        if good { &self.good } else { &self.bad }.inc();
    }

    pub fn read(&self) -> Counts {
        Counts { good: self.good.get(), bad: self.bad.get() }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Counts {
    good: u64,
    bad: u64,
}

/// How an objective stands. A burn of 1 spends the error budget exactly; `None` means no events.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Standing {
    pub slo: String,
    #[serde(flatten)]
    counts: Counts,
    pub burn_5m: Option<f64>,
    burn_1h: Option<f64>,
}

#[derive(Debug)]
struct Budget {
    slo: Slo,
    tally: Tally,
    /// The counts as they were over the long window, oldest first.
    samples: Mutex<VecDeque<(Instant, Counts)>>,
}

impl Budget {
    fn burn(&self, now: Instant, window: Duration) -> Option<f64> {
        let samples = lock(&self.samples);
        let before = samples.iter().rfind(|(at, _)| now - *at >= window).map(|&(_, counts)| counts).unwrap_or_default();
        let counts = self.tally.read();
        let good = counts.good - before.good;
        let bad = counts.bad - before.bad;
        (good + bad > 0).then(|| bad as f64 / (good + bad) as f64 / (1.0 - self.slo.objective()))
    }
}

/// The error budget of every objective.
#[derive(Debug)]
pub(crate) struct Budgets {
    by_indicator: [Option<Budget>; Indicator::ALL.len()],
    pub goodput: Tally,
}

impl Budgets {
    pub fn new(slos: &[Slo], catalog: &mut Catalog) -> Result<Self, MonitorError> {
        let events = catalog.counts("slo_events_total", "Events that met or missed an objective.", &["slo", "result"]);
        let ratios = catalog.gauges("slo_objective_ratio", "The share of events that must be good.", &["slo"]);
        let thresholds = catalog.gauges("slo_threshold_seconds", "An event is good below this time.", &["slo"]);
        let mut budgets = Self { by_indicator: Default::default(), goodput: Tally::new(&events, "goodput") };
        for &slo in slos {
            let name = slo.indicator.name();
            ratios.with_label_values(&[name]).set(slo.objective());
            thresholds.with_label_values(&[name]).set(seconds(nanos(slo.threshold)));
            let budget = Budget { slo, tally: Tally::new(&events, name), samples: Mutex::default() };
            if budgets.by_indicator[slo.indicator as usize].replace(budget).is_some() {
                return Err(MonitorError::DuplicateSlo(name));
            }
        }
        Ok(budgets)
    }

    /// Counts an event that took `ns`, and says whether it was good. Without an objective, it is.
    pub fn judge(&self, indicator: Indicator, ns: u64) -> bool {
        self.by_indicator[indicator as usize].as_ref().is_none_or(|budget| {
            let good = ns < nanos(budget.slo.threshold);
            budget.tally.count(good);
            good
        })
    }

    /// Counts an event that was owed and will never happen.
    pub fn miss(&self, indicator: Indicator) {
        self.judge(indicator, u64::MAX);
    }

    /// Remembers the counts now and then, for the burn rates.
    pub fn sample(&self, now: Instant) {
        for budget in self.by_indicator.iter().flatten() {
            let mut samples = lock(&budget.samples);
            if samples.back().is_none_or(|(at, _)| now - *at >= SAMPLE_EVERY) {
                samples.push_back((now, budget.tally.read()));
            }
            while samples.get(1).is_some_and(|(at, _)| now - *at >= LONG_WINDOW) {
                samples.pop_front();
            }
        }
    }

    pub fn standings(&self, now: Instant) -> Vec<Standing> {
        let standing = |budget: &Budget| Standing {
            slo: budget.slo.to_string(),
            counts: budget.tally.read(),
            burn_5m: budget.burn(now, SHORT_WINDOW),
            burn_1h: budget.burn(now, LONG_WINDOW),
        };
        self.by_indicator.iter().flatten().map(standing).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_forgets_an_incident_in_its_own_time() {
        let budgets = Budgets::new(&["itl<1ms@75%".parse().unwrap()], &mut Catalog::default()).unwrap();
        let start = Instant::now();
        let mut burns = Vec::new();
        for minute in 0..120 {
            let now = start + Duration::from_secs(minute * 60);
            budgets.judge(Indicator::Itl, if minute < 10 { 1_000_000 } else { 999_999 });
            budgets.sample(now);
            let standing = budgets.standings(now).remove(0);
            burns.push((standing.burn_5m.unwrap(), standing.burn_1h.unwrap()));
        }
        assert_eq!([burns[9], burns[19], burns[70]], [(4.0, 4.0), (0.0, 2.0), (0.0, 0.0)]);
        assert_eq!(lock(&budgets.by_indicator[1].as_ref().unwrap().samples).len(), 61);
    }
}
