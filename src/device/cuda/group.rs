//! What the ranks of one model share.

use std::sync::Arc;

use super::driver::Gpu;
use super::exchange::Exchange;
use super::kernels::Kernels;
use super::memory::Buffer;
use super::nccl::Nccl;
use super::rank::Rank;
use super::rendezvous::Rendezvous;
use super::stamps::{DeviceMark, Stamp};
use super::{Cuda, Result};
use crate::backend::{Backend, Mark, RankGroup, RankSetup};

/// One rank's call to a collective.
pub struct Call<'a> {
    pub rank: usize,
    pub kernels: &'a Kernels,
    /// To be recorded as the collective starts.
    pub stamp: Stamp,
    pub data: &'a Buffer<f32>,
    /// Entries from each rank.
    pub count: usize,
}

/// Operations that every rank enqueues on its stream, in the same order. Graphs can capture them.
pub trait Collectives: Send + Sync {
    /// Replaces the start of `data` with its sum over the ranks.
    fn all_reduce(&self, call: Call) -> Result;

    /// `data` has a part for each rank. Fills in the other ranks' parts.
    fn all_gather(&self, call: Call) -> Result;

    /// Fails if anything that `rank` has enqueued may have ended without the other ranks.
    fn check(&self, rank: usize) -> Result;

    /// Lets every collective end, now and later. Does not wait.
    fn abort(&self);
}

pub struct Shared {
    pub factory: Cuda,
    /// `None` for a single rank.
    pub collectives: Option<Box<dyn Collectives>>,
    pub rendezvous: Rendezvous,
    pub marks: Vec<DeviceMark>,
    pub gpus: Vec<Gpu>,
}

impl Shared {
    pub fn abort(&self) {
        self.rendezvous.abort();
        self.collectives.iter().for_each(|collectives| collectives.abort());
    }
}

pub struct Group(Arc<Shared>);

impl Group {
    pub fn new(factory: &Cuda) -> Result<Self> {
        let options = &factory.options;
        let gpus: Vec<Gpu> = options.devices.iter().map(|&device| Gpu::open(device)).collect::<Result<_>>()?;
        let collectives: Option<Box<dyn Collectives>> = match (gpus.len(), options.distinct_devices().len()) {
            (1, _) => None,
            (ranks, 1) => Some(Box::new(Exchange::new(&gpus[0], ranks)?)),
            _ => Some(Box::new(Nccl::new(&gpus)?)),
        };
        let marks = gpus.iter().map(DeviceMark::new).collect::<Result<_>>()?;
        let rendezvous = Rendezvous::new(gpus.len());
        Ok(Self(Arc::new(Shared { factory: factory.clone(), collectives, rendezvous, marks, gpus })))
    }
}

impl RankGroup for Group {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Rank::new(&self.0, setup).inspect_err(|_| self.0.abort())?))
    }

    fn abort(&self) {
        self.0.abort();
    }

    fn mark(&self, rank: usize) -> Option<Mark> {
        self.0.marks.get(rank).map(DeviceMark::read)
    }
}
