//! What the ranks of one group share.

use super::clock::DeviceMark;
use super::collectives::{Collectives, Exchange, Nccl, Rendezvous};
use super::driver::{Gpu, Result};
use super::options::CudaOptions;

pub struct Shared {
    pub options: CudaOptions,
    /// `None` for a single rank.
    pub collectives: Option<Box<dyn Collectives>>,
    pub rendezvous: Rendezvous,
    pub marks: Vec<DeviceMark>,
    pub gpus: Vec<Gpu>,
}

impl Shared {
    pub fn open(options: &CudaOptions) -> Result<Self> {
        let gpus: Vec<Gpu> = options.devices.iter().map(|&device| Gpu::open(device)).collect::<Result<_>>()?;
        let collectives: Option<Box<dyn Collectives>> = match (gpus.len(), options.distinct_devices().len()) {
            (1, _) => None,
            (_, 1) => Some(Box::new(Exchange::new(&gpus, options.kernel_cache.as_deref())?)),
            _ => Some(Box::new(Nccl::new(&gpus)?)),
        };
        let marks = gpus.iter().map(DeviceMark::new).collect::<Result<_>>()?;
        Ok(Self { options: options.clone(), collectives, rendezvous: Rendezvous::new(gpus.len()), marks, gpus })
    }

    /// Where the kernels of `rank` mark their progress, unless that is turned off.
    pub fn progress_mark(&self, rank: usize) -> Option<&DeviceMark> {
        self.marks.get(rank).filter(|_| self.options.progress_marks)
    }

    pub fn abort(&self) {
        self.rendezvous.abort();
        self.collectives.iter().for_each(|collectives| collectives.abort());
    }

    pub fn check_collectives(&self, rank: usize) -> Result {
        self.collectives.as_ref().map_or(Ok(()), |collectives| collectives.check(rank))
    }

    /// Polls, because a blocking wait could not see NCCL's errors, and would add a wake-up to every step.
    pub fn wait_until(&self, rank: usize, is_done: impl Fn() -> Result<bool>) -> Result {
        while !is_done()? {
            self.check_collectives(rank)?;
            std::thread::yield_now();
        }
        self.check_collectives(rank)
    }

    /// Waits for all that `rank` has enqueued.
    pub fn wait_for_stream(&self, rank: usize) -> Result {
        let end = self.gpus[rank].stream.record_event(None)?;
        self.wait_until(rank, || Ok(end.try_is_complete()?))
    }
}
