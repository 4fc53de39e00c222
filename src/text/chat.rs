//! Fitting a chat to what the model's template can take.

use serde_json::{Map, Value};

use super::tokenizer::{TextError, Tokenizer};
use super::tools::{CallFormat, ToolUse, in_words};

#[derive(Debug, PartialEq)]
pub(crate) struct Chat {
    pub messages: Vec<Value>,
    pub variables: Map<String, Value>,
    pub tools: ToolUse,
}

impl Chat {
    pub fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>, TextError> {
        let mut variables = self.variables.clone();
        let mut messages = self.messages.clone();
        if CallFormat::of(tokenizer) == Some(CallFormat::Listed) {
            messages = in_words(messages, &self.tools);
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
    /// Whether its template can be asked to think.
    pub(crate) fn can_think(&self) -> bool {
        ["enable_thinking", "reasoning_effort", "<think>"].iter().any(|word| self.template_source().contains(word))
    }
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system"
}

/// Clients send instructions in several messages, and some templates take only one, at the start.
fn with_one_system_message(messages: Vec<Value>) -> Vec<Value> {
    let (instructions, mut others): (Vec<Value>, Vec<Value>) = messages.into_iter().partition(is_system);
    let texts: Vec<&str> = instructions.iter().filter_map(|message| message["content"].as_str()).collect();
    others.insert(0, serde_json::json!({"role": "system", "content": texts.join("\n\n")}));
    others
}
