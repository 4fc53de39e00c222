//! Requests' latencies and the objectives on them. Nothing here is ever dropped.

pub(crate) mod budget;
pub(crate) mod load;
pub(crate) mod log;
pub(crate) mod slo;
