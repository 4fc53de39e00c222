//! A request's body, checked as far as can be without the model. The engine checks the sampling
//! ranges, the token ids and the prompt's length.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use stepwatch_timing::RequestInfo;

use super::fields::{Document, Fields, from_json, whole};
use super::schema::Endpoint;
use super::{formats, messages, tools, unsupported};
use crate::backend::Sampling;
use crate::server::completion::{CompletionRequest, Prompt, StopConditions};
use crate::server::http::ApiError;
use crate::text::Chat;

const MAX_N: usize = 128;
/// The most choices in one request, which is its prompts times `n`.
pub(super) const MAX_CHOICES: usize = 512;
pub(super) const MAX_STOPS: usize = 64;
pub(super) const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASED_TOKENS: usize = 1024;
/// Each choice has a copy of the salt, and hashes it.
const MAX_SALT_BYTES: usize = 1024;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// How the reply is to be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ReplyOptions {
    pub stream: bool,
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub return_token_ids: bool,
    pub logprobs: bool,
    /// The number of alternatives in `prompt_logprobs`, if the reply has that field.
    pub prompt_logprobs: Option<usize>,
}

pub(super) fn parse(
    endpoint: Endpoint,
    body: &[u8],
    defaults: &Sampling,
) -> Result<(CompletionRequest, ReplyOptions), ApiError> {
    let Document { prompt, fields } = Document::parse(body)?;
    read(endpoint, prompt, &mut Fields::top_level(fields), defaults)
}

pub(super) fn read(
    endpoint: Endpoint,
    prompt: Option<&RawValue>,
    fields: &mut Fields,
    defaults: &Sampling,
) -> Result<(CompletionRequest, ReplyOptions), ApiError> {
    unsupported::refuse(fields)?;
    let is_chat = endpoint != Endpoint::Completions;
    let echo = fields.flag("echo")?.unwrap_or(false);
    if echo && is_chat {
        return Err(ApiError::unsupported("echo", "echoing a chat"));
    }
    let lengths = usize::from(!echo)..=usize::MAX;
    let max_tokens = fields.count("max_tokens", lengths.clone())?;
    let max_tokens = fields.count("max_completion_tokens", lengths)?.or(max_tokens);
    let n = fields.count("n", 1..=MAX_N)?.unwrap_or(1);
    let effort = reasoning_effort(fields)?.filter(|_| is_chat);
    let mut options = reply_options(fields)?;
    let request = CompletionRequest {
        model: fields.string("model")?,
        id: request_id(fields)?,
        prompts: if is_chat { vec![chat(fields, effort.as_deref())?] } else { prompts(prompt, n)? },
        n,
        max_tokens,
        min_tokens: fields.count("min_tokens", 0..=max_tokens.unwrap_or(usize::MAX))?.unwrap_or(0),
        sampling: sampling(fields, endpoint, defaults)?,
        seed: seed(fields)?,
        priority: fields.integer("priority")?.unwrap_or(0),
        tier: fields.string("service_tier")?.and_then(|name| name.parse().ok()).unwrap_or_default(),
        stop: stop_conditions(fields)?,
        include_stop_string: fields.flag("include_stop_str_in_output")?.unwrap_or(false),
        skip_special_tokens: fields.flag("skip_special_tokens")?.unwrap_or(true),
        format: formats::read(fields)?,
        echo,
        prompt_logprobs: options.prompt_logprobs,
        cache_salt: cache_salt(fields)?,
        must_think: effort.as_deref().is_some_and(asks_to_think),
    };
    options.logprobs = request.sampling.logprobs.is_some();
    refuse_unless_redundant(&request, fields)?;
    unsupported::refuse_misnamed(fields, endpoint)?;
    Ok((request, options))
}

/// These options are not implemented, but clients send values that the rest of the request already meets.
fn refuse_unless_redundant(request: &CompletionRequest, fields: &mut Fields) -> Result<(), ApiError> {
    if fields.count("best_of", 1..=usize::MAX)?.is_some_and(|best_of| best_of > request.n) {
        return Err(ApiError::unsupported("best_of", "generating more than n choices"));
    }
    if fields.flag("add_special_tokens")? == Some(request.is_chat()) {
        return Err(ApiError::unsupported("add_special_tokens", "choosing the start token (send token ids)"));
    }
    Ok(())
}

fn cache_salt(fields: &mut Fields) -> Result<Option<String>, ApiError> {
    match fields.string("cache_salt")? {
        Some(salt) if salt.len() > MAX_SALT_BYTES => {
            Err(fields.invalid("cache_salt", format!("must be at most {MAX_SALT_BYTES} bytes")))
        }
        salt => Ok(salt),
    }
}

