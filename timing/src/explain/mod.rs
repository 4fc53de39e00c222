//! What the steps and requests say about the engine.
//!
//! The `attributor` divides each step's time by what the `baseline`, the `stragglers` and the `core_waits`
//! show. The `attribution_history` sums that over an interval of a request, and the `diagnosis` turns
//! the sum and the request's parts into a cause.

pub(crate) mod attribution_history;
pub(crate) mod attributor;
pub(crate) mod baseline;
pub(crate) mod core_waits;
pub(crate) mod cost_model;
pub(crate) mod diagnosis;
pub(crate) mod finding;
pub(crate) mod least_squares;
pub(crate) mod prediction_metrics;
pub(crate) mod predictor;
pub(crate) mod request;
pub(crate) mod slow_steps;
pub(crate) mod stalls;
pub(crate) mod stragglers;
