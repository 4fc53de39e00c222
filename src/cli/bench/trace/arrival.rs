//! One request of a trace.

use std::hash::{DefaultHasher, Hash, Hasher};

use stepwatch::monitor::Tier;

/// Mooncake names each block of this many prompt tokens.
const BLOCK_TOKENS: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub seconds: f64,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub tier: Tier,
    /// Prompts that start with the same blocks start with the same tokens.
    pub blocks: Vec<u64>,
    block_tokens: usize,
    number: u64,
}

impl Arrival {
    pub fn new(seconds: f64, prompt_tokens: usize, output_tokens: usize) -> Self {
        let tier = Tier::default();
        Self { seconds, prompt_tokens, output_tokens, tier, blocks: Vec::new(), block_tokens: BLOCK_TOKENS, number: 0 }
    }

    /// Makes it request `number` of its trace, with lengths that are divided by `shrink` but at least 1.
    pub(super) fn prepare(&mut self, number: u64, shrink: usize) {
        self.number = number;
        for tokens in [&mut self.prompt_tokens, &mut self.output_tokens, &mut self.block_tokens] {
            *tokens = (*tokens / shrink).max(1);
        }
    }

    /// Made-up tokens, which differ with the `seed`.
    pub fn prompt(&self, seed: u64, vocab_size: usize) -> Vec<u32> {
        let token = |position: usize| {
            let mut hasher = DefaultHasher::new();
            (seed, position, self.blocks.get(position / self.block_tokens).ok_or(self.number)).hash(&mut hasher);
            (hasher.finish() % vocab_size as u64) as u32
        };
        (0..self.prompt_tokens).map(token).collect()
    }
}
