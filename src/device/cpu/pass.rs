//! The model's operations on the CPU, and the buffers between them.

use super::matmul::{Inputs, Matrix, Packed, STRIP_ROWS};
use super::ops::{AttentionPlan, DeltaPass, DeltaState, Entry, KvPool};
use super::runtime::{Buffer, Parts, Seat, nth};
use super::simd::Simd;
use super::simd::math::{add, inverse_rms, vectors};
use crate::backend::{BackendError, Probe, RankSetup, Step};
use crate::model::{Attention, DeltaNet, Device, Shard};
use crate::timing::Phase;

type Done = Result<(), BackendError>;

const ACTIVATIONS: &str = "activations; lower --step-tokens";

/// A row of numbers for each token, with room for whole strips.
pub(super) struct Table {
    pub values: Buffer<f32>,
    pub width: usize,
}

impl Table {
    fn new(rows: usize, columns: usize) -> Result<Self, BackendError> {
        let width = columns.next_multiple_of(STRIP_ROWS);
        Ok(Self { values: Buffer::new(rows * width, ACTIVATIONS)?, width })
    }

    fn parts(&mut self) -> Parts<'_, f32> {
        Parts::new(&mut self.values, self.width)
    }
}

/// Everything that a rank writes.
pub(super) struct Workspace<S: Simd, E> {
    simd: S,
    inputs: Inputs<S>,
    stream: Table,
    branch: Table,
    projected: Table,
    mixed: Table,
    /// This rank's part, for each row that samples.
    pub logits: Table,
    kv: KvPool<E>,
    attention: AttentionPlan,
    delta: DeltaState,
    pub seat: Seat,
}

impl<S: Simd, E: Entry> Workspace<S, E> {
    pub fn new(
        simd: S,
        shard: &Shard,
        setup: &RankSetup,
        kv: KvPool<E>,
        slots: usize,
        seat: Seat,
    ) -> Result<Self, BackendError> {
        let (config, tokens) = (&shard.config, setup.step_tokens);
        let mixed = config.intermediate.max(config.attention.mixed_width()).max(config.delta.mixed_width());
        Ok(Self {
            simd,
            inputs: Inputs::new(simd, tokens, mixed.max(config.hidden), ACTIVATIONS)?,
            stream: Table::new(tokens, config.hidden)?,
            branch: Table::new(tokens, config.hidden)?,
            projected: Table::new(tokens, config.attention.projected_width().max(config.delta.projected_width()))?,
            mixed: Table::new(tokens, mixed)?,
            logits: Table::new(setup.max_batch, config.vocab)?,
            kv,
            attention: AttentionPlan::default(),
            delta: DeltaState::new(config, slots, tokens)?,
            seat,
        })
    }
}

/// One step on one rank.
pub(super) struct Pass<'a, S: Simd, E> {
    pub shard: &'a Shard,
    pub store: &'a Packed,
    pub step: &'a Step,
    pub probe: &'a mut Probe,
    pub space: &'a mut Workspace<S, E>,
}

impl<S: Simd, E: Entry> Pass<'_, S, E> {
    /// Adds the branch to the stream and makes its norm the inputs for `matrix`: row `i` from `token(i)`,
    /// which must differ for each.
    fn normalise(&mut self, norm: &[f32], matrix: &Matrix, rows: usize, token: impl Fn(usize) -> usize + Sync) {
        let Workspace { simd, inputs, stream, branch, .. } = self.space;
        let (simd, eps, stream, branch) = (*simd, self.shard.config.eps, stream.parts(), &*branch);
        inputs.fill(
            self.store,
            matrix,
            rows,
            #[inline(always)]
            |row, slot| {
                // SAFETY: each row has its own token.
                let stream = unsafe { stream.part(token(row), 0..norm.len()) };
                add(stream, &branch.values[nth(token(row), branch.width)]);
                let (factor, stream, norm) =
                    (simd.splat(inverse_rms(simd, stream, eps)), vectors(stream), vectors(norm));
                slot.set(
                    #[inline(always)]
                    |at| simd.load(&stream[at]) * factor * simd.load(&norm[at]),
                );
            },
        );
    }

    fn delta<'a>(
        &'a mut self,
        layer: &'a DeltaNet<Packed>,
    ) -> (&'a mut DeltaState, DeltaPass<'a, impl Simd>, Parts<'a, f32>) {
        let Workspace { simd, projected: Table { values, width }, mixed, delta, .. } = self.space;
        let pass = DeltaPass {
            simd: simd.plain(),
            store: self.store,
            step: self.step,
            layer,
            projected: values,
            width: *width,
        };
        (delta, pass, mixed.parts())
    }
}

