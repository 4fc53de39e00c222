//! Tool calls: the tools that a request offers, and the format in which each family of templates writes a call.

mod bare;
mod calls;
mod json;
mod literal;
mod parser;
#[cfg(test)]
pub(super) mod tests;
mod xml;

use std::str::FromStr;

use serde_json::Value;

use super::tokenizer::Tokenizer;
pub(crate) use parser::CallParser;

const MAX_NAME_BYTES: usize = 128;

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

/// Whether every format can write it as a tool's name.
pub(crate) fn is_plain_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(|each: char| each.is_whitespace() || "<>\"".contains(each))
}

/// A whole call, or in a stream the next part of one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallPart {
    /// The call's place among its answer's calls.
    pub index: usize,
    /// Only the first part has it.
    pub name: Option<String>,
    /// Those of all its parts make a JSON object.
    pub arguments: String,
    /// A call that is cut off or malformed has no last part.
    pub is_last: bool,
}

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";
pub(super) const FUNCTION: &str = "<function=";
/// What follows each bare value in a call that keeps to its format, up to the start of the next tag.
pub(super) const VALUE_END: &str = "\n</parameter>\n<";

/// The way in which a model writes its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallFormat {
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
    pub(crate) fn of(tokenizer: &Tokenizer) -> Option<Self> {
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

/// It also takes the names of vLLM's parsers.
impl FromStr for CallFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "hermes" | "qwen25" => Ok(Self::Hermes),
            "xml" | "qwen3_xml" | "qwen3_coder" => Ok(Self::Xml),
            "llama" | "llama3_json" => Ok(Self::Llama),
            "listed" => Ok(Self::Listed),
            _ => Err("the formats are hermes, xml, llama and listed".into()),
        }
    }
}
