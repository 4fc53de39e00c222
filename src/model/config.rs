//! A decoder's shape. The differences between model families are reduced to fields.

use crate::backend::Traffic;

/// The shape of a whole model, or of one rank's [`Shard`](super::Shard) of it.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// A multiple of 16.
    pub hidden: usize,
    /// The width of a plain MLP, or 0 if every layer has experts.
    pub intermediate: usize,
    pub experts: Option<ExpertShape>,
    pub vocab: usize,
    pub max_context: usize,
    pub layers: Vec<LayerKind>,
    pub attention: AttentionShape,
    /// All zero in a model without DeltaNet layers.
    pub delta: DeltaShape,
    /// One for each rotated pair: entry `i` of a head turns with entry `i + len`.
    pub rope_frequencies: Vec<f32>,
    /// Multiplies the rotated entries.
    pub rope_scale: f32,
    pub embedding_scale: f32,
    pub logit_scale: f32,
    pub eps: f32,
    /// Added to the stored weights of every norm but DeltaNet's: 1 for Qwen3.5, else 0.
    pub norm_offset: f32,
    pub tied: bool,
    pub mlp_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LayerKind {
    Attention,
    DeltaNet,
}

/// An MLP that is a mixture: a router gives each token to a few of many small MLPs.
#[derive(Clone, Debug)]
pub(crate) struct ExpertShape {
    /// At most [`Self::MAX_COUNT`].
    pub count: usize,
    /// How many a token is given to.
    pub active: usize,
    pub width: usize,
    /// The width of the shared expert, which takes every token, or 0 if there is none. It comes after the routed
    /// experts, and its weight is the sigmoid of its router score.
    pub shared_width: usize,
    /// Whether the weights are a softmax over the chosen experts alone, or over all.
    pub renormalizes: bool,
    /// The layers that have a plain MLP instead.
    pub dense_layers: Vec<usize>,
}

impl ExpertShape {
    pub const MAX_COUNT: usize = 1024;

    /// The number of experts, including the shared one.
    pub fn total(&self) -> usize {
        self.count + usize::from(self.shared_width > 0)
    }

    /// The experts that one token passes through, with the shared one.
    pub fn per_token(&self) -> usize {
        self.active + usize::from(self.shared_width > 0)
    }

    pub fn widest(&self) -> usize {
        self.width.max(self.shared_width)
    }

    /// The number of hidden-sized weight rows in a layer's router, its shared expert and `routed` other experts.
    fn rows(&self, routed: usize) -> usize {
        self.total() + 3 * (routed * self.width + self.shared_width)
    }
}

/// A token's projection holds the query heads (each followed by its gate, if `gated`), then the
/// key heads, then the value heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_dim: usize,
    /// Multiplies a query's product with a key.
    pub score_scale: f32,
    pub gated: bool,
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
}

impl AttentionShape {
    /// The stride between query heads in a token's projection.
    pub fn query_stride(&self) -> usize {
        self.head_dim * if self.gated { 2 } else { 1 }
    }

    pub fn keys_at(&self) -> usize {
        self.query_heads * self.query_stride()
    }

    pub fn values_at(&self) -> usize {
        self.keys_at() + self.kv_heads * self.head_dim
    }

    pub fn projected_width(&self) -> usize {
        self.values_at() + self.kv_heads * self.head_dim
    }

    pub fn mixed_width(&self) -> usize {
        self.query_heads * self.head_dim
    }
}

/// A token's projection holds the conv channels (queries, keys, values), then the output gate `z`,
/// then `b` and `a` with one entry for each value head.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    /// A multiple of `key_heads`; neighbouring value heads share a key head.
    pub value_heads: usize,
    /// A multiple of 16.
    pub key_dim: usize,
    /// A multiple of 16.
    pub value_dim: usize,
    /// From 2 to [`Self::MAX_TAPS`].
    pub taps: usize,
}

impl DeltaShape {
    pub const MAX_TAPS: usize = 8;

    pub fn keys_at(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values_at(&self) -> usize {
        2 * self.keys_at()
    }

    /// The conv's channels, which is also where `z` starts.
    pub fn channels(&self) -> usize {
        self.values_at() + self.mixed_width()
    }

    pub fn b_at(&self) -> usize {
        self.channels() + self.mixed_width()
    }

    pub fn a_at(&self) -> usize {
        self.b_at() + self.value_heads
    }

    pub fn projected_width(&self) -> usize {
        self.a_at() + self.value_heads
    }

    pub fn mixed_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Entries of one layer's recurrent state for one sequence.
    pub fn state_len(&self) -> usize {
        self.key_dim * self.mixed_width()
    }

    /// Entries of one layer's conv history for one sequence.
    pub fn history_len(&self) -> usize {
        self.taps.saturating_sub(1) * self.channels()
    }
}

impl Config {
    pub const MAX_HEAD_DIM: usize = 256;
    pub const MAX_CONTEXT: usize = 1 << 24;

    pub fn layer_count(&self, kind: LayerKind) -> usize {
        self.layers.iter().filter(|&&layer| layer == kind).count()
    }

    pub fn experts_of(&self, layer: usize) -> Option<&ExpertShape> {
        self.experts.as_ref().filter(|experts| !experts.dense_layers.contains(&layer))
    }

    /// Key and value entries that one token adds over all layers.
    pub fn kv_entries_per_token(&self) -> usize {
        self.layer_count(LayerKind::Attention) * 2 * self.attention.kv_heads * self.attention.head_dim
    }

    /// Recurrent state and conv history entries of one sequence over all layers.
    pub fn state_entries_per_slot(&self) -> usize {
        self.layer_count(LayerKind::DeltaNet) * (self.delta.state_len() + self.delta.history_len())
    }

    /// What a decode step must move, with KV entries of `kv_entry_bytes` and f32 state.
    pub fn traffic(&self, kv_entry_bytes: usize) -> Traffic {
        Traffic {
            weight_bytes: self.matrix_bytes(|experts| experts.active) as u64,
            kv_bytes_per_token: (self.kv_entries_per_token() * kv_entry_bytes) as u64,
            state_bytes_per_row: (self.state_entries_per_slot() * size_of::<f32>()) as u64,
        }
    }

    /// Bytes of all the bf16 matrices.
    pub fn weight_bytes(&self) -> usize {
        self.matrix_bytes(|experts| experts.count) + if self.tied { 0 } else { self.vocab * self.hidden * 2 }
    }

    /// The bytes of the head's and the layers' bf16 matrices, counting `routed` experts in each layer.
    fn matrix_bytes(&self, routed: fn(&ExpertShape) -> usize) -> usize {
        let mixer = |kind: &LayerKind| match kind {
            LayerKind::Attention => self.attention.projected_width() + self.attention.mixed_width(),
            LayerKind::DeltaNet => self.delta.projected_width() + self.delta.mixed_width(),
        };
        let mlp = |layer| self.experts_of(layer).map_or(3 * self.intermediate, |experts| experts.rows(routed(experts)));
        let rows: usize = self.layers.iter().enumerate().map(|(layer, kind)| mixer(kind) + mlp(layer)).sum();
        (rows + self.vocab) * self.hidden * 2
    }
}