impl<S: Simd, E: Entry> Device<Packed> for Pass<'_, S, E> {
    fn enter(&mut self, phase: Phase) -> Done {
        self.probe.enter(phase);
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) -> Done {
        let Workspace { simd, stream, branch, kv, attention, .. } = self.space;
        kv.begin(self.step);
        attention.begin::<S>(self.step, &kv.shape);

        let (tokens, held, slabs) = (self.step.tokens(), self.shard.vocab_of(self.shard.rank), self.store.slabs(table));
        let (simd, stream, branch) = (*simd, stream.parts(), branch.parts());
        self.store.threads.run(tokens.len(), |index| {
            // SAFETY: each task has its own token.
            let (stream, branch) = unsafe { (stream.row(index), branch.row(index)) };
            stream.fill(0.0);
            match tokens[index] as usize {
                token if held.contains(&token) => table.read_row(simd, slabs, token - held.start, branch),
                _ => branch.fill(0.0),
            }
        });
        Ok(())
    }

    fn all_reduce(&mut self) -> Done {
        let Workspace { branch, seat, .. } = self.space;
        seat.all_reduce(&mut branch.values[..self.step.tokens().len() * branch.width])
    }

    fn project(&mut self, norm: &Vec<f32>, matrix: &Matrix) -> Done {
        self.normalise(norm, matrix, self.step.tokens().len(), |row| row);
        let Workspace { inputs, projected, .. } = self.space;
        inputs.multiply(self.store, matrix, projected.parts());
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_and_up: &Matrix) -> Done {
        self.normalise(norm, gate_and_up, self.step.tokens().len(), |row| row);
        let Workspace { inputs, mixed, .. } = self.space;
        inputs.multiply(self.store, gate_and_up, mixed.parts());
        Ok(())
    }

    fn project_back(&mut self, matrix: &Matrix) -> Done {
        let Workspace { simd, inputs, mixed, branch, .. } = self.space;
        let (simd, mixed) = (*simd, &*mixed);
        inputs.fill(
            self.store,
            matrix,
            self.step.tokens().len(),
            #[inline(always)]
            |token, slot| {
                let row = vectors(&mixed.values[nth(token, mixed.width)]);
                slot.set(
                    #[inline(always)]
                    |at| simd.load(&row[at]),
                );
            },
        );
        inputs.multiply(self.store, matrix, branch.parts());
        Ok(())
    }

    fn attend(&mut self, layer: &Attention<Packed>) -> Done {
        let Workspace { simd, projected, mixed, kv, attention, .. } = self.space;
        kv.store(simd.plain(), self.store, layer, projected.parts());
        attention.attend(
            (simd.plain(), self.store, self.step),
            (kv, layer.index),
            (&projected.values, projected.width),
            mixed.parts(),
        );
        Ok(())
    }

    fn delta_conv(&mut self, layer: &DeltaNet<Packed>) -> Done {
        let (state, pass, _) = self.delta(layer);
        state.convolve(pass);
        Ok(())
    }

    fn delta_gate(&mut self, layer: &DeltaNet<Packed>) -> Done {
        let (state, pass, _) = self.delta(layer);
        state.gate(pass);
        Ok(())
    }

    fn delta_recur(&mut self, layer: &DeltaNet<Packed>) -> Done {
        let (state, pass, mixed) = self.delta(layer);
        state.recur(pass, mixed);
        Ok(())
    }

    fn delta_norm(&mut self, layer: &DeltaNet<Packed>) -> Done {
        let eps = self.shard.config.eps;
        let (state, pass, mixed) = self.delta(layer);
        state.normalise(pass, eps, mixed);
        Ok(())
    }

    fn head(&mut self, norm: &Vec<f32>, head: &Matrix) -> Done {
        let last_tokens: Vec<usize> = self.step.samples().map(|(row, _)| row.tokens.end - 1).collect();
        if !last_tokens.is_empty() {
            self.normalise(norm, head, last_tokens.len(), |row| last_tokens[row]);
            let Workspace { inputs, logits, .. } = self.space;
            inputs.multiply(self.store, head, logits.parts());
        }
        Ok(())
    }
}
