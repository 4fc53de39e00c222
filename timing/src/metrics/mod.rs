//! What the other modules count with: Prometheus families, and HDR quantiles over a sliding minute.

pub(crate) mod catalog;
pub(crate) mod measurement;
pub(crate) mod window;
