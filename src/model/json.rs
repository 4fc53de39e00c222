//! Reading a model folder's JSON files, as users' tools leave them.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::error::ModelError;

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    let text = std::fs::read_to_string(path).map_err(|cause| ModelError::file(path, cause))?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    // Windows editors put a byte-order mark in front of JSON.
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
        let kind = if cause.is_data() { "" } else { "not valid JSON: " };
        ModelError::file(path, format!("{kind}{cause}"))
    })
}

#[cfg(feature = "text")]
pub(crate) fn read_json_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T, ModelError> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

pub(super) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<(), ModelError> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(ModelError::file(path, "this is a Git LFS pointer, not the file; run `git lfs pull`"));
    }
    Ok(())
}
