//! Counts good and bad events against each SLO, and how fast its error budget burns.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus::{Gauge, GaugeVec, IntCounter, IntCounterVec};
use serde::Serialize;

use crate::config::{MonitorConfig, MonitorError};
use crate::metrics::catalog::{Catalog, TIER};
use crate::requests::cause::Cause;
use crate::requests::slo::{Indicator, Slo};
use crate::requests::tier::Tier;
use crate::requests::timeline::{Interval, Outcome, RequestTimeline};
use crate::sync::lock;
use crate::units::{nanos, seconds};

const SHORT_WINDOW: Duration = Duration::from_secs(5 * 60);
const LONG_WINDOW: Duration = Duration::from_secs(60 * 60);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);

/// Good and bad events, counted with atomics alone: the step loop counts here too.
#[derive(Debug)]
pub(crate) struct EventCounters {
    good: IntCounter,
    bad: IntCounter,
}

impl EventCounters {
    fn new(events: &IntCounterVec, slo: &str, tier: Tier) -> Self {
        let series = |result| events.with_label_values(&[slo, result, tier.label()]);
        Self { good: series("good"), bad: series("bad") }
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

/// An SLO's counts and burn rates. A burn of 1 spends the error budget exactly; `None` means no events.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SloStatus {
    /// The SLO, as a flag writes it.
    pub slo: String,
    /// The share of events that must be good.
    pub objective: f64,
    /// Events that met it, since the start.
    pub good: u64,
    /// Events that missed it.
    pub bad: u64,
    /// The burn over five minutes.
    pub burn_5m: Option<f64>,
    /// The burn over an hour.
    pub burn_1h: Option<f64>,
    /// Whether even a decode step of one row takes longer than its threshold, or leaves the scheduler no room to hold it.
    pub is_unmeetable: bool,
}

/// One SLO, and how it has fared.
#[derive(Debug)]
pub(crate) struct Budget {
    pub slo: Slo,
    /// The value of the `slo` label.
    pub label: String,
    counters: EventCounters,
    /// By [`Cause`]. `step` has none, since it judges no request.
    misses: Vec<IntCounter>,
    unmeetable: Gauge,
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
        let counts = self.counters.read();
        let good = counts.good - before.good;
        let bad = counts.bad - before.bad;
        (good + bad > 0).then(|| bad as f64 / (good + bad) as f64 / (1.0 - self.slo.objective()))
    }
}

/// The error budget of every SLO.
#[derive(Debug)]
pub(crate) struct Budgets {
    /// The default tier first.
    tiers: Vec<TierBudgets>,
}

/// One tier's.
#[derive(Debug)]
pub(crate) struct TierBudgets {
    pub tier: Tier,
    all: Vec<Budget>,
    pub goodput: EventCounters,
}

struct Families {
    events: IntCounterVec,
    misses: IntCounterVec,
    ratios: GaugeVec,
    thresholds: GaugeVec,
    unmeetable: GaugeVec,
}

impl Families {
    fn new(catalog: &mut Catalog) -> Self {
        let labels = &["slo", TIER];
        Self {
            events: catalog.counts("slo_events_total", "Events that met or missed an SLO.", &["slo", "result", TIER]),
            misses: catalog.counts("slo_misses_total", "Requests that missed an SLO.", &["slo", "cause", TIER]),
            ratios: catalog.gauges("slo_objective_ratio", "The share of events that must be good.", labels),
            thresholds: catalog.gauges("slo_threshold_seconds", "An event is good below this time.", labels),
            unmeetable: catalog.gauges("slo_unmeetable", "Whether even the lightest step misses an SLO.", labels),
        }
    }

    fn budget(&self, slo: Slo, label: String) -> Budget {
        let tier = slo.tier.label();
        self.ratios.with_label_values(&[&label, tier]).set(slo.objective());
        self.thresholds.with_label_values(&[&label, tier]).set(seconds(nanos(slo.threshold)));
        let causes = Cause::ALL.into_iter().filter(|_| slo.indicator != Indicator::Step);
        Budget {
            slo,
            counters: EventCounters::new(&self.events, &label, slo.tier),
            misses: causes.map(|cause| self.misses.with_label_values(&[&label, cause.name(), tier])).collect(),
            unmeetable: self.unmeetable.with_label_values(&[&label, tier]),
            label,
            samples: Mutex::default(),
        }
    }
}

impl Budgets {
    pub fn new(config: &MonitorConfig, catalog: &mut Catalog) -> Result<Self, MonitorError> {
        let families = Families::new(catalog);
        let tiers = config.all_tiers().into_iter().map(|tier| TierBudgets::new(tier, &config.slos, &families));
        Ok(Self { tiers: tiers.collect::<Result<_, _>>()? })
    }

    /// An unknown tier's are the default one's.
    pub fn of(&self, tier: Tier) -> &TierBudgets {
        self.tiers.iter().find(|budgets| budgets.tier == tier).unwrap_or(&self.tiers[0])
    }

    /// Over all tiers.
    pub fn goodput(&self) -> Counts {
        let each = self.tiers.iter().map(|tier| tier.goodput.read());
        each.fold(Counts::default(), |sum, own| Counts { good: sum.good + own.good, bad: sum.bad + own.bad })
    }

