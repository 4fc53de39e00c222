//! A model as the user names it: a folder, or a GGUF file.

use std::path::Path;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Names, RandomWeights};
use super::config::Config;
use super::files::ModelError;
use super::folder::Folder;
use super::gguf::{Gguf, only_model_in};
use super::parse::read_config;
use super::source::Source;

/// A model whose config and tensor headers have been checked. Ranks read the weights later,
/// each its own slice, and again when they restart. If a weight file has been rewritten in place
/// by then, that is an error.
#[derive(Clone, Debug)]
pub struct Model {
    config: Arc<Config>,
    pub(super) checkpoint: Arc<dyn Checkpoint>,
    pub(super) names: Names,
}

pub(crate) fn open_source(path: &Path) -> Result<Box<dyn Source>, ModelError> {
    let is_gguf = path.is_file() || (!path.exists() && path.extension().is_some_and(|extension| extension == "gguf"));
    let file = match is_gguf {
        true => Some(path.to_owned()),
        false if path.join("config.json").exists() => None,
        false => only_model_in(path)?,
    };
    Ok(if let Some(file) = file { Box::new(Gguf::open(&file)?) } else { Box::new(Folder(path.to_owned())) })
}

impl Model {
    /// Opens a folder with `config.json` and safetensors files, or a GGUF file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ModelError> {
        let source = open_source(path.as_ref())?;
        let config = read_config(&*source)?;
        Self::new(config, source.checkpoint()?)
    }

    /// Takes the shape from a folder's `config.json` or a GGUF file and makes the weights up, for benchmarks.
    pub fn random(path: impl AsRef<Path>) -> Result<Self, ModelError> {
        Self::new(read_config(&*open_source(path.as_ref())?)?, Box::new(RandomWeights { weight_std: None }))
    }

    /// Random weights, with the standard deviation that `weight_std` gives for each tensor's name and shape.
    pub(crate) fn synthetic(config: Config, weight_std: fn(&str, &[usize]) -> f32) -> Self {
        Self::new(config, Box::new(RandomWeights { weight_std: Some(weight_std) })).expect("nothing is read")
    }

    fn new(mut config: Config, mut checkpoint: Box<dyn Checkpoint>) -> Result<Self, ModelError> {
        let names = checkpoint.locate(&mut config)?;
        Ok(Self { config: Arc::new(config), checkpoint: checkpoint.into(), names })
    }

    /// Checks the config alone, which saves downloading weights that cannot run.
    #[doc(hidden)]
    pub fn check_config(path: impl AsRef<Path>, ranks: usize) -> Result<(), ModelError> {
        read_config(&*open_source(path.as_ref())?)?.check_ranks(ranks)
    }

    /// What its files' weights are quantized as, such as `fp8` or `Q4_K+Q6_K`, if any are.
    pub fn quantization(&self) -> Option<String> {
        self.checkpoint.quantization()
    }

    /// The size of its files, if its weights are quantized and so take about as much memory.
    pub(crate) fn quantized_bytes(&self) -> Option<usize> {
        self.quantization().map(|_| self.checkpoint.bytes() as usize)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }
}
