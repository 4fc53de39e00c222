//! A model's tensors by name, whatever files hold them.

use std::fmt::Debug;
use std::sync::Arc;

use super::config::Config;
use super::files::ModelError;
use super::shard::Shard;
use super::tensor::Tensor;
use super::weight_file::{FileReader, Portion, WeightFile};

pub(crate) trait Checkpoint: Debug + Send + Sync {
    fn files(&self) -> &[Arc<WeightFile>];

    fn has(&self, name: &str) -> bool;

    /// `files` are readers of its [`files`](Self::files).
    fn tensor(&self, files: &[Arc<FileReader>], name: &str, shape: &[usize]) -> Result<Tensor, ModelError>;

    /// Finds the decoder, and settles those parts of `config` that only the tensors show.
    fn locate(&mut self, config: &mut Config) -> Result<Names, ModelError>;

    /// What its weights are quantized as, in its format's own words, if any are.
    fn quantization(&self) -> Option<String>;
}

impl dyn Checkpoint + '_ {
    pub fn reader(&self) -> CheckpointReader<'_> {
        CheckpointReader { checkpoint: self, files: self.files().iter().map(FileReader::new).map(Arc::new).collect() }
    }

    /// The size of its files.
    pub fn bytes(&self) -> u64 {
        self.files().iter().map(|file| file.len()).sum()
    }
}

/// Reads one shard's weights from a checkpoint. They must not be used until they are [verified](Self::verify).
pub(crate) struct CheckpointReader<'a> {
    checkpoint: &'a dyn Checkpoint,
    files: Vec<Arc<FileReader>>,
}

impl CheckpointReader<'_> {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        self.checkpoint.tensor(&self.files, name, shape)
    }

    pub(super) fn verify(self, portion: Portion, shard: &Shard) -> Result<(), ModelError> {
        self.files.iter().try_for_each(|file| file.verify(portion, shard))
    }
}

/// Weights that are made up.
#[derive(Debug)]
pub(super) struct RandomWeights {
    /// It gives a tensor's standard deviation from its name and shape. The default is that of an untrained model.
    pub weight_std: Option<fn(&str, &[usize]) -> f32>,
}

impl Checkpoint for RandomWeights {
    fn files(&self) -> &[Arc<WeightFile>] {
        &[]
    }

    fn has(&self, _: &str) -> bool {
        false
    }

    fn tensor(&self, _: &[Arc<FileReader>], name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        Ok(Tensor::random(name, shape, self.weight_std.map(|of| of(name, shape))))
    }

    fn locate(&mut self, _: &mut Config) -> Result<Names, ModelError> {
        Ok(Names::default())
    }

    fn quantization(&self) -> Option<String> {
        None
    }
}

const EMBEDDING: &str = "embed_tokens";
const HEAD: &str = "lm_head";

/// Where in a checkpoint the decoder is. Each wrapper that a model was saved through adds a prefix to its tensors' names.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// What the decoder's tensor names start with.
    pub prefix: String,
    pub embedding: String,
    pub head: String,
    /// What the draft head's tensor names start with.
    pub draft_head: String,
}

impl Default for Names {
    fn default() -> Self {
        Self::of([])
    }
}

impl Names {
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a str>) -> Self {
        // Qwen3.5's draft head has tensors named like the decoder's own.
        let is_draft = |name: &str| name.split('.').any(|part| part == "mtp");
        let (of_drafts, tensors): (Vec<&str>, Vec<&str>) = tensors.into_iter().partition(|name| is_draft(name));
        let draft_head =
            of_drafts.iter().filter_map(|name| name.strip_suffix("mtp.fc.weight")).min().unwrap_or_default();
        let prefix_of = |module: &str| {
            let tail = format!("{module}.weight");
            let prefixes = tensors.iter().filter_map(|name| name.strip_suffix(&tail));
            let whole = prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.'));
            whole.min_by_key(|prefix| (prefix.len(), *prefix))
        };
        let prefix = prefix_of(EMBEDDING).or_else(|| prefix_of("layers.0.input_layernorm")).unwrap_or("model.");
        Self {
            prefix: prefix.to_owned(),
            embedding: format!("{prefix}{EMBEDDING}"),
            head: format!("{}{HEAD}", prefix_of(HEAD).unwrap_or_default()),
            draft_head: format!("{draft_head}mtp."),
        }
    }
}
