//! A request's `timeline`, which an engine writes through its `log`, and the SLOs on it. Counts are
//! kept at the call, so they are never dropped.

pub(crate) mod budget;
pub(crate) mod cause;
pub(crate) mod choices;
pub(crate) mod info;
pub(crate) mod log;
pub(crate) mod metrics;
pub(crate) mod part;
pub(crate) mod recent;
pub(crate) mod record;
pub(crate) mod slo;
pub(crate) mod tier;
pub(crate) mod timeline;
pub(crate) mod trace_context;
