//! Reading `config.json`, and refusing what would run wrongly.

use std::f64::consts::TAU;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::{AttentionShape, Config, DeltaShape, ExpertShape, LayerKind};
use super::files::ModelError;
use super::folder::Quantization;
use super::source::Source;

const MAX_WIDTH: usize = 1 << 18;
const MAX_HEADS: usize = 1024;
const MAX_LAYERS: usize = 512;

pub(super) fn read_config(source: &dyn Source) -> Result<Config, ModelError> {
    const NAME: &str = "config.json";
    parse(&source.json(NAME)?).map_err(|cause| source.error(NAME, cause))
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen35,
    Granite,
}

fn parse(json: &Value) -> Result<Config, String> {
    let top = Keys(json);
    let model_type: String = top.required("model_type")?;
    let family = match model_type.as_str() {
        "llama" => Family::Llama,
        "qwen2" => Family::Qwen2,
        "qwen3" | "qwen3_moe" => Family::Qwen3,
        "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => Family::Qwen35,
        "granitemoe" => Family::Granite,
        other => {
            let known = "qwen3_5, llama, qwen2, qwen3, qwen3_5_moe, qwen3_moe, granitemoe";
            return Err(format!("model_type {other:?} is not supported; these are: {known}"));
        }
    };
    let text = if json["text_config"].is_object() { Keys(&json["text_config"]) } else { top };
    Quantization::of(json)?;
    refuse_unsupported(top)?;
    refuse_unsupported(text)?;

    let hidden = text.whole_vectors("hidden_size", None, MAX_WIDTH)?;
    let attention = attention(text, family, hidden)?;
    let layers = layers(text, family)?;
    let experts = model_type.contains("moe").then(|| experts(text, family, layers.len())).transpose()?;
    let has_dense_layers = experts.as_ref().is_none_or(|experts| !experts.dense_layers.is_empty());
    let positions = text.size("max_position_embeddings", Some(2048), 2..=Config::MAX_CONTEXT)?;
    let rope = Rope::read(text, attention.head_dim, positions, family == Family::Qwen35)?;
    let config = Config {
        hidden,
        intermediate: if has_dense_layers { text.size("intermediate_size", None, 1..=MAX_WIDTH)? } else { 0 },
        experts,
        vocab: text.size("vocab_size", None, 2..=1 << 22)?,
        max_context: rope.context,
        delta: if layers.contains(&LayerKind::DeltaNet) { delta(text)? } else { DeltaShape::default() },
        layers,
        rope_frequencies: rope.frequencies,
        rope_scale: rope.scale,
        embedding_scale: 1.0,
        logit_scale: 1.0,
        attention,
        eps: text.positive("rms_norm_eps", Some(1e-6))? as f32,
        norm_offset: if family == Family::Qwen35 { 1.0 } else { 0.0 },
        tied: top.flag("tie_word_embeddings")?,
        mlp_bias: family == Family::Llama && text.flag("mlp_bias")?,
    };
    if family == Family::Granite { with_multipliers(config, text) } else { Ok(config) }
}

fn refuse_unsupported(keys: Keys) -> Result<(), String> {
    if keys.flag("use_sliding_window")? {
        return Err("use_sliding_window is not supported; only full attention is".to_owned());
    }
    match keys.optional::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(format!("hidden_act {other:?} is not supported; only silu is")),
    }
}

