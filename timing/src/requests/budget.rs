//! Counts good and bad events against each objective, and how fast its error budget burns.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus::{IntCounter, IntCounterVec};
use serde::Serialize;

use crate::config::MonitorError;
use crate::metrics::catalog::Catalog;
use crate::requests::cause::Cause;
use crate::requests::life::{Life, Outcome, Stretch};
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

/// One objective, and how it has fared.
#[derive(Debug)]
pub(crate) struct Budget {
    pub slo: Slo,
    /// The value of the `slo` label.
    pub label: String,
    tally: Tally,
    /// By [`Cause`]. `step` has none, since it judges no request.
    misses: Vec<IntCounter>,
    /// The counts as they were over the long window, oldest first.
    samples: Mutex<VecDeque<(Instant, Counts)>>,
}

impl Budget {
    pub fn count_miss(&self, cause: Cause) {
        self.misses[cause as usize].inc();
    }

    fn allows(&self, ns: u64) -> bool {
        ns < nanos(self.slo.threshold)
    }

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
    all: Vec<Budget>,
    pub goodput: Tally,
}

impl Budgets {
    pub fn new(slos: &[Slo], catalog: &mut Catalog) -> Result<Self, MonitorError> {
        let events = catalog.counts("slo_events_total", "Events that met or missed an objective.", &["slo", "result"]);
        let misses = catalog.counts("slo_misses_total", "Requests that missed an objective.", &["slo", "cause"]);
        let ratios = catalog.gauges("slo_objective_ratio", "The share of events that must be good.", &["slo"]);
        let thresholds = catalog.gauges("slo_threshold_seconds", "An event is good below this time.", &["slo"]);
        let mut all: Vec<Budget> = Vec::new();
        for &slo in slos {
            if all.iter().any(|earlier| earlier.slo == slo) {
                return Err(MonitorError::DuplicateSlo(slo.indicator.name()));
            }
            let is_first = all.iter().all(|earlier| earlier.slo.indicator != slo.indicator);
            let label = if is_first { slo.indicator.name().to_owned() } else { slo.to_string() };
            ratios.with_label_values(&[&label]).set(slo.objective());
            thresholds.with_label_values(&[&label]).set(seconds(nanos(slo.threshold)));
            let causes = Cause::ALL.into_iter().filter(|_| slo.indicator != Indicator::Step);
            let misses = causes.map(|cause| misses.with_label_values(&[label.as_str(), cause.name()])).collect();
            all.push(Budget { slo, tally: Tally::new(&events, &label), label, misses, samples: Mutex::default() });
        }
        all.sort_by_key(|budget| budget.slo.indicator as usize);
        Ok(Self { all, goodput: Tally::new(&events, "goodput") })
    }

    /// Counts an event that took `ns`, for each objective on its latency.
    pub fn judge(&self, indicator: Indicator, ns: u64) {
        self.on(indicator).for_each(|budget| budget.tally.count(budget.allows(ns)));
    }

    /// Counts an event that was cut short after `ns`, for the objectives that it had missed by then.
    pub fn judge_if_bad(&self, indicator: Indicator, ns: u64) {
        self.on(indicator).filter(|budget| !budget.allows(ns)).for_each(|budget| budget.tally.count(false));
    }

    /// The objectives that a request has missed, each with the stretch in which it was late. There is
    /// none for an objective that it failed before it could meet.
    pub fn missed_by<'a>(&'a self, life: &Life, now: Instant) -> impl Iterator<Item = (&'a Budget, Option<Stretch>)> {
        let judged =
            |budget: &&Budget| budget.slo.indicator != Indicator::Step && life.outcome() != Some(Outcome::Invalid);
        self.all.iter().filter(judged).filter_map(move |budget| {
            let indicator = budget.slo.indicator;
            let late = life.stretch(indicator, now).filter(|stretch| !budget.allows(stretch.latency_ns()));
            let has_failed = matches!(life.outcome(), Some(Outcome::Rejected | Outcome::Error));
            let is_owed = has_failed && (indicator != Indicator::Ttft || life.output_tokens == 0);
            (late.is_some() || is_owed).then_some((budget, late))
        })
    }

    fn on(&self, indicator: Indicator) -> impl Iterator<Item = &Budget> {
        self.all.iter().filter(move |budget| budget.slo.indicator == indicator)
    }

    /// Remembers the counts now and then, for the burn rates.
    pub fn sample(&self, now: Instant) {
        for budget in &self.all {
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
        self.all.iter().map(standing).collect()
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
        assert_eq!(lock(&budgets.all[0].samples).len(), 61);
    }
}
