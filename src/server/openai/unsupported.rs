//! Fields that other servers and APIs act on, that would change an answer, and that are not read here.
//!
//! Each is refused unless its value asks for nothing. Fields that no server is known to have are
//! ignored, as vLLM ignores them, unless they look like a slip for one of ours.

use serde_json::Value;

use super::fields::{Fields, is_blank};
use super::schema::Endpoint;
use crate::server::http::ApiError;

const SAMPLER: &str = "this way of sampling";
const LORA: &str = "a LoRA adapter";
const STATE: &str = "keeping state on the server";
const TOP_LEVEL: &str = "its fields at the top level of the body";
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
    ("logprob_token_ids", "the logprobs of chosen tokens (see logprobs)", &[]),
    ("token_ids_logprob", "the logprobs of chosen tokens (see logprobs)", &[]),
    ("repetition_detection", "stopping at a repetition", &[]),
    ("kv_transfer_params", "moving the KV cache between servers", &[]),
    ("bootstrap_host", "moving the KV cache between servers", &[]),
    ("vllm_xargs", "passing arguments to an extension", &[]),
    ("custom_params", "passing arguments to an extension", &[]),
    ("session_params", STATE, &[]),
    ("previous_response_id", STATE, &[]),
    ("input_embeds", "a prompt of embeddings", &[]),
    ("image_data", "an image", &[]),
    ("guided_whitespace_pattern", "a pattern for the white space in JSON", &[]),
    ("separate_reasoning", "leaving the reasoning in the answer", &["true"]),
    ("stream_reasoning", "holding the reasoning back", &["true"]),
    ("return_hidden_states", "returning hidden states", &["false"]),
    ("return_routed_experts", "returning the chosen experts", &["false"]),
    ("num_beams", "beam search", ONE),
    ("typical_p", SAMPLER, ONE),
    ("top_a", SAMPLER, ZERO),
    ("top_n_sigma", SAMPLER, &["-1", "-1.0", "0", "0.0"]),
    ("mirostat", SAMPLER, ZERO),
    ("dynatemp_range", SAMPLER, ZERO),
    ("dry_multiplier", SAMPLER, ZERO),
    ("xtc_probability", SAMPLER, ZERO),
    ("no_repeat_ngram_size", SAMPLER, ZERO),
];

/// Another API's name for a field, what to use here, and the values that ask for nothing.
const OTHER_NAMES: &[(&str, &str, &[&str])] = &[
    ("max_output_tokens", "max_tokens", &[]),
    ("max_new_tokens", "max_tokens", &[]),
    ("max_tokens_to_sample", "max_tokens", &[]),
    ("n_predict", "max_tokens", &["-1"]),
    ("num_predict", "max_tokens", &["-1"]),
    ("min_new_tokens", "min_tokens", ZERO),
    ("repeat_penalty", "repetition_penalty", ONE),
    ("do_sample", "a temperature of 0", &["true"]),
    ("random_seed", "seed", &[]),
    ("sampling_seed", "seed", &[]),
    ("num_return_sequences", "n", ONE),
    ("stop_sequences", "stop", &[]),
    ("no_stop_trim", "include_stop_str_in_output", &["false"]),
    ("return_logprob", "logprobs", &["false"]),
    ("top_logprobs_num", "logprobs", ZERO),
    ("include_usage", "stream_options.include_usage", &["false"]),
    ("extra_key", "cache_salt", &[]),
    ("guided_decoding", "structured_outputs", &[]),
    ("format", "response_format", &[]),
    ("text", "response_format", &[r#"{"format":{"type":"text"}}"#]),
    ("input_ids", "a completion's prompt", &[]),
    ("prompt_token_ids", "a completion's prompt", &[]),
    ("extra_body", TOP_LEVEL, &[]),
    ("sampling_params", TOP_LEVEL, &[]),
    ("generation_config", TOP_LEVEL, &[]),
    ("options", TOP_LEVEL, &[]),
];

const OTHER_NAMES_IN_CHAT: &[(&str, &str, &[&str])] = &[
    ("input", "messages", &[]),
    ("instructions", "a system message in messages", &[]),
    ("system", "a system message in messages", &[]),
    ("reasoning", "reasoning_effort", &[]),
    ("thinking", "reasoning_effort", &[]),
    ("think", "reasoning_effort", &[]),
];

const OTHER_NAMES_IN_COMPLETIONS: &[(&str, &str, &[&str])] = &[
    ("input", "prompt", &[]),
    ("top_logprobs", "logprobs", ZERO),
    ("tools", "/v1/chat/completions", &[]),
    ("tool_choice", "/v1/chat/completions", &[r#""none""#, r#""auto""#]),
];

pub(super) fn refuse(fields: &mut Fields) -> Result<(), ApiError> {
    for (name, what, neutral) in OPTIONS {
        if fields.take_foreign(name).is_some_and(|value| !is_neutral(&value, neutral) && !is_switched_off(&value)) {
            return Err(ApiError::unsupported(name, what));
        }
    }
    Ok(())
}

/// Refuses what was meant for a field of `endpoint`. Call it once the route's own fields have been taken.
pub(super) fn refuse_misnamed(fields: &mut Fields, endpoint: Endpoint) -> Result<(), ApiError> {
    let of_endpoint = match endpoint {
        Endpoint::Chat => OTHER_NAMES_IN_CHAT,
        Endpoint::Completions => OTHER_NAMES_IN_COMPLETIONS,
    };
    for (name, meant, neutral) in OTHER_NAMES.iter().chain(of_endpoint) {
        if fields.take_foreign(name).is_some_and(|value| !is_neutral(&value, neutral)) {
            return Err(ApiError::misnamed(name, meant));
        }
    }
    fields.refuse_misspelt()
}

fn is_neutral(value: &Value, neutral: &[&str]) -> bool {
    is_blank(value) || neutral.contains(&value.to_string().as_str())
}

/// Whether `value` is a feature's settings, with each of them off.
fn is_switched_off(value: &Value) -> bool {
    value
        .as_object()
        .is_some_and(|settings| settings.values().all(|each| is_blank(each) || *each == false || *each == 0))
}

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
