//! The backend for NVIDIA GPUs of compute capability 8.0 and up.
//!
//! **It has not run on a GPU yet.** Its kernels compile with NVRTC, and its logic is tested on the
//! host against stand-ins for the CUDA libraries. `CONTRIBUTING.md` says what that does and does not show.
//!
//! The driver, NVRTC, cuBLAS and, for several GPUs, NCCL are loaded at run time.

// Imports point one way: driver, clock, collectives, options, group, pass, rank, self_test, factory.
mod clock;
mod collectives;
#[cfg(test)]
mod disassembly;
mod driver;
mod factory;
mod group;
mod options;
mod pass;
mod rank;
mod self_test;

pub use clock::DeviceClock;
pub use factory::Cuda;
pub(crate) use factory::inspect;
pub use options::CudaOptions;
