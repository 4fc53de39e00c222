//! The CPU backend: bf16 or integer weights, kernels chosen at run time, and ranks that share memory.
//!
//! For one kernel family, precision and rank count, a request's logits are the same bits in any batch, with any
//! chunking of its prefill, and on any number of threads.

// Imports point one way: simd, runtime, options, matmul, ops, pass, draft, rank, builder, factory.

#![expect(clippy::needless_range_loop, reason = "loops over a register tile index several arrays by a constant")]

mod activations;
mod bandwidth;
mod builder;
mod draft;
mod experts;
mod factory;
mod matmul;
pub(crate) mod ops;
mod options;
mod pass;
mod pools;
mod rank;
mod runtime;
mod sampling;
mod simd;

#[doc(hidden)]
pub use bandwidth::BandwidthLog;
#[doc(hidden)]
pub use draft::Guess;
pub use factory::Cpu;
pub use options::{CpuOptions, Kernels, Precision, Quantize, Speculate};
