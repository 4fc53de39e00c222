//! One rank's pass through the model: its weights, buffers and kernels, and the launches of a step.

mod batch;
pub mod blas;
mod flight;
mod kernels;
mod operations;
mod pools;
mod store;
mod workspace;

pub use batch::{Limits, Packer, Shape, padded_sizes};
pub use flight::Flight;
pub use kernels::Kernels;
pub use operations::Resident;
pub use pools::{PoolSizes, Pools, spare_bytes};
pub use store::DeviceStore;
pub use workspace::Workspace;
