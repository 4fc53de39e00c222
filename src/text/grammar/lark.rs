//! Writing llguidance's Lark.

use serde_json::{Value, json};

use super::gbnf;

/// What a whole answer must be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OutputFormat {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or in GBNF.
    Grammar(String),
}

impl OutputFormat {
    /// An expression that matches it.
    pub(super) fn to_lark(&self) -> String {
        match self {
            Self::Json(schema) => json_value(schema.clone()),
            Self::Regex(pattern) => regex(pattern),
            Self::Choice(choices) => {
                format!("({})", choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | "))
            }
            Self::Grammar(text) if text.contains("::=") => format!("%lark {{\n{}\n}}", gbnf::to_lark(text)),
            Self::Grammar(text) => format!("%lark {{\n{text}\n}}"),
        }
    }
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ""))
}

/// Its spacing is fixed, since a model that may write blank space for ever sometimes does.
pub(super) fn json_value(schema: Value) -> String {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    format!("%json {schema}")
}
