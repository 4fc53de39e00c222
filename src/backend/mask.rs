//! The tokens that a grammar allows next.

use std::sync::Arc;

/// A set of token ids. Clones share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenMask(Arc<[u32]>);

impl TokenMask {
    /// Token `id` is allowed if bit `id % 32` of word `id / 32` is set. Those beyond the words are not.
    pub fn new(words: impl Into<Arc<[u32]>>) -> Self {
        Self(words.into())
    }

    /// It allows `id` alone.
    pub fn only(id: u32) -> Self {
        Self((0..=id / 32).map(|word| if word == id / 32 { 1 << (id % 32) } else { 0 }).collect())
    }

    /// As [`new`](Self::new) takes them.
    pub fn words(&self) -> &[u32] {
        &self.0
    }

    /// Whether `id` is in the set.
    pub fn allows(&self, id: u32) -> bool {
        self.0.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
    }

    /// Sets the logits of all other tokens to negative infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        let words = self.0.iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words).filter(|&(_, word)| word != u32::MAX) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
}
