//! The ranks of one model, as the engine builds and aborts them.

use std::sync::Arc;

use super::clock::DeviceMark;
use super::collectives::exchange::Exchange;
use super::collectives::nccl::Nccl;
use super::collectives::{Collectives, Rendezvous};
use super::driver::{Gpu, Result};
use super::options::CudaOptions;
use super::rank::Rank;
use super::shared::Shared;
use crate::Model;
use crate::backend::{Backend, Mark, RankGroup, RankSetup};

pub struct Group(Arc<Shared>);

impl Group {
    pub fn new(model: &Model, options: &CudaOptions) -> Result<Self> {
        let gpus: Vec<Gpu> = options.devices.iter().map(|&device| Gpu::open(device)).collect::<Result<_>>()?;
        let collectives: Option<Box<dyn Collectives>> = match (gpus.len(), options.distinct_devices().len()) {
            (1, _) => None,
            (ranks, 1) => Some(Box::new(Exchange::new(&gpus[0], ranks)?)),
            _ => Some(Box::new(Nccl::new(&gpus)?)),
        };
        let marks = gpus.iter().map(DeviceMark::new).collect::<Result<_>>()?;
        let rendezvous = Rendezvous::new(gpus.len());
        Ok(Self(Arc::new(Shared {
            model: model.clone(),
            options: options.clone(),
            collectives,
            rendezvous,
            marks,
            gpus,
        })))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::BackendError;
    use crate::device::cuda::clock::Stamp;
    use crate::device::cuda::collectives::Call;
    use crate::device::cuda::driver::{self, Buffer, Pinned};
    use crate::device::cuda::pass::Kernels;

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn gpu_a_lone_communicator_is_captured_replayed_and_aborted() {
        driver::check_device(0).unwrap();
        let gpu = Gpu::open(0).unwrap();
        let shard = Model::random("tests/fixtures/llama").unwrap().config().shard(0, 1).unwrap();
        let kernels = Kernels::load(&gpu, &shard, None).unwrap();
        let data = Buffer::holding(&gpu, &[1.0, 2.0], "").unwrap();
        let mut read = Pinned::new(&gpu, 2).unwrap();
        let nccl = Nccl::new(std::slice::from_ref(&gpu)).unwrap();
        let call = || Call { rank: 0, kernels: &kernels.collectives, stamp: Stamp::NONE, data: &data, count: 2 };

        let (graph, ()) = gpu.capture(|| nccl.all_reduce(call()).and_then(|()| nccl.all_gather(call()))).unwrap();
        graph.launch().unwrap();
        // SAFETY: `read` is left alone until the stream is drained.
        unsafe { data.start_read(0, &mut read) }.unwrap();
        gpu.stream.synchronize().unwrap();
        assert_eq!(*read, [1.0, 2.0]);
        nccl.check(0).unwrap();
        nccl.abort();
        assert!(matches!(nccl.all_reduce(call()), Err(BackendError::Aborted)));
    }
}
