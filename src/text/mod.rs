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

#[cfg(feature = "server")]
mod chat;
mod detokenizer;
#[cfg(feature = "server")]
mod grammar;
#[cfg(feature = "server")]
mod reasoning;
mod settings;
mod special;
#[cfg(feature = "server")]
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

#[cfg(feature = "server")]
pub(crate) use chat::Chat;
pub use detokenizer::Detokenizer;
#[cfg(feature = "server")]
pub(crate) use grammar::{Budget, COMPILE_STACK_BYTES, Grammar, GrammarCompiler, OutputFormat};
#[cfg(feature = "server")]
pub(crate) use reasoning::{ChatText, ReasoningSplit};
#[cfg(feature = "server")]
pub(crate) use stop::StopMatcher;
pub use tokenizer::{TextError, Tokenizer};
#[cfg(feature = "server")]
pub(crate) use tools::{CallFormat, CallParser, Tool, ToolCall, ToolChoice, ToolUse};
