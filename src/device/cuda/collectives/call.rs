//! What both kinds of collectives take and do.

use std::sync::Arc;

use cudarc::driver::CudaModule;

use crate::device::cuda::clock::Stamp;
use crate::device::cuda::driver::{BLOCK, Buffer, Gpu, Kernel, Result};

/// The kernels that a rank's collectives launch.
pub struct CollectiveKernels {
    pub timestamp: Kernel,
    pub barrier: Kernel,
    pub post_part: Kernel,
    pub sum_parts: Kernel,
    pub copy_parts: Kernel,
}

impl CollectiveKernels {
    pub fn new(gpu: &Gpu, module: &Arc<CudaModule>) -> Result<Self> {
        let kernel = |name, threads| Kernel::new(gpu, module, name, threads);
        Ok(Self {
            timestamp: kernel("timestamp", 1)?,
            barrier: kernel("barrier", 1)?,
            post_part: kernel("post_part", BLOCK)?,
            sum_parts: kernel("sum_parts", BLOCK)?,
            copy_parts: kernel("copy_parts", BLOCK)?,
        })
    }
}

/// One rank's call to a collective.
pub struct Call<'a> {
    pub rank: usize,
    pub kernels: &'a CollectiveKernels,
    /// To be recorded as the collective starts.
    pub stamp: Stamp,
    pub data: &'a Buffer<f32>,
    /// Entries from each rank.
    pub count: usize,
}

/// Operations that every rank enqueues on its stream, in the same order. Graphs can capture them.
pub trait Collectives: Send + Sync {
    /// Replaces the start of `data` with its sum over the ranks.
    fn all_reduce(&self, call: Call) -> Result;

    /// `data` has a part for each rank. Fills in the other ranks' parts.
    fn all_gather(&self, call: Call) -> Result;

    /// Fails if anything that `rank` has enqueued may have ended without the other ranks.
    fn check(&self, rank: usize) -> Result;

    /// Lets every collective end, now and later. Does not wait.
    fn abort(&self);
}
