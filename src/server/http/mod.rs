//! An HTTP/1 server whose connections are bounded and time out, and that always has room for a probe.
//!
//! A `POST` needs one of a limited number of permits, which is less than the number of connections.
//! Every other connection is idle or answers a quick `GET`, so when all are taken, the one that has
//! been silent longest is closed for the newcomer.

mod activity;
mod connection;
mod listener;
mod request_body;
mod sites;
mod socket;

pub use listener::{HttpConfig, HttpServer};
