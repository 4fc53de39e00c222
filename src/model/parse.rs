//! Reading `config.json`, and refusing what would run wrongly.

use std::f64::consts::TAU;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::{AttentionShape, Config, DeltaShape, LayerKind};
use super::error::ModelError;
use super::json::read_json;

const MAX_WIDTH: usize = 1 << 18;
const MAX_HEADS: usize = 1024;

pub(super) fn read_config(folder: &Path) -> Result<Config, ModelError> {
    let path = folder.join("config.json");
    parse(&read_json(&path)?).map_err(|cause| ModelError::file(&path, cause))
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen35,
}

/// A JSON object in which null counts as absent, and every error names its key.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl Keys<'_> {
    fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, String> {
        serde_json::from_value(self.0[key].clone()).map_err(|cause| format!("{key}: {cause}"))
    }

    fn required<T: DeserializeOwned>(self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    fn flag(self, key: &str) -> Result<bool, String> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    fn size(self, key: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Result<usize, String> {
        let size = self.optional(key)?.or(default).ok_or_else(|| format!("{key} is missing"))?;
        if !range.contains(&size) {
            return Err(format!("{key} is {size}; it must be from {} to {}", range.start(), range.end()));
        }
        Ok(size)
    }

    fn head_dim(self, key: &str, default: Option<usize>) -> Result<usize, String> {
        self.whole_vectors(key, default, Config::MAX_HEAD_DIM)
    }

    fn whole_vectors(self, key: &str, default: Option<usize>, most: usize) -> Result<usize, String> {
        match self.size(key, default, 16..=most)? {
            size if size.is_multiple_of(16) => Ok(size),
            size => Err(format!("{key} is {size}; it must be a multiple of 16")),
        }
    }

    fn positive(self, key: &str, default: Option<f64>) -> Result<f64, String> {
        match self.optional(key)?.or(default) {
            Some(number) if (number as f32).is_normal() && number > 0.0 => Ok(number),
            Some(number) => Err(format!("{key} is {number}; it must be positive and fit in 32 bits")),
            None => Err(format!("{key} is missing")),
        }
    }
}

fn parse(json: &Value) -> Result<Config, String> {
    let top = Keys(json);
    let family = match top.required::<String>("model_type")?.as_str() {
        "llama" => Family::Llama,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        "qwen3_5" | "qwen3_5_text" => Family::Qwen35,
        other => return Err(format!("model_type {other:?} is not supported; these are: qwen3_5, llama, qwen2, qwen3")),
    };
    let text = if json["text_config"].is_object() { Keys(&json["text_config"]) } else { top };
    refuse_unsupported(top)?;
    refuse_unsupported(text)?;

    let hidden = text.whole_vectors("hidden_size", None, MAX_WIDTH)?;
    let attention = attention(text, family, hidden)?;
    let layers = layers(text, family)?;
    Ok(Config {
        hidden,
        intermediate: text.size("intermediate_size", None, 1..=MAX_WIDTH)?,
        vocab: text.size("vocab_size", None, 2..=1 << 22)?,
        max_context: text.size("max_position_embeddings", Some(2048), 2..=1 << 24)?,
        delta: if layers.contains(&LayerKind::DeltaNet) { delta(text)? } else { DeltaShape::default() },
        layers,
        rope_frequencies: rope_frequencies(text, family, attention.head_dim)?,
        attention,
        eps: text.positive("rms_norm_eps", Some(1e-6))? as f32,
        norm_offset: if family == Family::Qwen35 { 1.0 } else { 0.0 },
        tied: top.flag("tie_word_embeddings")?,
        mlp_bias: family == Family::Llama && text.flag("mlp_bias")?,
    })
}

fn refuse_unsupported(keys: Keys) -> Result<(), String> {
    let quantisation = &keys.0["quantization_config"];
    if !quantisation.is_null() {
        let method = quantisation["quant_method"].as_str().unwrap_or("quantization_config");
        return Err(format!(
            "the model is quantised ({method:?}); give its bf16, f16 or f32 release, which quantize can round"
        ));
    }
    if keys.flag("use_sliding_window")? {
        return Err("use_sliding_window is not supported; only full attention is".to_owned());
    }
    match keys.optional::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(format!("hidden_act {other:?} is not supported; only silu is")),
    }
}

