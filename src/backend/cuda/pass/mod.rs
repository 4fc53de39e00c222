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
mod program;
mod runner;
mod sampling;
mod shape;
mod splits;
mod staging;
mod weights;
mod workspace;

pub use batch::Packer;
pub use blas::BlasLibrary;
pub use operations::enqueue_step;
pub use pools::{FreeMemory, PoolSizes, Pools};
pub use program::{experts_source, model_source};
pub use runner::Runner;
pub use shape::{Shape, padded_sizes};
pub use staging::Staging;
