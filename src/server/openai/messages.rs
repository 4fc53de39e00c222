//! A chat's messages, reduced to what templates expect: a role and a string.

use serde_json::{Value, json};

use super::fields::Fields;
use super::unsupported::is_empty;
use crate::server::error::ApiError;

pub(super) fn read(body: &mut Fields) -> Result<Vec<Value>, ApiError> {
    let messages = match body.take("messages") {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(body.invalid("messages", "must be a list of at least one message")),
    };
    let read = |(index, value)| message(Fields::nested(format!("messages[{index}]"), value)?);
    messages.into_iter().enumerate().map(read).collect()
}

fn message(mut fields: Fields) -> Result<Value, ApiError> {
    let role = match fields.string("role")?.as_deref() {
        None => return Err(fields.invalid("role", "is missing")),
        Some("tool" | "function") => return Err(ApiError::unsupported(&fields.path("role"), "tool calling")),
        // OpenAI's newer name for the system role, which open models' templates do not know.
        Some("developer") => "system".to_owned(),
        Some(role) => role.to_owned(),
    };
    for (name, what) in [("tool_calls", "tool calling"), ("function_call", "tool calling"), ("audio", "audio")] {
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
    if let Some(name) = fields.string("name")? {
        message["name"] = name.into();
    }
    if let Some(reasoning) = fields.string("reasoning_content")?.or(fields.string("reasoning")?) {
        message["reasoning_content"] = reasoning.into();
    }
    Ok(message)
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
