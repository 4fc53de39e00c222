//! One engine's monitor: what is written to it, the pipeline that joins and explains that, and what is read from it.

pub(crate) mod aggregator;
mod event_log;
pub(crate) mod fleet;
pub(crate) mod handle;
pub(crate) mod history;
pub(crate) mod overview;
mod pipeline;
pub(crate) mod reader;
pub(crate) mod state;
mod status;
pub(crate) mod writer;
