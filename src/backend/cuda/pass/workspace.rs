//! A step's padded sizes, and the activation buffers that are sized for them. The buffers never move, so CUDA graphs
//! can hold their addresses.

use half::bf16;

use crate::backend::cuda::clock;
use crate::backend::cuda::driver::{Buffer, Gpu, Result};
use crate::config_error::Advice;
use crate::model::Shard;

/// The size of a step's grids and matrix products, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub rows: usize,
    pub splits: usize,
    pub samples: usize,
    /// Whether every row has one token.
    pub is_decode: bool,
}

/// What a rank's buffers have room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tokens: usize,
    pub rows: usize,
    pub context: usize,
    pub vocab: usize,
}

/// Pads a batch size to one of a few sizes, so that each can be warmed up and have a CUDA graph. From 64 up, padding
/// adds at most an eighth.
pub fn padded(size: usize) -> usize {
    match size {
        0 => 0,
        1..=8 => size.next_power_of_two(),
        _ => size.next_multiple_of((size.next_power_of_two() / 16).max(8)),
    }
}

/// Every size that 1 to `max` are padded to.
pub fn padded_sizes(max: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(1), move |&size| (size < max).then(|| padded(size + 1)))
}

/// The length of a row of `len` entries, padded so that rows of bf16 start on 16 bytes.
pub fn stride(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// The length of any rank's row of logits, padded.
pub fn part_stride(shard: &Shard) -> usize {
    stride(shard.total_vocab.div_ceil(shard.ranks))
}

/// The advice in an out-of-memory error, by the setting that the buffer's size depends on.
pub const LOWER_STEP_TOKENS: Advice = Advice::new("lower step_tokens", &["step_tokens"]);
pub const LOWER_MAX_BATCH: Advice = Advice::new("lower max_batch", &["max_batch"]);

/// Each buffer has a row for each token or sample, as wide as its current use needs. [`Device`](crate::model::Device)
/// describes the first four.
pub struct Workspace {
    /// Each norm reads one and writes the other.
    pub streams: [Buffer<f32>; 2],
    pub branch: Buffer<f32>,
    pub projected: Buffer<f32>,
    pub mixed: Buffer<bf16>,
    pub normed: Buffer<bf16>,
    /// The tokens' ids, carried ones filled in.
    pub inputs: Buffer<u32>,
    /// Every rank's logits, one rank after another.
    pub parts: Buffer<f32>,
    pub batch: Buffer<u32>,
    pub times: Buffer<u64>,
}

impl Workspace {
    pub fn new(gpu: &Gpu, shard: &Shard, limits: &Limits, batch_words: usize) -> Result<Self> {
        let config = &shard.config;
        let tokens = padded(limits.tokens);
        let projected =
            config.attention.projected_width().max(config.delta.projected_width()).max(2 * config.intermediate);
        let mixed = config.attention.mixed_width().max(config.delta.mixed_width()).max(stride(config.intermediate));
        let stream = || Buffer::new(gpu, tokens * config.hidden, LOWER_STEP_TOKENS);
        Ok(Self {
            streams: [stream()?, stream()?],
            projected: Buffer::new(gpu, tokens * projected, LOWER_STEP_TOKENS)?,
            inputs: Buffer::new(gpu, tokens, LOWER_STEP_TOKENS)?,
            // The warm-up reads the rest before any step has written them. A batch of zeros is empty.
            branch: Buffer::zeroed(gpu, tokens * config.hidden, LOWER_STEP_TOKENS)?,
            mixed: Buffer::zeroed(gpu, tokens * mixed, LOWER_STEP_TOKENS)?,
            normed: Buffer::zeroed(gpu, tokens * config.hidden, LOWER_STEP_TOKENS)?,
            parts: Buffer::zeroed(gpu, shard.ranks * padded(limits.rows) * part_stride(shard), LOWER_MAX_BATCH)?,
            batch: Buffer::zeroed(gpu, batch_words, LOWER_MAX_BATCH)?,
            times: Buffer::zeroed(gpu, clock::max_readings(config), LOWER_MAX_BATCH)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_is_padded_to_one_that_was_tried_at_start_up() {
        for max in [1, 3, 8, 9, 100, 512, 5000] {
            let mut used: Vec<usize> = (1..=max).map(padded).collect();
            used.dedup();
            assert_eq!(padded_sizes(max).collect::<Vec<_>>(), used);
        }
        assert!((64..5000).all(|size| (size..=size + size / 8).contains(&padded(size))));
    }
}
