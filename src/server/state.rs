//! What the handlers share.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;

use super::config::ServerConfig;
use super::error::ApiError;
use crate::text::{GrammarCompiler, Tokenizer};
use crate::{Engine, EngineInfo};

pub(super) struct AppState {
    pub engine: Engine,
    pub tokenizer: Arc<OnceLock<Tokenizer>>,
    pub config: ServerConfig,
    /// Made for the first request that needs it.
    pub grammars: OnceLock<Result<GrammarCompiler, String>>,
}

impl AppState {
    pub fn loaded(&self) -> Result<(&Tokenizer, &EngineInfo), ApiError> {
        let loaded = self.tokenizer.get().zip(self.engine.info());
        loaded.ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is still loading"))
    }

    pub fn grammars(&self) -> Result<&GrammarCompiler, String> {
        let (tokenizer, info) = self.loaded().map_err(|error| error.message)?;
        self.grammars.get_or_init(|| GrammarCompiler::new(tokenizer, info.vocab_size)).as_ref().map_err(String::clone)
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
