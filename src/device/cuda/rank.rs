//! One rank: building it, and running steps on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use cudarc::driver::CudaGraph;
use half::bf16;

use super::clock::Stamp;
use super::driver::{Gpu, Result};
use super::pass::blas::Blas;
use super::pass::{
    DeviceStore, Kernels, Limits, Packer, PoolSizes, Pools, Runner, Shape, Staging, Workspace, padded_sizes,
    spare_bytes,
};
use super::shared::Shared;
use crate::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};
use crate::model::Weights;
use crate::timing::Activity;

/// The step that is running, and the one that is planned meanwhile.
const MAX_LAUNCHED: usize = 2;

pub struct Rank {
    /// First, so that a failing rank releases the others before anything waits for the device.
    abort_guard: AbortGuard,
    /// By padded batch size, each with what it times.
    graphs: BTreeMap<usize, (CudaGraph, Vec<Activity>)>,
    /// Steps by number, oldest first.
    launched: VecDeque<(u64, Staging)>,
    idle: Vec<Staging>,
    packer: Packer,
    pools: Pools,
    runner: Runner,
    info: BackendInfo,
    /// Last, since NCCL's communicators wait for the graphs.
    group: Arc<Shared>,
}

/// Aborts the group if its rank goes away while the others may be waiting for it.
struct AbortGuard {
    group: Arc<Shared>,
    is_armed: bool,
}

impl Drop for AbortGuard {
    fn drop(&mut self) {
        if self.is_armed || std::thread::panicking() {
            self.group.abort();
        }
    }
}

impl Rank {
    pub fn new(group: &Arc<Shared>, setup: &RankSetup) -> Result<Self> {
        let model = &group.model;
        let options = &group.options;
        let gpu = &group.gpus[setup.rank];
        gpu.context().bind_to_thread()?;
        let shard = model.config().shard(setup.rank, setup.ranks)?;
        let config = shard.config.clone();
        let context = setup.max_context.unwrap_or(usize::MAX).min(config.max_context);
        let limits = Limits { tokens: setup.step_tokens, rows: setup.max_batch, context, vocab: shard.total_vocab };
        let runner = Runner {
            kernels: Kernels::load(gpu, &shard, options.kernel_cache.as_deref())?,
            blas: Blas::new(gpu)?,
            weights: Weights::load(model, &shard, &mut DeviceStore::new(gpu, &config), setup)?,
            work: Workspace::new(gpu, &shard, &limits)?,
            setup: setup.clone(),
            shard,
        };
        let idle = (0..MAX_LAUNCHED).map(|_| Staging::new(gpu, &runner.work, &limits, setup.rank == 0));
        let idle = idle.collect::<Result<_>>()?;

        let abort_guard = AbortGuard { group: Arc::clone(group), is_armed: true };
        warm_up(&runner, group, gpu)?;
        // Ranks on one card must all have allocated before any looks, and all look before any goes on.
        group.rendezvous.wait()?;
        let ranks_on_card = setup.ranks / options.distinct_devices().len();
        let spare = group.rendezvous.least(spare_bytes(gpu, options.memory_fraction)? / ranks_on_card)?;
        let sizes = PoolSizes::within(spare, &config, setup)?;
        let pools = Pools::new(gpu, &config, sizes)?;

        let info = BackendInfo {
            memory: sizes.memory(&config, setup),
            overlaps: true,
            device: gpu.name()?,
            gpu_uuid: Some(gpu.uuid()?),
            traffic: config.traffic(size_of::<bf16>()),
            ..BackendInfo::new(limits.vocab, config.max_context)
        };
        let packer = Packer::new(limits, sizes.pages, sizes.slots);
        let group = Arc::clone(group);
        let graphs = BTreeMap::new();
        let launched = VecDeque::new();
        let mut rank = Self { abort_guard, graphs, launched, idle, packer, pools, runner, info, group };
        if options.graphs {
            for size in padded_sizes(setup.max_batch) {
                let enqueue = || rank.runner.enqueue(&rank.group, &rank.pools, Shape::square(size), Vec::new());
                rank.graphs.insert(size, gpu.capture(enqueue)?);
            }
        }
        gpu.stream.synchronize()?;
        rank.abort_guard.is_armed = false;
        Ok(rank)
    }

