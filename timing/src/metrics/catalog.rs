//! Makes metric families, and remembers them for scrapes.

use std::sync::Arc;

use prometheus::core::{Collector, Desc};
use prometheus::proto::{LabelPair, MetricFamily};
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts,
};

/// Two bounds a decade: these families have many series, and `recent_seconds` has their detail.
pub(crate) const PHASE_BOUNDS: &[f64] =
    &[1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0];

pub(crate) const STEP_BOUNDS: &[f64] = REQUEST_BOUNDS.split_at(20).0;

pub(crate) const REQUEST_BOUNDS: &[f64] = &[
    5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0,
    100.0, 250.0, 500.0, 1e3, 2.5e3, 1e4, 86_400.0,
];

/// Series of the default tier have this label empty, and are exported without it.
pub(crate) const TIER: &str = "tier";

pub(crate) const NO_LABELS: &[&str] = &[];

/// A `count` is a counter of events and a `total` one of seconds. Plurals have labels.
#[derive(Clone, Default)]
pub(crate) struct Catalog(Vec<Arc<dyn Collector>>);

impl Catalog {
    pub fn count(&mut self, name: &str, help: &str) -> IntCounter {
        self.counts(name, help, NO_LABELS).with_label_values(NO_LABELS)
    }

    pub fn counts(&mut self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.keep(IntCounterVec::new(opts(name, help), labels))
    }

    pub fn total(&mut self, name: &str, help: &str) -> Counter {
        self.totals(name, help, NO_LABELS).with_label_values(NO_LABELS)
    }

    pub fn totals(&mut self, name: &str, help: &str, labels: &[&str]) -> CounterVec {
        self.keep(CounterVec::new(opts(name, help), labels))
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> Gauge {
        self.gauges(name, help, NO_LABELS).with_label_values(NO_LABELS)
    }

    pub fn gauges(&mut self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.keep(GaugeVec::new(opts(name, help), labels))
    }

    pub fn histogram(&mut self, name: &str, help: &str, bounds: &[f64]) -> Histogram {
        self.histograms(name, help, NO_LABELS, bounds).with_label_values(NO_LABELS)
    }

    pub fn histograms(&mut self, name: &str, help: &str, labels: &[&str], bounds: &[f64]) -> HistogramVec {
        let family = HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(bounds.into()), labels);
        self.keep(family)
    }

    pub(crate) fn descs(&self) -> Vec<Desc> {
        self.0.iter().flat_map(|family| family.desc()).cloned().collect()
    }

    /// The families that have series, each sorted by its labels.
    pub(crate) fn collect(&self) -> Vec<MetricFamily> {
        let mut families: Vec<MetricFamily> = self.0.iter().flat_map(|family| family.collect()).collect();
        families.retain(|family| !family.get_metric().is_empty());
        for family in &mut families {
            for series in family.mut_metric() {
                let mut labels = series.take_label();
                labels.retain(|pair| pair.name() != TIER || !pair.value().is_empty());
                series.set_label(labels);
            }
            family.mut_metric().sort_by(|a, b| {
                a.get_label().iter().map(LabelPair::value).cmp(b.get_label().iter().map(LabelPair::value))
            });
        }
        families
    }

    fn keep<C: Collector + Clone + 'static>(&mut self, family: prometheus::Result<C>) -> C {
        let family = family.expect("the names and bounds are valid");
        self.0.push(Arc::new(family.clone()));
        family
    }
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("stepwatch")
}
