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

#[cfg(feature = "server")]
mod chat;
mod detokenizer;
#[cfg(feature = "server")]
mod grammar;
#[cfg(feature = "server")]
mod reasoning;
#[cfg(feature = "server")]
mod schema;
mod settings;
mod special;
mod stop;
mod template;
mod template_files;
#[cfg(test)]
mod tests;
mod token_encoding;
mod tokenizer;
#[cfg(feature = "server")]
mod tools;
mod vocabulary;

#[doc(hidden)]
pub use detokenizer::Detokenizer;
pub(crate) use stop::StopMatcher;
pub use tokenizer::{TextError, Tokenizer};
#[cfg(feature = "server")]
pub use tools::CallFormat;
#[cfg(feature = "server")]
pub(crate) use {
    chat::Chat,
    grammar::{COMPILE_STACK_BYTES, CompileBudget, Grammar, GrammarCompiler, OutputFormat},
    reasoning::{ChatText, ReasoningSplit, Stage},
    tools::{CallParser, CallPart, Tool, ToolChoice, ToolUse, is_plain_name},
};
