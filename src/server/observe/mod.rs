//! The routes that show what a [`Monitor`] knows.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;

use super::arrival::identify;
use super::blocking::run_blocking;
use super::error::ApiError;
use crate::Monitor;

/// One document, so that the page works wherever the router is nested.
const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/draw.js"),
    include_str!("page/update.js"),
    include_str!("page/api.js"),
    include_str!("page/health.js"),
    include_str!("page/requests.js"),
    include_str!("page/objectives.js"),
    include_str!("page/chart.js"),
    include_str!("page/steps.js"),
    include_str!("page/main.js"),
    "</script>\n",
);

/// The page may talk to its own server and to nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                           img-src data:; connect-src 'self'; form-action 'none'";

const JSON: [(HeaderName, &str); 2] = [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];

/// `/metrics`, `/debug` and the live page at `/`, for an engine of your own. Nothing here asks for
/// a key, and no answer holds a prompt or a token.
pub fn monitor_routes(monitor: Monitor) -> Router {
    metrics_routes(monitor.clone()).merge(debug_routes(monitor)).layer(axum::middleware::from_fn(identify))
}

/// `/metrics` and the page, which holds no data of its own.
pub(crate) fn metrics_routes(monitor: Monitor) -> Router {
    Router::new().route("/", get(page)).route("/metrics", get(metrics)).with_state(monitor)
}

pub(crate) fn debug_routes(monitor: Monitor) -> Router {
    Router::new()
        .route("/debug/steps", get(steps))
        .route("/debug/requests", get(requests))
        .route("/debug/requests/{*id}", get(request))
        .route("/debug/events", get(events))
        .route("/debug/trace", get(trace))
        .route("/debug/overview", get(overview))
        .with_state(monitor)
}

async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(PAGE))
}

async fn metrics(State(monitor): State<Monitor>) -> impl IntoResponse {
    let body = Bytes::from_owner(SharedText(monitor.shared_metrics_text()));
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body)
}

struct SharedText(Arc<String>);

impl AsRef<[u8]> for SharedText {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

#[derive(Deserialize)]
struct LastQuery {
    last: Option<usize>,
}

async fn steps(State(monitor): State<Monitor>, Query(query): Query<LastQuery>) -> Response {
    json(move || steps_json(&monitor, query.last.unwrap_or(usize::MAX))).await
}

fn steps_json(monitor: &Monitor, last: usize) -> serde_json::Result<String> {
    let steps = monitor.recent_steps(last);
    let absent = monitor.absent();
    if absent.is_empty() {
        return serde_json::to_string(&steps);
    }
    let measured = steps.iter().map(|step| {
        let mut step = serde_json::to_value(step)?;
        absent.iter().for_each(|figure| figure.remove_from_step(&mut step));
        Ok(step.to_string())
    });
    Ok(format!("[{}]", measured.collect::<serde_json::Result<Vec<_>>>()?.join(",")))
}

async fn requests(State(monitor): State<Monitor>, Query(query): Query<LastQuery>) -> Response {
    json(move || serde_json::to_string(&monitor.recent_requests(query.last.unwrap_or(usize::MAX)))).await
}

#[derive(Deserialize)]
struct IdPath {
    id: String,
}

async fn request(
    State(monitor): State<Monitor>,
    path: Result<Path<IdPath>, PathRejection>,
) -> Result<Response, ApiError> {
    let unknown = || ApiError::new(StatusCode::NOT_FOUND, "no running or recent request has this id");
    let Path(IdPath { id }) = path.map_err(|_| unknown())?;
    let record = run_blocking(move || monitor.find_request(&id)).await?.ok_or_else(unknown)?;
    Ok((JSON, axum::Json(record)).into_response())
}

async fn events(State(monitor): State<Monitor>) -> Response {
    json(move || serde_json::to_string(&monitor.recent_events())).await
}

async fn trace(State(monitor): State<Monitor>) -> Response {
    json(move || Ok(monitor.chrome_trace())).await
}

async fn overview(State(monitor): State<Monitor>) -> Response {
    json(move || serde_json::to_string(&monitor.overview())).await
}

/// These answers can run to megabytes, so they are written off the threads that stream tokens.
async fn json(write: impl FnOnce() -> serde_json::Result<String> + Send + 'static) -> Response {
    match tokio::task::spawn_blocking(write).await {
        Ok(Ok(body)) => (JSON, body).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
