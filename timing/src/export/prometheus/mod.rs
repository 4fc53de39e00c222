//! The metrics as Prometheus sees them.

mod text;
mod vllm;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use prometheus::core::Desc;
use prometheus::proto::{LabelPair, Metric, MetricFamily, MetricType, Quantile, Summary};
use prometheus::{Gauge, GaugeVec};
use serde::Serialize;

use self::text::Text;
use crate::config::MonitorConfig;
use crate::metrics::catalog::Catalog;
use crate::metrics::series::{QUANTILES, Reading};
use crate::metrics::source::Source;

const RECENT: (&str, &str) = ("stepwatch_recent_seconds", "Quantiles over the last 60 seconds.");

/// What a rank runs on. Both are empty until it is described.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Device {
    pub device: String,
    pub gpu_uuid: String,
}

/// Gathers the catalog's families, and adds those that are only known at a scrape.
pub(crate) struct Exporter {
    catalog: Catalog,
    devices: Vec<Device>,
    rank_info: GaugeVec,
    step_age: Gauge,
    /// The model's name, if vLLM's metric names are wanted.
    vllm_model: Option<String>,
    /// Laid out by the first scrape after any label changes.
    text: Option<Text>,
}

impl Exporter {
    pub fn new(mut catalog: Catalog, ranks: usize, config: &MonitorConfig) -> Self {
        let build_info = catalog.gauges("build_info", "The version and the model; always 1.", &["version", "model"]);
        build_info.with_label_values(&[env!("CARGO_PKG_VERSION"), &config.model]).set(1.0);
        if let Some(start) = config.process_start {
            let gauge = catalog.gauge("start_time_seconds", "When the process started, in Unix time.");
            gauge.set(start.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64());
        }
        let mut exporter = Self {
            rank_info: catalog.gauges("rank_info", "Each rank's device; always 1.", &["rank", "device", "gpu_uuid"]),
            step_age: catalog.gauge("current_step_age_seconds", "How long the step in progress has run; 0 when idle."),
            catalog,
            devices: vec![Device::default(); ranks],
            vllm_model: config.vllm_metrics.then(|| config.model.clone()),
            text: None,
        };
        exporter.label_ranks();
        exporter
    }

    pub fn describe_rank(&mut self, rank: usize, device: Device) {
        self.devices[rank] = device;
        self.label_ranks();
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn descs(&self) -> Vec<Desc> {
        let mut descs = self.catalog.descs();
        descs.push(desc(RECENT.0, RECENT.1, "series"));
        if self.vllm_model.is_some() {
            descs.extend(vllm::descs(&descs));
        }
        descs
    }

    pub fn set_step_age(&self, age: Duration) {
        self.step_age.set(age.as_secs_f64());
    }

    pub fn families(&self, readings: &[Reading]) -> Vec<MetricFamily> {
        let mut families = self.catalog.collect();
        let mut recent = MetricFamily::default();
        recent.set_name(RECENT.0.into());
        recent.set_help(RECENT.1.into());
        recent.set_field_type(MetricType::SUMMARY);
        recent.set_metric(readings.iter().map(summary).collect());
        families.push(recent);
        if let Some(model) = &self.vllm_model {
            families.extend(vllm::families(&families, model));
        }
        families
    }

    /// What [`families`](Self::families) encode to, at a fraction of the cost.
    pub fn text(&mut self, readings: &[Reading]) -> Arc<String> {
        let text = self.text.take().unwrap_or_else(|| self.lay_out(readings));
        self.text.insert(text).current(readings)
    }

    fn lay_out(&self, readings: &[Reading]) -> Text {
        let families = self.families(readings);
        let sources = families.iter().flat_map(|family| {
            family.get_metric().iter().map(|series| self.source(family.name(), series.get_label(), readings))
        });
        Text::new(&families, sources.collect())
    }

    fn source(&self, name: &str, labels: &[LabelPair], readings: &[Reading]) -> Source {
        if name == RECENT.0 {
            let index = readings.iter().position(|reading| reading.name == labels[0].value());
            Source::Recent(index.expect("the series was made from a reading"))
        } else if let Some(ours) = vllm::original(name) {
            self.catalog.source(ours, &[])
        } else {
            self.catalog.source(name, labels)
        }
    }

    fn label_ranks(&mut self) {
        self.text = None;
        self.rank_info.reset();
        for (rank, Device { device, gpu_uuid }) in self.devices.iter().enumerate() {
            self.rank_info.with_label_values(&[&rank.to_string(), device, gpu_uuid]).set(1.0);
        }
    }
}

fn summary(reading: &Reading) -> Metric {
    let quantiles = QUANTILES.into_iter().zip(reading.quantiles_seconds()).map(|(share, value)| {
        let mut quantile = Quantile::default();
        quantile.set_quantile(share);
        quantile.set_value(value);
        quantile
    });
    let mut summary = Summary::default();
    summary.set_quantile(quantiles.collect());
    summary.set_sample_count(reading.count);
    summary.set_sample_sum(reading.sum_seconds);
    let mut metric = Metric::from_label(vec![label("series", reading.name)]);
    metric.set_summary(summary);
    metric
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}

fn desc(name: &str, help: &str, label: &str) -> Desc {
    Desc::new(name.into(), help.into(), vec![label.into()], HashMap::new()).expect("the names are valid")
}
