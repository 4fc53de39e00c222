//! A GGUF file's tensors under transformers' names, with the converter's changes undone.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::blocks::{BlockRows, TensorType};
use super::header::TensorEntry;
use crate::model::checkpoint::{Checkpoint, Names};
use crate::model::config::Config;
use crate::model::files::ModelError;
use crate::model::tensor::{Order, Place, Tensor, Transposition};
use crate::model::weight_file::{FileReader, WeightFile};

/// Llama 3's scaling of RoPE: a divisor for each frequency.
const ROPE_FACTORS: &str = "rope_freqs";

const OUTSIDE_LAYERS: [(&str, &str); 4] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    (ROPE_FACTORS, ROPE_FACTORS),
];

/// The draft head's own modules, which the file keeps in the layer after the last.
const OF_DRAFT_HEAD: [(&str, &str); 4] = [
    ("fc", "nextn.eh_proj"),
    ("pre_fc_norm_embedding", "nextn.enorm"),
    ("pre_fc_norm_hidden", "nextn.hnorm"),
    ("norm", "nextn.shared_head_norm"),
];

/// A layer's modules. One that is listed twice is stored under either name.
const OF_LAYER: [(&str, &str); 30] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

/// Newer files join the rows of several modules.
const JOINED: [(&str, &[&str]); 3] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
];

#[derive(Debug)]
pub(super) struct GgufTensors {
    pub files: Vec<Arc<WeightFile>>,
    /// Each tensor by name, with the index of its file.
    pub entries: HashMap<String, (usize, TensorEntry)>,
    /// Whether the converter interleaved the two halves of each query and key head.
    pub interleaves_heads: bool,
    /// Set once it has been [located](Checkpoint::locate).
    pub config: Option<Config>,
}

/// Where a tensor of transformers' is.
struct Stored {
    name: String,
    module: &'static str,
    /// All the modules whose rows the stored tensor has, in order.
    parts: &'static [&'static str],
}

impl GgufTensors {
    /// A tensor that nothing reads, such as a scale or a bias of a newer format, would leave every answer wrong.
    pub fn refuse_unknown(&self) -> Result<(), ModelError> {
        let mut modules = Vec::from_iter(OUTSIDE_LAYERS.iter().chain(&OF_LAYER).map(|(_, module)| *module));
        modules.extend(JOINED.map(|(module, _)| module));
        let is_known = |name: &&String| {
            let own =
                name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name.as_str(), |(_, own)| own);
            let (module, suffix) = split_suffix(own);
            let may_have_bias = own != name.as_str() && !module.ends_with("exps");
            // A draft head's tensors change no answer.
            module.starts_with("nextn.") || (modules.contains(&module) && (suffix != ".bias" || may_have_bias))
        };
        let Some(name) = self.entries.keys().filter(|name| !is_known(name)).min() else { return Ok(()) };
        Err(self.files[0]
            .error(format!("tensor {name:.80?} is not one of this architecture's; convert the model again")))
    }

    fn config(&self) -> &Config {
        self.config.as_ref().expect("a checkpoint is located before it is read")
    }

    /// The names that the file might have for transformers' `name`, the likeliest first.
    fn candidates(&self, name: &str) -> Vec<Stored> {
        let (module, suffix) = split_suffix(name);
        let suffix = match module.rsplit('.').next() {
            Some("A_log") => "",
            Some("dt_bias") => ".bias",
            _ if suffix.is_empty() => ".weight",
            _ => suffix,
        };
        let draft_layer = self.config().layers.len();
        let in_layer = module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
        let (prefix, table, module): (String, &'static [_], _) = match (in_layer, module.strip_prefix("mtp.")) {
            (Some((layer, own)), _) => (format!("blk.{layer}."), &OF_LAYER, own),
            (_, Some(own)) => match own.strip_prefix("layers.0.") {
                Some(own) => (format!("blk.{draft_layer}."), &OF_LAYER, own),
                None => (format!("blk.{draft_layer}."), &OF_DRAFT_HEAD, own),
            },
            _ => (String::new(), &OUTSIDE_LAYERS, module),
        };
        let mut candidates = Vec::new();
        for (_, module) in table.iter().filter(|(known, _)| *known == module) {
            let joined = JOINED.into_iter().filter(|(_, parts)| parts.contains(module));
            for (name, parts) in [(*module, std::slice::from_ref(module))].into_iter().chain(joined) {
                candidates.push(Stored { name: format!("{prefix}{name}{suffix}"), module, parts });
            }
        }
        candidates
    }

    /// How the converter moved the rows and the columns of `module`.
    fn transpositions(&self, module: &str) -> [Option<Transposition>; 2] {
        let Config { attention, delta, .. } = self.config();
        let halves = self.interleaves_heads.then_some(Transposition {
            start: 0,
            major: 2,
            minor: attention.head_dim / 2,
            run: 1,
        });
        // The file cycles through the key heads, where transformers keeps the value heads of each together.
        let value_heads = |start, run| {
            let has_several = delta.value_heads > delta.key_heads;
            has_several.then(|| Transposition {
                start,
                major: delta.key_heads,
                minor: delta.value_heads / delta.key_heads,
                run,
            })
        };
        match module {
            "attn_q" | "attn_k" => [halves, None],
            "attn_qkv" | "ssm_conv1d" => [value_heads(delta.values_at(), delta.value_dim), None],
            "attn_gate" => [value_heads(0, delta.value_dim), None],
            "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt" => [value_heads(0, 1), None],
            "ssm_out" => [None, value_heads(0, delta.value_dim)],
            _ => [None, None],
        }
    }

    /// The rows of a module that may be [`JOINED`] with others.
    fn rows_of(&self, module: &str) -> usize {
        let Config { attention, delta, .. } = self.config();
        match module {
            "attn_q" => attention.keys_at(),
            "attn_k" | "attn_v" => attention.kv_heads * attention.head_dim,
            "attn_qkv" => delta.channels(),
            "attn_gate" => delta.mixed_width(),
            _ => delta.value_heads,
        }
    }
}

