//! What a benchmark's figures are of.

use serde::Serialize;

use crate::cli::options::Options;

#[derive(Clone, Serialize)]
pub struct Subject {
    model: String,
    version: &'static str,
    quantize: Option<String>,
}

impl Subject {
    pub fn of(options: &Options) -> Self {
        let quantize = options.hardware.quantize.map(|quantize| quantize.to_string());
        Self { model: options.source.model.clone(), version: env!("CARGO_PKG_VERSION"), quantize }
    }
}
