//! One rank's pass through the model: its weights, buffers and kernels, and the launches of a step.

mod batch;
pub mod blas;
mod kernels;
mod operations;
mod pools;
mod staging;
mod weights;
mod workspace;

pub use batch::{Limits, Packer, Shape, padded_sizes};
pub use kernels::Kernels;
pub use operations::Runner;
pub use pools::{PoolSizes, Pools, spare_bytes};
pub use staging::Staging;
pub use weights::DeviceStore;
pub use workspace::Workspace;
