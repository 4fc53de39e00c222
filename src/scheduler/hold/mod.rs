//! Planning steps so that objectives hold. Times come in as arguments, in nanoseconds.
//!
//! The streams' objectives limit each step's predicted time. It is filled with the streams, then the
//! prompts that can still be in time, by deadline, and then whatever is in no hurry.

mod deadlines;
mod draft;
mod outlook;
mod planner;
mod shedding;

pub(crate) use planner::Hold;
#[cfg(test)]
pub(super) use planner::PATIENCE_NS;
