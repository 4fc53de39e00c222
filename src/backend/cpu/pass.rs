//! The model's operations on the CPU.

use std::rc::Rc;

use stepwatch_timing::Phase;

use super::activations::{ACTIVATIONS, Activations};
use super::experts::Experts;
use super::matmul::{Matrix, Mixture, Multiplier, PackedWeights};
use super::ops::{AttentionPass, AttentionPlan, DeltaPass, DeltaState, KvCache, with_pool};
use super::runtime::{DisjointRows, RankHandle, nth};
use super::simd::Simd;
use super::simd::math::{add, rms_norm, scale};
use crate::backend::{BackendError, Probe, RankSetup, Step};
use crate::model::{Attention, Config, DeltaNet, Device, Shard, Weights};

type Done = Result<(), BackendError>;

/// However small the batch, logits have room for this many positions, so that scoring a prompt shares each
/// read of the head's weights among them.
const MIN_LOGITS_ROWS: usize = 32;

/// Everything that a rank only reads.
pub(super) struct LoadedModel {
    pub shard: Shard,
    pub store: PackedWeights,
    pub weights: Weights<PackedWeights>,
}

/// Everything that a rank writes.
pub(super) struct Workspace<S: Simd> {
    simd: S,
    multiplier: Multiplier<S>,
    residual: Activations,
    branch: Activations,
    normed: Activations,
    projected: Activations,
    mixed: Activations,
    /// This rank's part of the vocabulary, for each of [`Pass::head_inputs`].
    pub logits: Activations,
    /// How many positions `logits` has room for. It does not grow with the step.
    pub logits_rows: usize,
    kv: KvCache,
    attention: AttentionPlan,
    delta: DeltaState,
    experts: Option<Experts<S>>,
    pub collectives: Rc<RankHandle>,
}

impl<S: Simd> Workspace<S> {
    pub fn new(
        simd: S,
        store: &PackedWeights,
        shard: &Shard,
        setup: &RankSetup,
        kv: KvCache,
        slots: usize,
        collectives: Rc<RankHandle>,
    ) -> Result<Self, BackendError> {
        let config = &shard.config;
        let formats = &store.stored.formats;
        let tokens = setup.step_tokens;
        // A draft head starts from two vectors of the hidden size.
        let widths =
            [config.intermediate, config.attention.mixed_width(), config.delta.mixed_width(), 2 * config.hidden];
        let mixed = widths.into_iter().fold(0, usize::max);
        let logits_rows = setup.max_batch.max(MIN_LOGITS_ROWS);
        let experts = config.experts.as_ref().map(|shape| Experts::new(simd, formats, shape, config.hidden, tokens));
        Ok(Self {
            simd,
            multiplier: Multiplier::new(simd, formats, tokens, mixed, ACTIVATIONS)?,
            residual: Activations::new(tokens, config.hidden)?,
            branch: Activations::new(tokens, config.hidden)?,
            normed: Activations::new(tokens, config.hidden)?,
            projected: Activations::new(
                tokens,
                config.attention.projected_width().max(config.delta.projected_width()),
            )?,
            mixed: Activations::new(tokens, mixed)?,
            logits: Activations::new(logits_rows, config.vocab)?,
            logits_rows,
            kv,
            attention: AttentionPlan::default(),
            delta: DeltaState::new(config, slots, tokens)?,
            experts: experts.transpose()?,
            collectives,
        })
    }

    /// Nothing will attend to position 0.
    pub fn without_first_key(mut self) -> Self {
        self.attention.first_key = 1;
        self
    }

    /// After the last layer and before the head, this gives what the head will multiply for `input`.
    pub fn output(&self, input: usize, norm: &[f32], eps: f32, out: &mut [f32]) {
        out.copy_from_slice(&self.residual.row(input)[..norm.len()]);
        add(out, self.branch.row(input));
        norm_row(self.simd, out, norm, eps);
    }
}

fn norm_row<S: Simd>(simd: S, values: &mut [f32], norm: &[f32], eps: f32) {
    simd.enable(
        #[inline(always)]
        || rms_norm(simd, values, norm, eps),
    );
}

