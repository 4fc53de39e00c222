//! The kernels' source, specialised for a rank's shape.

use std::fmt::Write;
use std::path::Path;

use crate::backend::{PAGE_TOKENS, Sampling};
use crate::device::cuda::clock::clock_source;
use crate::device::cuda::collectives::{CollectiveKernels, exchange};
use crate::device::cuda::driver::{BLOCK, Gpu, Kernel, Result, WARP, compile, files};
use crate::model::{AttentionShape, DeltaShape, LayerKind, Shard};

/// Threads that share one token of the residual stream.
const ROW_BLOCK: usize = 256;
/// Threads that share one row of logits.
const SAMPLE_BLOCK: usize = 1024;
/// Columns of recurrent state in a block. Every value head has a multiple of this.
pub const STATE_COLUMNS: usize = 16;
const STATE_BLOCK: usize = 4 * STATE_COLUMNS;

/// The length of a row of `len` entries, padded so that rows of bf16 start on 16 bytes.
pub fn stride(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// The length of any rank's row of logits, padded.
pub fn part_stride(shard: &Shard) -> usize {
    stride(shard.total_vocab.div_ceil(shard.ranks))
}

/// Query heads that attend together and so read a key once. More than 8 would not fit in registers.
pub fn head_tile(shape: &AttentionShape) -> usize {
    let sharing = shape.query_heads / shape.kv_heads;
    (1..=8).rfind(|&tile| sharing.is_multiple_of(tile)).unwrap_or(1)
}

/// The length of one head's result for one split of the context.
pub fn partial_width(shape: &AttentionShape) -> usize {
    shape.head_dim + 2
}

fn model_source(shard: &Shard) -> String {
    let config = &shard.config;
    let attention = &shard.config.attention;
    // A model without DeltaNet never launches those kernels, but they must compile.
    let unused = DeltaShape { key_heads: 1, value_heads: 1, key_dim: 16, value_dim: 16, taps: 2 };
    let delta = if config.layers.contains(&LayerKind::DeltaNet) { config.delta } else { unused };
    let constants = [
        ("BLOCK", BLOCK),
        ("ROW_BLOCK", ROW_BLOCK),
        ("SAMPLE_BLOCK", SAMPLE_BLOCK),
        ("STATE_BLOCK", STATE_BLOCK),
        ("STATE_COLUMNS", STATE_COLUMNS),
        ("EXCHANGE_PIECE", exchange::PIECE),
        ("PAGE_TOKENS", PAGE_TOKENS),
        ("MAX_LOGPROBS", Sampling::MAX_LOGPROBS),
        ("RANKS", shard.ranks),
        ("VOCAB", shard.total_vocab),
        ("PART_STRIDE", part_stride(shard)),
        ("HIDDEN", config.hidden),
        ("INTERMEDIATE", config.intermediate),
        ("INTERMEDIATE_STRIDE", stride(config.intermediate)),
        ("QUERY_HEADS", attention.query_heads),
        ("KV_HEADS", attention.kv_heads),
        ("HEAD_DIM", attention.head_dim),
        ("HEAD_TILE", head_tile(attention)),
        ("PARTIAL_WIDTH", partial_width(attention)),
        ("GATED", attention.gated.into()),
        ("ROPE_PAIRS", config.rope_frequencies.len()),
        ("QUERY_STRIDE", attention.query_stride()),
        ("KEYS_AT", attention.keys_at()),
        ("VALUES_AT", attention.values_at()),
        ("ATTENTION_WIDTH", attention.projected_width()),
        ("KEY_HEADS", delta.key_heads),
        ("VALUE_HEADS", delta.value_heads),
        ("KEY_DIM", delta.key_dim),
        ("VALUE_DIM", delta.value_dim),
        ("TAPS", delta.taps),
        ("DELTA_KEYS_AT", delta.keys_at()),
        ("DELTA_VALUES_AT", delta.values_at()),
        ("CHANNELS", delta.channels()),
        ("B_AT", delta.b_at()),
        ("A_AT", delta.a_at()),
        ("DELTA_WIDTH", delta.projected_width()),
    ];
    let mut source = format!("constexpr float EPS = {:e}f;\n", config.eps);
    for (name, value) in constants {
        writeln!(source, "constexpr unsigned {name} = {value};").expect("strings take any text");
    }
    source
        + &clock_source()
        + files!("batch.cuh", "stream.cu", "linear.cu", "attention.cu", "delta.cu", "sampling.cu", "exchange.cu")
}

macro_rules! kernels {
    ($($threads:expr => $($name:ident)*;)*) => {
        /// Every kernel in `kernels/`. They are all loaded at once: loading one on first use can
        /// wait for the device, and so for a rank that waits for this one.
        pub struct Kernels {
            $($(pub $name: Kernel,)*)*
            pub collectives: CollectiveKernels,
        }

        impl Kernels {
            pub fn load(gpu: &Gpu, shard: &Shard, cache: Option<&Path>) -> Result<Self> {
                let module = compile::load(gpu, &model_source(shard), cache)?;
                let collectives = CollectiveKernels::new(gpu, &module)?;
                Ok(Self { collectives, $($($name: Kernel::new(gpu, &module, stringify!($name), $threads)?,)*)* })
            }
        }
    };
}

kernels! {
    1 => timestamp spin;
    WARP => rotate_and_cache delta_gate delta_norm;
    STATE_BLOCK => delta_recur;
    BLOCK => multiply_1 multiply_2 multiply_4 add_bias swiglu attend_split merge_splits delta_conv join_logits;
    ROW_BLOCK => embed norm_tokens norm_samples;
    SAMPLE_BLOCK => sample_tokens;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Model;

    #[test]
    #[ignore = "needs NVRTC, in the folder that STEPWATCH_NVRTC names"]
    fn external_nvrtc_compiles_every_kernel_without_spilling_registers() {
        let folder = std::env::var("STEPWATCH_NVRTC").expect("STEPWATCH_NVRTC names a folder");
        // Once loaded by path, they are also found by name.
        let _libraries = ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"]
            // SAFETY: NVIDIA's libraries have no preconditions for loading.
            .map(|file| unsafe { libloading::Library::new(Path::new(&folder).join(file)) }.unwrap());
        assert_eq!(compile::nvrtc_version().unwrap(), (13, 0));

        let shapes = [
            ("benches/shapes/qwen3.5-0.8b", 1),
            ("benches/shapes/qwen3.5-27b", 2),
            ("tests/fixtures/qwen3_5_text", 4),
            ("tests/fixtures/llama", 1),
        ];
        let models = shapes.map(|(path, ranks)| Model::random(path).unwrap().config().shard(0, ranks).unwrap());
        for source in models.iter().map(model_source).chain([clock_source()]) {
            for architecture in [80, 90] {
                let mut options = compile::options(architecture);
                options.extend(["-Xptxas=--warn-on-spills", "-Xptxas=--warning-as-error"].map(str::to_owned));
                let cubin = compile::compile(&source, &options).unwrap_or_else(|error| panic!("{error}"));
                assert!(cubin.starts_with(b"\x7fELF"));
            }
        }
    }
}
