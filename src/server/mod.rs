//! The OpenAI API and the operations routes, as axum routers, and a server for them.
//!
//! The feature `http` gives [`HttpServer`] and the operations routes, which need no engine and no tokenizer.
//! The feature `server` adds the OpenAI API.

#[cfg(feature = "server")]
mod compile_pool;
#[cfg(feature = "server")]
mod completion;
#[cfg_attr(not(feature = "server"), expect(dead_code, unused_imports, reason = "only the OpenAI routes take bodies"))]
mod http;
#[cfg(feature = "server")]
mod intake;
#[cfg(feature = "server")]
mod memory;
#[cfg(feature = "server")]
mod openai;
#[doc(hidden)]
pub mod operations;
#[cfg(feature = "server")]
mod state;

pub use http::{HttpConfig, HttpServer};
pub use operations::{monitor_routes, watch_routes};
#[cfg(feature = "server")]
pub use {
    openai::{routes, routes_while_loading},
    state::ServerConfig,
};
