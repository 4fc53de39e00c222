//! Admission, batching, paging, preemption and the prefix cache, as plain synchronous data.
//!
//! A [`Scheduler`] turns [`Sequence`]s into steps and applies their results. It knows nothing of
//! threads, clocks or tensors; the engine's step loop is the actor around it. A [`SloPolicy`] can plan its steps
//! instead, by the requests' objectives.

mod batch;
mod constraint;
mod core;
mod pages;
mod pool;
mod queue;
mod sequence;
mod slo;
mod slo_state;
mod state_cache;
#[cfg(test)]
mod tests;

pub(crate) use self::core::{Event, Roster, Scheduler};
pub(crate) use batch::shape_of;
pub(crate) use constraint::{Constrained, MaskResult};
pub use constraint::{Constraint, Forced};
pub(crate) use pool::Limits;
pub use sequence::Finish;
pub(crate) use sequence::{MaskJob, RequestId, Sequence, group_equal_prompts};
pub(crate) use slo::SloPolicy;
pub(crate) use slo_state::{SloState, SloTargets};
