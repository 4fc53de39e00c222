//! The formats in which figures leave the process.

pub(crate) mod hdr_log;
pub(crate) mod prometheus;
pub(crate) mod record;
pub(crate) mod sink;
pub(crate) mod trace;
pub(crate) mod writer;
