//! From the ranks' parts of the logits to the chosen tokens.

use std::sync::Arc;

use super::batch::SampledToken;
use super::workspace::{LOWER_MAX_BATCH, Limits, Workspace, part_stride};
use crate::backend::Sampling;
use crate::backend::cuda::clock::Stamp;
use crate::backend::cuda::driver::{Argument, Buffer, Kernel, Module, Ptr, Result, WIDE_BLOCK};
use crate::model::Shard;

/// The number of vocabulary entries that one block handles.
const PIECE: usize = 4096;
const BINS: usize = 1024;
const PIECE_SUMMARY_WORDS: usize = Sampling::MAX_LOGPROBS + 4;
const SELECTION_WORDS: usize = BINS + 6;

pub const CONSTANTS: [(&str, usize); 4] = [
    ("PIECE", PIECE),
    ("BINS", BINS),
    ("PIECE_SUMMARY_WORDS", PIECE_SUMMARY_WORDS),
    ("SELECTION_WORDS", SELECTION_WORDS),
];

/// The layout is that of `Sampler` in `kernels/sampling.cu`.
#[repr(C)]
struct Buffers {
    batch: Ptr<u32>,
    logits: Ptr<f32>,
    scores: Ptr<f32>,
    candidates: Ptr<f32>,
    summaries: Ptr<u64>,
    selections: Ptr<u64>,
    sampled_tokens: Ptr<SampledToken>,
    vocab: u32,
}

impl Argument for Buffers {}

pub struct Sampler {
    join_logits: Kernel,
    score_logits: Kernel,
    bin_scores: Kernel,
    find_cutoff: Kernel,
    draw_tokens: Kernel,
    pub logits: Buffer<f32>,
    scores: Buffer<f32>,
    candidates: Buffer<f32>,
    summaries: Buffer<u64>,
    selections: Buffer<u64>,
    pub sampled_tokens: Buffer<SampledToken>,
    vocab: usize,
}

impl Sampler {
    pub fn new(module: &Arc<Module>, &Limits { rows, vocab, .. }: &Limits) -> Result<Self> {
        let gpu = &module.gpu;
        Ok(Self {
            join_logits: module.kernel("join_logits", WIDE_BLOCK)?,
            score_logits: module.kernel("score_logits", WIDE_BLOCK)?,
            bin_scores: module.kernel("bin_scores", WIDE_BLOCK)?,
            find_cutoff: module.kernel("find_cutoff", WIDE_BLOCK)?,
            draw_tokens: module.kernel("draw_tokens", WIDE_BLOCK)?,
            logits: Buffer::new(gpu, rows * vocab, LOWER_MAX_BATCH)?,
            scores: Buffer::new(gpu, rows * vocab, LOWER_MAX_BATCH)?,
            candidates: Buffer::new(gpu, rows * vocab, LOWER_MAX_BATCH)?,
            summaries: Buffer::new(gpu, rows * vocab.div_ceil(PIECE) * PIECE_SUMMARY_WORDS, LOWER_MAX_BATCH)?,
            selections: Buffer::zeroed(gpu, rows * SELECTION_WORDS, LOWER_MAX_BATCH)?,
            sampled_tokens: Buffer::zeroed(gpu, rows, LOWER_MAX_BATCH)?,
            vocab,
        })
    }

    pub fn join_logits(&self, work: &Workspace, samples: usize, stamp: Stamp, shard: &Shard) -> Result {
        let stride = part_stride(shard);
        let parts = work.parts.span(0, shard.ranks * samples * stride);
        let grid = [samples, stride.div_ceil(PIECE), shard.ranks];
        // SAFETY: the kernel accesses only the batch's samples, whose bounds `BatchPacker` has checked.
        unsafe { self.join_logits.launch(grid, &[&stamp, &self.buffers(work), &parts, &(stride as u32)]) }
    }

    pub fn sample(&self, work: &Workspace, samples: usize, stamp: Stamp) -> Result {
        let buffers = self.buffers(work);
        let grid = [samples, self.vocab.div_ceil(PIECE), 1];
        // SAFETY: the kernels access only the batch's samples, whose bounds `BatchPacker` has checked.
        unsafe {
            self.score_logits.launch(grid, &[&stamp, &buffers, &work.inputs.ptr()])?;
            self.bin_scores.launch(grid, &[&buffers])?;
            self.find_cutoff.launch(grid, &[&buffers])?;
            self.draw_tokens.launch(grid, &[&buffers])
        }
    }

    fn buffers(&self, work: &Workspace) -> Buffers {
        Buffers {
            batch: work.batch.ptr(),
            logits: self.logits.ptr(),
            scores: self.scores.ptr(),
            candidates: self.candidates.ptr(),
            summaries: self.summaries.ptr(),
            selections: self.selections.ptr(),
            sampled_tokens: self.sampled_tokens.ptr(),
            vocab: self.vocab as u32,
        }
    }
}
