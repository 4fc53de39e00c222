//! Admission, batching, paging, preemption and the prefix cache, as plain synchronous data.
//!
//! A [`Scheduler`] turns [`Sequence`]s into steps and applies their results. For each step, a [`Policy`] reads a
//! view of the scheduler and returns a plan, which the scheduler commits. Nothing here knows of threads or tensors,
//! and times come in as arguments, so the same code runs in the engine's step loop and in a simulation.

mod acceptance;
mod batch;
mod constraint;
mod core;
mod depth;
mod pages;
mod plan;
mod policy;
mod pool;
mod queue;
mod sequence;
pub mod simulator;
mod slo;
mod slo_state;
mod speculation;
mod state_cache;
#[cfg(test)]
mod tests;

pub(crate) use self::core::{RequestEvent, Roster, ScheduledStep, Scheduler};
pub(crate) use constraint::{Constrained, MASK_TIMEOUT, MaskResult};
pub use constraint::{Constraint, Forced};
pub(crate) use depth::DraftWork;
pub(crate) use policy::{Policy, PriorityPolicy};
pub(crate) use pool::Limits;
pub use sequence::Finish;
pub(crate) use sequence::{MaskJob, RequestId, Sequence, group_equal_prompts};
pub(crate) use slo::SloPolicy;
pub(crate) use slo_state::{SloState, SloTargets};
