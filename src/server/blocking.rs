//! Work that must stay off the threads that write streams.

use axum::http::StatusCode;

use super::error::ApiError;

/// Parsing, tokenising and writing out a long answer take long enough to stall other streams.
pub(super) async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed on this request");
    tokio::task::spawn_blocking(work).await.map_err(failed)
}
