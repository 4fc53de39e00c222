//! The model's operations on the CPU.

use stepwatch_timing::Phase;

use super::activations::{ACTIVATIONS, Activations};
use super::experts::Experts;
use super::matmul::{Format, Matrix, Mixture, PackedInputs, PackedWeights, STRIP_ROWS};
use super::ops::{AttentionPass, AttentionPlan, DeltaPass, DeltaState, KvCache, with_pool};
use super::runtime::{DisjointRows, RankHandle};
use super::simd::math::{add, inverse_rms, rms_norm, scale, vectors};
use super::simd::{Lanes, Simd};
use crate::backend::{BackendError, Probe, RankSetup, Step};
use crate::model::{Attention, Config, DeltaNet, Device, Shard};

type Done = Result<(), BackendError>;

/// However small the batch, logits have room for this many positions, so that scoring a prompt shares each
/// read of the head's weights among them.
const MIN_LOGITS_ROWS: usize = 32;

/// Everything that a rank writes.
pub(super) struct Workspace<F: Format> {
    format: F,
    simd: F::Simd,
    inputs: PackedInputs<F>,
    residual: Activations,
    branch: Activations,
    projected: Activations,
    mixed: Activations,
    /// This rank's part of the vocabulary, for each of [`Pass::head_inputs`].
    pub logits: Activations,
    /// How many positions `logits` has room for. It does not grow with the step.
    pub logits_rows: usize,
    kv: KvCache,
    attention: AttentionPlan,
    delta: DeltaState,
    experts: Option<Experts<F>>,
    pub collectives: RankHandle,
}

impl<F: Format> Workspace<F> {
    pub fn new(
        format: F,
        shard: &Shard,
        setup: &RankSetup,
        kv: KvCache,
        slots: usize,
        collectives: RankHandle,
    ) -> Result<Self, BackendError> {
        let config = &shard.config;
        let tokens = setup.step_tokens;
        let mixed = config.intermediate.max(config.attention.mixed_width()).max(config.delta.mixed_width());
        let logits_rows = setup.max_batch.max(MIN_LOGITS_ROWS);
        let experts = config.experts.as_ref().map(|shape| Experts::new(format, shape, config.hidden, tokens));
        Ok(Self {
            format,
            simd: format.simd(),
            inputs: PackedInputs::new(format, tokens, mixed.max(config.hidden), ACTIVATIONS)?,
            residual: Activations::new(tokens, config.hidden)?,
            branch: Activations::new(tokens, config.hidden)?,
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
}

/// One step on one rank.
pub(super) struct Pass<'a, F: Format> {
    pub shard: &'a Shard,
    pub store: &'a PackedWeights,
    pub step: &'a Step,
    /// The inputs whose logits [`Device::head`] computes. It may be given each input only once in a step.
    pub head_inputs: &'a [usize],
    pub probe: &'a mut Probe,
    pub workspace: &'a mut Workspace<F>,
}

impl<F: Format> Pass<'_, F> {
    /// Adds the branch to the residual and makes its norm the inputs for `matrix`: row `i` from `token(i)`,
    /// which must differ for each.
    fn add_and_norm(&mut self, norm: &[f32], matrix: &Matrix, rows: usize, token: impl Fn(usize) -> usize + Sync) {
        let Workspace { simd, inputs, residual, branch, .. } = self.workspace;
        let simd = *simd;
        let eps = self.shard.config.eps;
        let residual = residual.disjoint_rows();
        let branch = &*branch;
        inputs.fill(
            self.store,
            &[(matrix, rows)],
            #[inline(always)]
            |row, packed_row| {
                // SAFETY: each row has its own token.
                let residual = unsafe { residual.part(token(row), 0..norm.len()) };
                add(residual, branch.row(token(row)));
                let factor = simd.splat(inverse_rms(simd, residual, eps));
                let residual = vectors(residual);
                let norm = vectors(norm);
                packed_row.set(
                    #[inline(always)]
                    |at| simd.load(&residual[at]) * factor * simd.load(&norm[at]),
                );
            },
        );
    }

    fn delta<'a>(
        &'a mut self,
        layer: &'a DeltaNet<PackedWeights>,
    ) -> (&'a mut DeltaState, DeltaPass<'a, impl Simd>, DisjointRows<'a, f32>) {
        let Workspace { simd, projected: Activations { values, width }, mixed, delta, .. } = self.workspace;
        let pass = DeltaPass {
            simd: simd.plain(),
            threads: &self.store.threads,
            step: self.step,
            layer,
            projected: values,
            width: *width,
        };
        (delta, pass, mixed.disjoint_rows())
    }
}

