//! The tools that a request offers, and a call of one.

use serde_json::Value;

#[derive(Debug, PartialEq)]
pub(crate) struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    /// Whether its arguments must fit that schema even where the model chooses to call it.
    pub is_strict: bool,
    /// As the client gave it, for the template.
    pub definition: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum ToolChoice {
    #[default]
    None,
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ToolUse {
    pub offered: std::sync::Arc<[Tool]>,
    pub choice: ToolChoice,
    /// The names that may be called, if not all may.
    pub allowed: Option<Vec<String>>,
    pub is_parallel: bool,
}

impl ToolUse {
    /// The tools that the answer may call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.offered.iter().filter(|tool| match &self.choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::Auto | ToolChoice::Required => {
                self.allowed.as_ref().is_none_or(|names| names.contains(&tool.name))
            }
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolCall {
    /// Its place among its answer's calls.
    pub index: usize,
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}
