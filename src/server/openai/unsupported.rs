//! Options that other servers act on, that would change an answer, and that are not implemented.
//!
//! Each is refused unless its value asks for nothing. Fields that no server is known to have are
//! ignored, as vLLM ignores them.

use serde_json::Value;

use super::fields::Fields;
use crate::server::error::ApiError;

const SAMPLER: &str = "this way of sampling";
const LORA: &str = "a LoRA adapter";
const ZERO: &[&str] = &["0", "0.0"];
const ONE: &[&str] = &["1", "1.0"];

/// A field, what it asks for, and the values that ask for nothing besides null and empty ones.
const OPTIONS: &[(&str, &str, &[&str])] = &[
    ("functions", "the older form of tools", &[]),
    ("function_call", "the older form of tool_choice", &[r#""none""#, r#""auto""#]),
    ("web_search_options", "web search", &[]),
    ("documents", "passing documents to the template", &[]),
    ("structural_tag", "a structural tag", &[]),
    ("allowed_token_ids", "a list of allowed tokens (see structured_outputs)", &[]),
    ("bad_words", "banning words (see logit_bias)", &[]),
    ("audio", "audio output", &[]),
    ("modalities", "output other than text", &[r#"["text"]"#]),
    ("suffix", "filling in the middle", &[]),
    ("prompt_logprobs", "this form of the prompt's logprobs (see echo)", &[]),
    ("prompt_embeds", "a prompt of embeddings", &[]),
    ("truncate_prompt_tokens", "truncating the prompt", &[]),
    ("use_beam_search", "beam search", &["false"]),
    ("length_penalty", "beam search", ONE),
    ("logits_processors", "a custom logits processor", &[]),
    ("return_tokens_as_token_ids", "writing logprobs with ids (see return_token_ids)", &["false"]),
    ("chat_template", "a template in the request", &[]),
    ("continue_final_message", "continuing the last message", &["false"]),
    ("include_reasoning", "hiding the reasoning", &["true"]),
    ("thinking_token_budget", "a limit on reasoning", &["-1"]),
    ("lora_path", LORA, &[]),
    ("lora", LORA, &[]),
    ("lora_request", LORA, &[]),
    ("custom_logit_processor", "a custom logits processor", &[]),
    ("stop_regex", "stopping at a pattern", &[]),
    ("no_stop_trim", "this name for include_stop_str_in_output", &["false"]),
    ("n_predict", "this name for max_tokens", &["-1"]),
    ("max_new_tokens", "this name for max_tokens", &[]),
    ("min_new_tokens", "this name for min_tokens", ZERO),
    ("repeat_penalty", "this name for repetition_penalty", ONE),
    ("typical_p", SAMPLER, ONE),
    ("top_a", SAMPLER, ZERO),
    ("top_n_sigma", SAMPLER, &["-1", "-1.0", "0", "0.0"]),
    ("mirostat", SAMPLER, ZERO),
    ("dynatemp_range", SAMPLER, ZERO),
    ("dry_multiplier", SAMPLER, ZERO),
    ("xtc_probability", SAMPLER, ZERO),
    ("no_repeat_ngram_size", SAMPLER, ZERO),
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
