//! Attention over the paged cache.

use std::sync::Arc;

use half::bf16;

use super::splits::{Splitter, TILE, head_tile};
use super::weights::DeviceStore;
use super::workspace::{Shape, Workspace};
use crate::backend::cuda::driver::{Argument, BLOCK, Buffer, FREE_THE_CARD, Kernel, Module, Ptr, Result, WARP};
use crate::model::{self, AttentionShape, Config};

pub fn constants(config: &Config) -> [(&'static str, usize); 5] {
    let shape = &config.attention;
    [
        ("HEAD_DIM", shape.head_dim),
        ("HEAD_TILE", head_tile(shape)),
        ("GATED", shape.gated.into()),
        ("ROPE_PAIRS", config.rope_frequencies.len()),
        ("PARTIAL_FLOATS", partial_floats(shape)),
    ]
}

fn partial_floats(shape: &AttentionShape) -> usize {
    shape.head_dim + 4
}

/// The layout is that of `Attention` in `kernels/attention.cu`.
#[repr(C)]
struct Layer {
    batch: Ptr<u32>,
    projected: Ptr<f32>,
    query_norm: Ptr<f32>,
    key_norm: Ptr<f32>,
    frequencies: Ptr<f32>,
    cache: Ptr<bf16>,
    query_heads: u32,
    kv_heads: u32,
}

impl Argument for Layer {}

pub struct Attention {
    cache_tokens: Kernel,
    attend: Kernel,
    frequencies: Buffer<f32>,
    partials: Buffer<f32>,
    arrivals: Buffer<u32>,
    heads: AttentionShape,
    head_groups: usize,
}

impl Attention {
    pub fn new(module: &Arc<Module>, config: &Config, splitter: &Splitter) -> Result<Self> {
        let gpu = &module.gpu;
        let blocks = splitter.max_partials() * splitter.head_groups;
        Ok(Self {
            cache_tokens: module.kernel("cache_tokens", WARP)?,
            attend: module.kernel("attend", BLOCK)?,
            frequencies: Buffer::holding(gpu, &config.rope_frequencies, FREE_THE_CARD)?,
            partials: Buffer::new(gpu, blocks * TILE * partial_floats(&config.attention), FREE_THE_CARD)?,
            arrivals: Buffer::zeroed(gpu, blocks, FREE_THE_CARD)?,
            heads: config.attention,
            head_groups: splitter.head_groups,
        })
    }

    /// Attends with the queries, keys and values in `projected`, and writes the result to `mixed`.
    pub fn enqueue(
        &self,
        work: &Workspace,
        shape: Shape,
        weights: &model::Attention<DeviceStore>,
        cache: Ptr<bf16>,
    ) -> Result {
        let layer = Layer {
            batch: work.batch.ptr(),
            projected: work.projected.ptr(),
            query_norm: weights.query_norm.as_ref().map_or(Ptr::NULL, Buffer::ptr),
            key_norm: weights.key_norm.as_ref().map_or(Ptr::NULL, Buffer::ptr),
            frequencies: self.frequencies.ptr(),
            cache,
            query_heads: self.heads.query_heads as u32,
            kv_heads: self.heads.kv_heads as u32,
        };
        let is_decode = u32::from(shape.is_decode);
        let arguments: [&dyn Argument; _] =
            [&layer, &is_decode, &self.partials.ptr(), &self.arrivals.ptr(), &work.mixed.ptr()];
        // SAFETY: the kernels access only what the batch names, and `BatchPacker` has checked the batch's bounds.
        unsafe {
            if !shape.is_decode {
                self.cache_tokens.launch([shape.tokens, self.heads.kv_heads, 1], &[&layer])?;
            }
            self.attend.launch([shape.splits, self.head_groups, 1], &arguments)
        }
    }
}
