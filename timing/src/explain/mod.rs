//! What the steps and requests say about the engine.
//!
//! The `attributor` divides each step's time by what the `stalls`, the `contention`, the `stragglers` and the `baseline`
//! show. The `attribution_history` sums that over an interval of a request, `shares` divides the interval among the
//! causes, with the `backlog` that earlier faults left, and the `diagnosis` picks one.

pub(crate) mod attribution_history;
pub(crate) mod attributor;
mod backlog;
pub(crate) mod baseline;
mod contention;
mod cost_model;
pub(crate) mod culprit;
mod diagnosis;
pub(crate) mod finding;
mod least_squares;
pub(crate) mod prediction_metrics;
pub(crate) mod predictor;
pub(crate) mod regression;
mod remedy;
pub(crate) mod replicas;
pub(crate) mod request;
pub(crate) mod shape_sums;
pub(crate) mod shape_times;
mod shares;
pub(crate) mod slow_steps;
pub(crate) mod stalls;
pub(crate) mod step_costs;
pub(crate) mod stragglers;
