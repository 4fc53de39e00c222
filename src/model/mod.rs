//! Qwen3.5, Llama, Qwen2, Qwen3 and Granite decoders, dense or with experts, written once for every device.
//!
//! This module reads the config and the checkpoint, cuts out a rank's slice, and walks the layers.
//! The arithmetic belongs to a `Device`.

mod checkpoint;
mod config;
mod encoding;
mod experts;
mod files;
mod folder;
mod forward;
mod gguf;
mod handle;
mod matrix_source;
mod parse;
mod shard;
mod source;
mod tensor;
#[cfg(test)]
mod tests;
mod weight_file;
mod weights;

pub(crate) use config::{AttentionShape, Config, DeltaShape, ExpertShape, LayerKind};
pub(crate) use encoding::{
    CodedGroup, E4M3_PER_F16, Encoding, Factor, FloatKind, GROUP, Levels, Scheme, e4m3_as_f16, zero_point_shift,
};
pub(crate) use experts::MixtureSource;
pub use files::ModelError;
#[cfg(feature = "hub")]
pub(crate) use folder::{INDEX, SINGLE_FILE, weight_files};
pub(crate) use forward::{Device, decoder, embed, layer, lm_head};
#[cfg(feature = "hub")]
pub(crate) use gguf::{is_model_file, split_names};
pub use handle::Model;
#[cfg(feature = "text")]
pub(crate) use handle::open_source;
pub(crate) use matrix_source::MatrixSource;
pub(crate) use shard::Shard;
#[cfg(feature = "text")]
pub(crate) use source::Source;
pub(crate) use weights::{Attention, DeltaNet, HeadWeights, Mixer, Mlp, Store, Weights};