/// One step on one rank.
pub(super) struct Pass<'a, S: Simd> {
    pub shard: &'a Shard,
    pub store: &'a PackedWeights,
    pub step: &'a Step,
    /// The inputs whose logits [`Device::head`] computes. It may be given each input only once in a step.
    pub head_inputs: &'a [usize],
    pub probe: &'a mut Probe,
    pub workspace: &'a mut Workspace<S>,
}

impl<S: Simd> Pass<'_, S> {
    /// Adds the branch to the residual and norms that: row `i` of `normed` from `token(i)`, which must differ for each.
    fn add_and_norm(&mut self, norm: &[f32], rows: usize, token: &(dyn Fn(usize) -> usize + Sync)) {
        let Workspace { simd, residual, branch, normed, .. } = self.workspace;
        let simd = *simd;
        let eps = self.shard.config.eps;
        let residual = residual.disjoint_rows();
        let normed = normed.disjoint_rows();
        self.store.threads.run(rows, |row| {
            // SAFETY: each task has its own row, and each row its own token.
            let (residual, normed) =
                unsafe { (residual.part(token(row), 0..norm.len()), normed.part(row, 0..norm.len())) };
            simd.enable(
                #[inline(always)]
                || {
                    add(residual, branch.row(token(row)));
                    normed.copy_from_slice(residual);
                    rms_norm(simd, normed, norm, eps);
                },
            );
        });
    }

    /// For each token, `mixed` is the norm of its embedding and then the norm of its row of `earlier`.
    pub fn pair_with_embedding(&mut self, embedding_norm: &[f32], earlier_norm: &[f32], earlier: &[f32]) {
        let Workspace { simd, branch, mixed, .. } = self.workspace;
        let Config { hidden, eps, .. } = self.shard.config;
        let mixed = mixed.disjoint_rows();
        self.store.threads.run(self.step.tokens().len(), |token| {
            // SAFETY: each task has its own token.
            let (first, second) = unsafe { mixed.part(token, 0..2 * hidden) }.split_at_mut(hidden);
            first.copy_from_slice(&branch.row(token)[..hidden]);
            norm_row(*simd, first, embedding_norm, eps);
            second.copy_from_slice(&earlier[nth(token, hidden)]);
            norm_row(*simd, second, earlier_norm, eps);
        });
    }

    /// The first half of [`Device::attend`].
    pub fn store_keys_and_values(&mut self, layer: &Attention<PackedWeights>) {
        let Workspace { simd, projected, kv, .. } = self.workspace;
        with_pool!(kv, |pool| pool.store(*simd, &self.store.threads, layer, projected.disjoint_rows()));
    }

    fn delta<'a>(
        &'a mut self,
        layer: &'a DeltaNet<PackedWeights>,
    ) -> (&'a mut DeltaState, DeltaPass<'a, S>, DisjointRows<'a, f32>) {
        let Workspace { simd, projected: Activations { values, width }, mixed, delta, .. } = self.workspace;
        let pass = DeltaPass {
            simd: *simd,
            threads: &self.store.threads,
            step: self.step,
            layer,
            projected: values,
            width: *width,
        };
        (delta, pass, mixed.disjoint_rows())
    }
}

