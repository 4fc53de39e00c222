//! Where a model comes from. Every source shows itself as a folder that transformers saved, so that nothing else
//! needs to know which kind it is.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::checkpoint::Checkpoint;
use super::files::{ModelError, parse_json};

pub(crate) trait Source {
    /// The text of `config.json`, `tokenizer.json` or another of the small files, if the model has it.
    fn text(&self, name: &str) -> Result<Option<String>, ModelError>;

    /// The file that an error in that text should name.
    fn path_of(&self, name: &str) -> PathBuf;

    /// Its tensors, under transformers' names and in transformers' order.
    fn checkpoint(self: Box<Self>) -> Result<Box<dyn Checkpoint>, ModelError>;
}

impl dyn Source + '_ {
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T, ModelError> {
        let missing = || self.error(name, std::io::Error::from_raw_os_error(libc::ENOENT));
        parse_json(&self.path_of(name), &self.text(name)?.ok_or_else(missing)?)
    }

    #[cfg(feature = "text")]
    pub fn json_if_present<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, ModelError> {
        self.text(name)?.map_or_else(|| Ok(T::default()), |text| parse_json(&self.path_of(name), &text))
    }

    pub fn error(&self, name: &str, cause: impl std::fmt::Display) -> ModelError {
        ModelError::file(&self.path_of(name), cause)
    }
}

/// The text of a file, or `None` if there is no such file.
pub(super) fn read_if_present(path: &Path) -> Result<Option<String>, ModelError> {
    match std::fs::read_to_string(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some).map_err(|cause| ModelError::file(path, cause)),
    }
}
