//! The `config.json` that a GGUF file's keys stand for.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::header::TensorEntry;
use super::keys::{FromValue, Keys};

/// Each architecture, with its `model_type`.
const ARCHITECTURES: [(&str, &str); 7] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("granitemoe", "granitemoe"),
];

/// Keys that carry over as they are, where the file has them.
const SIZES: [(&str, &str); 14] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("full_attention_interval", "full_attention_interval"),
];
const NUMBERS: [(&str, &str); 6] = [
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
const ROPE_NUMBERS: [(&str, &str); 5] = [
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

/// The keys under an architecture's name.
struct ModelKeys<'a> {
    keys: &'a Keys,
    architecture: &'a str,
}

impl<'a> ModelKeys<'a> {
    fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, String> {
        self.keys.optional(&format!("{}.{key}", self.architecture))
    }

    fn required<T: FromValue<'a>>(&self, key: &str) -> Result<T, String> {
        self.keys.required(&format!("{}.{key}", self.architecture))
    }

    fn copy<T: FromValue<'a> + Into<Value>>(&self, names: &[(&str, &str)], to: &mut Value) -> Result<(), String> {
        for (key, name) in names {
            if let Some(value) = self.optional::<T>(key)? {
                to[name] = value.into();
            }
        }
        Ok(())
    }
}

pub(super) fn config(keys: &Keys, tensors: &HashMap<String, (usize, TensorEntry)>) -> Result<Value, String> {
    let architecture: &str = keys.required("general.architecture")?;
    let Some((_, model_type)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(format!("the architecture {architecture:.80?} is not supported; these are: {known}"));
    };
    if let Some(key) = keys.0.keys().filter(|key| key.contains("hadamard")).min() {
        return Err(format!(
            "{key:.80?} shows weights with a Hadamard transform, which is not supported; use a file without one"
        ));
    }
    let own = ModelKeys { keys, architecture };
    if !architecture.contains("moe") && own.optional::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        return Err(format!("{architecture} with experts is not supported; qwen3moe, qwen35moe and granitemoe are"));
    }
    refuse_other_attention(&own)?;
    let blocks: usize = own.required("block_count")?;
    let block_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    if let Some(name) = tensors.keys().filter(|name| block_of(name) >= Some(blocks)).min() {
        return Err(format!("{architecture}.block_count is {blocks}, but there is a tensor {name:.80?}"));
    }
    let layers = blocks.saturating_sub(own.optional("nextn_predict_layers")?.unwrap_or(0));
    let (_, embedding) = tensors.get("token_embd.weight").ok_or("tensor token_embd.weight is missing")?;
    let has = |name: &str| tensors.contains_key(name);
    let head_dim =
        own.required::<usize>("embedding_length")?.checked_div(own.required("attention.head_count")?).unwrap_or(0);
    let head_dim: usize = own.optional("attention.key_length")?.unwrap_or(head_dim);
    let rotated: usize = own.optional("rope.dimension_count")?.unwrap_or(head_dim);
    let dense_layers = (0..layers.min(tensors.len())).filter(|layer| has(&format!("blk.{layer}.ffn_down.weight")));
    let mut config = json!({
        "model_type": model_type,
        "num_hidden_layers": layers,
        "vocab_size": embedding.shape.first(),
        "head_dim": head_dim,
        // The half keeps the product with the size from being rounded down.
        "partial_rotary_factor": (rotated as f64 + 0.5) / head_dim as f64,
        "tie_word_embeddings": !has("output.weight"),
        "attention_bias": tensors.keys().any(|name| name.ends_with(".attn_q.bias")),
        "mlp_bias": has("blk.0.ffn_down.bias"),
        "mlp_only_layers": dense_layers.collect::<Vec<_>>(),
        "norm_topk_prob": own.optional("expert_weights_norm")?.unwrap_or(true),
        "rope_scaling": rope_scaling(&own)?,
    });
    own.copy::<usize>(&SIZES, &mut config)?;
    own.copy::<f64>(&NUMBERS, &mut config)?;
    if let Some(width) = own.optional::<usize>("ssm.inner_size")? {
        config["linear_value_head_dim"] = width.checked_div(own.required("ssm.time_step_rank")?).into();
    }
    if let Some(recurrent) = own.optional::<Vec<bool>>("attention.recurrent_layers")? {
        let kind = |is_recurrent: &bool| if *is_recurrent { "linear_attention" } else { "full_attention" };
        config["layer_types"] = recurrent.iter().take(layers.min(tensors.len())).map(kind).collect();
    }
    if rotated != head_dim && !architecture.starts_with("qwen35") {
        return Err(format!(
            "{architecture}.rope.dimension_count is {rotated}; it must be the heads' size of {head_dim}"
        ));
    }
    Ok(config)
}

fn refuse_other_attention(own: &ModelKeys) -> Result<(), String> {
    let pools = own.optional::<usize>("pooling_type")?.is_some_and(|kind| kind > 0);
    if pools || own.optional("attention.causal")? == Some(false) {
        return Err("it is an embedding or reranking model, which is not supported; use one that generates text".into());
    }
    let context = own.optional("context_length")?.unwrap_or(usize::MAX);
    match own.optional::<usize>("attention.sliding_window")? {
        Some(window) if (1..context).contains(&window) => {
            Err(format!("{}.attention.sliding_window is not supported", own.architecture))
        }
        _ => Ok(()),
    }
}

/// A factor with no type is linear, as it was before there were types.
fn rope_scaling(own: &ModelKeys) -> Result<Value, String> {
    let kind = own.optional("rope.scaling.type")?.unwrap_or("linear");
    let mut scaling = json!({"rope_type": kind});
    own.copy::<f64>(&ROPE_NUMBERS, &mut scaling)?;
    if kind == "none" || (kind == "linear" && scaling["factor"].as_f64().is_none_or(|factor| factor == 0.0)) {
        return Ok(Value::Null);
    }
    own.copy::<usize>(&[("rope.scaling.original_context_length", "original_max_position_embeddings")], &mut scaling)?;
    own.copy::<bool>(&[("rope.scaling.yarn_truncate", "truncate")], &mut scaling)?;
    Ok(scaling)
}
