//! Which way a model writes its calls.

use crate::text::tokenizer::Tokenizer;

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";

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
