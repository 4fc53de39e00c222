//! `/metrics`, `/debug`, `/health`, `/live` and the live page. They read only a [`FleetReader`], so they serve our own
//! engine and watched ones alike.

mod history;
mod page;
mod reader;

use std::fmt::Display;

use axum::Router;
use axum::extract::Query;
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use serde::{Deserialize, Serialize};
use stepwatch_timing::{FleetReader, Monitor, MonitorReader};

pub use self::page::report_page;
use self::page::{LIVE_PAGE, LIVE_PAGE_POLICY};
use self::reader::Reader;
use super::http::{ApiError, ApiKeys, identify, require_key, with_ids_and_json_errors};

/// `/metrics`, `/debug` and the live page at `/`, for an engine of your own. Nothing here asks for
/// a key, and no answer holds a prompt or a token.
pub fn monitor_routes(monitor: Monitor) -> Router {
    let fleet = FleetReader::from(monitor.reader());
    metrics_routes(fleet.clone()).merge(debug_routes(fleet)).layer(from_fn(identify))
}

/// [`monitor_routes`] with `/health` and `/live`, for engines in other processes. With an `api_key`, `/debug` needs it.
#[doc(hidden)]
pub fn watch_routes(fleet: FleetReader, api_key: Option<String>) -> Router {
    // `/live` is the watcher's own, because restarting the watcher would not cure a hung engine.
    let live = get(async || probe_reply(true, "watching"));
    with_ids_and_json_errors(routes(fleet, api_key, FleetReader::unready).route("/live", live))
}

/// Every operations route but `/live`. `/health` fails with the reason that `unready` gives.
pub(super) fn routes(
    fleet: FleetReader,
    api_key: Option<String>,
    unready: impl Fn(&FleetReader) -> Option<String> + Clone + Send + Sync + 'static,
) -> Router {
    let health = move |reader: Reader| async move {
        let reason = unready(&reader.fleet);
        probe_reply(reason.is_none(), reason.as_deref().unwrap_or("ready"))
    };
    Router::new()
        .route("/health", get(health))
        .with_state(Reader::new(fleet.clone()))
        .merge(debug_routes(fleet.clone()).route_layer(from_fn_with_state(ApiKeys::only(api_key), require_key)))
        .merge(metrics_routes(fleet))
}

/// `/live` for an engine in this process, which a restart of the process can cure.
#[cfg(feature = "server")]
pub(super) fn live_route(monitor: MonitorReader) -> Router {
    let live = move || async move {
        let health = monitor.health();
        probe_reply(health.is_live(), health)
    };
    Router::new().route("/live", get(live))
}

fn probe_reply(is_good: bool, reason: impl Display) -> (StatusCode, String) {
    let status = if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{reason}\n"))
}

/// `/metrics` and the page, which holds no data of its own.
fn metrics_routes(fleet: FleetReader) -> Router {
    Router::new().route("/", get(page)).route("/metrics", get(metrics)).with_state(Reader::new(fleet))
}

fn debug_routes(fleet: FleetReader) -> Router {
    Router::new()
        .route("/debug/engines", get(engines))
        .route("/debug/steps", get(steps))
        .route("/debug/requests", get(requests))
        .route("/debug/events", get(events))
        .route("/debug/trace", get(trace))
        .route("/debug/overview", get(overview))
        .route("/debug/statuses", get(statuses))
        .with_state(Reader::new(fleet.clone()))
        .merge(history::routes(fleet))
}

async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, LIVE_PAGE_POLICY)], Html(LIVE_PAGE))
}

async fn metrics(reader: Reader) -> Result<impl IntoResponse, ApiError> {
    let body = reader.read(FleetReader::metrics_text).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body))
}

/// An element of `/debug/engines`.
#[derive(Serialize)]
struct EngineSummary {
    name: String,
    ready: bool,
    health: String,
}

async fn engines(reader: Reader) -> Response {
    let summary = |engine: MonitorReader| {
        let health = engine.health();
        EngineSummary { name: engine.name().to_owned(), ready: health.is_ready(), health: health.to_string() }
    };
    reader.json(move |fleet| serde_json::to_string(&Vec::from_iter(fleet.engines().into_iter().map(summary)))).await
}

#[derive(Deserialize)]
struct LastQuery {
    last: Option<usize>,
}

async fn steps(reader: Reader, Query(query): Query<LastQuery>) -> Response {
    reader.json(move |fleet| fleet.recent_steps_json(query.last.unwrap_or(usize::MAX))).await
}

async fn requests(reader: Reader, Query(query): Query<LastQuery>) -> Response {
    reader.json(move |fleet| serde_json::to_string(&fleet.recent_requests(query.last.unwrap_or(usize::MAX)))).await
}

async fn events(reader: Reader) -> Response {
    reader.json(move |fleet| serde_json::to_string(&fleet.recent_events())).await
}

async fn trace(reader: Reader) -> Response {
    reader.json(move |fleet| Ok(fleet.engines()[0].chrome_trace())).await
}

async fn statuses(reader: Reader) -> Response {
    reader.json(FleetReader::statuses_json).await
}

async fn overview(reader: Reader) -> Response {
    reader.json(move |fleet| serde_json::to_string(&fleet.engines()[0].overview())).await
}
