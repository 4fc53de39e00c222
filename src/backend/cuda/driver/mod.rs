//! The driver and the compiler: libraries, devices, memory, kernels and their errors.

pub mod bandwidth;
mod cache;
mod error;
mod exclusion;
mod gpu;
mod kernel;
pub mod library;
mod memory;
mod nvrtc;
mod source;

pub use cache::default_cache;
pub use error::Result;
pub use gpu::{Gpu, check_device, describe_device, device_count, gib};
pub use kernel::{Argument, Kernel, Module};
pub use memory::{Buffer, Pinned, Ptr};
pub use nvrtc::Nvrtc;
pub(crate) use source::files;
pub use source::{BLOCK, Source, WARP, WIDE_BLOCK};
