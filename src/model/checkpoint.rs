//! Finding tensors in a folder's safetensors files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::error::ModelError;
use super::json::read_json;
use super::shard::Shard;
use super::tensor::Tensor;
use super::weight_file::{FileReader, WeightFile};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

#[derive(Debug)]
pub(super) enum Checkpoint {
    /// `listing` is the file that should have named a tensor that turns out to be missing.
    Stored {
        listing: PathBuf,
        files: Vec<Arc<WeightFile>>,
        /// Each with the index of its file.
        tensors: HashMap<String, (usize, TensorInfo)>,
    },
    /// Without `spread`, every tensor has that of a model before training.
    Random { spread: Option<fn(&str, &[usize]) -> f32> },
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let listing = [INDEX, SINGLE_FILE].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
        let listing = listing.ok_or_else(|| {
            let cause = format!("not found, nor is {INDEX}; weights must be safetensors, not GGUF or PyTorch files, and quantize can round them");
            ModelError::file(&folder.join(SINGLE_FILE), cause)
        })?;
        let mut files = Vec::new();
        let mut tensors = HashMap::new();
        for name in weight_files(folder)? {
            let (file, header) = WeightFile::open(&folder.join(name))?;
            tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (files.len(), info.clone()))));
            files.push(Arc::new(file));
        }
        Ok(Self::Stored { listing, files, tensors })
    }

    /// What the decoder's tensor names start with. Qwen3.5 wraps it beside a vision tower.
    pub fn prefix(&self) -> &'static str {
        const WRAPPED: &str = "model.language_model.";
        match self {
            Self::Stored { tensors, .. } if tensors.keys().any(|name| name.starts_with(WRAPPED)) => WRAPPED,
            _ => "model.",
        }
    }

    pub fn reader(&self) -> CheckpointReader<'_> {
        let files = match self {
            Self::Stored { files, .. } => files.iter().map(FileReader::new).map(Arc::new).collect(),
            Self::Random { .. } => Vec::new(),
        };
        CheckpointReader { checkpoint: self, files }
    }
}

/// One shard's pass over a checkpoint. What it reads counts only once it is [verified](Self::verify).
pub(super) struct CheckpointReader<'a> {
    checkpoint: &'a Checkpoint,
    files: Vec<Arc<FileReader>>,
}

impl CheckpointReader<'_> {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let (listing, tensors) = match self.checkpoint {
            Checkpoint::Stored { listing, tensors, .. } => (listing, tensors),
            Checkpoint::Random { spread } => return Ok(Tensor::random(name, shape, spread.map(|of| of(name, shape)))),
        };
        let (file, info) =
            tensors.get(name).ok_or_else(|| ModelError::file(listing, format!("tensor {name} is missing")))?;
        Tensor::stored(Arc::clone(&self.files[*file]), name, shape, info)
    }

    pub fn verify(self, shard: &Shard) -> Result<(), ModelError> {
        self.files.iter().try_for_each(|file| file.verify(shard))
    }
}

pub(super) fn weight_files(folder: &Path) -> Result<Vec<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = folder.join(INDEX);
    if !path.exists() {
        return Ok(vec![SINGLE_FILE.to_owned()]);
    }
    let names: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    // Judged by name: the Hub's cache makes every file a link to a place outside the folder.
    let is_inside = |name: &&String| {
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(ModelError::file(&path, format!("{name:?} points outside the model's folder"))),
        None => Ok(names.into_iter().collect()),
    }
}
