//! The settings of the OpenAI routes, and the state that their handlers share.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use stepwatch_timing::Tier;

use super::compile_pool::CompilePool;
use super::http::ApiError;
use super::memory::MemoryPool;
use crate::text::{CallFormat, GrammarCompiler, Tokenizer};
use crate::{Engine, EngineError, EngineInfo};

/// How the routes present the model, and who may use them.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The name that `/v1/models` lists and answers carry.
    pub model_name: String,
    /// Where the model came from: its `root` in `/v1/models`. Requests may use either name.
    pub model_root: String,
    /// If set, `/v1` and `/debug` need `Authorization: Bearer` with this key.
    pub api_key: Option<String>,
    /// Further keys for `/v1`. A request with one is of its tier, whatever its `service_tier` and `priority` say.
    /// A tier that has a key is reached only with it, or with `api_key`.
    pub tier_keys: Vec<(Tier, String)>,
    /// The bytes that all requests together may hold in bodies and unread answers. 1 GiB by default.
    pub request_memory: usize,
    /// How the model writes its tool calls. By default the chat template decides.
    pub tool_call_format: Option<CallFormat>,
}

impl ServerConfig {
    /// Serves under this name, with no key.
    pub fn new(model_name: impl Into<String>) -> Self {
        let model_name = model_name.into();
        Self {
            model_root: model_name.clone(),
            model_name,
            api_key: None,
            tier_keys: Vec::new(),
            request_memory: 1 << 30,
            tool_call_format: None,
        }
    }
}

pub(super) struct AppState {
    pub engine: Engine,
    pub memory: Arc<MemoryPool>,
    pub tokenizer: Arc<OnceLock<Tokenizer>>,
    pub config: ServerConfig,
    /// The compiler is built when the first request needs a grammar.
    pub grammar_compiler: OnceLock<Result<GrammarCompiler, String>>,
    pub compile_pool: CompilePool,
}

impl AppState {
    pub fn new(engine: Engine, tokenizer: Arc<OnceLock<Tokenizer>>, config: ServerConfig) -> Self {
        let memory = MemoryPool::new(config.request_memory);
        Self { engine, memory, tokenizer, config, grammar_compiler: OnceLock::new(), compile_pool: CompilePool::new() }
    }

    pub fn loaded(&self) -> Result<(&Tokenizer, &EngineInfo), ApiError> {
        let loaded = self.tokenizer.get().zip(self.engine.info());
        loaded.ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is still loading"))
    }

    /// `None` for a template that writes calls in a way that is not known.
    pub fn call_format(&self, tokenizer: &Tokenizer) -> Option<CallFormat> {
        self.config.tool_call_format.or_else(|| CallFormat::of(tokenizer))
    }

    /// Refuses a request for another model. A trailing slash is ignored, because a shell adds one to a folder's name.
    pub fn check_model(&self, asked: &str) -> Result<(), ApiError> {
        let names = [self.config.model_name.as_str(), &self.config.model_root, ""];
        if names.iter().any(|name| name.trim_end_matches('/') == asked.trim_end_matches('/')) {
            return Ok(());
        }
        Err(ApiError::no_such_model(asked, &self.config.model_name))
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        let status = match error {
            EngineError::Stopped => StatusCode::SERVICE_UNAVAILABLE,
            EngineError::NoMemory => StatusCode::TOO_MANY_REQUESTS,
            // The request's own grammar is at fault, so sending it again would not help.
            EngineError::Constraint(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}
