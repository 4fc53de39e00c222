//! Finding a model's chat templates.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::template::ChatTemplate;
use crate::model::{ModelError, Source};

#[derive(Default)]
pub(super) struct Templates {
    default: Option<ChatTemplate>,
    /// Some models have another for chats with tools.
    tool_use: Option<ChatTemplate>,
}

#[derive(Default, Deserialize)]
struct TemplateConfig {
    chat_template: Option<Sources>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template must be a string, or a list of objects with a name and a template")]
enum Sources {
    One(String),
    Named(Vec<NamedSource>),
}

#[derive(Deserialize)]
struct NamedSource {
    name: String,
    template: String,
}

type Tokens = BTreeMap<String, String>;

impl Templates {
    /// As in transformers, `.jinja` files come first, then the tokenizer's config, and then the processor's file.
    pub fn read(source: &dyn Source, tokens: &Tokens) -> Result<Self, ModelError> {
        let [default, tool_use] = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
            .map(|name| source.text(name)?.map(|text| compile(&source.path_of(name), &text, tokens)).transpose());
        let mut templates = Self { default: default?, tool_use: tool_use? };
        for name in ["tokenizer_config.json", "chat_template.json"] {
            if templates.choose(true).is_none() {
                templates = Self::from_config(source, name, tokens)?;
            }
        }
        Ok(templates)
    }

    pub fn only(path: &Path, tokens: &Tokens) -> Result<Self, ModelError> {
        let text = std::fs::read_to_string(path).map_err(|cause| ModelError::file(path, cause))?;
        Ok(Self { default: Some(compile(path, &text, tokens)?), tool_use: None })
    }

    /// A template that writes each message on a line, for a model with no files.
    pub fn plain() -> Self {
        let source = "{% for message in messages %}{{ message.content }}\n{% endfor %}";
        Self { default: Some(ChatTemplate::new(source, &Tokens::new()).expect("it is valid")), tool_use: None }
    }

    pub fn choose(&self, has_tools: bool) -> Option<&ChatTemplate> {
        self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref())
    }

    fn from_config(model: &dyn Source, file: &str, tokens: &Tokens) -> Result<Self, ModelError> {
        let path = &model.path_of(file);
        let sources = match model.json_if_present::<TemplateConfig>(file)?.chat_template {
            None => Vec::new(),
            Some(Sources::One(template)) => vec![NamedSource { name: "default".to_owned(), template }],
            Some(Sources::Named(sources)) => sources,
        };
        let named = |name: &str| {
            let source = sources.iter().find(|source| source.name == name);
            source.map(|source| compile(path, &source.template, tokens)).transpose()
        };
        Ok(Self { default: named("default")?, tool_use: named("tool_use")? })
    }
}

fn compile(path: &Path, source: &str, tokens: &Tokens) -> Result<ChatTemplate, ModelError> {
    ChatTemplate::new(source, tokens).map_err(|cause| ModelError::file(path, cause))
}
