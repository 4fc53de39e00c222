//! From each rank's part of the logits to chosen tokens.

use std::sync::Mutex;

use super::ops::Sampler;
use super::pass::{LoadedModel, Workspace};
use super::runtime::{DisjointRows, nth};
use super::simd::Simd;
use crate::backend::{BackendError, Sample, Sampled};
use crate::model::Shard;
use crate::sync::lock;

/// Reads the logits that a workspace's head has just computed. Its methods are called in order.
#[derive(Default)]
pub struct LogitsReader {
    /// Whole rows of logits, where there are several ranks.
    gathered: Vec<f32>,
    /// The samplers that no task is using. There is at most one for each thread.
    samplers: Mutex<Vec<Sampler>>,
}

impl LogitsReader {
    /// Every rank takes part in this.
    pub fn gather<S: Simd>(&self, shard: &Shard, workspace: &Workspace<S>, rows: usize) -> Result<(), BackendError> {
        let Workspace { collectives, logits, .. } = workspace;
        if shard.ranks > 1 { collectives.all_gather(&logits.values[..rows * logits.width]) } else { Ok(()) }
    }

    /// Joins the ranks' parts.
    pub fn assemble<S: Simd>(&mut self, shard: &Shard, workspace: &Workspace<S>, rows: usize) {
        if shard.ranks == 1 {
            return;
        }
        let vocab = shard.total_vocab;
        self.gathered.resize(rows * vocab, 0.0);
        for rank in 0..shard.ranks {
            let held = shard.vocab_of(rank);
            workspace.collectives.read(rank, |parts| {
                for (whole, part) in self.gathered.chunks_exact_mut(vocab).zip(parts.chunks_exact(parts.len() / rows)) {
                    whole[held.clone()].copy_from_slice(&part[..held.len()]);
                }
            });
        }
    }

    pub fn sample<S: Simd>(&self, model: &LoadedModel, workspace: &Workspace<S>, samples: &[&Sample]) -> Vec<Sampled> {
        let vocab = model.shard.total_vocab;
        let own = &workspace.logits;
        let (logits, width) =
            if model.shard.ranks > 1 { (&self.gathered[..], vocab) } else { (&own.values[..], own.width) };
        let mut results = vec![Sampled::new(Sampled::NO_TOKEN); samples.len()];
        let slots = DisjointRows::new(&mut results, 1);
        let samplers = &self.samplers;
        model.store.threads.run(samples.len(), |row| {
            let mut sampler = lock(samplers).pop().unwrap_or_default();
            // SAFETY: each task has its own result.
            let result = unsafe { slots.row(row) };
            result[0] = sampler.sample(&logits[nth(row, width)][..vocab], samples[row]);
            lock(samplers).push(sampler);
        });
        results
    }
}
