//! What the configuration and the backend allow a scheduler.

use crate::backend::Memory;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_batch: usize,
    /// At least `max_batch`, so that every running stream decodes in every step.
    pub step_tokens: usize,
    pub vocab_size: usize,
    pub memory: Memory,
    pub prefix_cache: bool,
}
