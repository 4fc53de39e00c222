//! Reporting to `stepwatch watch` from another process.

pub(crate) mod link;
pub(crate) mod protocol;
pub(crate) mod reporters;
