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
    predictor: StepPredictor,
    errors: Window<1>,
    median_error: Gauge,
}

impl Forecasts {
    pub fn new(catalog: &mut Catalog) -> Self {
        let median_error = catalog.gauge("step_prediction_error_ratio", "The median error of a step's predicted time.");
        Self { predictor: StepPredictor::default(), errors: Window::new([0.5]), median_error }
    }

    pub fn add_step(&mut self, now: Instant, step: &StepRecord) {
        let error = (self.predictor.predict_ns(&step.shape) / step.wall_ns.max(1) as f64 - 1.0).abs();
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
            format!("the objective {slo} cannot be met: the lightest step takes {}", readable(lightest_ns as u64))
        };
        budgets.mark_unmeetable(lightest_ns).into_iter().map(warn).collect()
    }
}
