//! The record: a folder of JSON lines that outlives the process. `docs/record.md` defines the format.
//!
//! On the aggregator, the `periodic_lines` picks what is worth a `line` and the `recorder` queues it. A
//! thread of its own appends it to the `folder`, and another does the `fsync`. The `reader` goes through each
//! `file`, takes a `header` of every request, and finds one or makes a `digest` of them all.

pub(crate) mod digest;
pub(crate) mod file;
pub(crate) mod folder;
pub(crate) mod fsync;
pub(crate) mod line;
pub(crate) mod periodic;
pub(crate) mod reader;
pub(crate) mod record_writer;
pub(crate) mod request_header;
