//! Enqueueing one step: the model's operations as kernels, then the gather and the sampling.

use half::bf16;

use super::batch::Shape;
use super::blas::Blas;
use super::kernels::{Kernels, STATE_COLUMNS, head_tile, part_stride, stride};
use super::pools::Pools;
use super::weights::{DeviceStore, Matrix};
use super::workspace::Workspace;
use crate::backend::RankSetup;
use crate::device::cuda::clock::{Stamp, Stamps};
use crate::device::cuda::collectives::Call;
use crate::device::cuda::driver::{Argument, BLOCK, Buffer, Kernel, Ptr, Result, WARP};
use crate::device::cuda::shared::Shared;
use crate::model::{self, Attention, DeltaNet, Device, Shard, Weights};
use crate::timing::{Activity, Phase, nanos};

/// What a rank has on its card, but for the pools, which are sized from what this leaves.
pub struct Runner {
    pub setup: RankSetup,
    pub shard: Shard,
    pub kernels: Kernels,
    pub blas: Blas,
    pub weights: Weights<DeviceStore>,
    pub work: Workspace,
}

impl Runner {
    /// Enqueues a step of `shape`, which reads whatever batch the workspace holds when it runs.
    /// Returns the timed activities, in the room of `timed`.
    pub fn enqueue(&self, group: &Shared, pools: &Pools, shape: Shape, timed: Vec<Activity>) -> Result<Vec<Activity>> {
        let stamps = Stamps::new(&self.work.times, &group.marks[self.shard.rank], self.setup.profile, timed);
        let kernels = &self.kernels;
        let work = &self.work;
        let mut pass = Pass { runner: self, kernels, work, group, pools, shape, stamps, pending: None };
        model::forward(&mut pass, &self.weights, self.shard.ranks)?;
        if shape.samples > 0 {
            pass.sample()?;
        }
        pass.start(None)?;
        pass.flush()?;
        Ok(pass.stamps.timed)
    }

    /// `out[token] = matrix · input[token]`, without the bias, for a padded number of tokens. The
    /// rows of `out` start at entry `at`, and are `out_stride` apart.
    pub fn multiply(
        &self,
        matrix: &Matrix,
        tokens: usize,
        input: &Buffer<bf16>,
        (out, at, out_stride): (&Buffer<f32>, usize, usize),
    ) -> Result {
        let input = input.span(0, tokens * matrix.stride);
        let out = out.span(at, tokens * out_stride);
        let kernel = match tokens {
            1 => &self.kernels.multiply_1,
            2 => &self.kernels.multiply_2,
            4 => &self.kernels.multiply_4,
            // SAFETY: `span` has checked both sizes, and buffers wait for the stream when they are dropped.
            _ => return unsafe { self.blas.multiply(matrix, tokens, input, out, out_stride) },
        };
        let rows = matrix.rows as u32;
        let stride = matrix.stride as u32;
        let out_stride = out_stride as u32;
        let grid = [matrix.rows.div_ceil(BLOCK / WARP), 1, 1];
        launch(kernel, grid, &[&matrix.entries.ptr(), &rows, &stride, &input, &out, &out_stride])
    }

    /// This rank's logits for `samples` rows of `normed`, into its place among the parts.
    pub fn multiply_head(&self, head: &Matrix, samples: usize) -> Result {
        let stride = part_stride(&self.shard);
        self.multiply(head, samples, &self.work.normed, (&self.work.parts, self.shard.rank * samples * stride, stride))
    }

    pub fn all_reduce(&self, group: &Shared, stamp: Stamp, tokens: usize) -> Result {
        let call = self.call(stamp, &self.work.branch, tokens * self.shard.config.hidden);
        group.collectives.as_ref().map_or(Ok(()), |collectives| collectives.all_reduce(call))
    }

    pub fn all_gather(&self, group: &Shared, stamp: Stamp, samples: usize) -> Result {
        let call = self.call(stamp, &self.work.parts, samples * part_stride(&self.shard));
        group.collectives.as_ref().map_or(Ok(()), |collectives| collectives.all_gather(call))
    }

    fn call<'a>(&'a self, stamp: Stamp, data: &'a Buffer<f32>, count: usize) -> Call<'a> {
        Call { rank: self.shard.rank, kernels: &self.kernels.collectives, stamp, data, count }
    }
}

