//! How fast this machine's memory can be read, which bounds a decode step.

use std::hint::black_box;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::matmul::PREFETCH_BYTES;
use super::runtime::{Buffer, ThreadPool};
use super::simd::math::vectors;
use super::simd::{Simd, Vector, prefetch};
use crate::backend::{Backend, BackendError, BackendInfo, Probe, Sampled, Step};
use crate::config_error::Advice;
use crate::sync::lock;

/// Each way of reading gets this much memory of its own. Together that is far more than any cache holds.
const PATTERN_BYTES: usize = 192 << 20;
const PATTERNS: usize = 5;
const TASK_BYTES: usize = 1 << 20;

/// Reads memory in several patterns, since processors differ in which is fastest.
pub struct Meter<S> {
    simd: S,
    threads: Rc<ThreadPool>,
    memory: Buffer<f32>,
}

impl<S: Simd> Meter<S> {
    /// One of `sharers` meters that measure at the same time.
    pub fn new(simd: S, threads: Rc<ThreadPool>, sharers: usize) -> Result<Self, BackendError> {
        let len = PATTERNS * (PATTERN_BYTES / sharers).next_multiple_of(TASK_BYTES) / size_of::<f32>();
        let mut memory = Buffer::new(len, Advice::new("measuring the memory bandwidth", &[]))?.with_huge_pages();
        memory.fill(1.0);
        Ok(Self { simd, threads, memory })
    }

    /// In bytes a second.
    pub fn measure(&self) -> f64 {
        let patterns: [_; PATTERNS] = [
            read_streams::<S, 1, { PREFETCH_BYTES / 64 }>,
            read_streams::<S, 2, 32>,
            read_streams::<S, 4, 32>,
            read_streams::<S, 4, 0>,
            read_streams::<S, 8, 0>,
        ];
        let simd = self.simd;
        let rates = patterns.into_iter().zip(self.memory.chunks(self.memory.len() / PATTERNS)).map(|(read, memory)| {
            let tasks: Vec<&[f32]> = memory.chunks(TASK_BYTES / size_of::<f32>()).collect();
            let started = Instant::now();
            self.threads.run(tasks.len(), |task| _ = black_box(read(simd, tasks[task])));
            size_of_val(memory) as f64 / started.elapsed().as_secs_f64()
        });
        rates.fold(0.0, f64::max)
    }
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

/// The read rates that ranks measured between their steps. A shared machine's rate drifts from second to second, so a
/// step can be compared only with a rate from its own time.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct BandwidthLog(Arc<Mutex<Vec<(u64, f64)>>>);

impl BandwidthLog {
    /// One step in this many measures before it decodes, and so is useless as a time.
    pub const INTERVAL: u64 = 8;

    /// The bytes a second of all ranks together, if the step of this number measured them.
    pub fn at(&self, step: u64) -> Option<f64> {
        lock(&self.0).iter().filter(|entry| entry.0 == step).map(|entry| entry.1).reduce(|sum, rate| sum + rate)
    }
}

/// A rank that fills a [`BandwidthLog`].
pub struct Metered<S> {
    pub backend: Box<dyn Backend>,
    pub meter: Meter<S>,
    pub log: BandwidthLog,
}

impl<S: Simd> Backend for Metered<S> {
    fn info(&self) -> BackendInfo {
        self.backend.info()
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let is_decoding = step.rows().iter().all(|row| row.tokens.len() == 1 && !row.is_fresh());
        if is_decoding && step.number().is_multiple_of(BandwidthLog::INTERVAL) {
            let rate = self.meter.measure();
            lock(&self.log.0).push((step.number(), rate));
        }
        self.backend.run(step, probe)
    }
}
