//! The operations between and after the matrix products.

mod attention;
mod delta;
mod kv;
mod sampler;

pub(super) use attention::{AttentionPass, AttentionPlan};
pub(super) use delta::{DeltaPass, DeltaState};
pub(super) use kv::{KvCache, with_pool};
pub use sampler::Sampler;
