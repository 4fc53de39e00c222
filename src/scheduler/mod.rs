//! Admission, batching, paging, preemption and the prefix cache, as plain synchronous data.
//!
//! A [`Scheduler`] turns [`Sequence`]s into steps and applies their results. It knows nothing of
//! threads, clocks or tensors; the engine's step loop is the actor around it. A [`Hold`] can plan its steps
//! instead, by the requests' objectives.

mod batch;
mod constraint;
mod event;
mod hold;
mod limits;
mod pages;
mod policy;
mod pool;
mod promise;
mod queue;
mod roster;
mod sequence;
mod state_cache;
#[cfg(test)]
mod tests;

pub(crate) use batch::shape_of;
pub(crate) use constraint::{Constrained, MaskResult};
pub use constraint::{Constraint, Forced};
pub(crate) use event::Event;
pub(crate) use hold::Hold;
pub(crate) use limits::Limits;
pub(crate) use policy::Scheduler;
pub(crate) use promise::{Objectives, Promise};
pub(crate) use roster::Roster;
pub use sequence::Finish;
pub(crate) use sequence::{MaskJob, RequestId, Sequence, group_equal_prompts};
