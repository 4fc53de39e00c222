//! The device's clock, for other engines' streams.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstreamCaptureStatus;
use stepwatch_timing::{Activity, Timeline};

use super::stamps::{self, Stamp};
use super::timer::Timer;
use crate::backend::BackendError;
use crate::backend::cuda::driver::{Gpu, Pinned, Result};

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

/// What a captured reading uses each time its graph runs.
#[derive(Debug)]
struct OnDevice {
    /// Zero until the device has written them.
    readings: Pinned<AtomicU64>,
    timer: Timer,
}

impl DeviceClock {
    /// The most spans in a step.
    pub const MAX_SPANS: usize = 4096;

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
    /// starts a new step.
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
            stamps::add_spans(timeline, &self.activities, &self.taken);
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
