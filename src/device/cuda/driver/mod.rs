//! The driver and the compiler: devices, memory, kernels and their errors.

pub mod bandwidth;
pub mod compile;
mod error;
mod gpu;
mod kernel;
mod memory;

pub use error::{Result, missing_library};
pub use gpu::{Gpu, check_device, device_count};
pub(crate) use kernel::files;
pub use kernel::{Argument, BLOCK, Kernel, WARP};
pub use memory::{Buffer, Pinned, Ptr, gib};
