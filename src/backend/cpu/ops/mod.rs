//! The operations between and after the matrix products.

mod attention;
mod delta;
mod kv;
mod routing;
mod sampler;

pub(super) use attention::{AttentionPass, AttentionPlan};
pub(super) use delta::{DeltaPass, DeltaState};
pub(super) use kv::{KvCache, with_pool};
pub(super) use routing::Routing;
pub use sampler::Sampler;
