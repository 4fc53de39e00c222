//! A call as Qwen3.5 writes it. Its values are bare text, so their types come from the tool's schema.

use serde_json::{Map, Value};

use super::ToolUse;

/// A longer chain of references is taken to be a cycle.
const MAX_REFERENCES: usize = 16;
/// These two bound the work of finding one parameter's type, which is done for every parameter of an answer.
const MAX_REFERENCE_BYTES: usize = 512;
const MAX_OPTIONS: usize = 256;

/// Returns the call's name and arguments, if `body` is one whole function element.
pub fn parse(body: &str, tools: &ToolUse) -> Option<(String, Value)> {
    let (name, mut rest) = body.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let schema = &tools.callable().find(|tool| tool.name == name)?.parameters;
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (text, after_value) = after_key.split_once("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.into(), typed(text, &resolved(schema, schema)["properties"][key], schema));
        rest = after_value;
    }
    Some((name.into(), arguments.into()))
}

/// What `schema` refers to within `root`, or else itself.
pub fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let target = |schema: &&'a Value| {
        let reference = schema["$ref"].as_str().filter(|reference| reference.len() <= MAX_REFERENCE_BYTES)?;
        root.pointer(reference.strip_prefix('#')?)
    };
    std::iter::successors(Some(schema), target).take(MAX_REFERENCES).last().unwrap_or(schema)
}

fn typed(text: &str, schema: &Value, root: &Value) -> Value {
    let schema = resolved(schema, root);
    let options = ["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten().take(MAX_OPTIONS);
    let options: Vec<&Value> = options.map(|option| resolved(option, root)).chain([schema]).collect();
    let allows = |kind: &str| {
        let lists =
            |option: &Value| option["type"].as_array().is_some_and(|kinds| kinds.iter().any(|each| each == kind));
        options.iter().any(|option| option["type"] == kind || lists(option))
    };
    let is_listed = |option: &&Value| {
        option["const"] == text || option["enum"].as_array().is_some_and(|all| all.iter().any(|each| each == text))
    };
    // The template prints values as Python does.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let parsed = serde_json::from_str(json).ok().filter(|value| match value {
        _ if options.iter().any(is_listed) => false,
        _ if !allows("string") => true,
        Value::Null => allows("null"),
        Value::Bool(_) => allows("boolean"),
        Value::Number(_) => allows("number") || allows("integer"),
        Value::String(_) => false,
        Value::Array(_) => allows("array"),
        Value::Object(_) => allows("object"),
    });
    parsed.unwrap_or_else(|| text.into())
}
