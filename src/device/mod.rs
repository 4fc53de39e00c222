//! What runs the model: each device gives the operations that the walk over the layers calls.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
