//! A model as the user names it: a folder.

use std::path::Path;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Names};
use super::config::Config;
use super::files::ModelError;
use super::parse::read_config;

/// A model folder whose config and tensor headers have been checked. Ranks read the weights later,
/// each its own slice, and again when they restart. If a weight file has been rewritten in place
/// by then, that is an error.
#[derive(Clone, Debug)]
pub struct Model {
    config: Arc<Config>,
    pub(super) checkpoint: Arc<Checkpoint>,
    pub(super) names: Names,
}

impl Model {
    /// Opens a folder with `config.json` and safetensors files.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, ModelError> {
        let config = read_config(folder.as_ref())?;
        Self::new(config, Checkpoint::open(folder.as_ref())?)
    }

    /// Takes the shape from the folder's `config.json` and makes the weights up, for benchmarks.
    pub fn random(folder: impl AsRef<Path>) -> Result<Self, ModelError> {
        Self::new(read_config(folder.as_ref())?, Checkpoint::Random { weight_std: None })
    }

    /// Random weights, with the standard deviation that `weight_std` gives for each tensor's name and shape.
    pub(crate) fn synthetic(config: Config, weight_std: fn(&str, &[usize]) -> f32) -> Self {
        Self::new(config, Checkpoint::Random { weight_std: Some(weight_std) }).expect("nothing is read")
    }

    fn new(mut config: Config, checkpoint: Checkpoint) -> Result<Self, ModelError> {
        let names = checkpoint.locate(&mut config)?;
        Ok(Self { config: Arc::new(config), checkpoint: Arc::new(checkpoint), names })
    }

    /// Checks the folder's `config.json` alone, which saves downloading weights that cannot run.
    #[doc(hidden)]
    pub fn check_config(folder: impl AsRef<Path>, ranks: usize) -> Result<(), ModelError> {
        read_config(folder.as_ref())?.check_ranks(ranks)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }
}
