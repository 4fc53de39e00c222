//! Tool calls: how each family of templates writes them, and reading them back.

mod format;
mod parser;
mod prompt;
mod request;
#[cfg(test)]
mod tests;
mod xml;

pub(crate) use format::CallFormat;
pub(super) use format::{CLOSE, OPEN};
pub(crate) use parser::CallParser;
pub(super) use prompt::in_words;
pub(crate) use request::{Tool, ToolCall, ToolChoice, ToolUse};
pub(super) use xml::resolved;
