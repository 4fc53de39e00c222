//! One rank's pass through the model: its weights, buffers and kernels, and the launches of a step.
//!
//! `linear`, `attention`, `delta`, `experts` and `sampling` each launch the kernels of the file of that name in
//! `kernels/`, and own the buffers that only those kernels use.

mod attention;
mod batch;
mod blas;
mod delta;
mod experts;
mod linear;
mod operations;
mod pools;
mod runner;
mod sampling;
mod splits;
mod staging;
mod weights;
mod workspace;

pub use batch::BatchPacker;
pub use blas::BlasLibrary;
pub use operations::enqueue_step;
pub use pools::{FreeMemory, PoolSizes, Pools};
pub use runner::{Runner, experts_source, model_source};
pub use staging::Staging;
pub use workspace::{Shape, padded_sizes};
