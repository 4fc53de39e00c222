//! The kernels that only read the clock. See `kernels/clock.cu`.

use std::path::Path;
use std::time::Duration;

use stepwatch_timing::nanos;

use super::stamps::Stamp;
use crate::backend::cuda::driver::{Buffer, Gpu, Kernel, Module, Result, Source, files};

#[derive(Debug)]
pub struct Timer {
    timestamp: Kernel,
    spin: Kernel,
    measure_tick: Kernel,
    gpu: Gpu,
}

impl Timer {
    pub fn source() -> Source {
        Source::new().with(&[], files!("clock.cu"))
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
        // SAFETY: the caller answers for the stamp.
        unsafe { self.timestamp.launch([1; 3], &[&stamp]) }
    }

    /// Records `stamp`, and then keeps the stream busy for `delay`.
    ///
    /// # Safety
    /// As for [`record`](Self::record).
    pub unsafe fn spin(&self, stamp: Stamp, delay: Duration) -> Result {
        // SAFETY: the caller answers for the stamp.
        unsafe { self.spin.launch([1; 3], &[&stamp, &nanos(delay)]) }
    }

    /// The clock's resolution, or `None` if it stood still or went back.
    pub fn tick_ns(&self) -> Result<Option<u64>> {
        let tick = Buffer::<u64>::zeroed(&self.gpu, 1, "free the card")?;
        // SAFETY: the kernel writes one word, and `tick` waits for the stream when it is dropped.
        unsafe { self.measure_tick.launch([1; 3], &[&tick.ptr()]) }?;
        Ok(tick.read()?.pop().filter(|&ns| ns > 0))
    }
}
