//! What the handlers share.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;

use super::compile_pool::CompilePool;
use super::config::ServerConfig;
use super::error::ApiError;
use super::memory::MemoryPool;
use crate::text::{GrammarCompiler, Tokenizer};
use crate::{Engine, EngineInfo};

pub(super) struct AppState {
    pub engine: Engine,
    pub memory: Arc<MemoryPool>,
    pub tokenizer: Arc<OnceLock<Tokenizer>>,
    pub config: ServerConfig,
    /// Made for the first request that needs it.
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

    /// A shell completes a folder's name with a slash that the client's copy of it may lack.
    pub fn check_model(&self, asked: &str) -> Result<(), ApiError> {
        let names = [self.config.model_name.as_str(), &self.config.model_root, ""];
        if names.iter().any(|name| name.trim_end_matches('/') == asked.trim_end_matches('/')) {
            return Ok(());
        }
        Err(ApiError::no_such_model(asked, &self.config.model_name))
    }
}
