//! Where the model comes from.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use stepwatch::hub::{DEFAULT_REVISION, Repo};
use stepwatch::text::Tokenizer;
use stepwatch::{Model, ModelError};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A folder with config.json and safetensors files, a GGUF file, or a Hugging Face id such as Qwen/Qwen3.5-0.8B or
    /// OWNER/NAME-GGUF:Q4_K_M
    #[arg(long, env = "STEPWATCH_MODEL", value_name = "ID|DIR|FILE", value_parser = NonEmptyStringValueParser::new())]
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

    /// The model's folder or GGUF file, downloaded if need be.
    pub fn path(&self, ranks: usize) -> Result<PathBuf> {
        let path = Path::new(&self.model);
        if path.exists() {
            ensure!(
                self.revision.is_none(),
                "{}: this is on disk, and --revision is for a Hugging Face id",
                self.model
            );
            Model::check_config(path, ranks)?;
            return Ok(path.to_owned());
        }
        let name = self
            .model
            .trim()
            .trim_start_matches("https://huggingface.co/")
            .trim_start_matches("hf.co/")
            .trim_end_matches('/');
        let (id, tag) = name.split_once(':').map_or((name, None), |(id, tag)| (id, Some(tag)));
        ensure!(
            !id.ends_with(".gguf"),
            "{}: there is no such file; one on the Hub is written OWNER/NAME:Q4_K_M",
            self.model
        );
        let repo = Repo::new(id, self.revision.as_deref().unwrap_or(DEFAULT_REVISION))?;
        if let Some(tag) = tag {
            return Ok(repo.fetch_gguf(tag)?);
        }
        ensure!(!id.to_ascii_lowercase().ends_with("gguf"), "{id}: say which of its files to run, as in {id}:Q4_K_M");
        Ok(if self.random_weights { repo.fetch_without_weights()? } else { repo.fetch(ranks)? })
    }

    pub fn model(&self, path: &Path) -> Result<Model, ModelError> {
        if self.random_weights { Model::random(path) } else { Model::open(path) }
    }

    /// Its tokenizer, unless its weights are made up.
    pub fn stored_tokenizer(&self, path: &Path) -> Result<Option<Tokenizer>, ModelError> {
        (!self.random_weights).then(|| self.tokenizer(path)).transpose()
    }

    pub fn tokenizer(&self, path: &Path) -> Result<Tokenizer, ModelError> {
        if self.random_weights && self.chat_template.is_none() && path.is_dir() && !path.join("tokenizer.json").exists()
        {
            return Ok(Tokenizer::placeholder());
        }
        let tokenizer = match &self.chat_template {
            Some(template) => Tokenizer::open_with_template(path, template),
            None => Tokenizer::open(path),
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