fn launch(kernel: &Kernel, grid: [usize; 3], arguments: &[&dyn Argument]) -> Result {
    // SAFETY: every caller is in this file, and follows the kernel's signature. The kernels were
    // compiled, and the workspace was sized, for one shard and for the limits that `Packer` holds
    // every batch to. Buffers wait for the stream when they are dropped.
    unsafe { kernel.launch(grid, arguments) }
}

struct Pass<'a> {
    runner: &'a Runner,
    kernels: &'a Kernels,
    work: &'a Workspace,
    group: &'a Shared,
    pools: &'a Pools,
    shape: Shape,
    stamps: Stamps<'a>,
    /// A boundary that no kernel has recorded yet.
    pending: Option<Stamp>,
}

impl Pass<'_> {
    fn start(&mut self, activity: Option<Activity>) -> Result {
        self.flush()?;
        self.pending = Some(self.stamps.next(activity));
        Ok(())
    }

    fn stamp(&mut self) -> Stamp {
        self.pending.take().unwrap_or(Stamp::NONE)
    }

    fn flush(&mut self) -> Result {
        self.pending.take().map_or(Ok(()), |stamp| launch(&self.kernels.timestamp, [1; 3], &[&stamp]))
    }

    fn batch(&self) -> Ptr<u32> {
        self.work.batch.ptr()
    }

    /// A block for each `BLOCK` entries of each token's row.
    fn across(&self, width: usize) -> [usize; 3] {
        [self.shape.tokens, width.div_ceil(BLOCK), 1]
    }

    fn linear(&self, matrix: &Matrix, input: &Buffer<bf16>, out: &Buffer<f32>) -> Result {
        self.runner.multiply(matrix, self.shape.tokens, input, (out, 0, matrix.rows))?;
        let Some(bias) = &matrix.bias else { return Ok(()) };
        launch(&self.kernels.add_bias, self.across(matrix.rows), &[&bias.ptr(), &(matrix.rows as u32), &out.ptr()])
    }

    fn sample(&mut self) -> Result {
        let shard = &self.runner.shard;
        let work = self.work;
        let samples = self.shape.samples;
        if shard.ranks > 1 {
            self.start(Some(Activity::Gather))?;
            self.runner.all_gather(self.group, self.stamp(), samples)?;
        }
        let batch = self.batch();
        let logits = work.logits.ptr();
        let scores = work.scores.ptr();
        self.start(Some(Activity::Logits))?;
        let grid = [samples, part_stride(shard).div_ceil(BLOCK), shard.ranks];
        launch(&self.kernels.join_logits, grid, &[&self.stamp(), &batch, &work.parts.ptr(), &logits, &scores])?;

        self.start(Some(Activity::Sample))?;
        let inputs = work.inputs.ptr();
        let undecided = work.undecided.ptr();
        let choices = work.choices.ptr();
        let stamp = self.stamp();
        let arguments: [&dyn Argument; _] = [&stamp, &batch, &inputs, &logits, &scores, &undecided, &choices];
        launch(&self.kernels.sample_tokens, [samples, 1, 1], &arguments)
    }
}

