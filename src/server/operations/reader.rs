//! Reading the engines from a route.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use stepwatch_timing::FleetReader;
use tokio::sync::Semaphore;

use crate::server::http::{ApiError, run_blocking};

pub(super) const JSON: [(HeaderName, &str); 2] =
    [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];

/// The most concurrent reads of one group of routes, such as `/metrics`. The others wait without taking a thread.
const MAX_READS: usize = 2;

/// Reads the engines on threads that may block. A read waits for the aggregator and can run to megabytes, so it
/// must neither run where streams are written nor take all the threads that read new requests.
#[derive(Clone)]
pub(super) struct Reader {
    pub fleet: FleetReader,
    permits: Arc<Semaphore>,
}

impl Reader {
    pub fn new(fleet: FleetReader) -> Self {
        Self { fleet, permits: Arc::new(Semaphore::new(MAX_READS)) }
    }

    pub async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&FleetReader) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.permits.acquire_owned().await.expect("the semaphore is never closed");
        // The read goes on if its client leaves, so it holds the permit itself.
        run_blocking(move || {
            let answer = read(&self.fleet);
            drop(permit);
            answer
        })
        .await
    }

    pub async fn json(
        self,
        write: impl FnOnce(&FleetReader) -> serde_json::Result<String> + Send + 'static,
    ) -> Response {
        match self.read(write).await {
            Ok(Ok(body)) => (JSON, body).into_response(),
            _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}

#[derive(Deserialize)]
struct EngineQuery {
    engine: Option<String>,
}

/// As an extractor, it reads only the engine that `?engine=` names, or else all of them.
impl FromRequestParts<Self> for Reader {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, all: &Self) -> Result<Self, Response> {
        let Query(query) = Query::<EngineQuery>::try_from_uri(&parts.uri).map_err(IntoResponse::into_response)?;
        let Some(name) = query.engine else { return Ok(all.clone()) };
        let unknown = || ApiError::new(StatusCode::NOT_FOUND, "no engine has this name").into_response();
        Ok(Self { fleet: all.fleet.only(&name).ok_or_else(unknown)?, permits: Arc::clone(&all.permits) })
    }
}
