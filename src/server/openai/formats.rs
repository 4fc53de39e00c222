//! The fields that constrain an answer, under OpenAI's, vLLM's, SGLang's and llama.cpp's names.

use serde_json::{Value, json};

use super::fields::{Fields, MAX_VALUES, count_values};
use super::unsupported::is_empty;
use crate::server::http::ApiError;
use crate::text::OutputFormat;

/// Each top-level field, and the key of `structured_outputs` that it stands for.
const ALIASES: [(&str, &str); 8] = [
    ("guided_json", "json"),
    ("guided_regex", "regex"),
    ("guided_choice", "choice"),
    ("guided_grammar", "grammar"),
    ("json_schema", "json"),
    ("regex", "regex"),
    ("grammar", "grammar"),
    ("ebnf", "grammar"),
];
/// These keys only tune another server's grammar engine, so they are ignored.
const HINTS: [&str; 3] = ["disable_fallback", "disable_any_whitespace", "backend"];

pub(super) fn read(fields: &mut Fields) -> Result<Option<(&'static str, OutputFormat)>, ApiError> {
    let mut asked = Vec::from_iter(response_format(fields)?.map(|format| ("response_format", format)));
    for (kind, value) in fields.object("structured_outputs")?.into_rest() {
        if !value.is_null() && value != false && !HINTS.contains(&kind.as_str()) {
            asked.push(("structured_outputs", format(&format!("structured_outputs.{kind}"), &kind, value)?));
        }
    }
    for (field, kind) in ALIASES {
        // An empty schema asks for any JSON.
        if let Some(value) = fields.take(field).filter(|value| value.is_object() || !is_empty(value)) {
            asked.push((field, format(field, kind, value)?));
        }
    }
    match &asked[..] {
        [(first, _), (second, _), ..] => {
            Err(ApiError::invalid(second, format!("only one constraint can be given, and {first} has one")))
        }
        _ => Ok(asked.pop()),
    }
}

fn response_format(fields: &mut Fields) -> Result<Option<OutputFormat>, ApiError> {
    let mut format = fields.object("response_format")?;
    match format.string("type")?.as_deref() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(OutputFormat::Json(format.take("schema").unwrap_or(json!({"type": "object"}))))),
        Some("json_schema") => {
            let mut described = format.object("json_schema")?;
            let schema = described.take("schema").ok_or_else(|| described.invalid("schema", "is missing"))?;
            Ok(Some(OutputFormat::Json(schema)))
        }
        None if format.is_empty() => Ok(None),
        _ => Err(format.invalid("type", "must be text, json_object or json_schema")),
    }
}

fn format(path: &str, kind: &str, value: Value) -> Result<OutputFormat, ApiError> {
    let (read, wanted) = match (kind, value) {
        ("json", Value::String(text)) if count_values(&text) > MAX_VALUES => {
            return Err(ApiError::invalid(path, format!("the schema is too large: it has over {MAX_VALUES} values")));
        }
        ("json", Value::String(text)) => (serde_json::from_str(&text).ok().map(OutputFormat::Json), "a JSON schema"),
        ("json", schema) => (Some(OutputFormat::Json(schema)), ""),
        ("json_object", _) => (Some(OutputFormat::Json(json!({"type": "object"}))), ""),
        ("regex", value) => (serde_json::from_value(value).ok().map(OutputFormat::Regex), "a string"),
        ("grammar", value) => (serde_json::from_value(value).ok().map(OutputFormat::Grammar), "a string"),
        ("choice", value) => {
            let choices = serde_json::from_value(value).ok().filter(|choices: &Vec<String>| !choices.is_empty());
            (choices.map(OutputFormat::Choice), "a list of at least one string")
        }
        _ => return Err(ApiError::unsupported(path, "this constraint")),
    };
    read.ok_or_else(|| ApiError::invalid(path, format!("must be {wanted}")))
}
