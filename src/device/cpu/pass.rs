//! The model's operations on the CPU, and the buffers between them.

use super::matmul::{Format, Matrix, PackedInputs, PackedWeights, STRIP_ROWS};
use super::ops::{AttentionPass, AttentionPlan, DeltaPass, DeltaState, KvCache, with_pool};
use super::runtime::{Buffer, DisjointRows, RankHandle, nth};
use super::simd::math::{add, inverse_rms, vectors};
use super::simd::{Lanes, Simd};
use crate::backend::{BackendError, Probe, RankSetup, Step};
use crate::model::{Attention, DeltaNet, Device, Shard};
use crate::timing::Phase;

type Done = Result<(), BackendError>;

const ACTIVATIONS: &str = "activations; lower step_tokens";

/// A row of numbers for each token, with room for whole strips.
pub(super) struct Activations {
    pub values: Buffer<f32>,
    pub width: usize,
}

impl Activations {
    fn new(rows: usize, columns: usize) -> Result<Self, BackendError> {
        let width = columns.next_multiple_of(STRIP_ROWS);
        Ok(Self { values: Buffer::new(rows * width, ACTIVATIONS)?, width })
    }

    fn disjoint_rows(&mut self) -> DisjointRows<'_, f32> {
        DisjointRows::new(&mut self.values, self.width)
    }
}

/// Everything that a rank writes.
pub(super) struct Workspace<F: Format> {
    format: F,
    simd: F::Simd,
    inputs: PackedInputs<F>,
    residual: Activations,
    branch: Activations,
    projected: Activations,
    mixed: Activations,
    /// This rank's part, for each row that samples.
    pub logits: Activations,
    kv: KvCache,
    attention: AttentionPlan,
    delta: DeltaState,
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
            logits: Activations::new(setup.max_batch, config.vocab)?,
            kv,
            attention: AttentionPlan::default(),
            delta: DeltaState::new(config, slots, tokens)?,
            collectives,
        })
    }
}

/// One step on one rank.
pub(super) struct Pass<'a, F: Format> {
    pub shard: &'a Shard,
    pub store: &'a PackedWeights,
    pub step: &'a Step,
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
            matrix,
            rows,
            #[inline(always)]
            |row, packed_row| {
                // SAFETY: each row has its own token.
                let residual = unsafe { residual.part(token(row), 0..norm.len()) };
                add(residual, &branch.values[nth(token(row), branch.width)]);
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
        let strips = self.store.strips(table);
        let format = *format;
        let hidden = self.shard.config.hidden;
        let residual = residual.disjoint_rows();
        let branch = branch.disjoint_rows();
        self.store.threads.run(tokens.len(), |index| {
            // SAFETY: each task has its own token.
            let (residual, branch) = unsafe { (residual.row(index), branch.row(index)) };
            residual.fill(0.0);
            match tokens[index] as usize {
                token if held.contains(&token) => {
                    let row = token - held.start;
                    format.read_row(strips(row / STRIP_ROWS), row % STRIP_ROWS, &mut branch[..hidden]);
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
        self.add_and_norm(norm, matrix, self.step.tokens().len(), |row| row);
        let Workspace { inputs, projected, .. } = self.workspace;
        inputs.multiply(self.store, matrix, projected.disjoint_rows());
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_and_up: &Matrix) -> Done {
        self.add_and_norm(norm, gate_and_up, self.step.tokens().len(), |row| row);
        let Workspace { inputs, mixed, .. } = self.workspace;
        inputs.multiply(self.store, gate_and_up, mixed.disjoint_rows());
        Ok(())
    }

    fn project_back(&mut self, matrix: &Matrix) -> Done {
        let Workspace { simd, inputs, mixed, branch, .. } = self.workspace;
        let simd = *simd;
        let mixed = &*mixed;
        inputs.fill(
            self.store,
            matrix,
            self.step.tokens().len(),
            #[inline(always)]
            |token, packed_row| {
                let row = vectors(&mixed.values[nth(token, mixed.width)]);
                packed_row.set(
                    #[inline(always)]
                    |at| simd.load(&row[at]),
                );
            },
        );
        inputs.multiply(self.store, matrix, branch.disjoint_rows());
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
        let last_tokens: Vec<usize> = self.step.samples().map(|(row, _)| row.tokens.end - 1).collect();
        if !last_tokens.is_empty() {
            self.add_and_norm(norm, head, last_tokens.len(), |row| last_tokens[row]);
            let Workspace { inputs, logits, .. } = self.workspace;
            inputs.multiply(self.store, head, logits.disjoint_rows());
        }
        Ok(())
    }
}
