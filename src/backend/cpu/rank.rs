//! One CPU rank: drafting, running the model, and choosing tokens.

use std::rc::Rc;

use stepwatch_timing::Activity;

use super::draft::Drafters;
use super::pass::{LoadedModel, Pass, Workspace};
use super::sampling::LogitsReader;
use super::simd::Simd;
use crate::backend::{Backend, BackendError, BackendInfo, Probe, Sample, Sampled, Step};
use crate::model::{decoder, lm_head};

pub(super) struct CpuRank<S: Simd> {
    pub info: BackendInfo,
    pub model: Rc<LoadedModel>,
    pub workspace: Workspace<S>,
    pub logits: LogitsReader,
    pub drafters: Drafters,
}

impl<S: Simd> CpuRank<S> {
    fn run_model(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let Self { model, workspace, drafters, .. } = self;
        let LoadedModel { shard, store, weights } = &**model;
        decoder(&mut Pass { shard, store, step, head_inputs: &[], probe, workspace }, weights, shard.ranks)?;
        if drafters.has_model() {
            probe.enter(Activity::Draft);
            drafters.follow(step, &|input, out| workspace.output(input, &weights.final_norm, shard.config.eps, out))?;
        }

        let (inputs, samples): (Vec<usize>, Vec<&Sample>) = step.samples_by_input().unzip();
        let rows = self.workspace.logits_rows;
        let mut chunks = inputs.chunks(rows).zip(samples.chunks(rows));
        let mut results = self.sample(step, chunks.next().unwrap_or_default(), probe)?;
        for chunk in chunks {
            if self.model.shard.rank > 0 {
                // A hang is blamed on the rank that has passed the fewest boundaries, so these keep up with rank 0's.
                probe.enter(Activity::Logits);
                probe.enter(Activity::Sample);
            }
            results.extend(self.sample(step, chunk, probe)?);
        }
        Ok(results)
    }

    /// Computes the logits of `head_inputs`, and on rank 0 gives a result for each of `samples`.
    fn sample(
        &mut self,
        step: &Step,
        (head_inputs, samples): (&[usize], &[&Sample]),
        probe: &mut Probe,
    ) -> Result<Vec<Sampled>, BackendError> {
        let Self { model, workspace, logits, .. } = self;
        let LoadedModel { shard, store, weights } = &**model;
        lm_head(&mut Pass { shard, store, step, head_inputs, probe, workspace }, weights)?;
        if shard.ranks > 1 {
            probe.enter(Activity::Gather);
        }
        logits.gather(shard, workspace, samples.len())?;
        if samples.is_empty() || shard.rank > 0 {
            return Ok(Vec::new());
        }
        probe.enter(Activity::Logits);
        logits.assemble(shard, workspace, samples.len());
        probe.enter(Activity::Sample);
        Ok(logits.sample(model, workspace, samples))
    }
}

impl<S: Simd> Backend for CpuRank<S> {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        if step.rows().iter().any(|row| !row.speculation.samples.is_empty()) {
            probe.enter(Activity::Draft);
        }
        let Some(drafted) = self.drafters.draft(step)? else { return self.run_model(step, probe) };
        let results = self.run_model(&drafted.step, probe)?;
        Ok(drafted.fold(results))
    }
}
