//! `/debug/digest` and `/debug/requests/ID`, which may read the record.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use chrono::DateTime;
use serde::Deserialize;
use stepwatch_timing::{FleetReader, Period, RequestQuery, Timestamp};

use super::reader::{JSON, Reader};
use crate::server::http::ApiError;

/// These routes have permits of their own, so that a slow disk holds up no other route.
pub(super) fn routes(fleet: FleetReader) -> Router {
    Router::new()
        .route("/debug/digest", get(digest))
        .route("/debug/requests/{*id}", get(request))
        .with_state(Reader::new(fleet))
}

#[derive(Deserialize)]
struct HistoryQuery {
    since: Option<String>,
    until: Option<String>,
    last: Option<String>,
    arrived: Option<String>,
    /// Unlike on other routes, it may name an engine that has gone.
    engine: Option<String>,
}

impl HistoryQuery {
    fn of(query: Result<Query<Self>, QueryRejection>) -> Result<Self, ApiError> {
        query.map(|Query(query)| query).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause.body_text()))
    }

    fn period(&self) -> Result<Period, ApiError> {
        let since = time("since", self.since.as_deref())?;
        let until = time("until", self.until.as_deref())?;
        let Some(last) = &self.last else {
            if since.zip(until).is_some_and(|(since, until)| since > until) {
                return Err(ApiError::invalid("since", "is after until"));
            }
            return Ok(Period { since, until });
        };
        if since.is_some() {
            return Err(ApiError::invalid("last", "cannot be given with since"));
        }
        let seconds = last.parse().map_err(|_| ApiError::invalid("last", "must be a whole number of seconds"))?;
        let until = until.unwrap_or_else(Timestamp::now);
        let since = SystemTime::from(until).checked_sub(Duration::from_secs(seconds)).unwrap_or(UNIX_EPOCH);
        Ok(Period { since: Some(since.into()), until: Some(until) })
    }
}

fn time(name: &str, text: Option<&str>) -> Result<Option<Timestamp>, ApiError> {
    let Some(text) = text else { return Ok(None) };
    let time = DateTime::parse_from_rfc3339(text)
        .map_err(|_| ApiError::invalid(name, "must be an RFC 3339 time such as 2026-12-27T07:30:00Z, with + as %2B"))?;
    Ok(Some(SystemTime::from(time).into()))
}

async fn digest(
    State(reader): State<Reader>,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let query = HistoryQuery::of(query)?;
    let period = query.period()?;
    let read = move |fleet: &FleetReader| {
        let digest = fleet.digest(period, query.engine.as_deref());
        let is_known = query.engine.is_none_or(|name| !digest.engines.is_empty() || fleet.only(&name).is_some());
        // It can run to megabytes, so it is written here, off the threads that stream tokens.
        is_known.then(|| (JSON, axum::Json(digest)).into_response())
    };
    let unknown = || ApiError::new(StatusCode::NOT_FOUND, "no engine has this name, or had it in this period");
    reader.read(read).await?.ok_or_else(unknown)
}

#[derive(Deserialize)]
struct IdPath {
    id: String,
}

async fn request(
    State(reader): State<Reader>,
    path: Result<Path<IdPath>, PathRejection>,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let unknown = || ApiError::new(StatusCode::NOT_FOUND, "no running or recent request has this id");
    let Path(IdPath { id }) = path.map_err(|_| unknown())?;
    let query = HistoryQuery::of(query)?;
    let mut wanted = RequestQuery::new(&id, query.period()?);
    wanted.arrived = time("arrived", query.arrived.as_deref())?;
    wanted.engine = query.engine;
    let found = reader.read(move |fleet| fleet.search(&wanted)).await?.ok_or_else(unknown)?;
    Ok((JSON, axum::Json(found)).into_response())
}
