//! All-reduce and all-gather: through NCCL between GPUs, and through device memory between ranks on one GPU.

mod exchange;
mod nccl;
mod nccl_library;

use super::driver::{Buffer, Result};
pub use exchange::Exchange;
pub use nccl::Nccl;
pub use nccl_library::NcclLibrary;

/// Operations that every rank enqueues on its stream, in the same order. Graphs can capture them.
pub trait Collectives: Send + Sync {
    /// Each rank calls this on its own thread before the others. It may wait for the other ranks.
    fn connect(&self, rank: usize) -> Result;

    /// Replaces the first `count` entries of `data` with their sum over the ranks.
    fn all_reduce(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result;

    /// `data` has a part of `count` entries for each rank. Fills in the other ranks' parts.
    fn all_gather(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result;

    /// Fails if anything that `rank` has enqueued may have ended without the other ranks.
    fn check(&self, rank: usize) -> Result;

    /// Makes every running and future collective return. It does not wait for them.
    fn abort(&self);
}
