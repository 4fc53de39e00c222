//! Reading a request's body within a bound.

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::error::ApiError;

/// Room for 262,144 tokens as ids, or as text with every character escaped.
const MAX_BYTES: usize = 4 << 20;

/// A client that is cut off while it still writes sees a reset and not the 413, so this much is
/// read and thrown away first.
const MAX_DISCARDED_BYTES: usize = 64 << 20;

pub(super) async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut seen = 0;
    while seen <= MAX_DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause))?;
        seen += chunk.len();
        if seen <= MAX_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if seen > MAX_BYTES {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}
