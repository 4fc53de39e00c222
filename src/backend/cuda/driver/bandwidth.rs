//! How fast a card moves memory, as the yardstick for decode.

use std::time::Instant;

use cudarc::driver::result;

use super::error::Result;
use super::gpu::Gpu;
use super::memory::Buffer;

/// Many times any card's L2 cache.
const COPY_BYTES: usize = 1 << 30;
/// Enough in a row to hide the launch and the wait.
const COPIES: usize = 8;
const TRIES: usize = 3;

/// The best rate of a few tries, in bytes read and written a second.
pub fn measure(gpu: &Gpu) -> Result<f64> {
    let bytes = COPY_BYTES.min(gpu.context().mem_get_info()?.0 / 4 / 4096 * 4096);
    let buffer = Buffer::<u8>::zeroed(gpu, 2 * bytes, "there is no room to measure its bandwidth")?;
    let from = buffer.span(0, bytes);
    let to = buffer.span(bytes, bytes);
    let mut best = 0f64;
    for _ in 0..TRIES {
        gpu.stream.synchronize()?;
        let started = Instant::now();
        for _ in 0..COPIES {
            // SAFETY: these are the two halves of `buffer`, which waits for the stream when it is dropped.
            unsafe { result::memcpy_dtod_async(to.0, from.0, bytes, gpu.stream.cu_stream()) }?;
        }
        gpu.stream.synchronize()?;
        best = best.max((2 * COPIES * bytes) as f64 / started.elapsed().as_secs_f64());
    }
    Ok(best)
}
