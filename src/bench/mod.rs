//! Measures the real engine through its public handle: at fixed batch sizes, or under a trace's traffic.

pub mod batches;
pub mod breakdown;
mod goodput;
pub mod replay;
pub mod trace;

use serde::Serialize;

/// What was measured.
#[derive(Clone, Serialize)]
pub struct Subject {
    pub model: String,
    pub version: &'static str,
    pub quantize: Option<String>,
}
