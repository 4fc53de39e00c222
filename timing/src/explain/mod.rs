//! What the steps and requests say about the engine.

pub(crate) mod finding;
pub(crate) mod slow_steps;
