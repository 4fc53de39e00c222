//! Collectives through device memory, for ranks that share a card. See `kernels/exchange.cu`.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::call::{Call, Collectives};
use crate::backend::BackendError;
use crate::device::cuda::clock::Stamp;
use crate::device::cuda::driver::{BLOCK, Buffer, Gpu, Pinned, Ptr, Result};
use crate::timing::nanos;

/// Entries that a rank posts at a time.
pub const PIECE: usize = 1 << 16;
/// Frees the card even if nobody aborts. The engine's watchdog usually does so much sooner.
const TIMEOUT: Duration = Duration::from_secs(300);

#[repr(C)]
#[derive(Default)]
struct Signals {
    aborted: AtomicU32,
    gave_up: AtomicU32,
}

pub struct Exchange {
    ranks: usize,
    mailbox: Buffer<u32>,
    signals: Pinned<Signals>,
}

impl Exchange {
    pub fn new(gpu: &Gpu, ranks: usize) -> Result<Self> {
        let mailbox = Buffer::zeroed(gpu, ranks * (1 + 2 * PIECE), "free the card")?;
        gpu.stream.synchronize()?;
        Ok(Self { ranks, mailbox, signals: Pinned::new(gpu, 1)? })
    }

    /// Takes this rank's entries, which start at `at`, through the mailbox a piece at a time. `read`
    /// is given each piece's place in the message and its length, once all ranks have posted it.
    fn exchange(&self, call: &Call, at: usize, read: impl Fn(usize, usize) -> Result) -> Result {
        let mailbox = self.mailbox.ptr();
        let rank = call.rank as u32;
        let mut stamp = call.stamp;
        for start in (0..call.count).step_by(PIECE) {
            let len = PIECE.min(call.count - start);
            let part: Ptr<f32> = call.data.span(at + start, len);
            // SAFETY: `span` has checked the part, the mailbox holds a piece for each rank, and the
            // group outlives its ranks' work.
            unsafe {
                call.kernels.post_part.launch(grid(len), &[&stamp, &mailbox, &rank, &part, &(len as u32)])?;
                call.kernels.barrier.launch([1; 3], &[&mailbox, &rank, &self.signals.ptr(0), &nanos(TIMEOUT)])?;
            }
            read(start, len)?;
            stamp = Stamp::NONE;
        }
        Ok(())
    }
}

fn grid(len: usize) -> [usize; 3] {
    [len.div_ceil(BLOCK), 1, 1]
}

impl Collectives for Exchange {
    fn all_reduce(&self, call: Call) -> Result {
        self.exchange(&call, 0, |start, len| {
            let mailbox = self.mailbox.ptr();
            let rank = call.rank as u32;
            let sums = call.data.span(start, len);
            // SAFETY: `span` has checked what the kernel writes.
            unsafe { call.kernels.sum_parts.launch(grid(len), &[&mailbox, &rank, &sums, &(len as u32)]) }
        })
    }

    fn all_gather(&self, call: Call) -> Result {
        self.exchange(&call, call.rank * call.count, |start, len| {
            let parts = call.data.span(start, (self.ranks - 1) * call.count + len);
            let mailbox = self.mailbox.ptr();
            let rank = call.rank as u32;
            let stride = call.count as u64;
            // SAFETY: `span` has checked what the kernel writes.
            unsafe { call.kernels.copy_parts.launch(grid(len), &[&mailbox, &rank, &parts, &(len as u32), &stride]) }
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
