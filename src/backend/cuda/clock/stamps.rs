//! The boundaries of a step: which are timed, and how the host sees them pass.

use std::sync::atomic::{AtomicU64, Ordering};

use stepwatch_timing::{Activity, Timeline};

use crate::backend::Mark;
use crate::backend::cuda::driver::{Argument, Buffer, Gpu, Pinned, Ptr, Result};
use crate::model::Config;

/// What the first kernel after a boundary records. The layout is that of `kernels/clock.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Stamp {
    time: Ptr<u64>,
    progress: Ptr<u32>,
    mark: u32,
}

impl Argument for Stamp {}

impl Stamp {
    pub const NONE: Self = Self::timing(Ptr::NULL);

    pub const fn timing(time: Ptr<u64>) -> Self {
        Self { time, progress: Ptr::NULL, mark: 0 }
    }
}

/// A layer has up to five DeltaNet phases, an MLP and two all-reduces. Outside the layers are the
/// embedding, its all-reduce, the head, the gather, the logits, the sampling and the end.
pub fn most_readings(config: &Config) -> usize {
    8 * config.layers.len() + 7
}

/// Adds a span for each activity, from its reading to the next.
pub fn add_spans(timeline: &mut Timeline, activities: &[Activity], readings: &[u64]) {
    for (&activity, ends) in activities.iter().zip(readings.windows(2)) {
        timeline.add(activity, ends[1].saturating_sub(ends[0]));
    }
}

/// A packed [`Mark`] in host memory, which can be read even when the driver is stuck. Kernels
/// store its halves apart, so that none has to read anything first: the step's number in the
/// upper, and the boundary within the step in the lower.
pub struct DeviceMark(Pinned<AtomicU64>);

impl DeviceMark {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Pinned::new(gpu, 1).map(Self)
    }

    pub fn read(&self) -> Mark {
        Mark::unpack(self.0[0].load(Ordering::Relaxed))
    }

    /// Back to before the first step. The device must be idle.
    pub fn reset(&self) {
        self.0[0].store(0, Ordering::Relaxed);
    }

    pub fn step_number(&self) -> Ptr<u32> {
        self.boundary().skip(1)
    }

    fn boundary(&self) -> Ptr<u32> {
        self.0.ptr(0).cast()
    }
}

/// Hands out one step's stamps, in order.
pub struct Stamps<'a> {
    times: &'a Buffer<u64>,
    /// Null if the host is not told of progress.
    progress: Ptr<u32>,
    profiling: bool,
    passed: u64,
    /// What starts at each reading but the last.
    pub timed: Vec<Activity>,
}

impl<'a> Stamps<'a> {
    /// Lists the activities in `timed`, whose room is reused.
    pub fn new(
        times: &'a Buffer<u64>,
        mark: Option<&'a DeviceMark>,
        profiling: bool,
        mut timed: Vec<Activity>,
    ) -> Self {
        timed.clear();
        let progress = mark.map_or(Ptr::NULL, DeviceMark::boundary);
        Self { times, progress, profiling, passed: 0, timed }
    }

    /// The stamp for the start of `activity`, or for the step's end.
    pub fn next(&mut self, activity: Option<Activity>) -> Stamp {
        let mut time = Ptr::NULL;
        if self.profiling || self.timed.is_empty() || !activity.is_some_and(Activity::is_forward) {
            time = self.times.span(self.timed.len(), 1);
            self.timed.extend(activity);
        }
        self.passed += 1;
        Stamp { time, progress: self.progress, mark: Mark { count: self.passed, activity }.pack() as u32 }
    }
}