fn split_suffix(name: &str) -> (&str, &str) {
    let module = name.strip_suffix(".weight").or_else(|| name.strip_suffix(".bias")).unwrap_or(name);
    name.split_at(module.len())
}

impl Checkpoint for GgufTensors {
    fn files(&self) -> &[Arc<WeightFile>] {
        &self.files
    }

    fn has(&self, name: &str) -> bool {
        self.candidates(name).iter().any(|stored| self.entries.contains_key(&stored.name))
    }

    fn tensor(&self, files: &[Arc<FileReader>], name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let candidates = self.candidates(name);
        let Some((stored, (file, entry))) =
            candidates.iter().find_map(|stored| Some((stored, self.entries.get(&stored.name)?)))
        else {
            return Err(
                files[0].error(format!("tensor {} is missing", candidates.first().map_or(name, |first| &first.name)))
            );
        };
        let place = Place { file: Arc::clone(&files[*file]), offset: entry.offset };
        let mut expected = shape.to_vec();
        let others = stored.parts.iter().filter(|&&part| part != stored.module);
        expected[0] += others.map(|part| self.rows_of(part)).sum::<usize>();
        let without_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        if without_ones(&entry.shape) != without_ones(&expected) {
            let cause =
                format!("tensor {} has shape {:?}, but the file's keys imply {expected:?}", stored.name, entry.shape);
            return Err(place.file.error(cause));
        }

        let mut tensor = match entry.kind {
            TensorType::Floats(kind) => Tensor::floats(&stored.name, shape, place, kind),
            TensorType::Blocks(kind) => {
                Tensor::coded(&stored.name, shape, BlockRows { place, kind, width: shape[shape.len() - 1] })
            }
        };
        let [of_rows, of_columns] = self.transpositions(stored.module);
        let earlier = stored.parts.iter().take_while(|&&part| part != stored.module);
        tensor.row_order = Order { first: earlier.map(|part| self.rows_of(part)).sum(), transposition: of_rows };
        tensor.column_order = Order { first: 0, transposition: of_columns };
        if stored.module == "ssm_a" {
            tensor.restore = |negated_rate| (-negated_rate).max(f32::MIN_POSITIVE).ln();
        }
        if shape.len() > 1 {
            tensor.keep_every_bit()?;
        }
        Ok(tensor)
    }

    fn locate(&mut self, config: &mut Config) -> Result<Names, ModelError> {
        // The converter has added it to the norms.
        config.norm_offset = 0.0;
        self.config = Some(config.clone());
        let name = format!("{ROPE_FACTORS}.weight");
        if self.has(&name) {
            let reader = (self as &dyn Checkpoint).reader();
            let divisors = reader.tensor(&name, &[config.rope_frequencies.len()])?.to_f32()?;
            config.rope_frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        Ok(Names::default())
    }

    fn quantization(&self) -> Option<String> {
        let block_name = |(_, entry): &(usize, TensorEntry)| {
            if let TensorType::Blocks(kind) = entry.kind { Some(kind.name) } else { None }
        };
        let names: BTreeSet<&str> = self.entries.values().filter_map(block_name).collect();
        (!names.is_empty()).then(|| Vec::from_iter(names).join("+"))
    }
}
