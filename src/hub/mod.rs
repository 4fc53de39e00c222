//! Models from the Hugging Face Hub, kept in the cache that its other clients use.
//!
//! A model that is whole in the cache is used as it is, with no request made. Downloads are retried,
//! resumed and checked, and processes that share a cache fetch each file once. `HF_HOME`,
//! `HF_ENDPOINT`, `HF_TOKEN`, `HF_HUB_OFFLINE` and their kin have their usual meanings.

mod cache;
mod client;
mod error;
mod gguf;
mod lookup;
mod repo;
mod settings;
mod transfer;

use std::path::PathBuf;

pub use repo::{DEFAULT_REVISION, Repo};

use crate::ModelError;

/// Downloads the model `id`, written `owner/name`, and gives its folder. Weights are fetched only
/// if the config shows that they can run on this many ranks. It blocks, and shows progress on a terminal.
pub fn fetch(id: &str, ranks: usize) -> Result<PathBuf, ModelError> {
    Repo::new(id, DEFAULT_REVISION)?.fetch(ranks)
}
