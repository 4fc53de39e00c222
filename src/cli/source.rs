//! Where the model comes from.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use stepwatch::hub::{DEFAULT_REVISION, Repo};
use stepwatch::text::Tokenizer;
use stepwatch::{Model, ModelError};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A folder with config.json and safetensors files, or a Hugging Face id such as Qwen/Qwen3.5-0.8B
    #[arg(long, env = "STEPWATCH_MODEL", value_name = "ID|DIR", value_parser = NonEmptyStringValueParser::new())]
    pub model: String,

    /// The branch, tag or commit of a Hugging Face id [default: main]
    #[arg(long, env = "STEPWATCH_REVISION", value_name = "REV", value_parser = NonEmptyStringValueParser::new())]
    revision: Option<String>,

    /// A Jinja file to use in place of the model's chat template
    #[arg(long, env = "STEPWATCH_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Make the weights up, to measure a shape; only config.json is needed
    #[arg(long, env = "STEPWATCH_RANDOM_WEIGHTS", value_parser = BoolishValueParser::new())]
    random_weights: bool,
}

impl ModelFlags {
    /// The flags of a draft model called `name`.
    pub fn of_draft(&self, name: &str) -> Self {
        Self { model: name.to_owned(), revision: None, chat_template: None, random_weights: self.random_weights }
    }

    /// The model's folder, downloaded if need be.
    pub fn path(&self, ranks: usize) -> Result<PathBuf> {
        let path = Path::new(&self.model);
        if path.is_dir() {
            if self.revision.is_some() {
                bail!("{}: this is a folder, and --revision is for a Hugging Face id", self.model);
            }
            Model::check_config(path, ranks)?;
            return Ok(path.to_owned());
        }
        if self.model.to_ascii_lowercase().trim_end_matches('/').ends_with("gguf") {
            bail!(
                "{}: GGUF is not read; give the model's safetensors release, with --quantize int8 or int4",
                self.model
            );
        }
        if path.exists() {
            bail!("{}: this is a file; give the folder that holds config.json and the safetensors files", self.model);
        }
        let id = self.model.trim().trim_start_matches("https://huggingface.co/").trim_end_matches('/');
        let repo = Repo::new(id, self.revision.as_deref().unwrap_or(DEFAULT_REVISION))?;
        Ok(if self.random_weights { repo.fetch_without_weights()? } else { repo.fetch(ranks)? })
    }

    pub fn model(&self, folder: &Path) -> Result<Model, ModelError> {
        if self.random_weights { Model::random(folder) } else { Model::open(folder) }
    }

    /// Its tokenizer, unless its weights are made up.
    pub fn stored_tokenizer(&self, folder: &Path) -> Result<Option<Tokenizer>, ModelError> {
        (!self.random_weights).then(|| self.tokenizer(folder)).transpose()
    }

    pub fn tokenizer(&self, folder: &Path) -> Result<Tokenizer, ModelError> {
        if self.random_weights && self.chat_template.is_none() && !folder.join("tokenizer.json").exists() {
            return Ok(Tokenizer::placeholder());
        }
        let tokenizer = match &self.chat_template {
            Some(template) => Tokenizer::open_with_template(folder, template),
            None => Tokenizer::open(folder),
        };
        // Parsing a tokenizer frees many megabytes in small pieces, which glibc would otherwise keep.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it has no preconditions.
        unsafe {
            libc::malloc_trim(0);
        }
        tokenizer
    }
}
