//! The buffers that a step works in. They never move, so graphs can name them.

use half::bf16;

use super::batch::{Choice, Limits, padded};
use super::kernels::{head_tile, part_stride, partial_width, stride};
use crate::device::cuda::clock;
use crate::device::cuda::driver::{Buffer, Gpu, Result};
use crate::model::Shard;

/// Enough attention blocks to fill the card, for each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const MAX_SPLITS: usize = 64;

/// Each has a row for each token or sample, as wide as its current use. The first four are those
/// of [`Device`](crate::model::Device).
pub struct Workspace {
    pub stream: Buffer<f32>,
    pub branch: Buffer<f32>,
    pub projected: Buffer<f32>,
    pub mixed: Buffer<bf16>,
    pub normed: Buffer<bf16>,
    /// The tokens' ids, carried ones filled in.
    pub inputs: Buffer<u32>,
    pub queries: Buffer<f32>,
    pub partials: Buffer<f32>,
    pub convolved: Buffer<f32>,
    pub gates: Buffer<[f32; 2]>,
    pub delta_outputs: Buffer<f32>,
    /// Every rank's logits, one rank after another.
    pub parts: Buffer<f32>,
    pub logits: Buffer<f32>,
    pub scores: Buffer<f32>,
    pub undecided: Buffer<f32>,
    pub choices: Buffer<Choice>,
    pub batch: Buffer<u32>,
    pub times: Buffer<u64>,
    pub rope_frequencies: Buffer<f32>,
    /// How many (token, split) pairs fill the card.
    filling: usize,
}

impl Workspace {
    pub fn new(gpu: &Gpu, shard: &Shard, limits: &Limits) -> Result<Self> {
        let config = &shard.config;
        let attention = &config.attention;
        let delta = &config.delta;
        let tokens = padded(limits.tokens);
        let samples = padded(limits.rows);
        let projected = attention.projected_width().max(delta.projected_width()).max(2 * config.intermediate);
        let mixed = attention.mixed_width().max(delta.mixed_width()).max(stride(config.intermediate));
        let filling = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors()? * head_tile(attention) / attention.query_heads;
        let by_token = "lower step_tokens";
        let by_row = "lower max_batch";
        Ok(Self {
            stream: Buffer::new(gpu, tokens * config.hidden, by_token)?,
            projected: Buffer::new(gpu, tokens * projected, by_token)?,
            // The warm-up reads these three and `parts` before any step has written them.
            branch: Buffer::zeroed(gpu, tokens * config.hidden, by_token)?,
            mixed: Buffer::zeroed(gpu, tokens * mixed, by_token)?,
            normed: Buffer::zeroed(gpu, tokens * config.hidden, by_token)?,
            inputs: Buffer::new(gpu, tokens, by_token)?,
            queries: Buffer::new(gpu, tokens * attention.mixed_width(), by_token)?,
            partials: Buffer::new(
                gpu,
                tokens.max(filling) * attention.query_heads * partial_width(attention),
                by_token,
            )?,
            convolved: Buffer::new(gpu, tokens * delta.channels(), by_token)?,
            gates: Buffer::new(gpu, tokens * delta.value_heads, by_token)?,
            delta_outputs: Buffer::new(gpu, tokens * delta.mixed_width(), by_token)?,
            parts: Buffer::zeroed(gpu, shard.ranks * samples * part_stride(shard), by_row)?,
            logits: Buffer::new(gpu, limits.rows * limits.vocab, by_row)?,
            scores: Buffer::new(gpu, limits.rows * limits.vocab, by_row)?,
            undecided: Buffer::new(gpu, limits.rows * limits.vocab, by_row)?,
            choices: Buffer::zeroed(gpu, limits.rows, by_row)?,
            batch: Buffer::new(gpu, limits.words(), by_row)?,
            times: Buffer::new(gpu, clock::most_readings(config), by_row)?,
            rope_frequencies: Buffer::holding(gpu, &config.rope_frequencies, by_row)?,
            filling,
        })
    }

    /// How many ways attention splits each context in a step of `tokens`. It cannot depend on the
    /// contexts' lengths, which a graph does not know.
    pub fn splits(&self, tokens: usize) -> usize {
        (self.filling / tokens).clamp(1, MAX_SPLITS)
    }
}
