//! A model in GGUF: one file, or several that were split from one.

mod blocks;
mod config;
mod header;
mod keys;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::{BTreeSet, HashMap};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::header::Header;
use self::keys::Keys;
use self::tensors::GgufTensors;
use self::tokenizer::Tokens;
use super::checkpoint::Checkpoint;
use super::files::ModelError;
use super::source::Source;
use super::weight_file::WeightFile;

pub(super) struct Gguf {
    /// The first file, which has the keys.
    path: PathBuf,
    keys: Keys,
    tensors: GgufTensors,
}

/// The names of all the files of a model that is split, given that of any one: `NAME-00002-of-00003.gguf`.
pub(crate) fn split_names(name: &str) -> Option<Vec<String>> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let count = number(index).and(number(count))?;
    Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf")).collect())
}

/// Whether a file is a model, and not a vision tower or a draft head that is published beside one.
pub(crate) fn is_model_file(name: &str) -> bool {
    name.ends_with(".gguf") && !name.contains("mmproj") && !name.starts_with("mtp-")
}

/// The first file of the only model in `folder`, if it has any.
pub(super) fn only_model_in(folder: &Path) -> Result<Option<PathBuf>, ModelError> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_model_file(name));
    let models: BTreeSet<String> =
        names.map(|name| split_names(&name).map_or(name, |parts| parts[0].clone())).collect();
    if models.len() > 1 {
        let cause = format!("it has several GGUF files; give the path of one: {}", Vec::from_iter(models).join(", "));
        return Err(ModelError::file(folder, cause));
    }
    Ok(models.first().map(|name| folder.join(name)))
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let names = path.file_name().and_then(|name| split_names(name.to_str()?));
        let paths =
            names.map_or(vec![path.to_owned()], |names| names.iter().map(|name| path.with_file_name(name)).collect());
        let mut tensors =
            GgufTensors { files: Vec::new(), entries: HashMap::new(), interleaves_heads: false, config: None };
        let mut first_keys = None;
        for (index, path) in paths.iter().enumerate() {
            if paths.len() > 1 && !path.exists() {
                return Err(ModelError::file(path, "this part of a split model is missing"));
            }
            let file = WeightFile::open(path)?;
            let header = Header::read(BufReader::new(file.start()), file.len()).map_err(|cause| file.error(cause))?;
            let keys = Keys(header.keys);
            check_split(&keys, index, paths.len()).map_err(|cause| file.error(cause))?;
            first_keys.get_or_insert(keys);
            tensors.entries.extend(header.tensors.into_iter().map(|(name, entry)| (name, (index, entry))));
            tensors.files.push(Arc::new(file));
        }
        let keys = first_keys.expect("there is a file");
        tensors.interleaves_heads = matches!(keys.required("general.architecture"), Ok("llama" | "granitemoe"));
        Ok(Self { path: paths[0].clone(), keys, tensors })
    }

    fn make(&self, name: &str) -> Result<Option<String>, String> {
        Ok(Some(match name {
            "config.json" => config::config(&self.keys, &self.tensors.entries)?.to_string(),
            "tokenizer.json" => Tokens::new(&self.keys)?.tokenizer()?,
            "tokenizer_config.json" => Tokens::new(&self.keys)?.tokenizer_config()?.to_string(),
            "generation_config.json" => Tokens::new(&self.keys)?.generation_config()?.to_string(),
            _ => return Ok(None),
        }))
    }
}

fn check_split(keys: &Keys, index: usize, count: usize) -> Result<(), String> {
    let own_index: usize = keys.optional("split.no")?.unwrap_or(0);
    let own_count = keys.optional::<usize>("split.count")?.unwrap_or(1).max(1);
    if (own_index, own_count) == (index, count) {
        return Ok(());
    }
    let number = own_index + 1;
    Err(format!(
        "it is part {number} of {own_count}, so its name must end in -{number:05}-of-{own_count:05}.gguf, beside the others"
    ))
}

impl Source for Gguf {
    fn text(&self, name: &str) -> Result<Option<String>, ModelError> {
        self.make(name).map_err(|cause| ModelError::file(&self.path, cause))
    }

    fn path_of(&self, _: &str) -> PathBuf {
        self.path.clone()
    }

    fn checkpoint(self: Box<Self>) -> Result<Box<dyn Checkpoint>, ModelError> {
        self.tensors.refuse_unknown()?;
        Ok(Box::new(self.tensors))
    }
}
