//! Finding tensors in a folder's safetensors files.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::error::ModelError;
use super::json::{read_json, refuse_lfs_pointer};
use super::tensor::Tensor;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

#[derive(Debug)]
pub(super) enum Checkpoint {
    /// `listing` is the file that should have named a tensor that turns out to be missing.
    Stored {
        listing: PathBuf,
        tensors: HashMap<String, (Arc<WeightFile>, TensorInfo)>,
    },
    Random,
}

/// Held open, so that ranks rebuilt later read the same weights even if the folder has changed.
#[derive(Debug)]
pub(super) struct WeightFile {
    path: PathBuf,
    file: File,
    data_start: usize,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let listing = [INDEX, SINGLE_FILE].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
        let listing = listing.ok_or_else(|| {
            let cause = format!("not found, nor is {INDEX}; weights must be safetensors, not GGUF or PyTorch files");
            ModelError::file(&folder.join(SINGLE_FILE), cause)
        })?;
        let mut tensors = HashMap::new();
        for name in weight_files(folder)? {
            let path = folder.join(name);
            let file = File::open(&path).map_err(|cause| ModelError::file(&path, cause))?;
            let bytes = map(&path, &file, &MmapOptions::new())?;
            refuse_lfs_pointer(&path, &bytes)?;
            let (header_len, header) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged(&path, &cause))?;
            let file = Arc::new(WeightFile { path, file, data_start: size_of::<u64>() + header_len });
            tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (Arc::clone(&file), info.clone()))));
        }
        Ok(Self::Stored { listing, tensors })
    }

    /// What the decoder's tensor names start with. Qwen3.5 wraps it beside a vision tower.
    pub fn prefix(&self) -> &'static str {
        const WRAPPED: &str = "model.language_model.";
        match self {
            Self::Stored { tensors, .. } if tensors.keys().any(|name| name.starts_with(WRAPPED)) => WRAPPED,
            _ => "model.",
        }
    }

    /// Maps one tensor by itself, so that its pages leave memory as soon as it has been copied.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let Self::Stored { listing, tensors } = self else { return Ok(Tensor::random(name, shape)) };
        let (source, info) =
            tensors.get(name).ok_or_else(|| ModelError::file(listing, format!("tensor {name} is missing")))?;
        let (start, end) = info.data_offsets;
        let bytes = map(
            &source.path,
            &source.file,
            MmapOptions::new().offset((source.data_start + start) as u64).len(end - start),
        )?;
        let tensor = Tensor::stored(&source.path, name, shape, info.dtype, bytes)?;
        if info.shape != shape {
            let cause = format!("tensor {name} has shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(ModelError::file(&source.path, cause));
        }
        Ok(tensor)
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

fn damaged(path: &Path, error: &SafeTensorError) -> ModelError {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            ModelError::file(path, "the file is truncated or its length is not what its header says; download it again")
        }
        other => ModelError::file(path, format!("not a valid safetensors file: {other}")),
    }
}

fn map(path: &Path, file: &File, options: &MmapOptions) -> Result<Mmap, ModelError> {
    // SAFETY: the mapping is read-only, is read only as plain bytes, and lives just while a tensor
    // is copied. As for any mapped file, the user must not rewrite it in place during that time.
    unsafe { options.map(file) }.map_err(|cause| ModelError::file(path, cause))
}
