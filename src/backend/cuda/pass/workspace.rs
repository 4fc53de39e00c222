//! The buffers through which a step's operations pass their results. They never move, so graphs can name them.

use half::bf16;

use super::batch::most_words;
use super::shape::{Limits, padded, part_stride, stride};
use super::splits::Splitter;
use crate::backend::cuda::clock;
use crate::backend::cuda::driver::{Buffer, Gpu, Result};
use crate::model::Shard;

/// What to do about a buffer that does not fit, by what its size follows.
pub const BY_TOKEN: &str = "lower step_tokens";
pub const BY_ROW: &str = "lower max_batch";

/// Each has a row for each token or sample, as wide as its current use. The first four are those
/// of [`Device`](crate::model::Device).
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
    pub fn new(gpu: &Gpu, shard: &Shard, limits: &Limits, splitter: &Splitter) -> Result<Self> {
        let config = &shard.config;
        let tokens = padded(limits.tokens);
        let projected =
            config.attention.projected_width().max(config.delta.projected_width()).max(2 * config.intermediate);
        let mixed = config.attention.mixed_width().max(config.delta.mixed_width()).max(stride(config.intermediate));
        let stream = || Buffer::new(gpu, tokens * config.hidden, BY_TOKEN);
        Ok(Self {
            streams: [stream()?, stream()?],
            projected: Buffer::new(gpu, tokens * projected, BY_TOKEN)?,
            inputs: Buffer::new(gpu, tokens, BY_TOKEN)?,
            // The warm-up reads the rest before any step has written them. A batch of zeros is empty.
            branch: Buffer::zeroed(gpu, tokens * config.hidden, BY_TOKEN)?,
            mixed: Buffer::zeroed(gpu, tokens * mixed, BY_TOKEN)?,
            normed: Buffer::zeroed(gpu, tokens * config.hidden, BY_TOKEN)?,
            parts: Buffer::zeroed(gpu, shard.ranks * padded(limits.rows) * part_stride(shard), BY_ROW)?,
            batch: Buffer::zeroed(gpu, most_words(limits, splitter), BY_ROW)?,
            times: Buffer::zeroed(gpu, clock::most_readings(config), BY_ROW)?,
        })
    }
}
