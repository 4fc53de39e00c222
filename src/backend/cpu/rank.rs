//! One CPU rank: running the model, and choosing tokens.

use std::sync::Mutex;

use stepwatch_timing::Activity;

use super::matmul::{Format, PackedWeights, max_stored_bytes};
use super::ops::{KvCache, Sampler};
use super::options::Precision;
use super::pass::{Pass, Workspace};
use super::pools::pool_sizes;
use super::runtime::{DisjointRows, RankHandle, ThreadPool, nth};
use crate::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sample, Sampled, Step, Traffic};
use crate::model::{Config, Mlp, Model, Shard, Weights, forward, lm_head};
use crate::sync::lock;

pub(super) struct CpuRank<F: Format> {
    info: BackendInfo,
    shard: Shard,
    store: PackedWeights,
    weights: Weights<PackedWeights>,
    workspace: Workspace<F>,
    /// Whole rows of logits, on the first of several ranks.
    gathered: Vec<f32>,
    /// The samplers that no task is using. There is at most one for each thread.
    samplers: Mutex<Vec<Sampler>>,
}

/// What building a rank takes, whatever its kernels.
pub(super) struct RankParts<'a> {
    pub model: &'a Model,
    pub setup: &'a RankSetup,
    pub precision: Precision,
    /// The memory that was free for all ranks together, before any had loaded.
    pub available_memory: usize,
    pub threads: ThreadPool,
    pub collectives: RankHandle,
    pub device: String,
}

impl<F: Format> CpuRank<F> {
    pub fn build(format: F, parts: RankParts) -> Result<Box<dyn Backend>, BackendError> {
        let RankParts { model, setup, precision, available_memory, threads, collectives, device } = parts;
        let shard = model.config().shard(setup.rank, setup.ranks)?;
        let config = &shard.config;
        let spare = (available_memory / setup.ranks).saturating_sub(max_stored_bytes(&format, config));
        let memory = pool_sizes(config, setup, precision, spare);
        let slots = memory.snapshots().map_or(0, |snapshots| setup.max_batch + snapshots);
        let kv = KvCache::new(config, memory.pages().unwrap_or(0), precision)?;
        let workspace = Workspace::new(format, &shard, setup, kv, slots, collectives)?;
        let mut store = PackedWeights::new(Box::new(format), config, threads)?;
        let weights = Weights::load(model, &shard, &mut store, setup)?;

        let weight_bytes = (store.stored_bytes() - unread_bytes(&weights, config)) as u64;
        let traffic = Traffic { weight_bytes, ..config.traffic(KvCache::element_bytes(precision)) };
        let info = BackendInfo {
            memory,
            masks: true,
            multi_position: true,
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

    /// Gathers the logits that the head has just computed, and on rank 0 gives a result for each of `samples`.
    fn gather_and_sample(&mut self, samples: &[&Sample], probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let Workspace { collectives, logits, .. } = &mut self.workspace;
        if self.shard.ranks > 1 {
            probe.enter(Activity::Gather);
            collectives.all_gather(&logits.values[..samples.len() * logits.width])?;
        }
        if samples.is_empty() || self.shard.rank > 0 {
            return Ok(Vec::new());
        }
        probe.enter(Activity::Logits);
        let (logits, width) = if self.shard.ranks > 1 {
            self.assemble_logits(samples.len());
            (&self.gathered[..], self.shard.total_vocab)
        } else {
            (&self.workspace.logits.values[..], self.workspace.logits.width)
        };
        probe.enter(Activity::Sample);
        Ok(self.sample(samples, logits, width))
    }

    fn sample(&self, samples: &[&Sample], logits: &[f32], width: usize) -> Vec<Sampled> {
        let mut results = vec![Sampled::new(Sampled::NO_TOKEN); samples.len()];
        let slots = DisjointRows::new(&mut results, 1);
        let samplers = &self.samplers;
        let vocab = self.shard.total_vocab;
        self.store.threads.run(samples.len(), |row| {
            let mut sampler = lock(samplers).pop().unwrap_or_default();
            // SAFETY: each task has its own result.
            let result = unsafe { slots.row(row) };
            result[0] = sampler.sample(&logits[nth(row, width)][..vocab], samples[row]);
            lock(samplers).push(sampler);
        });
        results
    }
}

/// What a step of one token leaves unread: an untied embedding, and the experts that it does not choose.
fn unread_bytes(weights: &Weights<PackedWeights>, config: &Config) -> usize {
    let idle_experts = config.experts.as_ref().map_or(0, |experts| experts.count - experts.active);
    let expert_bytes = weights.layers.iter().map(|layer| match &layer.mlp {
        Mlp::Mixture(mixture) => mixture.gates_and_ups[0].bytes() + mixture.downs[0].bytes(),
        Mlp::Dense { .. } => 0,
    });
    idle_experts * expert_bytes.sum::<usize>() + if config.tied { 0 } else { weights.embedding.bytes() }
}

impl<F: Format> Backend for CpuRank<F> {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let (inputs, samples): (Vec<usize>, Vec<&Sample>) = step.samples_by_input().unzip();
        let rows = self.workspace.logits_rows;
        let mut chunks = inputs.chunks(rows).zip(samples.chunks(rows));

        let (head_inputs, first_samples) = chunks.next().unwrap_or_default();
        let Self { shard, store, weights, workspace, .. } = self;
        forward(&mut Pass { shard, store, step, head_inputs, probe, workspace }, weights, shard.ranks)?;
        let mut results = self.gather_and_sample(first_samples, probe)?;

        for (head_inputs, samples) in chunks {
            let Self { shard, store, weights, workspace, .. } = self;
            if shard.rank > 0 {
                // A hang is blamed on the rank that has passed the fewest boundaries, so these keep up with rank 0's.
                probe.enter(Activity::Logits);
                probe.enter(Activity::Sample);
            }
            lm_head(&mut Pass { shard, store, step, head_inputs, probe, workspace }, weights)?;
            results.extend(self.gather_and_sample(samples, probe)?);
        }
        Ok(results)
    }
}
