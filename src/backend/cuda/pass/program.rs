//! The source of a model's kernels. It depends on the sizes of the heads and on no other size.

use super::attention;
use super::delta;
use super::sampling;
use crate::backend::cuda::driver::{Source, files};
use crate::backend::{PAGE_TOKENS, Sampling};
use crate::model::Config;

const BATCH_CONSTANTS: [(&str, usize); 2] = [("PAGE_TOKENS", PAGE_TOKENS), ("MAX_LOGPROBS", Sampling::MAX_LOGPROBS)];

/// It is the same for every model that has experts.
pub fn experts_source() -> Source {
    Source::new().with(&BATCH_CONSTANTS, files!("batch.cuh", "tile.cuh", "experts.cu"))
}

pub fn model_source(config: &Config) -> Source {
    let source = Source::new()
        .with_floats(&[
            ("EPS", config.eps),
            ("SCORE_SCALE", config.attention.score_scale),
            ("ROPE_SCALE", config.rope_scale),
        ])
        .with(&BATCH_CONSTANTS, files!("batch.cuh"))
        .with(&[], files!("stream.cu", "linear.cu"))
        .with(&attention::constants(config), files!("tile.cuh", "attention.cu"))
        .with(&sampling::CONSTANTS, files!("select.cuh", "sampling.cu"));
    match config.delta.value_heads {
        0 => source,
        _ => source.with(&delta::constants(&config.delta), files!("delta.cu")),
    }
}
