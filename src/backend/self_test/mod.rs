//! Proving a device before it serves: tiny models with the real head sizes, against the CPU in f32.

mod compare;
mod models;
mod ranks;
mod report;
mod script;

pub use compare::{compare_with_cpu, describe};
pub use models::{default_shape, smallest_model};
#[cfg(feature = "cuda")]
pub use ranks::on_ranks;
pub use report::{Passed, Report};