    /// Marks the SLOs that even a step of `lightest_ns` misses, and those on `itl` or `tpot` that are
    /// within `min_itl_ns`, which the scheduler does not hold. Gives those that were not marked before.
    pub fn mark_unmeetable(&self, lightest_ns: f64, min_itl_ns: f64) -> Vec<Slo> {
        let is_news = |budget: &&Budget| {
            let was_marked = budget.unmeetable.get() > 0.0;
            let is_between_tokens = matches!(budget.slo.indicator, Indicator::Itl | Indicator::Tpot);
            let floor_ns = if is_between_tokens { lightest_ns.max(min_itl_ns) } else { lightest_ns };
            // So that a threshold at the very edge is not announced again and again.
            let is_marked = !budget.allows((floor_ns * if was_marked { 1.25 } else { 1.0 }) as u64);
            budget.unmeetable.set(is_marked.into());
            is_marked && !was_marked
        };
        self.all().filter(is_news).map(|budget| budget.slo).collect()
    }

    fn all(&self) -> impl Iterator<Item = &Budget> {
        self.tiers.iter().flat_map(|tier| &tier.all)
    }

    /// Remembers the counts now and then, for the burn rates.
    pub fn sample(&self, now: Instant) {
        for budget in self.all() {
            let mut samples = lock(&budget.samples);
            if samples.back().is_none_or(|(at, _)| now - *at >= SAMPLE_EVERY) {
                samples.push_back((now, budget.counters.read()));
            }
            while samples.get(1).is_some_and(|(at, _)| now - *at >= LONG_WINDOW) {
                samples.pop_front();
            }
        }
    }

    pub fn slo_statuses(&self, now: Instant) -> Vec<SloStatus> {
        let status = |budget: &Budget| SloStatus {
            slo: budget.slo.to_string(),
            objective: budget.slo.objective(),
            good: budget.counters.good.get(),
            bad: budget.counters.bad.get(),
            is_unmeetable: budget.unmeetable.get() > 0.0,
            burn_5m: budget.burn(now, SHORT_WINDOW),
            burn_1h: budget.burn(now, LONG_WINDOW),
        };
        self.all().map(status).collect()
    }
}

impl TierBudgets {
    fn new(tier: Tier, slos: &[Slo], families: &Families) -> Result<Self, MonitorError> {
        let mut all: Vec<Budget> = Vec::new();
        for &slo in slos.iter().filter(|slo| slo.tier == tier) {
            if all.iter().any(|earlier| earlier.slo == slo) {
                return Err(MonitorError::DuplicateSlo(slo.indicator.name()));
            }
            let is_first = all.iter().all(|earlier| earlier.slo.indicator != slo.indicator);
            let text = slo.to_string();
            let label = if is_first { slo.indicator.name() } else { text.rsplit(':').next().unwrap_or(&text) };
            all.push(families.budget(slo, label.to_owned()));
        }
        all.sort_by_key(|budget| budget.slo.indicator as usize);
        Ok(Self { tier, all, goodput: EventCounters::new(&families.events, "goodput", tier) })
    }

    /// Counts an event that took `ns`, for each SLO on its latency.
    pub fn judge(&self, indicator: Indicator, ns: u64) {
        self.on(indicator).for_each(|budget| budget.counters.count(budget.allows(ns)));
    }

    /// Counts an event that was cut short after `ns`, for the SLOs that it had missed by then.
    pub fn judge_if_bad(&self, indicator: Indicator, ns: u64) {
        self.on(indicator).filter(|budget| !budget.allows(ns)).for_each(|budget| budget.counters.count(false));
    }

    /// The SLOs that a request has missed, each with the interval in which it was late. There is
    /// none for an SLO that it failed before it could meet.
    pub fn missed_by<'a>(
        &'a self,
        timeline: &RequestTimeline,
        now: Instant,
    ) -> impl Iterator<Item = (&'a Budget, Option<Interval>)> {
        let judged =
            |budget: &&Budget| budget.slo.indicator != Indicator::Step && timeline.outcome() != Some(Outcome::Invalid);
        self.all.iter().filter(judged).filter_map(move |budget| {
            let indicator = budget.slo.indicator;
            let late = timeline.interval(indicator, now).filter(|interval| !budget.allows(interval.latency_ns()));
            let has_failed = matches!(timeline.outcome(), Some(Outcome::Rejected | Outcome::Error));
            let is_owed = has_failed && (indicator != Indicator::Ttft || timeline.output_tokens == 0);
            (late.is_some() || is_owed).then_some((budget, late))
        })
    }

    fn on(&self, indicator: Indicator) -> impl Iterator<Item = &Budget> {
        self.all.iter().filter(move |budget| budget.slo.indicator == indicator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_forgets_an_incident_in_its_own_time() {
        let config = MonitorConfig { slos: vec!["itl<1ms@75%".parse().unwrap()], ..MonitorConfig::default() };
        let budgets = Budgets::new(&config, &mut Catalog::default()).unwrap();
        let start = Instant::now();
        let mut burns = Vec::new();
        for minute in 0..120 {
            let now = start + Duration::from_secs(minute * 60);
            budgets.tiers[0].judge(Indicator::Itl, if minute < 10 { 1_000_000 } else { 999_999 });
            budgets.sample(now);
            let status = budgets.slo_statuses(now).remove(0);
            burns.push((status.burn_5m.unwrap(), status.burn_1h.unwrap()));
        }
        assert_eq!([burns[9], burns[19], burns[70]], [(4.0, 4.0), (0.0, 2.0), (0.0, 0.0)]);
        assert_eq!(lock(&budgets.tiers[0].all[0].samples).len(), 61);
    }
}