fn layers(text: Keys, family: Family) -> Result<Vec<LayerKind>, String> {
    let count = text.size("num_hidden_layers", None, 1..=MAX_LAYERS)?;
    let Some(names) = text.optional::<Vec<String>>("layer_types")? else {
        let interval =
            if family == Family::Qwen35 { text.size("full_attention_interval", Some(4), 1..=MAX_LAYERS)? } else { 1 };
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
        Family::Qwen3 if text.0["model_type"] == "qwen3" => 128,
        Family::Qwen35 => 256,
        _ => hidden / query_heads,
    };
    let head_dim = text.head_dim("head_dim", Some(default_head_dim))?;
    let bias = text.flag("attention_bias")?;
    Ok(AttentionShape {
        query_heads,
        kv_heads,
        head_dim,
        score_scale: (head_dim as f32).sqrt().recip(),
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

fn experts(text: Keys, family: Family, layers: usize) -> Result<ExpertShape, String> {
    let count = text.size("num_experts", text.optional("num_local_experts")?, 1..=ExpertShape::MAX_COUNT)?;
    let width = if family == Family::Granite { "intermediate_size" } else { "moe_intermediate_size" };
    let mut shape = ExpertShape {
        count,
        active: text.size("num_experts_per_tok", None, 1..=count)?,
        width: text.size(width, None, 1..=MAX_WIDTH)?,
        shared_width: 0,
        renormalizes: true,
        dense_layers: Vec::new(),
    };
    if family == Family::Qwen35 {
        shape.shared_width = text.size("shared_expert_intermediate_size", None, 0..=MAX_WIDTH)?;
    }
    if family == Family::Qwen3 {
        let listed: Vec<usize> = text.optional("mlp_only_layers")?.unwrap_or_default();
        let step = text.size("decoder_sparse_step", Some(1), 1..=MAX_LAYERS)?;
        shape.dense_layers = (0..layers).filter(|layer| listed.contains(layer) || (layer + 1) % step != 0).collect();
        shape.renormalizes = text.flag("norm_topk_prob")?;
    }
    Ok(shape)
}

/// Granite multiplies every layer's output by `residual_multiplier`. Only RMS norms read the residual stream, so
/// dividing the whole stream by that multiplier gives an equivalent model in which only the embedding and epsilon are
/// scaled.
fn with_multipliers(mut config: Config, text: Keys) -> Result<Config, String> {
    let multiplier = |key| text.positive(key, Some(1.0)).map(|number| number as f32);
    let residual = multiplier("residual_multiplier")?;
    config.embedding_scale = multiplier("embedding_multiplier")? / residual;
    config.eps /= residual * residual;
    config.logit_scale = multiplier("logits_scaling")?.recip();
    config.attention.score_scale = multiplier("attention_multiplier")?;
    Ok(config)
}

/// RoPE's frequencies, after any scaling for a longer context.
struct Rope {
    frequencies: Vec<f32>,
    /// Multiplies the rotated entries.
    scale: f32,
    context: usize,
}

impl Rope {
    /// `positions` is the config's `max_position_embeddings`. With `is_partial`, RoPE rotates only part of each head.
    fn read(text: Keys, head_dim: usize, positions: usize, is_partial: bool) -> Result<Self, String> {
        // Older files keep theta at the top level and the rest under `rope_scaling`, which transformers
        // prefers when a file has both.
        let parameters = Keys(&text.0["rope_parameters"]);
        let rope = if text.0["rope_scaling"].is_object() { Keys(&text.0["rope_scaling"]) } else { parameters };
        let number = |key, default| {
            let outer = text.positive(key, Some(default))?;
            rope.positive(key, Some(parameters.positive(key, Some(outer))?))
        };
        let share = if is_partial { number("partial_rotary_factor", 0.25)? } else { 1.0 };
        let rotated = (head_dim as f64 * share) as usize;
        if rotated > head_dim || !rotated.is_multiple_of(2) {
            return Err(format!("partial_rotary_factor {share} must select an even part of head_dim {head_dim}"));
        }
        let plain = UnscaledRope { theta: number("rope_theta", 10_000.0)?, rotated: rotated as f64, positions };
        let original = || {
            const KEY: &str = "original_max_position_embeddings";
            text.positive(KEY, Some(rope.positive(KEY, Some(positions as f64))?))
        };

        match rope.optional::<String>("rope_type")?.or(rope.optional("type")?).as_deref() {
            // Dynamic scaling starts only past `positions`, where the context ends.
            None | Some("default" | "dynamic") => Ok(plain.scaled(1.0, |_, _| 1.0)),
            Some("linear") => Ok(plain.scaled(rope.positive("factor", None)?, |_, _| 0.0)),
            Some("llama3") => plain.llama3(rope, original()?),
            Some("yarn") => plain.yarn(rope, original()?),
            Some(other) => {
                Err(format!("rope type {other:?} is not supported; default, linear, dynamic, llama3 and yarn are"))
            }
        }
    }
}

/// RoPE before any scaling.
struct UnscaledRope {
    theta: f64,
    rotated: f64,
    positions: usize,
}

impl UnscaledRope {
    /// Scales each frequency `f` to `f · (k + (1 − k) / factor)`, where `k = kept(pair, f)` is clamped to 0..=1.
    fn scaled(&self, factor: f64, kept: impl Fn(f64, f64) -> f64) -> Rope {
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / self.rotated);
            let kept = kept(pair as f64, plain).clamp(0.0, 1.0);
            (plain * (kept + (1.0 - kept) / factor)) as f32
        };
        Rope {
            frequencies: (0..self.rotated as usize / 2).map(frequency).collect(),
            scale: 1.0,
            context: self.positions,
        }
    }

    fn llama3(&self, rope: Keys, original: f64) -> Result<Rope, String> {
        let low = rope.positive("low_freq_factor", None)?;
        let high = rope.positive("high_freq_factor", None)?;
        if high <= low {
            return Err(format!("high_freq_factor ({high}) must be above low_freq_factor ({low})"));
        }
        Ok(self
            .scaled(rope.positive("factor", None)?, |_, frequency| (original * frequency / TAU - low) / (high - low)))
    }

    fn yarn(&self, rope: Keys, original: f64) -> Result<Rope, String> {
        let factor = rope.positive("factor", Some(self.positions as f64 / original))?;
        // For these keys, 0 means absent.
        let given = |key| rope.optional::<f64>(key).map(|number| number.filter(|&number| number > 0.0));

        let pair_that_turns = |turns: f64| self.rotated * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let mut first = pair_that_turns(given("beta_fast")?.unwrap_or(32.0)).max(0.0);
        let mut last = pair_that_turns(given("beta_slow")?.unwrap_or(1.0)).min(self.rotated - 1.0);
        if rope.optional("truncate")?.unwrap_or(true) {
            first = first.floor();
            last = last.ceil();
        }
        let ramp = if first == last { 0.001 } else { last - first };

        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
        let implied = match (given("mscale")?, given("mscale_all_dim")?) {
            (Some(weight), Some(of_all)) => growth(weight) / growth(of_all),
            _ => growth(1.0),
        };
        Ok(Rope {
            scale: rope.positive("attention_factor", Some(implied))? as f32,
            // Qwen's model cards turn YaRN on and leave `max_position_embeddings` as it was.
            context: ((original * factor) as usize).clamp(self.positions, Config::MAX_CONTEXT),
            ..self.scaled(factor, |pair, _| 1.0 - (pair - first) / ramp)
        })
    }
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

    fn whole_vectors(self, key: &str, default: Option<usize>, max: usize) -> Result<usize, String> {
        match self.size(key, default, 16..=max)? {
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
