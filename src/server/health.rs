//! Readiness and liveness.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use super::state::AppState;
use crate::{EngineError, Health};
use stepwatch_timing::{EngineState, Watcher};

pub(super) fn routes(state: Arc<AppState>) -> Router {
    Router::new().route("/health", get(ready)).route("/live", get(live)).with_state(state)
}

/// `/health` is the engine's. `/live` is the watcher's own, since restarting it would cure no engine.
pub(super) fn watch_routes(watcher: Watcher) -> Router {
    let ready = async |State(watcher): State<Watcher>| {
        let state = watcher.engine_state();
        answer(state == EngineState::Ready, state)
    };
    Router::new()
        .route("/health", get(ready))
        .route("/live", get(async || answer(true, "watching")))
        .with_state(watcher)
}

async fn ready(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let health = state.engine.health();
    if health.is_ready() && state.tokenizer.get().is_none() {
        return answer(false, "loading the tokenizer");
    }
    answer(health.is_ready(), public_reason(&health))
}

async fn live(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let health = state.engine.health();
    answer(health.is_live(), public_reason(&health))
}

/// These routes need no key, and a failure's own words can name files.
fn public_reason(health: &Health) -> String {
    let failure = match health {
        Health::Failed(EngineError::Load(_)) => "the model could not be loaded",
        Health::Failed(EngineError::Ranks(_)) => "a rank failed, and the ranks cannot be restarted",
        Health::Failed(EngineError::Config(_) | EngineError::Internal(_)) => "the engine has failed",
        _ => return health.to_string(),
    };
    format!("{failure}; the log and /debug/events say why")
}

fn answer(is_good: bool, reason: impl std::fmt::Display) -> (StatusCode, String) {
    (if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, format!("{reason}\n"))
}