    fn enqueue(&self, step: &Step, staging: &mut Staging) -> Result {
        let work = &self.runner.work;
        let shape = Shape::of(step);
        // SAFETY: the caller keeps `staging` among those launched, where only `run` finds it.
        unsafe { staging.upload(work) }?;
        match self.graphs.get(&shape.tokens).filter(|_| step.tokens().len() == step.rows().len()) {
            Some((graph, timed)) => {
                graph.launch()?;
                staging.timed.clone_from(timed);
            }
            None => {
                staging.timed =
                    self.runner.enqueue(&self.group, &self.pools, shape, std::mem::take(&mut staging.timed))?;
            }
        }
        // SAFETY: as above.
        unsafe { staging.download(work, step) }
    }

    fn check_collectives(&self) -> Result {
        self.group.collectives.as_ref().map_or(Ok(()), |collectives| collectives.check(self.runner.shard.rank))
    }
}

/// Runs each matrix product and collective once at every size. cuBLAS loads kernels and NCCL makes
/// connections on first use, which would stall a request, take memory that the pools have been
/// given, or wait for a rank on the same card that waits for this one.
fn warm_up(runner: &Runner, group: &Shared, gpu: &Gpu) -> Result {
    let Runner { setup, weights, work, .. } = runner;
    let mut tokens = padded_sizes(setup.step_tokens);
    let mut samples = padded_sizes(setup.max_batch);
    let mut tried = BTreeSet::new();
    for layer in &weights.layers {
        let inward = [&layer.mixer_in, &layer.mlp_in].map(|matrix| (matrix, &work.normed, &work.projected));
        let outward = [&layer.mixer_out, &layer.mlp_out].map(|matrix| (matrix, &work.mixed, &work.branch));
        for (matrix, input, out) in inward.into_iter().chain(outward) {
            if tried.insert((matrix.rows, matrix.stride)) {
                tokens.clone().try_for_each(|size| runner.multiply(matrix, size, input, (out, 0, matrix.rows)))?;
            }
        }
    }
    let head = weights.head.as_ref().unwrap_or(&weights.embedding);
    samples.clone().try_for_each(|size| runner.multiply_head(head, size))?;
    gpu.stream.synchronize()?;

    group.rendezvous.wait()?;
    tokens.try_for_each(|size| runner.all_reduce(group, Stamp::NONE, size))?;
    samples.try_for_each(|size| runner.all_gather(group, Stamp::NONE, size))?;
    Ok(gpu.stream.synchronize()?)
}

impl Backend for Rank {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn launch(&mut self, step: &Step) -> Result {
        self.abort_guard.is_armed = true;
        self.check_collectives()?;
        let crowded = || BackendError::Failed(format!("more than {MAX_LAUNCHED} steps were launched at once"));
        let mut staging = self.idle.pop().ok_or_else(crowded)?;
        let enqueued = self.packer.pack(step, &mut staging.words).and_then(|()| self.enqueue(step, &mut staging));
        self.launched.push_back((step.number(), staging));
        enqueued
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>> {
        if self.launched.is_empty() {
            self.launch(step)?;
        }
        let (number, staging) = &self.launched[0];
        if *number != step.number() {
            return Err(BackendError::Failed(format!("step {} was run before step {number}", step.number())));
        }
        // A blocking wait could not see NCCL's errors, and would add a wake-up to every step.
        while !staging.is_done()? {
            self.check_collectives()?;
            std::thread::yield_now();
        }
        self.check_collectives()?;
        let results = staging.results(step, probe.timeline());
        self.idle.extend(self.launched.pop_front().map(|(_, staging)| staging));
        self.abort_guard.is_armed = !self.launched.is_empty();
        Ok(results)
    }
}
