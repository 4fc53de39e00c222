//! Tool calls: the tools that a request offers, and the format in which each family of templates writes a call.

mod parser;
#[cfg(test)]
mod tests;
mod xml;

use serde_json::Value;

use super::tokenizer::Tokenizer;
pub(crate) use parser::CallParser;
pub(super) use xml::resolved;

#[derive(Debug, PartialEq)]
pub(crate) struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    /// Whether its arguments must fit that schema even where the model chooses to call it.
    pub is_strict: bool,
    /// The tool as the client gave it, which the template renders.
    pub definition: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum ToolChoice {
    #[default]
    None,
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ToolUse {
    pub offered: std::sync::Arc<[Tool]>,
    pub choice: ToolChoice,
    /// The names that may be called, if not all may.
    pub allowed: Option<Vec<String>>,
    pub is_parallel: bool,
}

impl ToolUse {
    /// The tools that the answer may call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.offered.iter().filter(|tool| match &self.choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::Auto | ToolChoice::Required => {
                self.allowed.as_ref().is_none_or(|names| names.contains(&tool.name))
            }
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolCall {
    /// Its place among its answer's calls.
    pub index: usize,
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// Each call is a JSON object in its own tags, as in Qwen2.5 and Qwen3.
    Hermes,
    /// Each has `<function=…>` and `<parameter=…>` elements in its tags, as in Qwen3.5.
    Xml,
    /// The whole answer is a JSON object with `name` and `parameters`.
    Llama,
    /// The template knows no tools. The model is told of them in words, and answers as SmolLM2 does,
    /// with a JSON list in one pair of tags.
    Listed,
}

impl CallFormat {
    /// `None` for a template that writes calls in some other way.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let has = |words: &str| tokenizer.template_source().contains(words);
        match () {
            () if has("<function=") && has("<parameter=") => Some(Self::Xml),
            () if has("<arg_key>") => None,
            () if has(OPEN) && has("tools") => Some(Self::Hermes),
            () if has("<|start_header_id|>") && has("\"parameters\"") => Some(Self::Llama),
            () if has("tools") => None,
            () => Some(Self::Listed),
        }
    }
}
