//! Reading a model folder's JSON files, and the errors that name a file.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::backend::BackendError;

/// Why a model cannot be used, in one line.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// A file is missing, damaged, or describes something unsupported.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The model does not split evenly over this many ranks.
    #[error("this model cannot be split over {ranks} ranks: {cause}; rank counts that work: {allowed:?}")]
    Ranks {
        /// The count asked for.
        ranks: usize,
        /// The size that it does not divide.
        cause: String,
        /// The counts that would work.
        allowed: Vec<usize>,
    },
}

impl ModelError {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

impl From<ModelError> for BackendError {
    fn from(error: ModelError) -> Self {
        Self::Fatal(error.to_string())
    }
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    parse_json(path, &std::fs::read_to_string(path).map_err(|cause| ModelError::file(path, cause))?)
}

pub(super) fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, ModelError> {
    refuse_lfs_pointer(path, text.as_bytes())?;
    // Windows editors put a byte-order mark in front of JSON.
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
        let kind = if cause.is_data() { "" } else { "not valid JSON: " };
        ModelError::file(path, format!("{kind}{cause}"))
    })
}

pub(super) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<(), ModelError> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(ModelError::file(path, "this is a Git LFS pointer, not the file; run `git lfs pull`"));
    }
    Ok(())
}