impl<S: Simd> Device<PackedWeights> for Pass<'_, S> {
    fn enter(&mut self, phase: Phase) -> Done {
        self.probe.enter(phase);
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) -> Done {
        let Workspace { residual, branch, kv, attention, delta, .. } = self.workspace;
        with_pool!(kv, |pool| pool.begin(self.step));
        attention.begin::<S>(self.step, &self.shard.config.attention, self.store.threads.len());
        delta.begin(self.step);

        let tokens = self.step.tokens();
        let held = self.shard.vocab_of(self.shard.rank);
        let stored = &self.store.stored;
        let Config { hidden, embedding_scale, .. } = self.shard.config;
        let residual = residual.disjoint_rows();
        let branch = branch.disjoint_rows();
        self.store.threads.run(tokens.len(), |index| {
            // SAFETY: each task has its own token.
            let (residual, branch) = unsafe { (residual.row(index), branch.row(index)) };
            residual.fill(0.0);
            match tokens[index] as usize {
                token if held.contains(&token) => {
                    stored.read_row(table, token - held.start, &mut branch[..hidden]);
                    scale(&mut branch[..hidden], embedding_scale);
                    branch[hidden..].fill(0.0);
                }
                _ => branch.fill(0.0),
            }
        });
        Ok(())
    }

    fn all_reduce(&mut self) -> Done {
        let Workspace { branch, collectives, .. } = self.workspace;
        collectives.all_reduce(&mut branch.values[..self.step.tokens().len() * branch.width])
    }

    fn project(&mut self, norm: &Vec<f32>, matrix: &Matrix) -> Done {
        let tokens = self.step.tokens().len();
        self.add_and_norm(norm, tokens, &|row| row);
        let Workspace { multiplier, normed, projected, .. } = self.workspace;
        multiplier.multiply(self.store, &[(matrix, tokens)], &|row| normed.row(row), projected.disjoint_rows());
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_and_up: &Matrix) -> Done {
        let tokens = self.step.tokens().len();
        self.add_and_norm(norm, tokens, &|row| row);
        let Workspace { multiplier, normed, mixed, .. } = self.workspace;
        multiplier.multiply(self.store, &[(gate_and_up, tokens)], &|row| normed.row(row), mixed.disjoint_rows());
        Ok(())
    }

    fn project_back(&mut self, matrix: &Matrix) -> Done {
        let Workspace { multiplier, mixed, branch, .. } = self.workspace;
        multiplier.multiply(
            self.store,
            &[(matrix, self.step.tokens().len())],
            &|row| mixed.row(row),
            branch.disjoint_rows(),
        );
        Ok(())
    }

    fn mix_experts(&mut self, norm: &Vec<f32>, mixture: &Mixture) -> Done {
        let tokens = self.step.tokens().len();
        self.add_and_norm(norm, tokens, &|row| row);
        let Workspace { normed, branch, experts, .. } = self.workspace;
        experts.as_mut().expect("the model has experts").mix(self.store, mixture, tokens, normed, branch);
        Ok(())
    }

    fn attend(&mut self, layer: &Attention<PackedWeights>) -> Done {
        self.store_keys_and_values(layer);
        let Workspace { simd, projected, mixed, kv, attention, .. } = self.workspace;
        let threads = &self.store.threads;
        let pass = AttentionPass {
            simd: *simd,
            threads,
            step: self.step,
            layer: layer.index,
            projected: &projected.values,
            width: projected.width,
        };
        with_pool!(kv, |pool| attention.attend(pass, pool, mixed.disjoint_rows()));
        Ok(())
    }

    fn delta_conv(&mut self, layer: &DeltaNet<PackedWeights>) -> Done {
        let (state, pass, _) = self.delta(layer);
        state.convolve(pass);
        Ok(())
    }

    fn delta_gate(&mut self, layer: &DeltaNet<PackedWeights>) -> Done {
        let (state, pass, _) = self.delta(layer);
        state.gate(pass);
        Ok(())
    }

    fn delta_recur(&mut self, layer: &DeltaNet<PackedWeights>) -> Done {
        let (state, pass, mixed) = self.delta(layer);
        state.recur(pass, mixed);
        Ok(())
    }

    fn delta_norm(&mut self, layer: &DeltaNet<PackedWeights>) -> Done {
        let eps = self.shard.config.eps;
        let (state, pass, mixed) = self.delta(layer);
        state.gated_norm(pass, eps, mixed);
        Ok(())
    }

    fn head(&mut self, norm: &Vec<f32>, head: &Matrix) -> Done {
        let tokens = self.head_inputs;
        if !tokens.is_empty() {
            self.add_and_norm(norm, tokens.len(), &|row| tokens[row]);
            let Workspace { multiplier, normed, logits, .. } = self.workspace;
            multiplier.multiply(self.store, &[(head, tokens.len())], &|row| normed.row(row), logits.disjoint_rows());
        }
        Ok(())
    }
}
