//! A request to `/v1/responses`, respelt as one to `/v1/chat/completions`.

use serde_json::{Map, Value, json};

use super::store::OwnItems;
use super::tools::{INPUT, Toolbox, nested};
use crate::backend::Sampling;
use crate::server::completion::CompletionRequest;
use crate::server::http::{ApiError, UNKNOWN_PARAMETER};
use crate::server::openai::fields::{Document, Fields};
use crate::server::openai::request::{self, ReplyOptions};
use crate::server::openai::schema::Endpoint;
use crate::server::openai::unsupported::is_empty;

const STATE: &str = "keeping state on the server (send the earlier items in input)";
const UNSUPPORTED: [(&str, &str); 7] = [
    ("previous_response_id", STATE),
    ("conversation", STATE),
    ("background", STATE),
    ("max_tool_calls", "a limit on calls"),
    ("top_logprobs", "logprobs in this API"),
    ("logprobs", "logprobs in this API"),
    ("return_token_ids", "returning token ids in this API"),
];

/// This API's own fields, which a chat does not have.
const OWN: [&str; 6] = ["input", "instructions", "max_output_tokens", "reasoning", "text", "truncation"];

/// A chat's fields, and what they are called here.
const RENAMED: [(&str, &str); 4] = [
    ("messages", "input"),
    ("max_completion_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];

/// The items that one request refers to may have this many bytes together.
const MAX_REFERENCED_BYTES: usize = 16 << 20;

/// What the reply needs of its request.
pub struct Context {
    /// The reply repeats them.
    pub settings: Map<String, Value>,
    pub(super) tools: Toolbox,
    /// Where its items are kept, unless `store` is false.
    pub(super) store: Option<OwnItems>,
}

pub fn parse(
    body: &[u8],
    defaults: &Sampling,
    stored: OwnItems,
) -> Result<(CompletionRequest, ReplyOptions, Context), ApiError> {
    let Document { prompt, fields } = Document::parse(body)?;
    let mut chat = Value::Object(fields);
    refuse_unsupported(&chat, prompt.is_some_and(|json| json.get() != "null"))?;
    let settings = settings(&chat);
    let mut tools = Toolbox::default();
    if let Some(offered) = chat["tools"].as_array_mut() {
        (tools, *offered) = Toolbox::new(offered);
    }
    let items = items(chat["input"].take(), &stored)?;
    chat["messages"] = messages(&chat["instructions"], &items, &tools)?.into();
    // A field that is sent under a chat's name counts unless this API's own is there too.
    for (name, own) in [
        ("max_completion_tokens", chat["max_output_tokens"].clone()),
        ("reasoning_effort", chat["reasoning"]["effort"].clone()),
        ("response_format", nested(&chat["text"]["format"], "json_schema")),
    ] {
        if !own.is_null() {
            chat[name] = own;
        }
    }
    chat["tool_choice"] = tool_choice(&chat["tool_choice"], &tools);
    let store = Some(stored).filter(|_| chat["store"] != false);
    let Value::Object(fields) = chat else { unreachable!("it was made as one") };
    let mut fields = Fields::top_level(fields);
    for name in OWN {
        fields.take(name);
    }
    let (request, options) = request::read(Endpoint::Chat, None, &mut fields, defaults)?;
    if request.n > 1 {
        return Err(ApiError::unsupported("n", "more than one choice in this API"));
    }
    if request.prompt_logprobs.is_some() {
        return Err(ApiError::unsupported("prompt_logprobs", "logprobs in this API"));
    }
    Ok((request, options, Context { settings, tools, store }))
}

/// Renames the field that `error` blames from the chat API's name to the Responses API's.
pub fn rename_error_fields(mut error: ApiError) -> ApiError {
    let Some(param) = error.param.clone().filter(|_| error.code != Some(UNKNOWN_PARAMETER)) else { return error };
    if let Some((_, own)) = RENAMED.iter().find(|(chat, _)| param.starts_with(chat)) {
        error.message = error.message.replacen(&param, own, 1);
        error.param = Some((*own).into());
    }
    error
}

fn refuse_unsupported(body: &Value, has_stored_prompt: bool) -> Result<(), ApiError> {
    let asks = |value: &Value| !value.is_null() && !is_empty(value) && *value != false && *value != 0;
    let asked = UNSUPPORTED.into_iter().find(|(name, _)| asks(&body[name]));
    let asked = asked.or(has_stored_prompt.then_some(("prompt", STATE)));
    let asked = asked.or((body["truncation"] == "auto").then_some(("truncation", "cutting the input")));
    let includes = |what: &str| body["include"].as_array().is_some_and(|list| list.iter().any(|item| item == what));
    let asked = asked.or(includes("message.output_text.logprobs").then_some(("include", "logprobs in this API")));
    asked.map_or(Ok(()), |(name, what)| Err(ApiError::unsupported(name, what)))
}

fn settings(body: &Value) -> Map<String, Value> {
    let defaults = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    let given = |(key, default): (&String, &Value)| {
        (key.clone(), body.get(key).filter(|value| !value.is_null()).unwrap_or(default).clone())
    };
    defaults.as_object().into_iter().flatten().map(given).collect()
}

fn tool_choice(choice: &Value, toolbox: &Toolbox) -> Value {
    let function = |tool: &Value| match tool["type"].as_str() {
        Some("function" | "custom") if tool["name"].is_string() => {
            json!({"type": "function", "function": {"name": toolbox.function_of(tool)}})
        }
        _ => tool.clone(),
    };
    let Some(tools) = choice["tools"].as_array() else { return function(choice) };
    json!({"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], "tools": tools.iter().map(function).collect::<Value>()}})
}

/// The input's items, with each reference replaced by the item that it names.
fn items(input: Value, stored: &OwnItems) -> Result<Vec<Value>, ApiError> {
    let mut items = match input {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(items) => items,
        _ => return Err(ApiError::invalid("input", "must be a string or a list of items")),
    };
    let is_reference = |item: &Value| {
        item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null() && item["id"].is_string())
    };
    let mut referenced_bytes = 0;
    for (index, item) in items.iter_mut().enumerate().filter(|(_, item)| is_reference(item)) {
        let param = format!("input[{index}].id");
        let unknown = "no such item is kept here, since it is too old or came from another server; send whole items, as clients do when store is false";
        let json =
            item["id"].as_str().and_then(|id| stored.get(id)).ok_or_else(|| ApiError::invalid(&param, unknown))?;
        referenced_bytes += json.len();
        if referenced_bytes > MAX_REFERENCED_BYTES {
            return Err(ApiError::invalid(
                &param,
                format!("the items referred to are over {} MiB", MAX_REFERENCED_BYTES >> 20),
            ));
        }
        *item = serde_json::from_str(&json).expect("it was stored as JSON");
    }
    Ok(items)
}

fn messages(instructions: &Value, items: &[Value], tools: &Toolbox) -> Result<Vec<Value>, ApiError> {
    let mut messages =
        Vec::from_iter((!instructions.is_null()).then(|| json!({"role": "system", "content": instructions})));
    for (index, item) in items.iter().enumerate() {
        match item["type"].as_str().unwrap_or("message") {
            "message" if item["role"] == "assistant" => {
                assistant(&mut messages, "content")["content"] = item["content"].clone()
            }
            "message" => messages.push(json!({"role": item["role"], "content": item["content"]})),
            "reasoning" => {
                let parts = item["content"].as_array().into_iter().flatten();
                let text: String = parts.filter_map(|part| part["text"].as_str()).collect();
                assistant(&mut messages, "reasoning")["reasoning"] = text.into();
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let arguments =
                    if kind == "function_call" { item["arguments"].clone() } else { json!({INPUT: item["input"]}) };
                let call = json!({"id": item["call_id"], "function": {"name": tools.function_of(item), "arguments": arguments}});
                match &mut assistant(&mut messages, "")["tool_calls"] {
                    Value::Array(calls) => calls.push(call),
                    none => *none = json!([call]),
                }
            }
            "function_call_output" | "custom_tool_call_output" => {
                messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}))
            }
            kind => {
                return Err(ApiError::unsupported(
                    &format!("input[{index}].type"),
                    &format!("an item of type {kind:?}"),
                ));
            }
        }
    }
    Ok(messages)
}

/// Returns the last assistant message, or starts a new one if that message already has `key`.
fn assistant<'a>(messages: &'a mut Vec<Value>, key: &str) -> &'a mut Value {
    if !messages.last().is_some_and(|last| last["role"] == "assistant" && last[key].is_null()) {
        messages.push(json!({"role": "assistant"}));
    }
    messages.last_mut().expect("one was there or was added")
}
