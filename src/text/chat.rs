//! Fitting a chat to what the model's template can take.

use serde_json::{Map, Value, json};

use super::tokenizer::{TextError, Tokenizer};
use super::tools::{CLOSE, CallFormat, OPEN, ToolUse};

#[derive(Debug, PartialEq)]
pub(crate) struct Chat {
    pub messages: Vec<Value>,
    pub variables: Map<String, Value>,
    pub tools: ToolUse,
}

impl Chat {
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        calls: Option<CallFormat>,
        context: usize,
    ) -> Result<Vec<u32>, TextError> {
        let mut variables = self.variables.clone();
        let mut messages = self.messages.clone();
        if calls == Some(CallFormat::Listed) {
            messages = with_tools_as_text(messages, &self.tools);
        } else if !self.tools.offered.is_empty() {
            variables.insert("tools".into(), self.tools.offered.iter().map(|tool| tool.definition.clone()).collect());
        }
        match tokenizer.encode_chat(&messages, &variables, context) {
            Err(TextError::Template(_)) if messages.iter().skip(1).any(is_system) => {
                tokenizer.encode_chat(&with_one_system_message(messages), &variables, context)
            }
            encoded => encoded,
        }
    }
}

impl Tokenizer {
    /// Whether the chat template reads the request's tools.
    pub(crate) fn shows_tools(&self) -> bool {
        self.template_source().contains("tools")
    }

    /// Whether the chat template supports reasoning.
    pub(crate) fn can_think(&self) -> bool {
        ["enable_thinking", "reasoning_effort", "<think>"].iter().any(|word| self.template_source().contains(word))
    }
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system"
}

/// Some templates take only one system message, at the start. Those at the start are joined, and a later one becomes a
/// user's turn where it stands, so that the prefix cache still has all that precedes it.
fn with_one_system_message(messages: Vec<Value>) -> Vec<Value> {
    let leading = messages.iter().take_while(|message| is_system(message)).count();
    let mut joined: Vec<Value> = Vec::new();
    let mut follows_note = false;
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_note = is_system(&message);
        if is_note && index >= leading {
            message["role"] = "user".into();
        }
        // Some templates also need the turns to alternate.
        match joined.last_mut().filter(|last| last["role"] == message["role"] && (is_note || follows_note)) {
            Some(last) => append(last, &format!("\n\n{}", message["content"].as_str().unwrap_or_default())),
            None => joined.push(message),
        }
        follows_note = is_note;
    }
    joined
}

/// Rewrites tools, calls and results as plain messages, for a template that supports none of them.
fn with_tools_as_text(messages: Vec<Value>, tools: &ToolUse) -> Vec<Value> {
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
    if let Value::String(content) = &mut message["content"] {
        *content += more;
    }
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
