//! The record: a folder of JSON lines that outlives the process. `docs/record.md` defines the format.
//!
//! On the aggregator, `periodic` picks what is worth a `line` and the `record_writer` queues it. A thread of its own
//! appends it to the `folder`, and another does the `fsync`.
//!
//! The `reader` goes through each `file`, and takes a `request_header` of every request. A `search` finds one request.
//! A `scan` counts them all in a `tally` for each engine, whose misses form `episodes`; those become the `incident`s of
//! a `digest`, beside its `timeline` and its `coverage`. A server keeps an `index`, so that it reads its record only once.

pub(crate) mod coverage;
pub(crate) mod digest;
pub(crate) mod episodes;
pub(crate) mod file;
pub(crate) mod folder;
pub(crate) mod fsync;
pub(crate) mod incident;
pub(crate) mod index;
pub(crate) mod line;
pub(crate) mod periodic;
pub(crate) mod reader;
pub(crate) mod record_writer;
pub(crate) mod request_header;
pub(crate) mod scan;
pub(crate) mod search;
pub(crate) mod tally;
pub(crate) mod timeline;
pub(crate) mod traffic;
mod traffic_reader;