/// vLLM calls it `request_id`, and SGLang `rid`.
fn request_id(fields: &mut Fields) -> Result<Option<String>, ApiError> {
    let mut first = None;
    for name in ["request_id", "rid"] {
        let id = fields.string(name)?.filter(|id| !id.is_empty());
        if id.as_deref().is_some_and(|id| RequestInfo::with_id(id).is_none()) {
            return Err(
                fields.invalid(name, format!("must be 1 to {} visible ASCII characters", RequestInfo::MAX_ID_LEN))
            );
        }
        first = first.or(id);
    }
    Ok(first)
}

pub(super) fn reasoning_effort(fields: &mut Fields) -> Result<Option<String>, ApiError> {
    match fields.string("reasoning_effort")?.filter(|effort| !effort.is_empty()) {
        Some(effort) if !EFFORTS.contains(&effort.as_str()) => {
            Err(fields.invalid("reasoning_effort", format!("must be one of {}", EFFORTS.join(", "))))
        }
        effort => Ok(effort),
    }
}

fn asks_to_think(effort: &str) -> bool {
    !["none", "minimal"].contains(&effort)
}

pub(super) fn chat(fields: &mut Fields, effort: Option<&str>) -> Result<Prompt, ApiError> {
    let mut variables = fields.object("chat_template_kwargs")?.into_rest();
    variables.retain(|_, value| !value.is_null());
    if let Some(add) = fields.flag("add_generation_prompt")? {
        variables.insert("add_generation_prompt".to_owned(), add.into());
    }
    // Qwen's own API has it at the top level.
    if let Some(thinks) = fields.flag("enable_thinking")? {
        variables.entry("enable_thinking").or_insert(thinks.into());
    }
    if let Some(effort) = effort {
        variables.entry("enable_thinking").or_insert(asks_to_think(effort).into());
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(Prompt::Chat(Chat { messages: messages::read(fields)?, variables, tools: tools::read(fields)? }))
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

/// A stream's chunks have no such field. As in vLLM, a stream may still send 0, which then asks for nothing.
fn prompt_logprobs(fields: &mut Fields, is_streamed: bool) -> Result<Option<usize>, ApiError> {
    if fields.take_if_false("prompt_logprobs") {
        return Ok(None);
    }
    match fields.count("prompt_logprobs", 0..=Sampling::MAX_LOGPROBS)? {
        Some(1..) if is_streamed => Err(fields.invalid("prompt_logprobs", "is not available when stream is true")),
        alternatives => Ok(alternatives.filter(|_| !is_streamed)),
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
    let stream = fields.flag("stream")?.unwrap_or(false);
    let options = ReplyOptions {
        stream,
        include_usage: stream_options.flag("include_usage")?.unwrap_or(false),
        continuous_usage: stream_options.flag("continuous_usage_stats")?.unwrap_or(false),
        return_token_ids: fields.flag("return_token_ids")?.unwrap_or(false),
        logprobs: false,
        prompt_logprobs: prompt_logprobs(fields, stream)?,
    };
    stream_options.refuse_misspelt()?;
    Ok(options)
}

#[derive(Deserialize)]
#[serde(try_from = "serde_json::Number")]
struct TokenId(u32);

impl TryFrom<serde_json::Number> for TokenId {
    type Error = &'static str;

    fn try_from(number: serde_json::Number) -> Result<Self, Self::Error> {
        whole(&Value::Number(number)).map(Self).ok_or("not a token id")
    }
}

/// A completion's `prompt` is a string, a list of token ids, or a list of either.
fn prompts(json: Option<&RawValue>, n: usize) -> Result<Vec<Prompt>, ApiError> {
    let malformed = || ApiError::invalid("prompt", "must be a string, a list of token ids, or a list of either");
    let json = json.ok_or_else(malformed)?;
    let is_batch = json.get().strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '[']));
    let prompts = if is_batch { serde_json::from_str(json.get()).map_err(|_| malformed())? } else { vec![json] };
    if prompts.len() * n > MAX_CHOICES {
        return Err(ApiError::invalid("prompt", format!("prompts times n must be at most {MAX_CHOICES}")));
    }
    prompts.iter().map(|json| prompt(json.get()).map_err(|_| malformed())).collect()
}

fn prompt(json: &str) -> serde_json::Result<Prompt> {
    if json.starts_with('"') {
        return from_json(json).map(Prompt::Text);
    }
    let ids: Vec<TokenId> = serde_json::from_str(json)?;
    Ok(Prompt::Ids(ids.into_iter().map(|TokenId(id)| id).collect()))
}
