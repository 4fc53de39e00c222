//! The grammar of an answer that may or must call tools.

use serde_json::{Value, json};

use super::lark::{json_value, literal, regex};
use crate::text::tools::{CLOSE, CallFormat, OPEN, Tool, ToolChoice, ToolUse, resolved};

const ANY_TEXT: &str = "/(?s:.*)/";

/// `answer` is what the answer must be if it is no call. Only the `enforced` tools' arguments are held to their schemas.
pub fn grammar(format: CallFormat, tools: &ToolUse, answer: Option<&str>, enforced: impl Fn(&Tool) -> bool) -> String {
    let call = |tool| {
        let schema = if enforced(tool) { tool.parameters.clone() } else { json!({"type": "object"}) };
        call(format, &tool.name, &schema)
    };
    let each: Vec<String> = tools.callable().map(call).collect();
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
    format!(
        "start: {start}\ncalls: {calls}\nopen: {open}\ntagged: {tagged}\ncall: {}\n\
         lead[lazy]: TEXT {open}\nvalue[lazy]: TEXT \"</parameter>\"\nTEXT: {ANY_TEXT}\n",
        each.join(" | ")
    )
}

fn call(format: CallFormat, name: &str, schema: &Value) -> String {
    if format == CallFormat::Xml {
        return format!(r#"{} {} "</function>""#, literal(&format!("<function={name}>\n")), xml_parameters(schema));
    }
    let key = if format == CallFormat::Llama { "parameters" } else { "arguments" };
    format!(r#"{} {} "}}""#, literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name))), json_value(schema.clone()))
}

fn xml_parameters(root: &Value) -> String {
    let schema = resolved(root, root);
    let Some(properties) = schema["properties"].as_object() else {
        return r#"("<parameter=" /[^>\n]+/ ">" value "\n")*"#.into();
    };
    let parameters = properties.iter().map(|(key, property)| {
        let is_required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|each| each == key));
        let opening = literal(&format!("<parameter={key}>\n"));
        format!(r#"({opening} ({}) "\n"){}"#, xml_value(property, root), if is_required { "" } else { "?" })
    });
    parameters.collect::<Vec<_>>().join(" ")
}

/// With its closing tag. Strings are bare, and all else is JSON.
fn xml_value(schema: &Value, root: &Value) -> String {
    let schema = resolved(schema, root);
    let options = match (schema["anyOf"].as_array(), schema["type"].as_array()) {
        (Some(options), _) => options.iter().map(|option| resolved(option, root).clone()).collect(),
        (None, Some(kinds)) => kinds.iter().map(|kind| with(schema.clone(), "type", kind)).collect(),
        (None, None) => vec![schema.clone()],
    };
    options.into_iter().map(|option| xml_option(option, root)).collect::<Vec<_>>().join(" | ")
}

fn xml_option(schema: Value, root: &Value) -> String {
    let listed = schema["enum"].as_array().cloned().or(schema.get("const").map(|only| vec![only.clone()]));
    let bare = |value: &Value| value.as_str().map_or_else(|| literal(&value.to_string()), literal);
    let content = match (listed, schema["pattern"].as_str(), schema["maxLength"].as_u64()) {
        (Some(values), ..) => format!("({})", values.iter().map(bare).collect::<Vec<_>>().join(" | ")),
        _ if schema["type"] != "string" => {
            let definitions = ["$defs", "definitions"].into_iter().filter_map(|key| Some((key, root.get(key)?)));
            json_value(definitions.fold(schema, |schema, (key, all)| with(schema, key, all)))
        }
        (_, Some(pattern), _) => regex(pattern.trim_start_matches('^').trim_end_matches('$')),
        (_, _, Some(most)) => format!("/[^<\\n]{{{},{most}}}/", schema["minLength"].as_u64().unwrap_or(0)),
        _ => return "value".into(),
    };
    format!(r#"{content} "\n</parameter>""#)
}

fn with(mut schema: Value, key: &str, value: &Value) -> Value {
    schema.as_object_mut().map(|fields| fields.insert(key.into(), value.clone()));
    schema
}
