//! The CPU backend: bf16 or integer weights, kernels chosen at run time, and ranks that share memory.
//!
//! For one kernel family, precision and rank count, a request's logits are the same bits in any batch, with any
//! chunking of its prefill, and on any number of threads.

// Imports point one way: simd, runtime, options, matmul, ops, pass, rank, factory.

#![expect(clippy::needless_range_loop, reason = "loops over a register tile index several arrays by a constant")]

mod activations;
mod experts;
mod factory;
mod matmul;
pub(crate) mod ops;
mod options;
mod pass;
mod pools;
mod rank;
mod runtime;
mod simd;

pub use factory::Cpu;
pub use options::{CpuOptions, Kernels, Precision, Quantize};
