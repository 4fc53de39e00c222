//! Collectives through device memory, for ranks that share a card. See `kernels/exchange.cu`.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use stepwatch_timing::nanos;

use super::Collectives;
use crate::backend::BackendError;
use crate::backend::cuda::driver::{
    BLOCK, Buffer, FREE_THE_CARD, Gpu, Kernel, KernelSource, Module, Pinned, Result, files,
};

/// The number of entries that a rank writes to the mailbox at a time.
const PIECE: usize = 1 << 16;
/// A barrier gives up after this long even if nobody aborts it. The engine's watchdog usually aborts much sooner.
const TIMEOUT: Duration = Duration::from_secs(300);

#[repr(C)]
#[derive(Default)]
struct AbortFlags {
    aborted: AtomicU32,
    gave_up: AtomicU32,
}

struct RankKernels {
    post_part: Kernel,
    barrier: Kernel,
    sum_parts: Kernel,
    copy_parts: Kernel,
}

pub struct Exchange {
    /// One entry for each rank. This field is dropped first, because that waits for every rank's stream.
    kernels: Vec<RankKernels>,
    mailbox: Buffer<u32>,
    signals: Pinned<AbortFlags>,
}

impl Exchange {
    pub fn source(ranks: usize) -> KernelSource {
        KernelSource::new().with(&[("RANKS", ranks), ("EXCHANGE_PIECE", PIECE)], files!("exchange.cu"))
    }

    pub fn new(gpus: &[Gpu], cache: Option<&Path>) -> Result<Self> {
        let load = |gpu| {
            let module = Module::load(gpu, &Self::source(gpus.len()), cache)?;
            Ok(RankKernels {
                post_part: module.kernel("post_part", BLOCK)?,
                barrier: module.kernel("barrier", 1)?,
                sum_parts: module.kernel("sum_parts", BLOCK)?,
                copy_parts: module.kernel("copy_parts", BLOCK)?,
            })
        };
        let kernels = gpus.iter().map(load).collect::<Result<_>>()?;
        let mailbox = Buffer::zeroed(&gpus[0], gpus.len() * (1 + 2 * PIECE), FREE_THE_CARD)?;
        gpus[0].stream.synchronize()?;
        Ok(Self { kernels, mailbox, signals: Pinned::new(&gpus[0], 1)? })
    }

    /// Takes `count` entries from `at` through the mailbox, a piece at a time. `read` is given each
    /// piece's place in the message and its length, once all ranks have posted it.
    fn exchange(
        &self,
        rank: usize,
        data: &Buffer<f32>,
        at: usize,
        count: usize,
        read: impl Fn(usize, usize) -> Result,
    ) -> Result {
        let RankKernels { post_part, barrier, .. } = &self.kernels[rank];
        let mailbox = self.mailbox.ptr();
        for start in (0..count).step_by(PIECE) {
            let len = PIECE.min(count - start);
            let part = data.span(at + start, len);
            // SAFETY: `span` has checked the part, the mailbox holds a piece for each rank, and it
            // outlives the ranks' work.
            unsafe {
                post_part.launch(grid(len), &[&mailbox, &(rank as u32), &part, &(len as u32)])?;
                barrier.launch([1; 3], &[&mailbox, &(rank as u32), &self.signals.ptr(0), &nanos(TIMEOUT)])?;
            }
            read(start, len)?;
        }
        Ok(())
    }
}

fn grid(len: usize) -> [usize; 3] {
    [len.div_ceil(BLOCK), 1, 1]
}

impl Collectives for Exchange {
    fn connect(&self, _rank: usize) -> Result {
        Ok(())
    }

    fn all_reduce(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result {
        let sum_parts = &self.kernels[rank].sum_parts;
        self.exchange(rank, data, 0, count, |start, len| {
            let sums = data.span(start, len);
            // SAFETY: `span` has checked what the kernel writes.
            unsafe { sum_parts.launch(grid(len), &[&self.mailbox.ptr(), &(rank as u32), &sums, &(len as u32)]) }
        })
    }

    fn all_gather(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result {
        let copy_parts = &self.kernels[rank].copy_parts;
        let mailbox = self.mailbox.ptr();
        self.exchange(rank, data, rank * count, count, |start, len| {
            let parts = data.span(start, (self.kernels.len() - 1) * count + len);
            // SAFETY: `span` has checked what the kernel writes.
            unsafe { copy_parts.launch(grid(len), &[&mailbox, &(rank as u32), &parts, &(len as u32), &(count as u64)]) }
        })
    }

    fn check(&self, _rank: usize) -> Result {
        let signals = &self.signals[0];
        match (signals.gave_up.load(Ordering::Acquire), signals.aborted.load(Ordering::Relaxed)) {
            (0, _) => Ok(()),
            (_, 0) => Err(BackendError::Failed(format!("a rank did not reach a collective within {TIMEOUT:?}"))),
            _ => Err(BackendError::Aborted),
        }
    }

    fn abort(&self) {
        self.signals[0].aborted.store(1, Ordering::Release);
    }
}
