//! The OpenAI API and the operations routes, as an axum router.
//!
//! ```no_run
//! use stepwatch::server::{ServerConfig, routes};
//! use stepwatch::text::Tokenizer;
//!
//! # fn app(engine: stepwatch::Engine) -> Result<axum::Router, stepwatch::ModelError> {
//! let llm = routes(engine, Tokenizer::open("models/SmolLM2-135M-Instruct")?, ServerConfig::new("smol"));
//! let app = axum::Router::new().nest("/llm", llm);
//! # Ok(app)
//! # }
//! ```

mod access;
mod arrival;
mod blocking;
mod body;
mod compile_pool;
mod completion;
mod config;
mod error;
mod health;
mod http;
mod intake;
mod memory;
mod observe;
mod openai;
mod state;

use std::sync::{Arc, OnceLock};

use access::Keys;
use axum::Router;
pub use config::ServerConfig;
pub use http::{HttpConfig, HttpServer};
pub use observe::monitor_routes;
use state::AppState;
use stepwatch_timing::Monitor;

use crate::Engine;
use crate::text::Tokenizer;

/// `/v1`, `/tokenize`, `/detokenize`, `/health`, `/live`, `/metrics`, `/debug` and the live page. The router has no fallback
/// outside `/v1`, so it can be merged or nested. The engine may still be loading.
pub fn routes(engine: Engine, tokenizer: Tokenizer, config: ServerConfig) -> Router {
    routes_while_loading(engine, Arc::new(OnceLock::from(tokenizer)), config)
}

/// As [`routes`], for a tokenizer that is set later. Until then `/health` and completions answer 503.
pub fn routes_while_loading(engine: Engine, tokenizer: Arc<OnceLock<Tokenizer>>, config: ServerConfig) -> Router {
    let monitor = engine.monitor().clone();
    let api_keys = Arc::new(Keys { api_key: config.api_key.clone(), tier_keys: config.tier_keys.clone() });
    let debug_keys = Keys::only(config.api_key.clone());
    let state = Arc::new(AppState::new(engine, tokenizer, config));
    let guard = |keys| axum::middleware::from_fn_with_state(keys, access::require_key);
    Router::new()
        .nest("/v1", openai::routes(Arc::clone(&state)).layer(guard(Arc::clone(&api_keys))))
        .merge(openai::token_routes(Arc::clone(&state)).route_layer(guard(api_keys)))
        .merge(observe::debug_routes(monitor.clone()).route_layer(guard(debug_keys)))
        .merge(observe::metrics_routes(monitor))
        .merge(health::routes(state))
        .layer(axum::middleware::from_fn(error::as_json))
        .layer(axum::middleware::from_fn(arrival::identify))
}

/// `/health`, `/live`, `/metrics`, `/debug` and the live page, for an engine in other processes.
/// With an `api_key`, `/debug` needs it.
pub fn watch_routes(monitor: Monitor, api_key: Option<String>) -> Router {
    let guard = axum::middleware::from_fn_with_state(Keys::only(api_key), access::require_key);
    Router::new()
        .merge(observe::debug_routes(monitor.clone()).route_layer(guard))
        .merge(observe::metrics_routes(monitor.clone()))
        .merge(health::watch_routes(monitor))
        .layer(axum::middleware::from_fn(error::as_json))
        .layer(axum::middleware::from_fn(arrival::identify))
}
