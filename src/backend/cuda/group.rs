//! The state that the ranks of one tensor-parallel group share.

use std::sync::{Condvar, Mutex, PoisonError};

use super::clock::DeviceMark;
use super::collectives::{Collectives, Exchange, Nccl};
use super::driver::{Gpu, Result};
use super::options::CudaOptions;
use crate::backend::BackendError;
use crate::sync::lock;

pub struct GroupState {
    pub options: CudaOptions,
    /// `None` for a single rank.
    pub collectives: Option<Box<dyn Collectives>>,
    pub rendezvous: Rendezvous,
    pub marks: Vec<DeviceMark>,
    pub gpus: Vec<Gpu>,
}

impl GroupState {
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

/// A barrier at which ranks wait for each other while they are built. An abort releases it.
pub struct Rendezvous {
    ranks: usize,
    state: Mutex<RendezvousState>,
    changed: Condvar,
}

#[derive(Default)]
struct RendezvousState {
    /// Every value given so far. Each run of `ranks` values is one round.
    values: Vec<usize>,
    aborted: bool,
}

impl Rendezvous {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn wait(&self) -> Result {
        self.min_over_ranks(0).map(drop)
    }

    /// Waits for every rank's `value`, and returns the minimum.
    pub fn min_over_ranks(&self, value: usize) -> Result<usize> {
        let mut state = lock(&self.state);
        let start = state.values.len() / self.ranks * self.ranks;
        let round = start..start + self.ranks;
        state.values.push(value);
        self.changed.notify_all();
        let waiting = |state: &mut RendezvousState| state.values.len() < round.end && !state.aborted;
        let state = self.changed.wait_while(state, waiting).unwrap_or_else(PoisonError::into_inner);
        let values = state.values.get(round).filter(|_| !state.aborted);
        values.and_then(|values| values.iter().copied().min()).ok_or(BackendError::Aborted)
    }

    pub fn abort(&self) {
        lock(&self.state).aborted = true;
        self.changed.notify_all();
    }
}