impl Device<DeviceStore> for Pass<'_> {
    fn enter(&mut self, phase: Phase) -> Result {
        self.start(Some(phase.into()))?;
        match nanos(self.runner.setup.delay(phase)) {
            0 => Ok(()),
            ns => launch(&self.kernels.spin, [1; 3], &[&self.stamp(), &ns]),
        }
    }

    fn embed(&mut self, table: &Matrix) -> Result {
        let shard = &self.runner.shard;
        let work = self.work;
        let arguments: [&dyn Argument; _] = [
            &self.stamp(),
            &self.batch(),
            &self.group.marks[shard.rank].step_number(),
            &work.choices.ptr(),
            &table.entries.ptr(),
            &(shard.vocab_of(shard.rank).start as u32),
            &(table.rows as u32),
            &work.inputs.ptr(),
            &work.stream.ptr(),
            &work.branch.ptr(),
        ];
        launch(&self.kernels.embed, [self.shape.tokens, 1, 1], &arguments)
    }

    fn all_reduce(&mut self) -> Result {
        self.runner.all_reduce(self.group, self.stamp(), self.shape.tokens)
    }

    fn project(&mut self, norm: &Buffer<f32>, matrix: &Matrix) -> Result {
        let Workspace { stream, branch, normed, projected, .. } = self.work;
        let grid = [self.shape.tokens, 1, 1];
        launch(
            &self.kernels.norm_tokens,
            grid,
            &[&self.stamp(), &stream.ptr(), &branch.ptr(), &norm.ptr(), &normed.ptr()],
        )?;
        self.linear(matrix, normed, projected)
    }

    fn project_gated(&mut self, norm: &Buffer<f32>, gate_and_up: &Matrix) -> Result {
        self.project(norm, gate_and_up)?;
        let grid = self.across(stride(self.runner.shard.config.intermediate));
        launch(&self.kernels.swiglu, grid, &[&self.work.projected.ptr(), &self.work.mixed.ptr()])
    }

    fn project_back(&mut self, matrix: &Matrix) -> Result {
        self.linear(matrix, &self.work.mixed, &self.work.branch)
    }

    fn attend(&mut self, layer: &Attention<DeviceStore>) -> Result {
        let heads = &self.runner.shard.config.attention;
        let work = self.work;
        let tokens = self.shape.tokens;
        let batch = self.batch();
        let cache = self.pools.kv.of(layer.index);
        let projected = work.projected.ptr();
        let queries = work.queries.ptr();
        let partials = work.partials.ptr();
        let [query_norm, key_norm] =
            [&layer.query_norm, &layer.key_norm].map(|norm| norm.as_ref().map_or(Ptr::NULL, Buffer::ptr));
        launch(
            &self.kernels.rotate_and_cache,
            [tokens, heads.query_heads + heads.kv_heads, 1],
            &[&batch, &projected, &query_norm, &key_norm, &work.rope_frequencies.ptr(), &queries, &cache],
        )?;

        let splits = work.splits(tokens);
        let grid = [tokens, heads.query_heads / head_tile(heads), splits];
        launch(&self.kernels.attend_split, grid, &[&batch, &queries, &cache, &partials])?;
        let grid = self.across(heads.mixed_width());
        launch(&self.kernels.merge_splits, grid, &[&batch, &partials, &(splits as u32), &projected, &work.mixed.ptr()])
    }

    fn delta_conv(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        let work = self.work;
        let histories = self.pools.histories.of(layer.index);
        launch(
            &self.kernels.delta_conv,
            [self.shape.rows, self.runner.shard.config.delta.channels().div_ceil(BLOCK), 1],
            &[
                &self.stamp(),
                &self.batch(),
                &work.projected.ptr(),
                &layer.conv.ptr(),
                &histories,
                &work.convolved.ptr(),
            ],
        )
    }

    fn delta_gate(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        let Workspace { projected, convolved, gates, .. } = self.work;
        let decay_rate = layer.decay_rate.ptr();
        let dt_bias = layer.dt_bias.ptr();
        launch(
            &self.kernels.delta_gate,
            [self.shape.tokens, self.runner.shard.config.delta.key_heads, 1],
            &[&self.stamp(), &self.batch(), &projected.ptr(), &decay_rate, &dt_bias, &convolved.ptr(), &gates.ptr()],
        )
    }

    fn delta_recur(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        let Workspace { convolved, gates, delta_outputs, .. } = self.work;
        let states = self.pools.states.of(layer.index);
        launch(
            &self.kernels.delta_recur,
            [self.shape.rows, self.runner.shard.config.delta.mixed_width() / STATE_COLUMNS, 1],
            &[&self.stamp(), &self.batch(), &convolved.ptr(), &gates.ptr(), &states, &delta_outputs.ptr()],
        )
    }

    fn delta_norm(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        let Workspace { delta_outputs, projected, mixed, .. } = self.work;
        launch(
            &self.kernels.delta_norm,
            [self.shape.tokens, self.runner.shard.config.delta.value_heads, 1],
            &[&self.stamp(), &self.batch(), &delta_outputs.ptr(), &projected.ptr(), &layer.norm.ptr(), &mixed.ptr()],
        )
    }

    fn head(&mut self, norm: &Buffer<f32>, head: &Matrix) -> Result {
        if self.shape.samples == 0 {
            return Ok(());
        }
        let Workspace { stream, branch, normed, .. } = self.work;
        launch(
            &self.kernels.norm_samples,
            [self.shape.samples, 1, 1],
            &[&self.stamp(), &self.batch(), &stream.ptr(), &branch.ptr(), &norm.ptr(), &normed.ptr()],
        )?;
        self.runner.multiply_head(head, self.shape.samples)
    }
}
