//! A request's body, checked as far as can be without the model. The engine checks the sampling
//! ranges, the token ids and the prompt's length.

use serde_json::Value;

use super::document::Document;
use super::endpoint::Endpoint;
use super::fields::{Fields, whole};
use super::{messages, prompts, unsupported};
use crate::backend::Sampling;
use crate::server::completion::{CompletionRequest, Prompt, StopConditions};
use crate::server::error::ApiError;

const MAX_N: usize = 128;
pub(super) const MAX_STOPS: usize = 64;
pub(super) const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASED_TOKENS: usize = 1024;

/// How the reply is to be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ReplyOptions {
    pub stream: bool,
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub return_token_ids: bool,
}

pub(super) fn parse(
    endpoint: Endpoint,
    body: &[u8],
    defaults: &Sampling,
) -> Result<(CompletionRequest, ReplyOptions), ApiError> {
    let document = Document::parse(body)?;
    let fields = &mut Fields::top_level(document.fields);
    unsupported::refuse(fields)?;
    let max_tokens = fields.count("max_tokens", 1..=usize::MAX)?;
    let n = fields.count("n", 1..=MAX_N)?.unwrap_or(1);
    let request = CompletionRequest {
        model: fields.string("model")?,
        prompts: if endpoint == Endpoint::Chat { vec![chat(fields)?] } else { prompts::read(document.prompt, n)? },
        n,
        max_tokens: fields.count("max_completion_tokens", 1..=usize::MAX)?.or(max_tokens),
        sampling: sampling(fields, endpoint, defaults)?,
        seed: seed(fields)?,
        priority: fields.integer("priority")?.unwrap_or(0),
        tier: fields.string("service_tier")?.and_then(|name| name.parse().ok()).unwrap_or_default(),
        stop: stop_conditions(fields)?,
        include_stop_string: fields.flag("include_stop_str_in_output")?.unwrap_or(false),
        skip_special_tokens: fields.flag("skip_special_tokens")?.unwrap_or(true),
    };
    let options = reply_options(fields)?;
    refuse_unless_redundant(&request, endpoint, fields)?;
    Ok((request, options))
}

/// These options are not implemented, but clients send values that the rest of the request already meets.
fn refuse_unless_redundant(
    request: &CompletionRequest,
    endpoint: Endpoint,
    fields: &mut Fields,
) -> Result<(), ApiError> {
    if fields.count("best_of", 1..=usize::MAX)?.is_some_and(|best_of| best_of > request.n) {
        return Err(ApiError::unsupported("best_of", "generating more than n choices"));
    }
    let runs_to_length = request.stop.ignore_eos && request.stop.strings.is_empty() && request.stop.tokens.is_empty();
    if fields.count("min_tokens", 0..=request.max_tokens.unwrap_or(usize::MAX))?.unwrap_or(0) > 0 && !runs_to_length {
        return Err(ApiError::unsupported("min_tokens", "a least length (see ignore_eos)"));
    }
    if fields.flag("add_special_tokens")? == Some(endpoint == Endpoint::Chat) {
        return Err(ApiError::unsupported("add_special_tokens", "choosing the start token (send token ids)"));
    }
    Ok(())
}

fn chat(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let mut variables = fields.object("chat_template_kwargs")?.into_rest();
    variables.retain(|_, value| !value.is_null());
    if let Some(add) = fields.flag("add_generation_prompt")? {
        variables.insert("add_generation_prompt".to_owned(), add.into());
    }
    Ok(Prompt::Chat { messages: messages::read(fields)?, variables })
}

fn sampling(fields: &mut Fields, endpoint: Endpoint, defaults: &Sampling) -> Result<Sampling, ApiError> {
    let top_k = match fields.integer::<i64>("top_k")? {
        None => defaults.top_k,
        Some(-1) => 0,
        Some(top_k) => top_k.try_into().map_err(|_| fields.invalid("top_k", "must be positive, or 0 or -1 for all"))?,
    };
    Ok(Sampling {
        temperature: fields.number("temperature")?.unwrap_or(defaults.temperature),
        top_k,
        top_p: fields.number("top_p")?.unwrap_or(defaults.top_p),
        min_p: fields.number("min_p")?.unwrap_or(defaults.min_p),
        repetition_penalty: fields.number("repetition_penalty")?.unwrap_or(defaults.repetition_penalty),
        frequency_penalty: fields.number("frequency_penalty")?.unwrap_or(0.0),
        presence_penalty: fields.number("presence_penalty")?.unwrap_or(0.0),
        logit_bias: logit_bias(fields)?,
        logprobs: logprobs(fields, endpoint)?,
        return_logits: false,
    })
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>, ApiError> {
    let entries = fields.object("logit_bias")?.into_rest();
    let read = |(id, bias): (&String, &Value)| {
        Some((id.trim().parse().ok()?, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    let biases = entries.iter().map(read).collect::<Option<Vec<_>>>().filter(|list| list.len() <= MAX_BIASED_TOKENS);
    let problem = || format!("must map at most {MAX_BIASED_TOKENS} token ids to numbers from -100 to 100");
    biases.ok_or_else(|| fields.invalid("logit_bias", problem()))
}

/// Completions give the number of alternatives in `logprobs`; chat has a flag there and the number beside it.
fn logprobs(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>, ApiError> {
    let range = 0..=Sampling::MAX_LOGPROBS;
    if endpoint == Endpoint::Completions {
        return if fields.take_if_false("logprobs") { Ok(None) } else { fields.count("logprobs", range) };
    }
    match (fields.flag("logprobs")?.unwrap_or(false), fields.count("top_logprobs", range)?.unwrap_or(0)) {
        (true, alternatives) => Ok(Some(alternatives)),
        (false, 0) => Ok(None),
        (false, _) => Err(fields.invalid("top_logprobs", "needs logprobs to be true")),
    }
}

/// Clients send signed and unsigned seeds. As in vLLM, -1 is no seed.
fn seed(fields: &mut Fields) -> Result<Option<u64>, ApiError> {
    Ok(fields.integer::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64))
}

fn stop_conditions(fields: &mut Fields) -> Result<StopConditions, ApiError> {
    let short = |value: Value| value.as_str().filter(|stop| stop.len() <= MAX_STOP_BYTES).map(str::to_owned);
    let mut strings = fields.list("stop", MAX_STOPS, &format!("strings of up to {MAX_STOP_BYTES} bytes"), short)?;
    strings.retain(|stop| !stop.is_empty());
    Ok(StopConditions {
        strings,
        tokens: fields.list("stop_token_ids", MAX_STOPS, "token ids", |value| whole(&value))?,
        ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
    })
}

fn reply_options(fields: &mut Fields) -> Result<ReplyOptions, ApiError> {
    let mut stream_options = fields.object("stream_options")?;
    Ok(ReplyOptions {
        stream: fields.flag("stream")?.unwrap_or(false),
        include_usage: stream_options.flag("include_usage")?.unwrap_or(false),
        continuous_usage: stream_options.flag("continuous_usage_stats")?.unwrap_or(false),
        return_token_ids: fields.flag("return_token_ids")?.unwrap_or(false),
    })
}