fn layers(text: Keys, family: Family) -> Result<Vec<LayerKind>, String> {
    let count = text.size("num_hidden_layers", None, 1..=512)?;
    let Some(names) = text.optional::<Vec<String>>("layer_types")? else {
        let interval =
            if family == Family::Qwen35 { text.size("full_attention_interval", Some(4), 1..=512)? } else { 1 };
        let kind = |n: usize| if n.is_multiple_of(interval) { LayerKind::Attention } else { LayerKind::DeltaNet };
        return Ok((1..=count).map(kind).collect());
    };
    if names.len() != count {
        return Err(format!("layer_types has {} entries but num_hidden_layers is {count}", names.len()));
    }
    let kind = |name: &String| match name.as_str() {
        "full_attention" => Ok(LayerKind::Attention),
        "linear_attention" if family == Family::Qwen35 => Ok(LayerKind::DeltaNet),
        other => {
            Err(format!("layer type {other:?} is not supported; full_attention and Qwen3.5's linear_attention are"))
        }
    };
    names.iter().map(kind).collect()
}

fn attention(text: Keys, family: Family, hidden: usize) -> Result<AttentionShape, String> {
    let query_heads = text.size("num_attention_heads", None, 1..=MAX_HEADS)?;
    let kv_heads = text.size("num_key_value_heads", Some(query_heads), 1..=MAX_HEADS)?;
    if !query_heads.is_multiple_of(kv_heads) {
        return Err(format!("num_key_value_heads ({kv_heads}) must divide num_attention_heads ({query_heads})"));
    }
    let default_head_dim = match family {
        Family::Llama | Family::Qwen2 => hidden / query_heads,
        Family::Qwen3 => 128,
        Family::Qwen35 => 256,
    };
    let bias = text.flag("attention_bias")?;
    Ok(AttentionShape {
        query_heads,
        kv_heads,
        head_dim: text.head_dim("head_dim", Some(default_head_dim))?,
        gated: family == Family::Qwen35,
        qk_norm: matches!(family, Family::Qwen3 | Family::Qwen35),
        qkv_bias: bias || family == Family::Qwen2,
        out_bias: bias && family != Family::Qwen2,
    })
}

fn delta(text: Keys) -> Result<DeltaShape, String> {
    let key_heads = text.size("linear_num_key_heads", None, 1..=MAX_HEADS)?;
    let value_heads = text.size("linear_num_value_heads", None, 1..=MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(format!("linear_num_key_heads ({key_heads}) must divide linear_num_value_heads ({value_heads})"));
    }
    Ok(DeltaShape {
        key_heads,
        value_heads,
        key_dim: text.head_dim("linear_key_head_dim", None)?,
        value_dim: text.head_dim("linear_value_head_dim", None)?,
        taps: text.size("linear_conv_kernel_dim", Some(4), 2..=DeltaShape::MAX_TAPS)?,
    })
}

fn rope_frequencies(text: Keys, family: Family, head_dim: usize) -> Result<Vec<f32>, String> {
    // Older files keep theta at the top level and the rest under `rope_scaling`, which transformers
    // prefers when a file has both.
    let parameters = Keys(&text.0["rope_parameters"]);
    let rope = if text.0["rope_scaling"].is_object() { Keys(&text.0["rope_scaling"]) } else { parameters };
    let number = |key, default| {
        let outer = text.positive(key, Some(default))?;
        rope.positive(key, Some(parameters.positive(key, Some(outer))?))
    };
    let theta = number("rope_theta", 10_000.0)?;
    let share = if family == Family::Qwen35 { number("partial_rotary_factor", 0.25)? } else { 1.0 };
    let rotated = (head_dim as f64 * share) as usize;
    if rotated > head_dim || !rotated.is_multiple_of(2) {
        return Err(format!("partial_rotary_factor {share} must select an even part of head_dim {head_dim}"));
    }
    let plain = (0..rotated / 2).map(|pair| theta.powf(-2.0 * pair as f64 / rotated as f64));

    match rope.optional::<String>("rope_type")?.or(rope.optional("type")?).as_deref() {
        None | Some("default") => Ok(plain.map(|frequency| frequency as f32).collect()),
        Some("llama3") => {
            let factor = rope.positive("factor", None)?;
            let trained = rope.positive("original_max_position_embeddings", None)?;
            let low = rope.positive("low_freq_factor", None)?;
            let high = rope.positive("high_freq_factor", None)?;
            if high <= low {
                return Err(format!("high_freq_factor ({high}) must be above low_freq_factor ({low})"));
            }
            let scale = |frequency: f64| {
                let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (frequency * (kept + (1.0 - kept) / factor)) as f32
            };
            Ok(plain.map(scale).collect())
        }
        Some(other) => Err(format!("rope type {other:?} is not supported; default and llama3 are")),
    }
}
