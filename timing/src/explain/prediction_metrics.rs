//! How well steps can be predicted, and which SLOs no step can meet.

use std::collections::VecDeque;
use std::time::Instant;

use prometheus::Gauge;

use crate::explain::baseline::Baseline;
use crate::measure::StepKind;
use crate::metrics::catalog::Catalog;
use crate::metrics::window::Window;
use crate::requests::budget::Budgets;
use crate::steps::record::StepRecord;
use crate::units::readable;

/// The window holds whole numbers.
const MILLIONTHS: f64 = 1e6;
const LATEST_DECODES: usize = 4;

pub(crate) struct PredictionMetrics {
    /// The scheduler's latest [`min_itl_ns`](crate::measure::StepForecast::min_itl_ns), or 0.
    min_itl_ns: f64,
    /// The times of the latest decode steps. They stand in while the baseline has none, as on a machine that has been
    /// starved of CPU from the start.
    latest_decodes_ns: VecDeque<u64>,
    errors: Window<1>,
    median_error: Gauge,
}

impl PredictionMetrics {
    pub fn new(catalog: &mut Catalog) -> Self {
        let median_error = catalog.gauge("step_prediction_error_ratio", "The median error of a step's predicted time.");
        Self { min_itl_ns: 0.0, latest_decodes_ns: VecDeque::new(), errors: Window::new([0.5]), median_error }
    }

    /// The prediction is the scheduler's own if it made one, and otherwise the baseline's `typical` step.
    pub fn add_step(&mut self, now: Instant, step: &StepRecord, typical: Option<&StepRecord>) {
        self.min_itl_ns = step.forecast.map_or(0.0, |forecast| forecast.min_itl_ns as f64);
        if step.kind == StepKind::Decode {
            self.latest_decodes_ns.push_front(step.wall_ns);
            self.latest_decodes_ns.truncate(LATEST_DECODES);
        }
        let planned_ns = step.forecast.map(|forecast| forecast.wall_ns);
        if let Some(predicted_ns) = planned_ns.or(typical.map(|typical| typical.wall_ns)) {
            let error = (predicted_ns as f64 / step.wall_ns.max(1) as f64 - 1.0).abs();
            self.errors.record(now, (error * MILLIONTHS) as u64);
        }
    }

    /// Sets the gauges, and gives a warning for each SLO that has just proved unmeetable.
    pub fn publish(&mut self, now: Instant, baseline: &Baseline, budgets: &Budgets) -> Vec<String> {
        self.median_error.set(self.errors.quantiles(now).map_or(0.0, |[error]| error as f64 / MILLIONTHS));
        let latest = &self.latest_decodes_ns;
        let quickest_ns = latest.iter().min().filter(|_| latest.len() == LATEST_DECODES).map(|&ns| ns as f64);
        let lightest_ns = baseline.min_decode().map(|time| time.0).or(quickest_ns).unwrap_or(0.0);
        let warn = |slo| {
            let lightest = readable(lightest_ns as u64);
            format!("the SLO {slo} cannot be met: the lightest step takes {lightest}, which leaves no room for it")
        };
        budgets.mark_unmeetable(lightest_ns, self.min_itl_ns).into_iter().map(warn).collect()
    }
}
