//! Building the ranks of a model, and running steps on one of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::CUevent_flags;
use half::bf16;
use stepwatch_timing::Activity;

use super::clock::{DeviceMark, max_readings};
use super::driver::{Result, library};
use super::group::GroupState;
use super::pass::{BatchPacker, FreeMemory, PoolSizes, Pools, Runner, Shape, Staging, enqueue_step, padded_sizes};
use crate::Model;
use crate::backend::{Backend, BackendError, BackendInfo, Mark, Probe, RankGroup, RankSetup, Sampled, Step};

/// Two steps can be in flight: the running one, and the next.
const MAX_LAUNCHED: usize = 2;

/// The driver does not report the memory that graphs need, so these are estimates: a fixed part, and a part for each
/// phase of each graph.
const GRAPH_BYTES: usize = 32 << 20;
const GRAPH_BYTES_PER_PHASE: usize = 16 << 10;

pub struct Rank {
    /// Dropped first, so that a failing rank releases the others before anything waits for the device.
    abort_guard: AbortGuard,
    /// The decode graph for each padded batch size, with the activities that it times.
    graphs: BTreeMap<usize, (CudaGraph, Vec<Activity>)>,
    /// Steps by number, oldest first.
    launched: VecDeque<(u64, Staging)>,
    idle: Vec<Staging>,
    packer: BatchPacker,
    pools: Pools,
    runner: Runner,
    info: BackendInfo,
    /// Dropped last, because dropping NCCL's communicators waits until the graphs are gone.
    group: Arc<GroupState>,
}

/// Aborts the group if its rank goes away while the others may be waiting for it.
struct AbortGuard {
    group: Arc<GroupState>,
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
    pub fn new(group: &Arc<GroupState>, model: &Model, setup: &RankSetup) -> Result<Self> {
        let gpu = &group.gpus[setup.rank];
        gpu.context().bind_to_thread()?;
        let runner = Runner::new(group, model, setup)?;
        let idle = (0..MAX_LAUNCHED).map(|_| Staging::new(&runner)).collect::<Result<_>>()?;

        let abort_guard = AbortGuard { group: Arc::clone(group), is_armed: true };
        runner.warm_up(group)?;
        let config = &runner.shard.config;
        let sizes = PoolSizes::new(free_memory(group, &runner)?, config, setup)?;
        let info = BackendInfo {
            memory: sizes.memory(config, setup),
            overlaps: true,
            masks: true,
            penalises_carried: true,
            device: gpu.name()?,
            gpu_uuid: Some(gpu.uuid()?),
            traffic: config.traffic(size_of::<bf16>()),
            ..BackendInfo::new(runner.limits.vocab, config.max_context)
        };
        let mut rank = Self {
            pools: Pools::new(gpu, config, sizes)?,
            packer: BatchPacker::new(runner.limits, runner.splitter, sizes.pages, sizes.slots),
            graphs: BTreeMap::new(),
            launched: VecDeque::new(),
            group: Arc::clone(group),
            abort_guard,
            idle,
            runner,
            info,
        };
        for size in graph_sizes(group, setup) {
            let shape = rank.runner.decode_shape(size);
            let graph = gpu.capture(|| enqueue_step(&rank.runner, group, &rank.pools, shape, Vec::new()))?;
            rank.graphs.insert(size, graph);
        }
        group.wait_for_stream(setup.rank)?;
        // A collective must not start while another rank on the same GPU may still synchronise the whole device.
        group.rendezvous.wait()?;
        if group.options.self_test {
            rank.replay_graphs()?;
            group.rendezvous.wait()?;
        }
        rank.abort_guard.is_armed = false;
        Ok(rank)
    }

    /// Runs each graph once on the empty batch, so that one which cannot run fails the start and not a request.
    fn replay_graphs(&self) -> Result {
        let rank = self.runner.shard.rank;
        self.graphs.values().try_for_each(|(graph, _)| graph.launch())?;
        self.group.wait_for_stream(rank)?;
        // cudarc times events with a function that came with CUDA 12.8.
        if library::driver_version()? >= (12, 8) {
            self.log_clock_against_events()?;
        }
        self.group.marks[rank].reset();
        Ok(())
    }

