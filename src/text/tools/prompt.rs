//! Tools, calls and results as plain messages, for a template that knows none of them.

use serde_json::{Value, json};

use super::format::{CLOSE, OPEN};
use super::request::ToolUse;

pub fn in_words(messages: Vec<Value>, tools: &ToolUse) -> Vec<Value> {
    let awaits_answer = messages.last().is_some_and(|last| last["role"] == "tool");
    let mut plain: Vec<Value> = Vec::new();
    let mut follows_result = false;
    for message in messages {
        let is_result = message["role"] == "tool";
        let content = message["content"].as_str().unwrap_or_default();
        match (plain.last_mut().filter(|_| is_result && follows_result), message["tool_calls"].as_array()) {
            (Some(results), _) => append(results, &format!("\n{}", result(&message))),
            _ if is_result => plain.push(json!({"role": "user", "content": result(&message)})),
            (_, Some(calls)) => {
                let calls: Value = calls.iter().map(|call| call["function"].clone()).collect();
                plain.push(json!({"role": "assistant", "content": format!("{content}{OPEN}{calls}{CLOSE}")}));
            }
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    if let Some(results) = plain.last_mut().filter(|_| awaits_answer) {
        append(results, "\nIf that is enough, answer my question in plain words, with no function call.");
    }
    if let Some(instructions) = instructions(tools) {
        match plain.first_mut().filter(|first| first["role"] == "system") {
            Some(system) => append(system, &format!("\n\n{instructions}")),
            None => plain.insert(0, json!({"role": "system", "content": instructions})),
        }
    }
    plain
}

fn result(message: &Value) -> String {
    format!("The function returned: {}", message["content"].as_str().unwrap_or_default())
}

fn append(message: &mut Value, more: &str) {
    message["content"] = format!("{}{more}", message["content"].as_str().unwrap_or_default()).into();
}

fn instructions(tools: &ToolUse) -> Option<String> {
    let definitions: Vec<Value> = tools.callable().map(|tool| tool.definition.clone()).collect();
    let example = r#"[{"name": "function_name", "arguments": {"argument": "value"}}]"#;
    (!definitions.is_empty()).then(|| {
        format!(
            "You can call these functions to answer the user's question:\n<tools>{}</tools>\n\n\
             To call one or more of them, reply in exactly this format, with no other text:\n{OPEN}{example}{CLOSE}\n\
             Once you have a function's result, or if no function is needed, answer the question in plain words.",
            Value::from(definitions)
        )
    })
}
