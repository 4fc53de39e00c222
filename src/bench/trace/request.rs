//! One request of a trace.

use std::hash::{DefaultHasher, Hash, Hasher};

use stepwatch_timing::Tier;

/// Mooncake names each block of this many prompt tokens.
pub const MOONCAKE_BLOCK_TOKENS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TraceRequest {
    pub seconds: f64,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub tier: Tier,
    /// Prompts that start with the same blocks start with the same tokens.
    pub blocks: Vec<u64>,
    pub(super) block_tokens: usize,
    number: u64,
    /// The factor that the request's lengths have been divided by.
    shrink: usize,
}

impl TraceRequest {
    pub fn new(seconds: f64, prompt_tokens: usize, output_tokens: usize) -> Self {
        let block_tokens = MOONCAKE_BLOCK_TOKENS;
        Self { seconds, prompt_tokens, output_tokens, block_tokens, shrink: 1, ..Self::default() }
    }

    /// Makes it request `number` of its trace, with lengths that are divided by `shrink` but at least 1.
    pub(super) fn prepare(&mut self, number: u64, shrink: usize) {
        self.number = number;
        self.shrink = shrink;
        for tokens in [&mut self.prompt_tokens, &mut self.output_tokens] {
            *tokens = (*tokens / shrink).max(1);
        }
    }

    /// Returns a prompt of pseudo-random tokens, which differ with the `seed`.
    pub fn prompt(&self, seed: u64, vocab_size: usize) -> Vec<u32> {
        let token = |position: usize| {
            let mut hasher = DefaultHasher::new();
            // This token stands for `shrink` of the trace's, and is shared only if the last of them is.
            let last_original = (position + 1).saturating_mul(self.shrink) - 1;
            let block = self.blocks.get(last_original / self.block_tokens);
            (seed, position, block.ok_or(self.number)).hash(&mut hasher);
            (hasher.finish() % vocab_size as u64) as u32
        };
        (0..self.prompt_tokens).map(token).collect()
    }
}
