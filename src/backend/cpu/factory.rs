//! The CPU backend's public handle: it chooses the kernels, builds the ranks and measures memory bandwidth.

use std::hint::black_box;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Instant;

use super::matmul::{Float, Integer, PREFETCH_BYTES};
use super::options::{CpuOptions, Kernels, Precision, Quantize};
use super::pools::available_memory;
use super::rank::{CpuRank, RankParts};
use super::runtime::{Buffer, Communicator, RankHandle, ThreadPool};
use super::simd::math::vectors;
use super::simd::{self, Simd, Vector, prefetch};
use crate::backend::{Backend, BackendError, BackendFactory, RankGroup, RankSetup};
use crate::config_error::Advice;
use crate::model::Model;

const MAX_THREADS: usize = 1024;

/// Evaluates `$body` with `$simd` as the proof that the processor has `$kernels`.
macro_rules! with_simd {
    ($kernels:expr, |$simd:ident| $body:expr) => {
        with_simd!(@arms $kernels, $simd, $body, Avx512Bf16 Avx512 Avx2)
    };
    (@arms $kernels:expr, $simd:ident, $body:expr, $($family:ident)*) => {
        match $kernels {
            $(#[cfg(target_arch = "x86_64")]
            Kernels::$family => {
                let $simd = simd::$family::detect().expect("checked in Cpu::new");
                $body
            })*
            _ => {
                let $simd = simd::Portable;
                $body
            }
        }
    };
}

/// A model on the CPU, ready to be given to an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
pub struct Cpu {
    model: Model,
    ranks: usize,
    threads: usize,
    precision: Precision,
    quantize: Option<Quantize>,
    kernels: Kernels,
    /// Measured once, so that a rebuilt rank gets pools of the same size as before.
    available_memory: usize,
}

impl Cpu {
    /// Checks that `model` can run with `options`. The ranks read the weights later.
    pub fn new(model: Model, options: CpuOptions) -> Result<Self, BackendError> {
        let CpuOptions { ranks, threads, precision, quantize, kernels } = options;
        model.config().check_ranks(ranks)?;
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = threads.unwrap_or((cores / ranks).clamp(1, MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(BackendError::Failed(format!("a rank takes from 1 to {MAX_THREADS} threads, not {threads}")));
        }
        let kernels = match kernels.unwrap_or_else(Kernels::best) {
            kernels if !kernels.is_available() => {
                let names: Vec<String> = Kernels::available().iter().map(Kernels::to_string).collect();
                return Err(BackendError::Failed(format!(
                    "this processor lacks {kernels}; it can run {}",
                    names.join(", ")
                )));
            }
            Kernels::Avx512Bf16 if precision == Precision::F32 || quantize.is_some() => Kernels::Avx512,
            kernels => kernels,
        };
        Ok(Self { model, ranks, threads, precision, quantize, kernels, available_memory: available_memory() })
    }

    /// Measures how many bytes a second all the ranks' threads together can read. It takes about a
    /// second and a gigabyte.
    #[doc(hidden)]
    pub fn memory_bandwidth(&self) -> Result<f64, BackendError> {
        let threads = start_threads(self.ranks * self.threads)?;
        with_simd!(self.kernels, |simd| measure_bandwidth(simd, &threads))
    }
}

impl BackendFactory for Cpu {
    fn ranks(&self) -> usize {
        self.ranks
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(CpuGroup { cpu: self.clone(), communicator: Arc::new(Communicator::new(self.ranks)) }))
    }
}

struct CpuGroup {
    cpu: Cpu,
    communicator: Arc<Communicator>,
}

impl RankGroup for CpuGroup {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        let Cpu { ref model, ranks, threads, precision, quantize, kernels, available_memory } = self.cpu;
        if setup.ranks != ranks {
            return Err(BackendError::Failed(format!("a group of {ranks} ranks was set up as one of {}", setup.ranks)));
        }
        let weights = quantize.map(|quantize| format!("{quantize} weights, ")).unwrap_or_default();
        let parts = RankParts {
            model,
            setup,
            precision,
            available_memory,
            threads: start_threads(threads)?,
            collectives: RankHandle::new(Arc::clone(&self.communicator), setup.rank),
            device: format!(
                "cpu ({kernels}, {weights}{precision}, {threads} {})",
                if threads == 1 { "thread" } else { "threads" }
            ),
        };
        match quantize {
            None => with_simd!(kernels, |simd| CpuRank::build(Float(simd), parts)),
            Some(quantize) => build_quantized(kernels, quantize, parts),
        }
    }

    fn abort(&self) {
        self.communicator.abort();
    }
}

fn build_quantized(kernels: Kernels, quantize: Quantize, parts: RankParts) -> Result<Box<dyn Backend>, BackendError> {
    #[cfg(target_arch = "x86_64")]
    if kernels == Kernels::Avx512 {
        if let Some(dot) = simd::Avx512Dot::<true>::detect() {
            return CpuRank::build(Integer { dot, quantize }, parts);
        }
        if let Some(dot) = simd::Avx512Dot::<false>::detect() {
            return CpuRank::build(Integer { dot, quantize }, parts);
        }
    }
    // AVX-512 comes here too if it lacks its byte instructions.
    #[cfg(target_arch = "x86_64")]
    if let Some(dot) = simd::Avx2::detect().filter(|_| kernels != Kernels::Portable) {
        return CpuRank::build(Integer { dot, quantize }, parts);
    }
    debug_assert_eq!(kernels, Kernels::Portable);
    CpuRank::build(Integer { dot: simd::Portable, quantize }, parts)
}

fn start_threads(count: usize) -> Result<ThreadPool, BackendError> {
    ThreadPool::new(count).map_err(|cause| BackendError::Failed(format!("cannot start {count} threads: {cause}")))
}

/// The buffer that measures memory bandwidth is far larger than any cache.
const BANDWIDTH_BYTES: usize = 1 << 30;
const BANDWIDTH_TASK_BYTES: usize = 8 << 20;
const BANDWIDTH_PASSES: usize = 3;

/// Returns bytes per second: the best of several passes and access patterns.
fn measure_bandwidth<S: Simd>(simd: S, threads: &ThreadPool) -> Result<f64, BackendError> {
    let mut memory =
        Buffer::new(BANDWIDTH_BYTES / size_of::<f32>(), Advice::new("measuring the memory bandwidth", &[]))?
            .with_huge_pages();
    memory.fill(1.0);
    let tasks: Vec<&[f32]> = memory.chunks_exact(BANDWIDTH_TASK_BYTES / size_of::<f32>()).collect();
    let ways = [
        read_streams::<S, 1, { PREFETCH_BYTES / 64 }>,
        read_streams::<S, 2, 32>,
        read_streams::<S, 4, 32>,
        read_streams::<S, 4, 0>,
        read_streams::<S, 8, 0>,
    ];
    let rates = ways.into_iter().cycle().take(BANDWIDTH_PASSES * ways.len()).map(|sum| {
        let started = Instant::now();
        threads.run(tasks.len(), |task| _ = black_box(sum(simd, tasks[task])));
        BANDWIDTH_BYTES as f64 / started.elapsed().as_secs_f64()
    });
    Ok(rates.fold(0.0, f64::max))
}

/// Reads `STREAMS` ranges side by side, and prefetches `LEAD` cache lines ahead in each.
fn read_streams<S: Simd, const STREAMS: usize, const LEAD: usize>(simd: S, values: &[f32]) -> f32 {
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
