//! What runs the model: each device gives the operations that the walk over the layers calls.

pub mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod self_test;
