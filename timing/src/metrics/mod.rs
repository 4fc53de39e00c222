//! What the other modules count with: Prometheus families, and HDR quantiles over a sliding minute.

pub(crate) mod catalog;
pub(crate) mod figure;
pub(crate) mod series;
pub(crate) mod window;
