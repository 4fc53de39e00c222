//! Reading a request's body within a bound.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::error::ApiError;
use super::memory::Reservation;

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

/// The bytes are charged to `memory` as they come.
pub(super) async fn read(body: Body, memory: &Reservation) -> Result<Vec<u8>, ApiError> {
    let announced = body.size_hint().lower();
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(unreadable)?;
        let room = if announced > MAX_BYTES as u64 || bytes.len() + chunk.len() > MAX_BYTES {
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20)))
        } else {
            memory.grow(chunk.len()).map_err(ApiError::from)
        };
        if let Err(refusal) = room {
            memory.shrink(bytes.len());
            drop(bytes);
            discard(Body::from_stream(chunks)).await;
            return Err(refusal);
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

pub(super) async fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    let mut seen = 0;
    while seen <= MAX_DISCARDED_BYTES
        && let Some(Ok(chunk)) = chunks.next().await
    {
        seen += chunk.len();
    }
}

fn unreadable(error: axum::Error) -> ApiError {
    let cause = error.into_inner();
    let status = match cause.downcast_ref() {
        Some(Interrupted::TimedOut(_)) => StatusCode::REQUEST_TIMEOUT,
        Some(Interrupted::ShuttingDown) => StatusCode::SERVICE_UNAVAILABLE,
        None if is_hang_up(&*cause) => return ApiError::client_left(cause),
        None => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, cause)
}

fn is_hang_up(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    let kind = causes.find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
}
