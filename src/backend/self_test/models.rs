//! Tiny models that each add one operation to those before, so that a mismatch names the operation at fault.

use std::fmt::Display;

use crate::Model;
use crate::model::{AttentionShape, Config, DeltaShape, ExpertShape, LayerKind};

/// Larger than one GPU block's part of the vocabulary, and than the rows that a GPU multiplies in one iteration.
const LARGE_VOCAB: usize = 4501;
/// These two widths are a little larger than one iteration of a GPU kernel's loop over a row.
const LARGE_HIDDEN: usize = 1040;
const LARGE_INTERMEDIATE: usize = 2156;

pub struct Stage {
    pub operation: &'static str,
    /// An untested operation that also runs in this model, with its output weights set to zero.
    zeroed: Option<&'static str>,
    pub model: Model,
}

impl Stage {
    /// Names the zeroed operation as a suspect too, since zero weights do not hide its NaN or its device error.
    pub fn with_zeroed_suspect(&self, cause: impl Display) -> String {
        match self.zeroed {
            Some(other) => format!("{cause}; the cause may also be {other}, which runs before it"),
            None => cause.to_string(),
        }
    }
}

/// Qwen3.5's head sizes, for a check without a model.
pub fn default_shape() -> Config {
    Config {
        hidden: 64,
        intermediate: 16,
        experts: None,
        vocab: 64,
        max_context: 128,
        layers: vec![LayerKind::DeltaNet, LayerKind::Attention],
        attention: AttentionShape {
            query_heads: 8,
            kv_heads: 2,
            head_dim: 256,
            score_scale: 1.0 / 16.0,
            gated: true,
            qk_norm: true,
            qkv_bias: false,
            out_bias: false,
        },
        delta: DeltaShape { key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128, taps: 4 },
        rope_frequencies: (0..32).map(|pair| 1e7f32.powf(-pair as f32 / 32.0)).collect(),
        rope_scale: 1.0,
        embedding_scale: 1.0,
        logit_scale: 1.0,
        eps: 1e-6,
        norm_offset: 1.0,
        tied: false,
        mlp_bias: false,
    }
}

/// A tiny model with the head sizes of `shard`, and the same number of query heads per KV head.
fn tiny(shard: &Config, ranks: usize, layer: Option<LayerKind>) -> Config {
    let Config { attention, delta, .. } = *shard;
    let kv_heads = 2 * ranks;
    let key_heads = delta.key_heads.min(2) * ranks;
    let value_heads = key_heads * delta.value_heads.checked_div(delta.key_heads).unwrap_or(0);
    Config {
        hidden: 64,
        intermediate: 8 * ranks,
        experts: None,
        embedding_scale: 1.0,
        vocab: 128 * ranks,
        max_context: 128,
        layers: layer.into_iter().collect(),
        attention: AttentionShape {
            query_heads: attention.query_heads / attention.kv_heads * kv_heads,
            kv_heads,
            ..attention
        },
        delta: DeltaShape { key_heads, value_heads, ..delta },
        tied: false,
        ..shard.clone()
    }
}

/// A model for callers that need one but never run it.
pub fn smallest_model(ranks: usize) -> Model {
    Model::synthetic(tiny(&default_shape(), ranks, None), weight_std)
}

/// The first stage has no layers, and a vocabulary large enough to try sampling on.
pub fn stages(shard: &Config, ranks: usize) -> Vec<Stage> {
    let mixers = [(LayerKind::Attention, "attention"), (LayerKind::DeltaNet, "DeltaNet")];
    let mixers: Vec<_> = mixers.into_iter().filter(|(kind, _)| shard.layers.contains(kind)).collect();
    let (first_mixer, its_name) = mixers[0];
    let head = Config { hidden: LARGE_HIDDEN, vocab: LARGE_VOCAB, ..tiny(shard, ranks, None) };
    let mlp = Config { intermediate: LARGE_INTERMEDIATE * ranks, ..tiny(shard, ranks, Some(first_mixer)) };
    let without_mixer = |name: &str, shape: &[usize]| if is_mixer_output(name) { 0.0 } else { weight_std(name, shape) };

    let mut stages = vec![
        Stage { operation: "the embedding and the head", zeroed: None, model: Model::synthetic(head, weight_std) },
        Stage { operation: "the MLP", zeroed: Some(its_name), model: Model::synthetic(mlp, without_mixer) },
    ];
    if let Some(experts) = &shard.experts {
        // Every expert is chosen, since rounding may decide a near tie differently on each device.
        let experts = ExpertShape {
            count: 5,
            active: 5,
            width: 140 * ranks,
            shared_width: experts.shared_width.min(20) * ranks,
            dense_layers: Vec::new(),
            ..experts.clone()
        };
        let config = Config { experts: Some(experts), ..tiny(shard, ranks, Some(first_mixer)) };
        let model = Model::synthetic(config, without_mixer);
        stages.push(Stage { operation: "the experts", zeroed: Some(its_name), model });
    }
    stages.extend(mixers.into_iter().map(|(kind, operation)| Stage {
        operation,
        zeroed: None,
        model: Model::synthetic(tiny(shard, ranks, Some(kind)), weight_std),
    }));
    stages
}

fn is_mixer_output(name: &str) -> bool {
    name.contains(".o_proj.") || name.contains(".out_proj.")
}

/// A tensor's standard deviation. Activations stay near 1, where every part of an operation shows
/// in its result, and a mixer outweighs the embedding.
fn weight_std(name: &str, shape: &[usize]) -> f32 {
    let inputs = shape[shape.len() - 1];
    match shape {
        [_] => 0.3,
        _ if name.contains("embed_tokens") => 1.0,
        _ if is_mixer_output(name) => 4.0 / (inputs as f32).sqrt(),
        _ => 1.0 / (inputs as f32).sqrt(),
    }
}
