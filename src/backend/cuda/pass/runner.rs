//! A rank's weights, kernels and buffers on its GPU. The pools are allocated later, from the memory that these leave.

use std::collections::BTreeSet;

use super::attention::{self, Attention};
use super::batch::max_batch_words;
use super::delta::{self, DeltaKernels};
use super::experts::Experts;
use super::linear::{Linear, OutputRows};
use super::sampling::{self, Sampler};
use super::splits::Splitter;
use super::weights::DeviceStore;
use super::workspace::{Limits, Shape, Workspace, padded_sizes, part_stride};
use crate::Model;
use crate::backend::cuda::clock::Timer;
use crate::backend::cuda::driver::{Gpu, Kernel, KernelSource, Module, Result, WIDE_BLOCK, files};
use crate::backend::cuda::group::GroupState;
use crate::backend::{PAGE_TOKENS, RankSetup, Sampling};
use crate::model::{Config, LayerKind, Mlp, Shard, Weights};

pub struct Runner {
    pub setup: RankSetup,
    pub shard: Shard,
    pub limits: Limits,
    pub splitter: Splitter,
    pub gpu: Gpu,
    pub(super) weights: Weights<DeviceStore>,
    pub(super) work: Workspace,
    pub(super) timer: Timer,
    pub(super) embed: Kernel,
    pub(super) linear: Linear,
    pub(super) attention: Attention,
    /// `None` in a model without DeltaNet.
    pub(super) delta: Option<DeltaKernels>,
    pub(super) experts: Option<Experts>,
    pub(super) sampler: Sampler,
}

impl Runner {
    pub fn new(group: &GroupState, model: &Model, setup: &RankSetup) -> Result<Self> {
        let gpu = &group.gpus[setup.rank];
        let cache = group.options.kernel_cache.as_deref();
        let shard = model.config().shard(setup.rank, setup.ranks)?;
        let config = &shard.config;
        let context = setup.max_context.unwrap_or(usize::MAX).min(config.max_context);
        let limits = Limits { tokens: setup.step_tokens, rows: setup.max_batch, context, vocab: shard.total_vocab };
        let splitter = Splitter::new(&config.attention, gpu.multiprocessors()?);
        let module = Module::load(gpu, &model_source(config), cache)?;
        let has_delta = config.layers.contains(&LayerKind::DeltaNet);
        let experts =
            |shape| Experts::new(&Module::load(gpu, &experts_source(), cache)?, shape, config.hidden, &limits);
        Ok(Self {
            timer: Timer::new(gpu, cache)?,
            embed: module.kernel("embed", WIDE_BLOCK)?,
            linear: Linear::new(&module, config.hidden)?,
            attention: Attention::new(&module, config, &splitter)?,
            weights: Weights::load(model, &shard, &mut DeviceStore::new(gpu, config), setup)?,
            work: Workspace::new(gpu, &shard, &limits, max_batch_words(&limits, &splitter))?,
            delta: has_delta.then(|| DeltaKernels::new(&module, config.delta, &limits)).transpose()?,
            experts: config.experts.as_ref().map(experts).transpose()?,
            sampler: Sampler::new(&module, &limits)?,
            setup: setup.clone(),
            gpu: gpu.clone(),
            shard,
            limits,
            splitter,
        })
    }

    /// A shape that fits any decode step of up to `rows` rows.
    pub fn decode_shape(&self, rows: usize) -> Shape {
        Shape { tokens: rows, rows, splits: self.splitter.max_splits(rows), samples: rows, is_decode: true }
    }

    /// The clock's readings in the last step. Waits for the stream.
    pub fn readings(&self) -> Result<Vec<u64>> {
        self.work.times.read()
    }

    /// Where this rank writes its logits in the all-gather's buffer.
    pub(super) fn own_part(&self, samples: usize) -> OutputRows<'_> {
        let stride = part_stride(&self.shard);
        OutputRows { buffer: &self.work.parts, at: self.shard.rank * samples * stride, stride }
    }

    /// Runs each of cuBLAS's products and each collective once at every size. cuBLAS loads kernels
    /// and NCCL makes connections on first use, which would stall a request, take memory that the
    /// pools have been given, or wait for a rank on the same card that waits for this one.
    pub fn warm_up(&self, group: &GroupState) -> Result {
        self.warm_up_products()?;
        let Some(collectives) = &group.collectives else { return Ok(()) };
        let rank = self.shard.rank;
        group.rendezvous.wait()?;
        collectives.connect(rank)?;
        for tokens in padded_sizes(self.limits.tokens) {
            collectives.all_reduce(rank, &self.work.branch, tokens * self.shard.config.hidden)?;
        }
        for samples in padded_sizes(self.limits.rows) {
            collectives.all_gather(rank, &self.work.parts, samples * part_stride(&self.shard))?;
        }
        group.wait_for_stream(rank)
    }

    fn warm_up_products(&self) -> Result {
        let Self { weights, work, linear, .. } = self;
        let sizes = |max| padded_sizes(max).filter(|&size| linear.uses_blas(size));
        let _lock = self.gpu.hold_off_captures();
        let mut tried = BTreeSet::new();
        for layer in &weights.layers {
            let inward = |matrix| (matrix, &work.normed, &work.projected);
            let outward = |matrix| (matrix, &work.mixed, &work.branch);
            let mut products = vec![inward(&layer.mixer_in), outward(&layer.mixer_out)];
            if let Mlp::Dense { gate_and_up, down } = &layer.mlp {
                products.extend([inward(gate_and_up), outward(down)]);
            }
            for (matrix, input, out) in products {
                if tried.insert((matrix.rows, matrix.stride)) {
                    sizes(self.limits.tokens)
                        .try_for_each(|size| linear.multiply(matrix, size, input, OutputRows::of(matrix, out)))?;
                }
            }
        }
        let head = weights.head.as_ref().unwrap_or(&weights.embedding);
        sizes(self.limits.rows).try_for_each(|size| linear.multiply(head, size, &work.normed, self.own_part(size)))?;
        Ok(self.gpu.stream.synchronize()?)
    }
}

const BATCH_CONSTANTS: [(&str, usize); 2] = [("PAGE_TOKENS", PAGE_TOKENS), ("MAX_LOGPROBS", Sampling::MAX_LOGPROBS)];

/// The source of the expert kernels, which is the same for every model.
pub fn experts_source() -> KernelSource {
    KernelSource::new().with(&BATCH_CONSTANTS, files!("batch.cuh", "tile.cuh", "experts.cu"))
}

pub fn model_source(config: &Config) -> KernelSource {
    let source = KernelSource::new()
        .with_floats(&[
            ("EPS", config.eps),
            ("SCORE_SCALE", config.attention.score_scale),
            ("ROPE_SCALE", config.rope_scale),
        ])
        .with(&BATCH_CONSTANTS, files!("batch.cuh"))
        .with(&[], files!("stream.cu", "linear.cu"))
        .with(&attention::constants(config), files!("tile.cuh", "attention.cu"))
        .with(&sampling::CONSTANTS, files!("select.cuh", "sampling.cu"));
    match config.delta.value_heads {
        0 => source,
        _ => source.with(&delta::constants(&config.delta), files!("delta.cu")),
    }
}
