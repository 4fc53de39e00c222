//! Readiness and liveness.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use stepwatch_timing::Monitor;

use super::state::AppState;

pub(super) fn routes(state: Arc<AppState>) -> Router {
    Router::new().route("/health", get(ready)).route("/live", get(live)).with_state(state)
}

/// `/health` is the engine's. `/live` is the watcher's own, since restarting it would cure no engine.
pub(super) fn watch_routes(monitor: Monitor) -> Router {
    let ready = async |State(monitor): State<Monitor>| {
        let health = monitor.health();
        answer(health.is_ready(), health)
    };
    Router::new()
        .route("/health", get(ready))
        .route("/live", get(async || answer(true, "watching")))
        .with_state(monitor)
}

async fn ready(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let health = state.engine.monitor().health();
    if health.is_ready() && state.tokenizer.get().is_none() {
        return answer(false, "loading the tokenizer");
    }
    answer(health.is_ready(), health)
}

async fn live(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let health = state.engine.monitor().health();
    answer(health.is_live(), health)
}

fn answer(is_good: bool, reason: impl std::fmt::Display) -> (StatusCode, String) {
    (if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, format!("{reason}\n"))
}
