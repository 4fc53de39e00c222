//! The metrics as Prometheus sees them.

mod vllm;

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use prometheus::core::Desc;
use prometheus::proto::{LabelPair, Metric, MetricFamily, MetricType, Quantile, Summary};
use prometheus::{Gauge, GaugeVec};
use serde::Serialize;

use crate::config::MonitorConfig;
use crate::health::Health;
use crate::metrics::catalog::{Catalog, NO_LABELS};
use crate::metrics::measurement::Measurement;
use crate::metrics::window::{QUANTILES, Reading};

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
    model: String,
    devices: Vec<Device>,
    absent: Vec<Measurement>,
    build_info: GaugeVec,
    /// These two have a series only for an engine that is watched from outside.
    engine_up: GaugeVec,
    engine_starting: GaugeVec,
    cache_info: GaugeVec,
    rank_info: GaugeVec,
    step_age: Gauge,
    has_vllm_names: bool,
}

impl Exporter {
    pub fn new(mut catalog: Catalog, ranks: usize, config: &MonitorConfig) -> Self {
        let build_info = catalog.gauges("build_info", "The version and the model; always 1.", &["version", "model"]);
        if let Some(start) = config.process_start {
            let gauge = catalog.gauge("start_time_seconds", "When the process started, in Unix time.");
            gauge.set(start.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64());
        }
        let mut exporter = Self {
            rank_info: catalog.gauges("rank_info", "Each rank's device; always 1.", &["rank", "device", "gpu_uuid"]),
            cache_info: catalog.gauges(
                "kv_cache_info",
                "The KV cache's pages; always 1.",
                &["block_size", "num_gpu_blocks"],
            ),
            step_age: catalog.gauge("current_step_age_seconds", "How long the step in progress has run; 0 when idle."),
            engine_up: catalog.gauges(
                "engine_up",
                "Whether the watched engine is whole and makes progress.",
                NO_LABELS,
            ),
            engine_starting: catalog.gauges(
                "engine_starting",
                "Whether some of the watched engine's processes have yet to report.",
                NO_LABELS,
            ),
            catalog,
            model: String::new(),
            absent: Vec::new(),
            build_info,
            devices: vec![Device::default(); ranks],
            has_vllm_names: config.vllm_metrics,
        };
        exporter.describe_model(&config.model);
        exporter.label_ranks();
        exporter
    }

    pub fn describe_model(&mut self, model: &str) {
        let model = without_folders(model);
        self.model = model.into();
        self.build_info.reset();
        self.build_info.with_label_values(&[env!("CARGO_PKG_VERSION"), model]).set(1.0);
    }

    pub fn describe_cache(&self, page_tokens: usize, pages: usize) {
        self.cache_info.reset();
        self.cache_info.with_label_values(&[page_tokens.to_string(), pages.to_string()]).set(1.0);
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn replace_ranks(&mut self, ranks: usize) {
        self.devices = vec![Device::default(); ranks];
        self.label_ranks();
    }

    pub fn set_absent(&mut self, absent: &[Measurement]) {
        self.absent = absent.into();
    }

    pub fn absent(&self) -> &[Measurement] {
        &self.absent
    }

    pub fn set_engine_health(&self, health: &Health) {
        self.engine_up.with_label_values(NO_LABELS).set(health.is_ready().into());
        self.engine_starting.with_label_values(NO_LABELS).set(matches!(health, Health::Starting(_)).into());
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
        if self.has_vllm_names {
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
        families.retain_mut(|family| self.absent.iter().all(|&measurement| keeps_series_without(family, measurement)));
        if self.has_vllm_names {
            families.extend(vllm::families(&families, &self.model));
        }
        families
    }

    fn label_ranks(&self) {
        self.rank_info.reset();
        for (rank, Device { device, gpu_uuid }) in self.devices.iter().enumerate() {
            self.rank_info.with_label_values(&[&rank.to_string(), device, gpu_uuid]).set(1.0);
        }
    }
}

/// Joins the families of several engines, each of whose series gets its engine's name as a label.
pub(crate) fn with_engine_labels<'a>(engines: impl Iterator<Item = (&'a str, Vec<MetricFamily>)>) -> Vec<MetricFamily> {
    let mut joined: Vec<MetricFamily> = Vec::new();
    for (engine, families) in engines {
        for mut family in families {
            for series in family.mut_metric() {
                let labels = [label("engine", engine)].into_iter().chain(series.take_label());
                series.set_label(labels.collect());
            }
            match joined.iter_mut().find(|known| known.name() == family.name()) {
                Some(known) => known.mut_metric().append(family.mut_metric()),
                None => joined.push(family),
            }
        }
    }
    joined
}

/// Takes `measurement` out of `family`, and says whether anything is left.
fn keeps_series_without(family: &mut MetricFamily, measurement: Measurement) -> bool {
    // Its phases are those that are absent elsewhere.
    if family.name() == "stepwatch_sampled_layer_seconds" {
        return true;
    }
    let is_of_measurement = |label: &LabelPair| {
        ["phase", "stage", "series"].contains(&label.name()) && measurement.covers_part(label.value())
    };
    family.mut_metric().retain(|series| !series.get_label().iter().any(is_of_measurement));
    !family.get_metric().is_empty() && !measurement.families().contains(&family.name().trim_start_matches("stepwatch_"))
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

/// Metrics need no key, so a model that is named by its path shows only the last part. A Hub id stays whole.
fn without_folders(model: &str) -> &str {
    let parts: Vec<&str> = model.split('/').collect();
    let is_hub_id = match parts[..] {
        [owner, _] => !owner.is_empty() && !owner.starts_with(['.', '~']),
        _ => false,
    };
    if is_hub_id && !std::path::Path::new(model).exists() {
        return model;
    }
    parts.into_iter().rfind(|part| !part.is_empty()).unwrap_or_default()
}
