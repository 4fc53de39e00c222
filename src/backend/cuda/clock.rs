//! Timing phases by the GPU's clock, for our ranks and for other engines' streams. See `kernels/clock.cu`.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstreamCaptureStatus;
use stepwatch_timing::{Activity, Timeline, nanos};

use super::driver::{Argument, Buffer, FREE_THE_CARD, Gpu, Kernel, KernelSource, Module, Pinned, Ptr, Result, files};
use crate::backend::{BackendError, Mark};
use crate::model::Config;

/// Tells the first kernel of a phase where to record its start. The layout is that of `kernels/clock.cuh`.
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

/// The maximum number of clock readings in a step. A layer has up to five DeltaNet phases, an MLP and two all-reduces.
/// Outside the layers are the embedding, its all-reduce, the head, the gather, the logits, the sampling and the end.
pub fn max_readings(config: &Config) -> usize {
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

    /// Resets the mark to before the first step. The device must be idle.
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
    /// The activity that starts at each clock reading but the last.
    pub timed: Vec<Activity>,
}

impl<'a> Stamps<'a> {
    /// `timed` is cleared, and its allocation is reused for this step's activities.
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

#[derive(Debug)]
pub struct Timer {
    timestamp: Kernel,
    spin: Kernel,
    measure_tick: Kernel,
    gpu: Gpu,
}

impl Timer {
    pub fn source() -> KernelSource {
        KernelSource::new().with(&[], files!("clock.cu"))
    }

    pub fn new(gpu: &Gpu, cache: Option<&Path>) -> Result<Self> {
        let module = Module::load(gpu, &Self::source(), cache)?;
        Ok(Self {
            timestamp: module.kernel("timestamp", 1)?,
            spin: module.kernel("spin", 1)?,
            measure_tick: module.kernel("measure_tick", 1)?,
            gpu: gpu.clone(),
        })
    }

    /// # Safety
    /// What `stamp` points to must stay allocated until the kernel has run.
    pub unsafe fn record(&self, stamp: Stamp) -> Result {
        // SAFETY: the caller guarantees the stamp.
        unsafe { self.timestamp.launch([1; 3], &[&stamp]) }
    }

    /// Records `stamp`, and then keeps the stream busy for `delay`.
    ///
    /// # Safety
    /// As for [`record`](Self::record).
    pub unsafe fn spin(&self, stamp: Stamp, delay: Duration) -> Result {
        // SAFETY: the caller guarantees the stamp.
        unsafe { self.spin.launch([1; 3], &[&stamp, &nanos(delay)]) }
    }

    /// The clock's resolution, or `None` if it stood still or went back.
    pub fn tick_ns(&self) -> Result<Option<u64>> {
        let tick = Buffer::<u64>::zeroed(&self.gpu, 1, FREE_THE_CARD)?;
        // SAFETY: the kernel writes one word, and `tick` waits for the stream when it is dropped.
        unsafe { self.measure_tick.launch([1; 3], &[&tick.ptr()]) }?;
        Ok(tick.read()?.pop().filter(|&ns| ns > 0))
    }
}

/// Times the work on a cudarc stream by the GPU's own clock, without making the host wait.
///
/// Each boundary enqueues a one-thread kernel that writes the time to host memory. The calls can be
/// captured in a CUDA graph. Since that may outlive the clock, a clock that has been captured never
/// frees its kernel, its stream or its 32 KiB of readings. Steps that overlap need a clock each.
///
/// ```no_run
/// use stepwatch::backend::cuda::DeviceClock;
/// use stepwatch::timing::{Phase, Timeline};
///
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let mut clock = DeviceClock::new(stream.clone())?;
/// let mut timeline = Timeline::new(true);
///
/// clock.enter(Phase::FullAttn)?;
/// // Launch the attention kernels on `stream`.
/// clock.enter(Phase::Mlp)?;
/// // Launch the MLP's.
/// clock.close()?;
///
/// stream.synchronize()?; // Or however the step's tokens are waited for.
/// assert!(clock.read(&mut timeline));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct DeviceClock {
    /// Dropped unless `is_captured`.
    device: ManuallyDrop<OnDevice>,
    is_captured: bool,
    taken: Vec<u64>,
    activities: Vec<Activity>,
    closed: bool,
    gpu: Gpu,
}

/// The resources that a captured graph uses each time it is replayed.
#[derive(Debug)]
struct OnDevice {
    /// Zero until the device has written them.
    readings: Pinned<AtomicU64>,
    timer: Timer,
}

impl DeviceClock {
    /// The most spans in a step.
    const MAX_SPANS: usize = 4096;

    /// A clock for `stream`. It compiles its kernel with NVRTC.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self, BackendError> {
        let gpu = Gpu { stream };
        let device = OnDevice { readings: Pinned::new(&gpu, Self::MAX_SPANS + 1)?, timer: Timer::new(&gpu, None)? };
        Ok(Self {
            device: ManuallyDrop::new(device),
            is_captured: false,
            taken: Vec::with_capacity(Self::MAX_SPANS + 1),
            activities: Vec::with_capacity(Self::MAX_SPANS),
            closed: false,
            gpu,
        })
    }

    /// Starts `activity` once the work enqueued so far has run. After [`close`](Self::close), it
    /// starts a new step. A step may have 4,096 activities.
    pub fn enter(&mut self, activity: impl Into<Activity>) -> Result<(), BackendError> {
        if std::mem::take(&mut self.closed) {
            self.forget_readings();
            self.activities.clear();
        }
        if self.activities.len() == Self::MAX_SPANS {
            return Err(BackendError::Failed(format!("a step has at most {} spans", Self::MAX_SPANS)));
        }
        self.enqueue_reading()?;
        self.activities.push(activity.into());
        Ok(())
    }

    /// Ends the step's last activity.
    pub fn close(&mut self) -> Result<(), BackendError> {
        self.enqueue_reading()?;
        self.closed = true;
        Ok(())
    }

    /// Adds the step's spans to `timeline` and returns true, if the device has finished it. Each run
    /// of the step, or replay of its graph, can be read once.
    pub fn read(&mut self, timeline: &mut Timeline) -> bool {
        self.taken.clear();
        self.taken
            .extend(self.device.readings[..=self.activities.len()].iter().map(|time| time.load(Ordering::Relaxed)));
        let finished = !self.taken.contains(&0);
        if finished {
            add_spans(timeline, &self.activities, &self.taken);
            self.forget_readings();
        }
        finished
    }

    fn enqueue_reading(&mut self) -> Result {
        self.is_captured |= self.gpu.stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let stamp = Stamp::timing(self.device.readings.ptr(self.activities.len()).cast());
        // SAFETY: `readings` waits for the stream when it is dropped, and is not dropped if a graph may write it.
        unsafe { self.device.timer.record(stamp) }
    }

    fn forget_readings(&self) {
        self.device.readings[..=self.activities.len()].iter().for_each(|time| time.store(0, Ordering::Relaxed));
    }
}

impl Drop for DeviceClock {
    fn drop(&mut self) {
        if !self.is_captured {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.device) };
        }
    }
}
