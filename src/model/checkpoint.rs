//! Finding tensors in a folder's safetensors files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::config::Config;
use super::files::{ModelError, read_json};
use super::shard::Shard;
use super::tensor::Tensor;
use super::weight_file::{FileReader, Portion, WeightFile};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";

#[derive(Debug)]
pub(super) enum Checkpoint {
    /// `listing` is the file that should have named a tensor that turns out to be missing.
    Stored {
        listing: PathBuf,
        files: Vec<Arc<WeightFile>>,
        /// Each tensor by name, with the index of its file.
        tensors: HashMap<String, (usize, TensorInfo)>,
    },
    /// `weight_std` gives a tensor's standard deviation from its name and shape. The default is that of an untrained
    /// model.
    Random { weight_std: Option<fn(&str, &[usize]) -> f32> },
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let listing = listing(folder)?;
        if listing.ends_with(SINGLE_FILE) && !listing.exists() {
            let cause = format!(
                "not found, nor is {INDEX}; weights must be safetensors, not GGUF or PyTorch files, and --quantize can round them"
            );
            return Err(ModelError::file(&listing, cause));
        }
        let mut files = Vec::new();
        let mut tensors = HashMap::new();
        for name in weight_files(folder)? {
            let (file, header) = WeightFile::open(&folder.join(name))?;
            tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (files.len(), info.clone()))));
            files.push(Arc::new(file));
        }
        Ok(Self::Stored { listing, files, tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        matches!(self, Self::Stored { tensors, .. } if tensors.contains_key(name))
    }

    /// Finds the decoder, and settles whether `config` is tied. As in transformers, a tied pair may be
    /// stored under either name, and two that differ are not tied whatever the config says.
    pub fn locate(&self, config: &mut Config) -> Result<Names, ModelError> {
        let Self::Stored { tensors, listing, .. } = self else { return Ok(Names::default()) };
        let mut names = Names::of(tensors.keys().map(String::as_str));
        let [embedding, head] = [&names.embedding, &names.head].map(|name| format!("{name}.weight"));
        if !config.tied || !self.has(&head) {
            return Ok(names);
        }
        if !self.has(&embedding) {
            names.embedding = names.head.clone();
            return Ok(names);
        }
        let reader = self.reader();
        let shape = [config.vocab, config.hidden];
        config.tied = reader.tensor(&embedding, &shape)?.equals(&reader.tensor(&head, &shape)?)?;
        if !config.tied {
            let file = listing.display();
            tracing::warn!(%file, "config.json ties the head to the embedding, but the stored head differs, and is used");
        }
        Ok(names)
    }

    pub fn reader(&self) -> CheckpointReader<'_> {
        let files = match self {
            Self::Stored { files, .. } => files.iter().map(FileReader::new).map(Arc::new).collect(),
            Self::Random { .. } => Vec::new(),
        };
        CheckpointReader { checkpoint: self, files }
    }
}

/// Reads one shard's weights from a checkpoint. They must not be used until they are [verified](Self::verify).
pub(super) struct CheckpointReader<'a> {
    checkpoint: &'a Checkpoint,
    files: Vec<Arc<FileReader>>,
}

impl CheckpointReader<'_> {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let (listing, tensors) = match self.checkpoint {
            Checkpoint::Stored { listing, tensors, .. } => (listing, tensors),
            Checkpoint::Random { weight_std } => {
                return Ok(Tensor::random(name, shape, weight_std.map(|of| of(name, shape))));
            }
        };
        let (file, info) = tensors.get(name).ok_or_else(|| {
            let nearest = wrapped_name(name, tensors.keys().map(String::as_str));
            let hint =
                nearest.map(|stored| format!("; the nearest is {stored}, so unwrap the model or merge its adapter"));
            ModelError::file(listing, format!("tensor {name} is missing{}", hint.unwrap_or_default()))
        })?;
        Tensor::stored(Arc::clone(&self.files[*file]), name, shape, info)
    }

    pub fn verify(self, portion: Portion, shard: &Shard) -> Result<(), ModelError> {
        self.files.iter().try_for_each(|file| file.verify(portion, shard))
    }
}

/// The file that is the weights, or lists them. As in transformers, `config.json` may name it, and
/// otherwise one file wins over an index, which may be left from an earlier save.
fn listing(folder: &Path) -> Result<PathBuf, ModelError> {
    let config = folder.join("config.json");
    if config.exists()
        && let Some(name) = read_json::<serde_json::Value>(&config)?["transformers_weights"].as_str()
    {
        refuse_outside(&config, name)?;
        return Ok(folder.join(name));
    }
    let is_sharded = !folder.join(SINGLE_FILE).exists() && folder.join(INDEX).exists();
    Ok(folder.join(if is_sharded { INDEX } else { SINGLE_FILE }))
}

/// The names of the folder's weight files, which need not be there yet.
pub(crate) fn weight_files(folder: &Path) -> Result<Vec<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = listing(folder)?;
    if path.extension().is_none_or(|extension| extension != "json") {
        let name = path.strip_prefix(folder).expect("it was joined to the folder");
        return Ok(vec![name.to_string_lossy().into_owned()]);
    }
    let names: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    names.iter().try_for_each(|name| refuse_outside(&path, name))?;
    Ok(names.into_iter().collect())
}

/// Checks the name and does not follow links, because the Hub's cache links every file to a place outside the folder.
fn refuse_outside(named_in: &Path, name: &str) -> Result<(), ModelError> {
    if Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(());
    }
    Err(ModelError::file(named_in, format!("{name:?} points outside the model's folder")))
}

const EMBEDDING: &str = "embed_tokens";
const HEAD: &str = "lm_head";

/// Where in a checkpoint the decoder is. Each wrapper that a model was saved through adds a prefix to its tensors' names.
#[derive(Clone, Debug)]
pub(super) struct Names {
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

/// Finds a stored name that contains all the parts of `wanted` in order, as the names of an unmerged adapter do.
fn wrapped_name<'a>(wanted: &str, stored: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wraps = |name: &&str| {
        let mut parts = name.split('.');
        wanted.split('.').all(|wanted| parts.any(|part| part == wanted))
    };
    stored.filter(wraps).min_by_key(|name| (name.len(), *name))
}
