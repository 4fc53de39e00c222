//! The grammar of an answer that may or must call tools.

use serde_json::{Value, json};

use super::json::{self, Layout};
use super::lark::literal;
use super::rules::Rules;
use crate::text::tools::{CLOSE, CallFormat, FUNCTION, OPEN, Tool, ToolChoice, ToolUse};

const ANY_TEXT: &str = "/(?s:.*)/";

/// The start of the grammar. `answer` is that of an answer that calls no tool. Only the `enforced` tools' arguments must
/// match their schemas.
pub fn start(
    rules: &mut Rules,
    format: CallFormat,
    tools: &ToolUse,
    answer: Option<&str>,
    enforced: impl Fn(&Tool) -> bool,
) -> Result<String, String> {
    let any_object = json!({"type": "object"});
    let mut each = Vec::new();
    for tool in tools.callable() {
        let schema = if enforced(tool) { &tool.parameters } else { &any_object };
        each.push(call(rules, format, &tool.name, schema).map_err(|cause| format!("in {}, {cause}", tool.name))?);
    }
    let call = rules.rule(&each.join(" | "))?;

    let is_parallel = tools.is_parallel && !matches!(tools.choice, ToolChoice::Named(_));
    let more = |separator: &str, item: &str| if is_parallel { format!("({separator} {item})*") } else { String::new() };
    let [open, close, function] = [OPEN, CLOSE, FUNCTION].map(literal);
    let tagged = rules.rule(&match format {
        CallFormat::Llama => call.clone(),
        CallFormat::Listed => format!(r#""[" {call} {} "]" {close}"#, more(&Layout::Arguments.punctuation(','), &call)),
        CallFormat::Hermes => format!(r#""\n" {call} "\n" {close}"#),
        CallFormat::Xml => format!(r#""\n" {function} {call} "\n" {close}"#),
    })?;
    let calls = match format {
        // Llama 3's template takes one call a turn.
        CallFormat::Llama => call.clone(),
        CallFormat::Listed => format!("{open} {tagged}"),
        CallFormat::Hermes | CallFormat::Xml => {
            format!("{open} {tagged} {}", more(r#""\n""#, &format!("{open} {tagged}")))
        }
    };
    match (&tools.choice, answer) {
        (ToolChoice::Auto, Some(answer)) => Ok(format!("{calls} | {answer}")),
        (ToolChoice::Auto, None) if format == CallFormat::Llama => Ok(format!(r"{calls} | /[^{{\s](?s:.*)/")),
        (ToolChoice::Auto, None) => {
            let mut after_text = format!("{} {tagged}", rules.lazy(&format!("{ANY_TEXT} {open}"))?);
            if format == CallFormat::Xml {
                // The parser takes a call that lacks its opening tag, so that is held to its schema too.
                let lead = rules.lazy(&format!(r"/(?s:.*\n)?/ {function}"))?;
                after_text += &format!(r#" | {lead} {call} "\n" {close}"#);
            }
            Ok(if is_parallel { format!("({after_text})* {ANY_TEXT}") } else { format!("{after_text} | {ANY_TEXT}") })
        }
        _ => Ok(calls),
    }
}

fn call(rules: &mut Rules, format: CallFormat, name: &str, schema: &Value) -> Result<String, String> {
    if format == CallFormat::Xml {
        return Ok(format!("{} {}", literal(&format!("{name}>\n<")), json::parameters(rules, schema)?));
    }
    let key = if format == CallFormat::Llama { r#""parameters""# } else { r#""arguments""# };
    let [comma, colon] = [',', ':'].map(|mark| Layout::Arguments.punctuation(mark));
    let [start, name, key] = [r#"{"name""#, &literal(name), key].map(literal);
    let opening = rules.terminal(&format!("{start} {colon} {name} {comma} {key} {colon}"))?;
    Ok(format!(r#"{opening} {} "}}""#, json::value(rules, schema, Layout::Arguments)?))
}
