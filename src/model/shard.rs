//! Which part of a model each rank holds.

use std::ops::Range;

use super::config::{Config, LayerKind};
use super::files::ModelError;

/// One rank's slice of a model.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub rank: usize,
    pub ranks: usize,
    /// The slice's own shape: heads, the MLPs' widths and `vocab` are this rank's.
    pub config: Config,
    /// The size of the whole vocabulary.
    pub total_vocab: usize,
    /// The first KV head. With more ranks than KV heads, neighbouring ranks hold the same one.
    pub first_kv_head: usize,
}

impl Shard {
    /// The token ids whose embedding and logits `rank` holds. Sizes differ by at most one.
    pub fn vocab_of(&self, rank: usize) -> Range<usize> {
        self.total_vocab * rank / self.ranks..self.total_vocab * (rank + 1) / self.ranks
    }

    /// The same rank's slice of the model's draft head, which is one layer with attention.
    pub fn of_draft_head(&self) -> Self {
        Self { config: Config { layers: vec![LayerKind::Attention], ..self.config.clone() }, ..self.clone() }
    }

    /// This rank's part of `total` things, which the rank count divides.
    pub(super) fn part_of(&self, total: usize) -> Range<usize> {
        total / self.ranks * self.rank..total / self.ranks * (self.rank + 1)
    }
}

impl Config {
    pub fn check_ranks(&self, ranks: usize) -> Result<(), ModelError> {
        let Some(cause) = self.indivisible_size(ranks) else { return Ok(()) };
        let allowed =
            (1..=self.attention.query_heads).filter(|&count| self.indivisible_size(count).is_none()).collect();
        Err(ModelError::Ranks { ranks, cause, allowed })
    }

    fn indivisible_size(&self, ranks: usize) -> Option<String> {
        let kv_heads = self.attention.kv_heads;
        let experts = self.experts.as_ref();
        let sizes = [
            (self.attention.query_heads, "attention heads", false),
            (kv_heads, "KV heads", ranks.is_multiple_of(kv_heads)),
            (self.delta.key_heads, "DeltaNet key heads", false),
            (self.intermediate, "MLP channels", false),
            (experts.map_or(0, |experts| experts.width), "channels in an expert", false),
            (experts.map_or(0, |experts| experts.shared_width), "channels in its shared expert", false),
            (self.vocab, "tokens", ranks <= self.vocab),
        ];
        let (size, what, _) = sizes.into_iter().find(|&(size, _, exempt)| !exempt && !size.is_multiple_of(ranks))?;
        Some(format!("it has {size} {what}"))
    }

    pub fn shard(&self, rank: usize, ranks: usize) -> Result<Shard, ModelError> {
        self.check_ranks(ranks)?;
        let first_kv_head = rank * self.attention.kv_heads / ranks;
        let mut shard = Shard { rank, ranks, config: self.clone(), total_vocab: self.vocab, first_kv_head };
        shard.config.vocab = shard.vocab_of(rank).len();
        shard.config.intermediate /= ranks;
        if let Some(experts) = &mut shard.config.experts {
            experts.width /= ranks;
            experts.shared_width /= ranks;
        }
        shard.config.attention.query_heads /= ranks;
        shard.config.attention.kv_heads = self.attention.kv_heads.div_ceil(ranks);
        shard.config.delta.key_heads /= ranks;
        shard.config.delta.value_heads /= ranks;
        Ok(shard)
    }
}
