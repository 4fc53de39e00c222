//! A folder as transformers saves it, with safetensors files.

mod listing;
mod quantized;
mod table;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::listing::listing;
pub(crate) use self::listing::{INDEX, SINGLE_FILE, weight_files};
pub(super) use self::quantized::Quantization;
use self::table::Table;
use super::checkpoint::{Checkpoint, Names};
use super::config::Config;
use super::files::ModelError;
use super::source::{Source, read_if_present};
use super::tensor::Tensor;
use super::weight_file::{FileReader, WeightFile};

const CONFIG: &str = "config.json";

pub(super) struct Folder(pub PathBuf);

impl Source for Folder {
    fn text(&self, name: &str) -> Result<Option<String>, ModelError> {
        read_if_present(&self.path_of(name))
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn checkpoint(self: Box<Self>) -> Result<Box<dyn Checkpoint>, ModelError> {
        let source: &dyn Source = &*self;
        let quantization = Quantization::of(&source.json(CONFIG)?).map_err(|cause| source.error(CONFIG, cause))?;
        Ok(Box::new(Safetensors { table: open_table(&self.0)?, quantization }))
    }
}

fn open_table(folder: &Path) -> Result<Table, ModelError> {
    let listing = listing(folder)?;
    if listing.ends_with(SINGLE_FILE) && !listing.exists() {
        let cause =
            format!("not found, nor is {INDEX}; weights must be safetensors, or give the path of a GGUF file itself");
        return Err(ModelError::file(&listing, cause));
    }
    Table::open(listing, weight_files(folder)?.iter().map(|name| folder.join(name)))
}

#[derive(Debug)]
struct Safetensors {
    table: Table,
    quantization: Option<Quantization>,
}

impl Checkpoint for Safetensors {
    fn files(&self) -> &[Arc<WeightFile>] {
        &self.table.files
    }

    fn has(&self, name: &str) -> bool {
        self.table.names().contains_key(name) || self.table.names().contains_key(&quantized::packed_name(name))
    }

    fn tensor(&self, files: &[Arc<FileReader>], name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        if let Some(quantization) = &self.quantization
            && let Some(tensor) = quantization.tensor(&|name| self.table.find(files, name), name, shape)?
        {
            return Ok(tensor);
        }
        let entry = self.table.find(files, name).ok_or_else(|| {
            let nearest = wrapped_name(name, self.table.names().keys().map(String::as_str));
            let hint =
                nearest.map(|stored| format!("; the nearest is {stored}, so unwrap the model or merge its adapter"));
            ModelError::file(&self.table.listing, format!("tensor {name} is missing{}", hint.unwrap_or_default()))
        })?;
        let kind = entry.float_kind()?;
        entry.check_shape(shape)?;
        Ok(Tensor::floats(name, shape, entry.place, kind))
    }

    /// As in transformers, a tied pair may be stored under either name, and two that differ are not tied whatever the
    /// config says.
    fn locate(&mut self, config: &mut Config) -> Result<Names, ModelError> {
        let mut names = Names::of(self.table.names().keys().map(|name| quantized::unpacked_name(name)));
        let [embedding, head] = [&names.embedding, &names.head].map(|name| format!("{name}.weight"));
        if !config.tied || !self.has(&head) {
            return Ok(names);
        }
        if !self.has(&embedding) {
            names.embedding = names.head.clone();
            return Ok(names);
        }
        let reader = (self as &dyn Checkpoint).reader();
        let shape = [config.vocab, config.hidden];
        config.tied = reader.tensor(&embedding, &shape)?.equals(&reader.tensor(&head, &shape)?)?;
        if !config.tied {
            let file = self.table.listing.display();
            tracing::warn!(%file, "config.json ties the head to the embedding, but the stored head differs, and is used");
        }
        Ok(names)
    }

    fn quantization(&self) -> Option<String> {
        self.quantization.as_ref().map(|quantization| quantization.method.clone())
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
