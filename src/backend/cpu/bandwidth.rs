//! How fast this machine's threads can read memory: the limit that decode is measured against.

use std::hint::black_box;
use std::time::Instant;

use super::matmul::PREFETCH_BYTES;
use super::runtime::{Buffer, ThreadPool};
use super::simd::math::vectors;
use super::simd::{Simd, Vector, prefetch};
use crate::backend::BackendError;

/// Far beyond any cache.
const BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 8 << 20;
const PASSES: usize = 3;

/// Bytes a second, at the best of several passes and ways of reading.
pub(super) fn measure<S: Simd>(simd: S, threads: &ThreadPool) -> Result<f64, BackendError> {
    let mut memory = Buffer::new(BYTES / size_of::<f32>(), "measuring the memory bandwidth")?.streamed();
    memory.fill(1.0);
    let tasks: Vec<&[f32]> = memory.chunks_exact(TASK_BYTES / size_of::<f32>()).collect();
    let ways = [sum::<S, 1, { PREFETCH_BYTES / 64 }>, sum::<S, 2, 32>, sum::<S, 4, 32>, sum::<S, 4, 0>, sum::<S, 8, 0>];
    let rates = ways.into_iter().cycle().take(PASSES * ways.len()).map(|sum| {
        let started = Instant::now();
        threads.run(tasks.len(), |task| _ = black_box(sum(simd, tasks[task])));
        BYTES as f64 / started.elapsed().as_secs_f64()
    });
    Ok(rates.fold(0.0, f64::max))
}

/// Reads `STREAMS` runs side by side, asking for each `LEAD` cache lines ahead, if at all.
fn sum<S: Simd, const STREAMS: usize, const LEAD: usize>(simd: S, values: &[f32]) -> f32 {
    let lines = vectors(values);
    let len = vectors(values).len() / STREAMS;
    simd.enable(
        #[inline(always)]
        || {
            let mut sums = [simd.splat(0.0); STREAMS];
            for index in 0..len {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    let line = &lines[stream * len + index];
                    if LEAD > 0 {
                        prefetch(std::ptr::from_ref(line).wrapping_add(LEAD));
                    }
                    *sum = *sum + simd.load(line);
                }
            }
            sums.iter().map(|sum| sum.sum()).sum()
        },
    )
}
