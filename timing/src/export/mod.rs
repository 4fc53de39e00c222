//! The formats in which figures leave the process.

pub(crate) mod access_log;
mod files;
pub(crate) mod hdr_log;
#[cfg(feature = "otel")]
pub(crate) mod otel;
pub(crate) mod prometheus;
pub(crate) mod record;
pub(crate) mod sinks;
pub(crate) mod trace;
pub(crate) mod writer;
