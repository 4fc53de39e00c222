//! Options of OpenAI's and vLLM's that would change an answer and are not implemented.
//!
//! Each is refused unless its value asks for nothing. Fields that neither API has are ignored, as
//! vLLM ignores them.

use serde_json::Value;

use super::fields::Fields;
use crate::server::error::ApiError;

const TOOLS: &str = "tool calling";
const CONSTRAINED: &str = "constrained output, such as JSON mode,";

/// A field, what it asks for, and the values that ask for nothing besides null and empty ones.
const OPTIONS: &[(&str, &str, &[&str])] = &[
    ("tools", TOOLS, &[]),
    ("functions", TOOLS, &[]),
    ("tool_choice", TOOLS, &[r#""none""#, r#""auto""#]),
    ("function_call", TOOLS, &[r#""none""#, r#""auto""#]),
    ("web_search_options", "web search", &[]),
    ("documents", "passing documents to the template", &[]),
    ("response_format", CONSTRAINED, &[r#"{"type":"text"}"#]),
    ("structured_outputs", CONSTRAINED, &[]),
    ("guided_json", CONSTRAINED, &[]),
    ("guided_regex", CONSTRAINED, &[]),
    ("guided_choice", CONSTRAINED, &[]),
    ("guided_grammar", CONSTRAINED, &[]),
    ("allowed_token_ids", CONSTRAINED, &[]),
    ("bad_words", CONSTRAINED, &[]),
    ("audio", "audio output", &[]),
    ("modalities", "output other than text", &[r#"["text"]"#]),
    ("suffix", "filling in the middle", &[]),
    ("echo", "echoing the prompt", &["false"]),
    ("prompt_logprobs", "scoring the prompt", &[]),
    ("prompt_embeds", "a prompt of embeddings", &[]),
    ("truncate_prompt_tokens", "truncating the prompt", &[]),
    ("use_beam_search", "beam search", &["false"]),
    ("length_penalty", "beam search", &["1", "1.0"]),
    ("logits_processors", "a custom logits processor", &[]),
    ("return_tokens_as_token_ids", "writing logprobs with ids (see return_token_ids)", &["false"]),
    ("chat_template", "a template in the request", &[]),
    ("continue_final_message", "continuing the last message", &["false"]),
    ("include_reasoning", "hiding the reasoning", &["true"]),
    ("reasoning_effort", "a reasoning effort (see chat_template_kwargs)", &[]),
    ("cache_salt", "dividing the prefix cache", &[]),
];

pub(super) fn refuse(fields: &mut Fields) -> Result<(), ApiError> {
    for (name, what, neutral) in OPTIONS {
        if fields.take(name).is_some_and(|value| !is_empty(&value) && !neutral.contains(&value.to_string().as_str())) {
            return Err(ApiError::unsupported(name, what));
        }
    }
    Ok(())
}

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
