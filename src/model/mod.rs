//! Qwen3.5, Llama, Qwen2, Qwen3 and Granite decoders, dense or with experts, written once for every device.
//!
//! This module reads the config and the checkpoint, cuts out a rank's slice, and walks the layers.
//! The arithmetic belongs to a `Device`.

mod checkpoint;
mod config;
mod experts;
mod files;
mod folder;
mod forward;
mod parse;
mod scheme;
mod shard;
mod tensor;
mod weight_file;
mod weights;

#[cfg(feature = "hub")]
pub(crate) use checkpoint::{INDEX, SINGLE_FILE, weight_files};
pub(crate) use config::{AttentionShape, Config, DeltaShape, ExpertShape, LayerKind};
pub(crate) use experts::MixtureSource;
pub use files::ModelError;
#[cfg(feature = "text")]
pub(crate) use files::{read_json, read_json_if_present};
pub use folder::Model;
pub(crate) use forward::{Device, decoder, embed, layer, lm_head};
pub(crate) use scheme::{Factor, FloatKind, Levels, Scheme};
pub(crate) use shard::Shard;
pub(crate) use tensor::MatrixSource;
pub(crate) use weights::{Attention, DeltaNet, HeadWeights, Mixer, Mlp, Store, Weights};
