//! A step's reports meet in `join`, become a `record` through `attribution`, and then feed `metrics`,
//! `history` and `recent`; `pipeline` runs that chain. Reports may be dropped on the way.

pub(crate) mod attribution;
pub(crate) mod growth;
pub(crate) mod history;
pub(crate) mod join;
pub(crate) mod metrics;
pub(crate) mod pipeline;
pub(crate) mod recent;
pub(crate) mod record;
pub(crate) mod recorder;
