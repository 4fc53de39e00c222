//! One CPU rank: sizing its pools, running the model, and choosing tokens.

use std::sync::Mutex;

use super::matmul::{Format, PackedWeights};
use super::ops::{KvCache, Sampler};
use super::options::Precision;
use super::pass::{Pass, Workspace};
use super::runtime::{DisjointRows, RankHandle, ThreadPool, nth};
use crate::backend::{
    Backend, BackendError, BackendInfo, Memory, PAGE_TOKENS, Probe, RankSetup, Sampled, Step, Traffic,
};
use crate::model::{Model, Shard, Weights, forward};
use crate::timing::Activity;

/// The most that the pools take by default, over all ranks. Only what is used becomes resident.
const KV_BYTES: usize = 4 << 30;
const SNAPSHOT_BYTES: usize = 2 << 30;
const MAX_SNAPSHOTS: usize = 64;

pub(super) struct CpuRank<F: Format> {
    info: BackendInfo,
    shard: Shard,
    store: PackedWeights,
    weights: Weights<PackedWeights>,
    workspace: Workspace<F>,
    /// Whole rows of logits, on the first of several ranks.
    gathered: Vec<f32>,
    /// Those that no task is using: at most one for each thread.
    samplers: Mutex<Vec<Sampler>>,
}

/// What building a rank takes, whatever its kernels.
pub(super) struct RankParts<'a> {
    pub model: &'a Model,
    pub setup: &'a RankSetup,
    pub precision: Precision,
    pub threads: ThreadPool,
    pub collectives: RankHandle,
    pub device: String,
}

impl<F: Format> CpuRank<F> {
    pub fn build(format: F, parts: RankParts) -> Result<Box<dyn Backend>, BackendError> {
        let RankParts { model, setup, precision, threads, collectives, device } = parts;
        let shard = model.config().shard(setup.rank, setup.ranks)?;
        let config = &shard.config;
        let kv_bytes = config.kv_entries_per_token() * KvCache::element_bytes(precision);
        let state_bytes = config.state_entries_per_slot() * size_of::<f32>();

        let longest = setup.max_context.unwrap_or(config.max_context).next_multiple_of(PAGE_TOKENS);
        let default_tokens = (KV_BYTES / setup.ranks / kv_bytes.max(1)).min(setup.max_batch * longest);
        let pages = setup.kv_tokens.unwrap_or(default_tokens).div_ceil(PAGE_TOKENS);
        let (memory, slots) = match (SNAPSHOT_BYTES / setup.ranks).checked_div(state_bytes) {
            None => (Memory::Paged { pages }, 0),
            Some(affordable) => {
                let snapshots = if setup.prefix_cache { affordable.min(MAX_SNAPSHOTS) } else { 0 };
                (Memory::Hybrid { pages, snapshots }, setup.max_batch + snapshots)
            }
        };

        let kv = KvCache::new(config, pages, precision)?;
        let workspace = Workspace::new(format, &shard, setup, kv, slots, collectives)?;
        let mut store = PackedWeights::new(Box::new(format), config, threads)?;
        let weights = Weights::load(model, &shard, &mut store, setup)?;
        let unread_bytes = if weights.head.is_some() { weights.embedding.bytes() } else { 0 };
        let weight_bytes = (store.stored_bytes() - unread_bytes) as u64;
        let traffic = Traffic { weight_bytes, ..config.traffic(KvCache::element_bytes(precision)) };
        let info = BackendInfo {
            memory,
            masks: true,
            device,
            traffic,
            ..BackendInfo::new(shard.total_vocab, config.max_context)
        };
        Ok(Box::new(Self { info, shard, store, weights, workspace, gathered: Vec::new(), samplers: Mutex::default() }))
    }

    /// Joins the ranks' parts of `rows` rows of logits, from the last all-gather.
    fn assemble_logits(&mut self, rows: usize) {
        let vocab = self.shard.total_vocab;
        self.gathered.resize(rows * vocab, 0.0);
        for rank in 0..self.shard.ranks {
            let held = self.shard.vocab_of(rank);
            self.workspace.collectives.read(rank, |parts| {
                for (whole, part) in self.gathered.chunks_exact_mut(vocab).zip(parts.chunks_exact(parts.len() / rows)) {
                    whole[held.clone()].copy_from_slice(&part[..held.len()]);
                }
            });
        }
    }

    fn sample(&self, step: &Step, logits: &[f32], width: usize) -> Vec<Sampled> {
        let samples: Vec<_> = step.samples().map(|(_, sample)| sample).collect();
        let mut results = vec![Sampled::new(Sampled::NO_TOKEN); samples.len()];
        let slots = DisjointRows::new(&mut results, 1);
        let samplers = &self.samplers;
        let vocab = self.shard.total_vocab;
        self.store.threads.run(samples.len(), |row| {
            let idle = || samplers.lock().expect("nothing panics while it is held");
            let mut sampler = idle().pop().unwrap_or_default();
            // SAFETY: each task has its own result.
            let result = unsafe { slots.row(row) };
            result[0] = sampler.sample(&logits[nth(row, width)][..vocab], samples[row]);
            idle().push(sampler);
        });
        results
    }
}

impl<F: Format> Backend for CpuRank<F> {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let Self { shard, store, weights, workspace, .. } = self;
        forward(&mut Pass { shard, store, step, probe, workspace }, weights, shard.ranks)?;

        let rows = step.samples().count();
        if shard.ranks > 1 {
            probe.enter(Activity::Gather);
            workspace.collectives.all_gather(&workspace.logits.values[..rows * workspace.logits.width])?;
        }
        if rows == 0 || shard.rank > 0 {
            return Ok(Vec::new());
        }
        probe.enter(Activity::Logits);
        let (logits, width) = if shard.ranks > 1 {
            self.assemble_logits(rows);
            (&self.gathered[..], self.shard.total_vocab)
        } else {
            (&self.workspace.logits.values[..], self.workspace.logits.width)
        };
        probe.enter(Activity::Sample);
        Ok(self.sample(step, logits, width))
    }
}
