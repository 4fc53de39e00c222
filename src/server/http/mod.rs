//! What any router needs of HTTP: connections, keys, request ids, bodies and errors.
//!
//! [`HttpServer`] is an HTTP/1 server whose connections are bounded and time out, and that always has room for a probe.
//!
//! A `POST` needs one of a limited number of permits, which is less than the number of connections.
//! Every other connection is idle or answers a quick `GET`, so when all are taken, the one that has
//! been silent longest is closed for the newcomer.

mod auth;
mod body;
mod connection;
mod error;
mod head;
mod listener;
mod sites;
mod socket;

use axum::Router;
use axum::middleware::from_fn;

pub use self::auth::{ApiKeys, Caller, require_key};
pub use self::body::{discard, unreadable};
pub use self::error::{ApiError, UNKNOWN_PARAMETER, run_blocking};
pub use self::head::{RequestHead, identify, start_request_log};
pub use self::listener::{HttpConfig, HttpServer};

/// Gives every reply of `routes` its request's id, and every refusal the shape of an [`ApiError`].
pub fn with_ids_and_json_errors(routes: Router) -> Router {
    routes.layer(from_fn(error::as_json)).layer(from_fn(identify))
}
