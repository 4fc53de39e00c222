//! The grammar of an answer that may or must call tools.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::lark::{json_value, literal, regex};
use super::{check_size, schema};
use crate::text::tools::{CLOSE, CallFormat, OPEN, Tool, ToolChoice, ToolUse, resolved};

const ANY_TEXT: &str = "/(?s:.*)/";

/// `answer` is the grammar of an answer that calls no tool. Only the `enforced` tools' arguments must match their
/// schemas.
pub fn grammar(
    format: CallFormat,
    tools: &ToolUse,
    answer: Option<&str>,
    enforced: impl Fn(&Tool) -> bool,
) -> Result<String, String> {
    let call = |tool| {
        if enforced(tool) {
            call(format, &tool.name, &tool.parameters)
        } else {
            call(format, &tool.name, &json!({"type": "object"}))
        }
    };
    let each = join(tools.callable().map(call), " | ")?;
    let is_parallel = tools.is_parallel && !matches!(tools.choice, ToolChoice::Named(_));
    let more = |separator: &str, item: &str| {
        if is_parallel { format!("({} {item})*", literal(separator)) } else { String::new() }
    };
    let (tagged, calls) = match format {
        // Llama 3's template takes one call a turn.
        CallFormat::Llama => ("call".into(), "call".into()),
        CallFormat::Listed => {
            (format!(r#""[" call {} "]" {}"#, more(", ", "call"), literal(CLOSE)), "open tagged".into())
        }
        CallFormat::Hermes | CallFormat::Xml => {
            (format!(r#""\n" call "\n" {}"#, literal(CLOSE)), format!("open tagged {}", more("\n", "open tagged")))
        }
    };
    let start = match (&tools.choice, answer) {
        (ToolChoice::Auto, Some(answer)) => format!("calls | {answer}"),
        (ToolChoice::Auto, None) if format == CallFormat::Llama => "calls | /[^{\\s](?s:.*)/".into(),
        (ToolChoice::Auto, None) if is_parallel => "(lead tagged)* TEXT".into(),
        (ToolChoice::Auto, None) => "lead tagged | TEXT".into(),
        _ => "calls".into(),
    };
    let open = literal(OPEN);
    Ok(format!(
        "start: {start}\ncalls: {calls}\nopen: {open}\ntagged: {tagged}\ncall: {each}\n\
         lead[lazy]: TEXT {open}\nvalue[lazy]: TEXT \"</parameter>\"\nTEXT: {ANY_TEXT}\n",
    ))
}

/// Stops at the limit on a grammar's size, since each part may hold a copy of a schema's definitions.
fn join(parts: impl Iterator<Item = Result<String, String>>, separator: &str) -> Result<String, String> {
    let mut joined = String::new();
    for (index, part) in parts.enumerate() {
        if index > 0 {
            joined += separator;
        }
        joined += &part?;
        check_size(joined.len())?;
    }
    Ok(joined)
}

fn call(format: CallFormat, name: &str, schema: &Value) -> Result<String, String> {
    check_size(schema.to_string().len())?;
    if format == CallFormat::Xml {
        let opening = literal(&format!("<function={name}>\n"));
        return Ok(format!(r#"{opening} {} "</function>""#, xml_parameters(schema)?));
    }
    let key = if format == CallFormat::Llama { "parameters" } else { "arguments" };
    let opening = literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name)));
    Ok(format!(r#"{opening} {} "}}""#, json_value(schema.clone())))
}

fn xml_parameters(root: &Value) -> Result<String, String> {
    let schema = resolved(root, root);
    let Some(properties) = schema["properties"].as_object() else {
        return Ok(r#"("<parameter=" /[^>\n]+/ ">" value "\n")*"#.into());
    };
    let required: HashSet<&str> =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let parameters = properties.iter().map(|(key, property)| {
        let opening = literal(&format!("<parameter={key}>\n"));
        let repetition = if required.contains(key.as_str()) { "" } else { "?" };
        Ok(format!(r#"({opening} ({}) "\n"){repetition}"#, xml_value(property, root)?))
    });
    join(parameters, " ")
}

/// The grammar of a parameter's value and its closing tag. A string is written bare, and any other value as JSON.
fn xml_value(schema: &Value, root: &Value) -> Result<String, String> {
    let schema = resolved(schema, root);
    match (schema["anyOf"].as_array(), schema["type"].as_array()) {
        (Some(options), _) => {
            let options = options.iter().map(|option| resolved(option, root));
            join(options.map(|option| xml_option(option, option.get("type"), root)), " | ")
        }
        (None, Some(kinds)) => join(kinds.iter().map(|kind| xml_option(schema, Some(kind), root)), " | "),
        (None, None) => xml_option(schema, schema.get("type"), root),
    }
}

/// A value of `schema` that has the type `kind`.
fn xml_option(schema: &Value, kind: Option<&Value>, root: &Value) -> Result<String, String> {
    let listed = schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref));
    let content = match (listed, schema["pattern"].as_str(), schema["maxLength"].as_u64()) {
        (Some(values), ..) => format!("({})", join(values.iter().map(xml_constant), " | ")?),
        _ if kind.is_none_or(|kind| kind != "string") => {
            let definitions = ["$defs", "definitions"].into_iter().filter_map(|key| Some((key, root.get(key)?)));
            let fields = definitions.chain(kind.map(|kind| ("type", kind)));
            json_value(fields.fold(schema.clone(), |schema, (key, value)| with(schema, key, value)))
        }
        (_, Some(pattern), _) => regex(pattern.trim_start_matches('^').trim_end_matches('$')),
        (_, _, Some(max_len)) => format!("/[^<\\n]{{{},{max_len}}}/", schema["minLength"].as_u64().unwrap_or(0)),
        _ => return Ok("value".into()),
    };
    Ok(format!(r#"{content} "\n</parameter>""#))
}

fn xml_constant(value: &Value) -> Result<String, String> {
    // It is written out digit for digit, so an integer of 64 bits is exact. A longer one was rounded when it was read.
    if !value.is_i64() && !value.is_u64() {
        schema::check_constant(value)?;
    }
    Ok(value.as_str().map_or_else(|| literal(&value.to_string()), literal))
}

fn with(mut schema: Value, key: &str, value: &Value) -> Value {
    schema.as_object_mut().map(|fields| fields.insert(key.into(), value.clone()));
    schema
}
