//! What the small files beside `tokenizer.json` say about starting and ending an answer.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::template::ChatTemplate;
use crate::backend::Sampling;
use crate::model::{ModelError, read_json};

pub(super) struct Settings {
    pub template: Option<ChatTemplate>,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
    text_config: Option<Box<ModelConfig>>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    bos_token: Option<NamedToken>,
    eos_token: Option<NamedToken>,
    chat_template: Option<Templates>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "bos_token and eos_token must be strings, or objects with a content")]
enum NamedToken {
    Plain(String),
    Described { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template must be a string, or a list of objects with a name and a template")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Settings {
    /// Published models name the end of a turn in any one of three files, so all three count.
    pub fn read(
        folder: &Path,
        template: Option<&Path>,
        token_id: impl Fn(&str) -> Option<u32>,
    ) -> Result<Self, ModelError> {
        let model: ModelConfig = read_if_present(&folder.join("config.json"))?;
        let generation: GenerationConfig = read_if_present(&folder.join("generation_config.json"))?;
        let tokenizer: TokenizerConfig = read_if_present(&folder.join("tokenizer_config.json"))?;
        let bos = tokenizer.bos_token.map(NamedToken::into_text);
        let eos = tokenizer.eos_token.map(NamedToken::into_text);

        let sampling = generation.sampling();
        let max_tokens = generation.max_new_tokens;
        let listed = [generation.eos_token_id, model.eos_token_id, model.text_config.and_then(|c| c.eos_token_id)];
        let mut stop_tokens: Vec<u32> = listed.into_iter().flatten().flat_map(Ids::into_vec).collect();
        stop_tokens.extend(eos.as_deref().and_then(token_id));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        let own_file = template.map_or_else(|| folder.join("chat_template.jinja"), Path::to_owned);
        let (path, source) = if template.is_some() || own_file.exists() {
            let source = std::fs::read_to_string(&own_file).map_err(|cause| ModelError::file(&own_file, cause))?;
            (own_file, Some(source))
        } else {
            (folder.join("tokenizer_config.json"), tokenizer.chat_template.and_then(Templates::into_default))
        };
        let template = source.map(|source| ChatTemplate::new(&source, bos, eos)).transpose();
        let template = template.map_err(|cause| ModelError::file(&path, cause))?;
        Ok(Self { template, stop_tokens, sampling, max_tokens })
    }

    /// For a model with no files: nothing ends an answer, and a chat is its messages, one a line.
    pub fn plain() -> Self {
        let source = "{% for message in messages %}{{ message.content }}\n{% endfor %}";
        let template = ChatTemplate::new(source, None, None).expect("the template is valid");
        let sampling = GenerationConfig::default().sampling();
        Self { template: Some(template), stop_tokens: Vec::new(), sampling, max_tokens: None }
    }
}

impl GenerationConfig {
    fn sampling(&self) -> Sampling {
        Sampling {
            temperature: if self.do_sample == Some(false) { 0.0 } else { self.temperature.unwrap_or(1.0) },
            top_k: self.top_k.and_then(|top_k| top_k.try_into().ok()).unwrap_or(0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            ..Sampling::default()
        }
    }
}

impl Ids {
    fn into_vec(self) -> Vec<u32> {
        match self {
            Self::One(id) => vec![id],
            Self::Many(ids) => ids,
        }
    }
}

impl NamedToken {
    fn into_text(self) -> String {
        let (Self::Plain(content) | Self::Described { content }) = self;
        content
    }
}

impl Templates {
    fn into_default(self) -> Option<String> {
        match self {
            Self::One(template) => Some(template),
            Self::Named(list) => list.into_iter().find(|entry| entry.name == "default").map(|entry| entry.template),
        }
    }
}

fn read_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T, ModelError> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
