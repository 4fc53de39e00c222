//! How well steps can be predicted, and which objectives no step can meet.

use std::time::Instant;

use prometheus::Gauge;

use crate::explain::predictor::StepPredictor;
use crate::metrics::catalog::Catalog;
use crate::metrics::window::Window;
use crate::requests::budget::Budgets;
use crate::steps::record::StepRecord;
use crate::units::readable;

/// The window holds whole numbers.
const MILLIONTHS: f64 = 1e6;

pub(crate) struct Forecasts {
    /// Its predictions are judged only for steps whose scheduler made none.
    predictor: StepPredictor,
    /// The scheduler's latest [`min_itl_ns`](crate::measure::StepForecast::min_itl_ns), or 0.
    min_itl_ns: f64,
    errors: Window<1>,
    median_error: Gauge,
}

impl Forecasts {
    pub fn new(catalog: &mut Catalog) -> Self {
        let median_error = catalog.gauge("step_prediction_error_ratio", "The median error of a step's predicted time.");
        Self { predictor: StepPredictor::default(), min_itl_ns: 0.0, errors: Window::new([0.5]), median_error }
    }

    pub fn add_step(&mut self, now: Instant, step: &StepRecord) {
        let planned_ns = step.forecast.map(|forecast| forecast.wall_ns as f64);
        let predicted_ns = planned_ns.unwrap_or_else(|| self.predictor.predict_ns(&step.shape));
        self.min_itl_ns = step.forecast.map_or(0.0, |forecast| forecast.min_itl_ns as f64);
        let error = (predicted_ns / step.wall_ns.max(1) as f64 - 1.0).abs();
        self.errors.record(now, (error * MILLIONTHS) as u64);
        self.predictor.observe(&step.shape, step.wall_ns);
    }

    pub fn forget(&mut self) {
        self.predictor = StepPredictor::default();
    }

    /// Sets the gauges, and gives a warning for each objective that has just proved unmeetable.
    pub fn publish(&mut self, now: Instant, budgets: &Budgets) -> Vec<String> {
        self.median_error.set(self.errors.quantiles(now).map_or(0.0, |[error]| error as f64 / MILLIONTHS));
        let lightest_ns = self.predictor.lightest_decode_ns().unwrap_or(0.0);
        let warn = |slo| {
            let lightest = readable(lightest_ns as u64);
            format!(
                "the objective {slo} cannot be met: the lightest step takes {lightest}, which leaves no room for it"
            )
        };
        budgets.mark_unmeetable(lightest_ns, self.min_itl_ns).into_iter().map(warn).collect()
    }
}
