//! Errors in OpenAI's shape. A message may quote the request, so it goes to the client and never to the log.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use stepwatch_timing::Outcome;

pub const UNKNOWN_PARAMETER: &str = "unknown_parameter";
const INCOMPLETE_BODY: &str = "incomplete_body";

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault, as a path such as `messages[0].content`.
    pub param: Option<String>,
    pub code: Option<&'static str>,
    /// The `Retry-After` header of a 429 or a 503.
    retry_after_seconds: u32,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, retry_after_seconds: 1 }
    }

    /// The message names the field too, since many clients show nothing else.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(StatusCode::BAD_REQUEST, format!("{param}: {problem}")) }
    }

    pub fn unsupported(param: &str, what: &str) -> Self {
        Self { code: Some("unsupported_parameter"), ..Self::invalid(param, format!("{what} is not supported")) }
    }

    /// Refuses the unknown field `param`, and suggests `meant` in its place.
    pub fn misnamed(param: &str, meant: &str) -> Self {
        Self {
            code: Some(UNKNOWN_PARAMETER),
            ..Self::invalid(param, format!("this route has no such field; use {meant}"))
        }
    }

    /// Adds OpenAI's code and wording for a prompt that is too long, which clients match to fall back to another model.
    pub fn for_context(self, context: usize) -> Self {
        let message = format!("{}. This model's maximum context length is {context} tokens.", self.message);
        Self { message, code: Some("context_length_exceeded"), ..self }
    }

    pub fn no_such_model(asked: &str, served: &str) -> Self {
        let error = Self::invalid("model", format!("{asked:?} does not exist; this server has {served:?}"));
        Self { status: StatusCode::NOT_FOUND, code: Some("model_not_found"), ..error }
    }

    pub fn shed(message: impl Display, retry_after: Duration) -> Self {
        let retry_after_seconds = (retry_after.as_secs_f64().ceil() as u32).max(1);
        Self { retry_after_seconds, ..Self::new(StatusCode::TOO_MANY_REQUESTS, message) }
    }

    pub fn bad_key() -> Self {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Self { code: Some("invalid_api_key"), ..Self::new(StatusCode::UNAUTHORIZED, message) }
    }

    /// The client closed its side of the connection, so it is unlikely to read this.
    pub fn client_left(cause: impl Display) -> Self {
        Self { code: Some(INCOMPLETE_BODY), ..Self::new(StatusCode::BAD_REQUEST, cause) }
    }

    /// How a request that gets this error is counted.
    pub fn outcome(&self) -> Outcome {
        match self.status {
            _ if self.code == Some(INCOMPLETE_BODY) => Outcome::Cancelled,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Outcome::Rejected,
            _ => Outcome::Invalid,
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer".to_owned())]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, self.retry_after_seconds.to_string())])
            }
            _ => None,
        };
        (self.status, advice, Json(self.body())).into_response()
    }
}

/// The middleware that gives the router's own refusals, which are bare or plain text, the same shape.
pub async fn as_json(request: Request, next: Next) -> Response {
    let asked = format!("{} {}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    // The 503s of `/health` and `/live` stay plain text.
    if is_json || response.status().as_u16() < 400 || response.status() == StatusCode::SERVICE_UNAVAILABLE {
        return response;
    }
    let (head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, 4096).await.unwrap_or_default();
    let cause = if text.is_empty() { head.status.to_string() } else { String::from_utf8_lossy(&text).into() };
    let allowed = head.headers.get(header::ALLOW).cloned().map(|methods| [(header::ALLOW, methods)]);
    (allowed, ApiError::new(head.status, format!("{asked}: {cause}"))).into_response()
}

/// Runs `work` off the threads that write streams, which parsing, tokenising or writing a long answer would stall.
/// A panic in it becomes a 500.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed on this request");
    tokio::task::spawn_blocking(work).await.map_err(failed)
}
