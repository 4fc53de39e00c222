//! Reading a request's body within a bound.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::error::ApiError;

/// Room for 262,144 tokens as ids, or as text with every character escaped.
const MAX_BYTES: usize = 4 << 20;

/// A client that is cut off while it still writes sees a reset and not the refusal, so this much is
/// read and thrown away first.
const MAX_DISCARDED_BYTES: usize = 64 << 20;

/// Why the server stopped waiting for a body.
#[derive(Debug, thiserror::Error)]
pub(super) enum Interrupted {
    #[error("the body did not arrive within {0:?}")]
    TimedOut(Duration),
    #[error("the server is shutting down")]
    ShuttingDown,
}

pub(super) async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    read_at_most(body, MAX_BYTES).await
}

pub(super) async fn discard(body: Body) {
    let _ = read_at_most(body, 0).await;
}

async fn read_at_most(body: Body, limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut seen = 0;
    while seen <= MAX_DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(unreadable)?;
        seen += chunk.len();
        if seen <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    if seen > limit {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

fn unreadable(error: axum::Error) -> ApiError {
    let cause = error.into_inner();
    let status = match cause.downcast_ref() {
        Some(Interrupted::TimedOut(_)) => StatusCode::REQUEST_TIMEOUT,
        Some(Interrupted::ShuttingDown) => StatusCode::SERVICE_UNAVAILABLE,
        None if is_hang_up(&*cause) => return ApiError::incomplete_body(cause),
        None => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, cause)
}

fn is_hang_up(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    let kind = causes.find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
}