    /// Times the smallest graph by its own readings and by CUDA events.
    fn log_clock_against_events(&self) -> Result {
        let Some((graph, timed)) = self.graphs.values().next() else { return Ok(()) };
        let rank = self.runner.shard.rank;
        let event = || self.runner.gpu.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        // The first run keeps the device busy while the second is enqueued.
        graph.launch()?;
        let start = event()?;
        graph.launch()?;
        let end = event()?;
        self.group.wait_for_stream(rank)?;
        let events_ns = (f64::from(start.elapsed_ms(&end)?) * 1e6) as u64;
        let readings = self.runner.readings()?;
        let phases_ns = readings[timed.len()].saturating_sub(readings[0]);
        tracing::debug!(rank, phases_ns, events_ns, "timed an empty step by its phases and by CUDA events");
        Ok(())
    }

    fn enqueue(&self, step: &Step, shape: Shape, staging: &mut Staging) -> Result {
        // SAFETY: the caller keeps `staging` among those launched, where only `run` finds it.
        unsafe { staging.upload(&self.runner) }?;
        match self.graphs.get(&shape.tokens).filter(|_| shape.is_decode) {
            Some((graph, timed)) => {
                graph.launch()?;
                staging.timed.clone_from(timed);
            }
            None => {
                let room = std::mem::take(&mut staging.timed);
                staging.timed = enqueue_step(&self.runner, &self.group, &self.pools, shape, room)?;
            }
        }
        // SAFETY: as above.
        unsafe { staging.download(&self.runner, step) }
    }
}

fn graph_sizes(group: &GroupState, setup: &RankSetup) -> impl Iterator<Item = usize> {
    padded_sizes(setup.max_batch).filter(|_| group.options.graphs)
}

/// The minimum over the ranks, so that all of them size their pools alike.
fn free_memory(group: &GroupState, runner: &Runner) -> Result<FreeMemory> {
    // Ranks on one GPU must all finish allocating before any measures, and all measure before any allocates again.
    group.rendezvous.wait()?;
    let (free, total) = runner.gpu.context().mem_get_info()?;
    let ranks_on_card = group.gpus.len() / group.options.distinct_devices().len();
    let kept_free = (total as f64 * (1.0 - group.options.memory_fraction)) as usize;
    let phases = graph_sizes(group, &runner.setup).count() * max_readings(&runner.shard.config);
    Ok(FreeMemory {
        all: group.rendezvous.min_over_ranks(free / ranks_on_card)?,
        allowed: group.rendezvous.min_over_ranks(free.saturating_sub(kept_free) / ranks_on_card)?,
        for_graphs: if phases > 0 { GRAPH_BYTES + phases * GRAPH_BYTES_PER_PHASE } else { 0 },
    })
}

impl Backend for Rank {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn launch(&mut self, step: &Step) -> Result {
        self.abort_guard.is_armed = true;
        self.group.check_collectives(self.runner.shard.rank)?;
        let crowded = || BackendError::Failed(format!("more than {MAX_LAUNCHED} steps were launched at once"));
        let mut staging = self.idle.pop().ok_or_else(crowded)?;
        let enqueued =
            self.packer.pack(step, &mut staging.packed).and_then(|shape| self.enqueue(step, shape, &mut staging));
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
        self.group.wait_until(self.runner.shard.rank, || staging.is_done())?;
        let results = staging.results(step, probe.timeline());
        self.idle.extend(self.launched.pop_front().map(|(_, staging)| staging));
        self.abort_guard.is_armed = !self.launched.is_empty();
        Ok(results)
    }
}

pub struct Group {
    pub state: Arc<GroupState>,
    pub model: Model,
}

impl RankGroup for Group {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Rank::new(&self.state, &self.model, setup).inspect_err(|_| self.abort())?))
    }

    fn abort(&self) {
        self.state.abort();
    }

    fn mark(&self, rank: usize) -> Option<Mark> {
        self.state.progress_mark(rank).map(DeviceMark::read)
    }
}