impl<F: Format> Device<PackedWeights> for Pass<'_, F> {
    fn enter(&mut self, phase: Phase) -> Done {
        self.probe.enter(phase);
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) -> Done {
        let Workspace { format, residual, branch, kv, attention, .. } = self.workspace;
        with_pool!(kv, |pool| pool.begin(self.step));
        attention.begin::<F::Simd>(self.step, &self.shard.config.attention);

        let tokens = self.step.tokens();
        let held = self.shard.vocab_of(self.shard.rank);
        let strips = self.store.strips();
        let format = *format;
        let Config { hidden, embedding_scale, .. } = self.shard.config;
        let residual = residual.disjoint_rows();
        let branch = branch.disjoint_rows();
        self.store.threads.run(tokens.len(), |index| {
            // SAFETY: each task has its own token.
            let (residual, branch) = unsafe { (residual.row(index), branch.row(index)) };
            residual.fill(0.0);
            match tokens[index] as usize {
                token if held.contains(&token) => {
                    let row = token - held.start;
                    format.read_row(strips(table, row / STRIP_ROWS), row % STRIP_ROWS, &mut branch[..hidden]);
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
        self.add_and_norm(norm, matrix, tokens, |row| row);
        let Workspace { inputs, projected, .. } = self.workspace;
        inputs.multiply(self.store, &[(matrix, tokens)], projected.disjoint_rows());
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_and_up: &Matrix) -> Done {
        let tokens = self.step.tokens().len();
        self.add_and_norm(norm, gate_and_up, tokens, |row| row);
        let Workspace { inputs, mixed, .. } = self.workspace;
        inputs.multiply(self.store, &[(gate_and_up, tokens)], mixed.disjoint_rows());
        Ok(())
    }

    fn project_back(&mut self, matrix: &Matrix) -> Done {
        let Workspace { inputs, mixed, branch, .. } = self.workspace;
        let groups = [(matrix, self.step.tokens().len())];
        mixed.pack(inputs, self.store, &groups, &|token| token);
        inputs.multiply(self.store, &groups, branch.disjoint_rows());
        Ok(())
    }

    fn mix_experts(&mut self, norm: &Vec<f32>, mixture: &Mixture) -> Done {
        let Workspace { simd, residual, branch, experts, .. } = self.workspace;
        let experts = experts.as_mut().expect("the model has experts");
        let tokens = self.step.tokens().len();
        let eps = self.shard.config.eps;
        let residual = residual.disjoint_rows();
        let normed = experts.normed.disjoint_rows();
        self.store.threads.run(tokens, |token| {
            // SAFETY: each task has its own token.
            let (residual, normed) =
                unsafe { (residual.part(token, 0..norm.len()), normed.part(token, 0..norm.len())) };
            simd.enable(
                #[inline(always)]
                || {
                    add(residual, branch.row(token));
                    normed.copy_from_slice(residual);
                    rms_norm(*simd, normed, norm, eps);
                },
            );
        });
        experts.mix(self.store, mixture, tokens, branch);
        Ok(())
    }

    fn attend(&mut self, layer: &Attention<PackedWeights>) -> Done {
        let Workspace { simd, projected, mixed, kv, attention, .. } = self.workspace;
        let threads = &self.store.threads;
        with_pool!(kv, |pool| pool.store(simd.plain(), threads, layer, projected.disjoint_rows()));
        let pass = AttentionPass {
            simd: simd.plain(),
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
            self.add_and_norm(norm, head, tokens.len(), |row| tokens[row]);
            let Workspace { inputs, logits, .. } = self.workspace;
            inputs.multiply(self.store, &[(head, tokens.len())], logits.disjoint_rows());
        }
        Ok(())
    }
}
