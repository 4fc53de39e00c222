//! A chat's messages, reduced to what templates expect: a role, a string, and any calls.

use serde_json::{Value, json};

use super::fields::{Fields, MAX_VALUES, count_values, from_json};
use super::unsupported::is_empty;
use crate::server::http::ApiError;

const MAX_CALLS: usize = 1024;

pub(super) fn read(body: &mut Fields) -> Result<Vec<Value>, ApiError> {
    let messages = match body.take("messages") {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(body.invalid("messages", "must be a list of at least one message")),
    };
    let mut argument_values = 0;
    let read = |(index, value)| message(Fields::nested(format!("messages[{index}]"), value)?, &mut argument_values);
    messages.into_iter().enumerate().map(read).collect()
}

fn message(mut fields: Fields, argument_values: &mut usize) -> Result<Value, ApiError> {
    let role = match fields.string("role")?.as_deref() {
        None => return Err(fields.invalid("role", "is missing")),
        Some("function") => return Err(ApiError::unsupported(&fields.path("role"), "the older form of tool messages")),
        // OpenAI's newer name for the system role, which open models' templates do not know.
        Some("developer") => "system".to_owned(),
        Some(role) => role.to_owned(),
    };
    for (name, what) in [("function_call", "the older form of tool_calls"), ("audio", "audio")] {
        if fields.take(name).is_some_and(|value| !is_empty(&value)) {
            return Err(ApiError::unsupported(&fields.path(name), what));
        }
    }
    let content = match fields.take("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let read = |(index, part)| text_of(format!("{}[{index}]", fields.path("content")), part);
            parts.into_iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        // An answer that was cut off while it reasoned comes back like this.
        None if role == "assistant" => String::new(),
        _ => return Err(fields.invalid("content", "must be a string or a list of text parts")),
    };
    let mut message = json!({"role": role, "content": content});
    for key in ["name", "tool_call_id"] {
        fields.string(key)?.into_iter().for_each(|text| message[key] = text.into());
    }
    let calls = fields.list("tool_calls", MAX_CALLS, "calls", Some)?;
    if !calls.is_empty() {
        let read = |(index, call)| {
            tool_call(Fields::nested(format!("{}[{index}]", fields.path("tool_calls")), call)?, argument_values)
        };
        message["tool_calls"] = calls.into_iter().enumerate().map(read).collect::<Result<_, _>>()?;
    }
    if let Some(reasoning) = fields.string("reasoning_content")?.or(fields.string("reasoning")?) {
        message["reasoning_content"] = reasoning.into();
    }
    Ok(message)
}

/// Templates take the arguments as an object, where the API has its JSON. The body's limit on values saw that
/// as one string, so `argument_values` counts those in all the calls so far.
fn tool_call(mut call: Fields, argument_values: &mut usize) -> Result<Value, ApiError> {
    let mut function = call.object("function")?;
    let name = function.string("name")?.ok_or_else(|| function.invalid("name", "is missing"))?;
    let arguments = match function.take("arguments").filter(|arguments| !is_empty(arguments)) {
        Some(Value::String(json)) => {
            *argument_values += count_values(&json);
            if *argument_values > MAX_VALUES {
                return Err(
                    function.invalid("arguments", format!("all calls' arguments have over {MAX_VALUES} values"))
                );
            }
            // A call that was cut off or malformed stays in the history, beside the agent's complaint about it.
            from_json(&json).ok().filter(Value::is_object).unwrap_or_else(|| json!({"malformed_arguments": json}))
        }
        arguments => arguments.unwrap_or(json!({})),
    };
    Ok(json!({"id": call.string("id")?, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

fn text_of(path: String, part: Value) -> Result<String, ApiError> {
    if let Value::String(text) = part {
        return Ok(text);
    }
    let mut part = Fields::nested(path, part)?;
    match part.string("type")?.as_deref() {
        None | Some("text" | "input_text" | "output_text") => {
            part.string("text")?.ok_or_else(|| part.invalid("text", "is missing"))
        }
        Some(kind) => Err(ApiError::unsupported(&part.path("type"), &format!("content other than text ({kind:?})"))),
    }
}
