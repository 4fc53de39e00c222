//! The driver and the compiler: libraries, devices, memory, kernels and their errors.

mod cache;
mod gpu;
mod kernel;
pub mod library;
mod memory;
mod nvrtc;

pub use cache::default_cache;
pub use gpu::{Gpu, check_device, describe_device, device_count, gib};
pub use kernel::{Argument, Kernel, Module};
pub use library::Result;
pub use memory::{Buffer, FREE_THE_CARD, Pinned, Ptr, measure_bandwidth};
pub(crate) use nvrtc::files;
pub use nvrtc::{BLOCK, KernelSource, Nvrtc, WARP, WIDE_BLOCK};
