//! A step's reports leave the `inbox` through the `join`, become a `record` through `attribution`, and
//! then feed `metrics`, `history` and `recent`. Reports may be dropped on the way.

pub(crate) mod collectives;
pub(crate) mod critical_path;
pub(crate) mod history;
pub(crate) mod inbox;
pub(crate) mod join;
pub(crate) mod metrics;
pub(crate) mod recent;
pub(crate) mod record;
pub(crate) mod recorder;
