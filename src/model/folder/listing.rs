//! Which of a folder's files hold its weights.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::model::files::{ModelError, read_json};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";

/// The file that is the weights, or lists them. As in transformers, `config.json` may name it, and
/// otherwise one file wins over an index, which may be left from an earlier save.
pub(super) fn listing(folder: &Path) -> Result<PathBuf, ModelError> {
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
