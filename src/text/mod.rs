//! From text and chats to token ids and back, as a model's folder describes it.
//!
//! ```no_run
//! use stepwatch::text::Tokenizer;
//!
//! let tokenizer = Tokenizer::open("models/SmolLM2-135M-Instruct")?;
//! let messages = [serde_json::json!({"role": "user", "content": "Hello"})];
//! let prompt = tokenizer.encode_chat(&messages, &Default::default(), 8192)?;
//! assert!(tokenizer.decode(&prompt).contains("Hello"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports, reason = "only the server uses some of this"))]

mod chat;
mod detokenizer;
#[cfg(feature = "server")]
mod grammar;
mod reasoning;
mod settings;
mod special;
mod stop;
mod template;
mod template_files;
#[cfg(test)]
mod tests;
mod token_encoding;
mod tokenizer;
mod tools;
mod vocabulary;

pub(crate) use chat::Chat;
#[doc(hidden)]
pub use detokenizer::Detokenizer;
#[cfg(feature = "server")]
pub(crate) use grammar::{COMPILE_STACK_BYTES, CompileBudget, Grammar, GrammarCompiler, OutputFormat};
pub(crate) use reasoning::{ChatText, ReasoningSplit};
pub(crate) use stop::StopMatcher;
pub use tokenizer::{TextError, Tokenizer};
pub(crate) use tools::{CallFormat, CallParser, Tool, ToolCall, ToolChoice, ToolUse};
