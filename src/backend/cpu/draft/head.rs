//! Drafting with Qwen3.5's own draft head: one more layer, with its own KV cache, between the model's embedding and head.
//!
//! The layer takes a token and the model's output for the token before, and predicts the token after. Its keys and values
//! are kept at the position of the token that it takes, so that a page depends only on its own prefix and can be cached.
//! Position 0 has no output before it, and is never attended to.

use std::rc::Rc;

use super::{Draft, Drafter, Outputs};
use crate::backend::cpu::matmul::PackedWeights;
use crate::backend::cpu::ops::KvCache;
use crate::backend::cpu::pass::{LoadedModel, Pass, Workspace};
use crate::backend::cpu::runtime::{RankHandle, nth};
use crate::backend::cpu::sampling::LogitsReader;
use crate::backend::cpu::simd::Simd;
use crate::backend::{BackendError, Probe, RankSetup, Row, Sample, Step};
use crate::model::{Device, HeadWeights, Mixer, Shard, embed, layer};

pub struct DraftHead<S: Simd> {
    model: Rc<LoadedModel>,
    weights: HeadWeights<PackedWeights>,
    shard: Shard,
    workspace: Workspace<S>,
    logits: LogitsReader,
    probe: Probe,
    /// For each state slot, the model's outputs that the next row from it may follow.
    kept: Vec<KeptOutputs>,
}

#[derive(Clone, Default)]
struct KeptOutputs {
    first_position: usize,
    values: Vec<f32>,
}

impl<S: Simd> DraftHead<S> {
    /// `shard` is the head's own, `kv` has a layer for it, and `slots` counts the model's snapshots too.
    #[expect(clippy::too_many_arguments, reason = "it shares this much with the rank")]
    pub fn new(
        simd: S,
        model: Rc<LoadedModel>,
        weights: HeadWeights<PackedWeights>,
        shard: Shard,
        setup: &RankSetup,
        kv: KvCache,
        slots: usize,
        collectives: Rc<RankHandle>,
    ) -> Result<Self, BackendError> {
        let workspace = Workspace::new(simd, &model.store, &shard, setup, kv, 0, collectives)?.without_first_key();
        let kept = vec![KeptOutputs::default(); slots];
        Ok(Self {
            model,
            weights,
            shard,
            workspace,
            logits: LogitsReader::default(),
            probe: Probe::detached(setup),
            kept,
        })
    }

    /// The model's output before `row`'s first input. It is zero if that was not kept.
    fn output_before(&self, row: &Row, out: &mut [f32]) {
        let kept = row.resume_from.and_then(|slot| {
            let kept = &self.kept[slot as usize];
            kept.values.get(nth(row.position.checked_sub(kept.first_position + 1)?, out.len()))
        });
        match kept {
            Some(values) => out.copy_from_slice(values),
            None => out.fill(0.0),
        }
    }

    /// Starts the residual stream of each of `step`'s inputs from its token and from its row of `earlier`.
    fn start<'a>(
        &'a mut self,
        step: &'a Step,
        head_inputs: &'a [usize],
        earlier: &[f32],
    ) -> Result<(Pass<'a, S>, &'a HeadWeights<PackedWeights>, &'a LoadedModel), BackendError> {
        let Self { model, weights, shard, workspace, probe, .. } = self;
        probe.timeline().clear();
        let mut pass = Pass { shard, store: &model.store, step, head_inputs, probe, workspace };
        embed(&mut pass, &model.weights, shard.ranks)?;
        pass.pair_with_embedding(&weights.embedding_norm, &weights.output_norm, earlier);
        pass.project_back(&weights.combine)?;
        Ok((pass, weights, model))
    }
}

impl<S: Simd> Drafter for DraftHead<S> {
    fn draft(&mut self, step: &Step, drafts: &mut [Draft]) -> Result<(), BackendError> {
        let hidden = self.shard.config.hidden;
        let mut open: Vec<(&mut Draft, Vec<f32>)> = drafts.iter_mut().map(|draft| (draft, vec![0.0; hidden])).collect();
        open.iter_mut().for_each(|(draft, earlier)| self.output_before(draft.row, earlier));
        while !open.is_empty() {
            let mut own_step = Step::default();
            for (draft, _) in &open {
                let token = draft.tokens.last().or(draft.sequence.last()).expect("a sequence has a token");
                own_step.push(Row::new(draft.row.position + draft.tokens.len(), 0), &[*token], step.pages(draft.row));
            }
            let inputs: Vec<usize> = (0..open.len()).collect();
            let earlier: Vec<f32> = open.iter().flat_map(|(_, earlier)| earlier).copied().collect();
            let (mut pass, weights, model) = self.start(&own_step, &inputs, &earlier)?;
            layer(&mut pass, &weights.layer, model.shard.ranks)?;
            for (input, (_, earlier)) in open.iter_mut().enumerate() {
                pass.workspace.output(input, &weights.final_norm, model.shard.config.eps, earlier);
            }
            pass.head(&weights.final_norm, model.weights.head())?;

            let samples: Vec<Sample> = open.iter().map(|(draft, _)| draft.next_sample()).collect();
            self.logits.gather(&self.shard, &self.workspace, samples.len())?;
            self.logits.assemble(&self.shard, &self.workspace, samples.len());
            let results = self.logits.sample(&self.model, &self.workspace, &samples.iter().collect::<Vec<_>>());
            open.iter_mut().zip(results).for_each(|((draft, _), sampled)| draft.push(&sampled, self.shard.total_vocab));
            open.retain(|(draft, _)| draft.is_open());
        }
        Ok(())
    }

    /// Stores the keys and values of the true outputs, over those that drafting had guessed.
    fn follow(&mut self, step: &Step, _: &[Vec<u32>], outputs: Outputs) -> Result<(), BackendError> {
        let hidden = self.shard.config.hidden;
        let mut earlier = vec![0.0; step.tokens().len() * hidden];
        for row in step.rows() {
            self.output_before(row, &mut earlier[nth(row.tokens.start, hidden)]);
            row.tokens.clone().skip(1).for_each(|input| outputs(input - 1, &mut earlier[nth(input, hidden)]));
            for segment in row.state_segments() {
                let end = if segment.to == row.slot { row.tokens.end } else { segment.tokens.end };
                let inputs = segment.tokens.end - 1..end;
                let kept = &mut self.kept[segment.to as usize];
                kept.first_position = row.position + inputs.start - row.tokens.start;
                kept.values.resize(inputs.len() * hidden, 0.0);
                inputs.zip(kept.values.chunks_mut(hidden)).for_each(|(input, out)| outputs(input, out));
            }
        }
        let (mut pass, weights, _) = self.start(step, &[], &earlier)?;
        let Mixer::Attention(attention) = &weights.layer.mixer else { unreachable!("the head's layer has attention") };
        pass.project(&weights.layer.mixer_norm, &weights.layer.mixer_in)?;
        pass.store_keys_and_values(attention);
        Ok(())
    }
}
