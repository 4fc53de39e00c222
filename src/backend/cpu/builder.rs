//! Building one rank: its weights, its pools and its drafters.

use std::rc::Rc;
use std::sync::Arc;

use super::draft::{DraftHead, DraftModel, Drafter, Drafters, Guess, TokenDrafter, lookup};
use super::matmul::{Formats, PackedWeights, max_stored_bytes};
use super::ops::KvCache;
use super::options::{Precision, Quantize};
use super::pass::{LoadedModel, Workspace};
use super::pools::pool_sizes;
use super::rank::CpuRank;
use super::runtime::{Communicator, RankHandle, ThreadPool};
use super::sampling::LogitsReader;
use super::simd::Simd;
use crate::backend::{Backend, BackendError, BackendInfo, RankSetup, Traffic};
use crate::model::{Config, HeadWeights, Mlp, Model, Weights};

/// The shortest match that lookup drafts from. Beside a model, it leaves the doubtful ones to that.
const MIN_MATCH: usize = 2;
const MIN_MATCH_BESIDE_MODEL: usize = 5;

/// The drafters that a rank is to have.
#[derive(Clone, Debug, Default)]
pub(super) struct DrafterChoice {
    pub uses_lookup: bool,
    /// It takes the place of lookup.
    pub guess: Option<Guess>,
    pub model: Option<ModelDrafter>,
}

#[derive(Clone, Debug)]
pub(super) enum ModelDrafter {
    Head,
    /// A smaller model, and what its weights are rounded to.
    Separate(Model, Option<Quantize>),
}

#[derive(Clone)]
pub(super) struct RankBuilder<'a, S> {
    pub simd: S,
    pub formats: &'a dyn Fn() -> Formats,
    pub model: &'a Model,
    pub quantize: Option<Quantize>,
    pub drafters: &'a DrafterChoice,
    pub setup: &'a RankSetup,
    pub precision: Precision,
    /// The memory that was free for all ranks together, before any had loaded.
    pub available_memory: usize,
    pub threads: Rc<ThreadPool>,
    pub collectives: Rc<RankHandle>,
    pub device: &'a str,
}

impl<S: Simd> RankBuilder<'_, S> {
    pub fn build(&self) -> Result<Box<dyn Backend>, BackendError> {
        let Self { simd, model, setup, precision, .. } = *self;
        let shard = model.config().shard(setup.rank, setup.ranks)?;
        let head_shard = shard.of_draft_head();
        let mut store = PackedWeights::new((self.formats)(), self.quantize, Rc::clone(&self.threads));
        let bytes_of = |model: &Model, config, quantize, ranks| {
            model
                .quantized_bytes()
                .map_or_else(|| max_stored_bytes(&store.stored.formats, quantize, config), |bytes| bytes / ranks)
        };
        let (drafter, drafter_bytes) = match &self.drafters.model {
            None => (None, 0),
            Some(ModelDrafter::Head) => (Some(&head_shard.config), 0),
            Some(ModelDrafter::Separate(model, quantize)) => {
                (Some(model.config()), bytes_of(model, model.config(), *quantize, 1))
            }
        };
        let weight_bytes = bytes_of(model, &shard.config, self.quantize, setup.ranks) + drafter_bytes;
        let spare = (self.available_memory / setup.ranks).saturating_sub(weight_bytes);
        let memory = pool_sizes(&shard.config, drafter, setup, precision, spare);
        let pages = memory.pages().unwrap_or(0);
        let slots = setup.max_batch + memory.snapshots().unwrap_or(0);
        let kv = KvCache::new(&shard.config, pages, precision)?;
        let workspace = Workspace::new(simd, &store, &shard, setup, kv, slots, Rc::clone(&self.collectives))?;

        let weights = Weights::load(model, &shard, &mut store, setup)?;
        let weight_bytes = (store.stored_bytes() - unread_bytes(&weights, &shard.config)) as u64;
        let traffic = Traffic { weight_bytes, ..shard.config.traffic(KvCache::element_bytes(precision)) };
        let has_head = matches!(self.drafters.model, Some(ModelDrafter::Head));
        let head_weights = has_head.then(|| HeadWeights::load(model, &shard, &mut store)).transpose()?;
        let model = Rc::new(LoadedModel { shard, store, weights });

        let mut drafters: Vec<Box<dyn Drafter>> = self.token_drafter().into_iter().collect();
        if let Some(weights) = head_weights {
            let kv = KvCache::new(&head_shard.config, pages, precision)?;
            let collectives = Rc::clone(&self.collectives);
            let head = DraftHead::new(simd, Rc::clone(&model), weights, head_shard, setup, kv, slots, collectives)?;
            drafters.push(Box::new(head));
        }
        if let Some(ModelDrafter::Separate(draft_model, quantize)) = &self.drafters.model {
            drafters.push(Box::new(self.draft_model(draft_model, *quantize, pages)?));
        }
        let drafters = Drafters::new(drafters, setup.max_batch);
        let info = BackendInfo {
            memory,
            masks: true,
            multi_position: true,
            device: self.device.to_owned(),
            traffic,
            drafters: drafters.len(),
            ..BackendInfo::new(model.shard.total_vocab, model.shard.config.max_context)
        };
        Ok(Box::new(CpuRank { info, model, workspace, logits: LogitsReader::default(), drafters }))
    }

    fn token_drafter(&self) -> Option<Box<dyn Drafter>> {
        let DrafterChoice { uses_lookup, guess, model } = self.drafters;
        let min_match = if model.is_some() { MIN_MATCH_BESIDE_MODEL } else { MIN_MATCH };
        let guess = guess.clone().or_else(|| uses_lookup.then(|| lookup(min_match)))?;
        Some(Box::new(TokenDrafter(guess)))
    }

    fn draft_model(&self, model: &Model, quantize: Option<Quantize>, pages: usize) -> Result<DraftModel, BackendError> {
        let setup = &DraftModel::setup(self.setup, pages);
        let alone = Rc::new(RankHandle::new(Arc::new(Communicator::new(1)), 0));
        let drafters = &DrafterChoice::default();
        let builder = RankBuilder { model, quantize, drafters, setup, collectives: alone, ..self.clone() };
        let backend = (self.setup.rank == 0).then(|| builder.build()).transpose()?;
        let collectives = (self.setup.ranks > 1).then(|| Rc::clone(&self.collectives));
        Ok(DraftModel::new(backend, setup, self.model.config().vocab, collectives))
    }
}

/// What a step of one token leaves unread: an untied embedding, and the experts that it does not choose.
fn unread_bytes(weights: &Weights<PackedWeights>, config: &Config) -> usize {
    let idle_experts = config.experts.as_ref().map_or(0, |experts| experts.count - experts.active);
    let expert_bytes = weights.layers.iter().map(|layer| match &layer.mlp {
        Mlp::Mixture(mixture) => mixture.gates_and_ups[0].bytes() + mixture.downs[0].bytes(),
        Mlp::Dense { .. } => 0,
    });
    idle_experts * expert_bytes.sum::<usize>() + if config.tied { 0 } else { weights.embedding.bytes() }
}
