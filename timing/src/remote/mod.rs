//! Reporting to `stepwatch watch` from another process.

pub(crate) mod link;
pub mod protocol;
pub(crate) mod rank;
pub(crate) mod step_loop;
