//! The KV cache and the recurrent states, sized from the GPU memory that is left.

use half::bf16;

use super::delta::history_len;
use crate::backend::cuda::driver::{Buffer, Gpu, Ptr, Result, gib};
use crate::backend::{BackendError, Memory, PAGE_TOKENS, RankSetup};
use crate::config_error::{Advice, ConfigError};
use crate::model::{Config, LayerKind};

/// A small model would fill a large card with pages that only cost the scheduler memory.
const MAX_PAGES: usize = 1 << 20;
const SNAPSHOTS_PER_ROW: usize = 4;
/// Snapshots take at most `1 / SNAPSHOT_SHARE` of the memory that they share with the KV cache.
const SNAPSHOT_SHARE: usize = 4;

/// One rank's share of what is left on its card, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct FreeMemory {
    pub all: usize,
    /// What the memory fraction lets the pools take.
    pub allowed: usize,
    /// What the graphs will take afterwards.
    pub for_graphs: usize,
}

fn slot_bytes(config: &Config) -> usize {
    config.layer_count(LayerKind::DeltaNet) * (config.delta.state_len() + history_len(&config.delta)) * size_of::<f32>()
}

fn page_bytes(config: &Config) -> usize {
    config.kv_entries_per_token() * PAGE_TOKENS * size_of::<bf16>()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSizes {
    pub pages: usize,
    /// The running rows' slots, then the snapshots.
    pub slots: usize,
}

impl PoolSizes {
    pub fn new(free: FreeMemory, config: &Config, setup: &RankSetup) -> Result<Self> {
        if setup.is_rebuild {
            // Requests were admitted against the first pool's size, so a rebuilt pool keeps that size even if another
            // process has grown since and the memory fraction is exceeded.
            let pages = setup.kv_tokens.unwrap_or(0).div_ceil(PAGE_TOKENS);
            let promised = Self { pages, slots: setup.max_batch }.bytes(config);
            return Self::within(promised.max(free.allowed).min(free.all), config, setup);
        }
        let sizes = Self::within(free.allowed, config, setup)?;
        let left = free.all - sizes.bytes(config);
        if left < free.for_graphs {
            let cause = format!(
                "the pools would leave {} of GPU memory, and the graphs need {}",
                gib(left),
                gib(free.for_graphs)
            );
            return Err(ConfigError::new(&["memory_fraction"], format!("{cause}; lower memory_fraction")).into());
        }
        Ok(sizes)
    }

    fn bytes(self, config: &Config) -> usize {
        self.pages * page_bytes(config) + self.slots * slot_bytes(config)
    }

    fn within(spare: usize, config: &Config, setup: &RankSetup) -> Result<Self> {
        let slot_bytes = slot_bytes(config);
        let page_bytes = page_bytes(config);
        let take = |from: usize, bytes: usize, what: String, lower: &[&'static str]| {
            from.checked_sub(bytes).ok_or_else(|| {
                let sizes = format!("{what} needs {} of GPU memory, and {} is left", gib(bytes), gib(from));
                let message = format!("{sizes}; lower {}, or raise memory_fraction", lower.join(" or "));
                BackendError::Config(ConfigError::new(&[lower, &["memory_fraction"]].concat(), message))
            })
        };

        let states = format!("the recurrent state of {} sequences", setup.max_batch);
        let shared = take(spare, setup.max_batch * slot_bytes, states, &["max_batch"])?;
        let asked = setup.kv_tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS));
        let for_snapshots = match asked {
            Some(pages) => {
                let pool = format!("a KV cache of {} tokens", pages.saturating_mul(PAGE_TOKENS));
                take(shared, pages.saturating_mul(page_bytes), pool, &["kv_tokens"])?
            }
            None => {
                take(shared, page_bytes, "the KV cache".to_owned(), &["max_batch", "step_tokens"])? / SNAPSHOT_SHARE
            }
        };
        let wanted = if setup.prefix_cache { SNAPSHOTS_PER_ROW * setup.max_batch } else { 0 };
        let snapshots = for_snapshots.checked_div(slot_bytes).unwrap_or(0).min(wanted);
        let fitting = (shared - snapshots * slot_bytes).checked_div(page_bytes).unwrap_or(MAX_PAGES).min(MAX_PAGES);
        Ok(Self { pages: asked.unwrap_or(fitting), slots: setup.max_batch + snapshots })
    }

    pub fn memory(self, config: &Config, setup: &RankSetup) -> Memory {
        if config.layers.contains(&LayerKind::DeltaNet) {
            Memory::Hybrid { pages: self.pages, snapshots: self.slots - setup.max_batch }
        } else {
            Memory::Paged { pages: self.pages }
        }
    }
}

/// Equal shares of one allocation, one for each layer of a kind.
pub struct PerLayer<T> {
    buffer: Buffer<T>,
    share: usize,
}

impl<T: bytemuck::Pod> PerLayer<T> {
    fn new(gpu: &Gpu, layers: usize, share: usize) -> Result<Self> {
        let advice = Advice::new("lower memory_fraction or kv_tokens", &["memory_fraction", "kv_tokens"]);
        Ok(Self { buffer: Buffer::new(gpu, layers * share, advice)?, share })
    }

    pub fn of(&self, layer: usize) -> Ptr<T> {
        self.buffer.span(layer * self.share, self.share)
    }
}

/// The pools are not zeroed, because a KV position is written before it is read and a new sequence ignores its slot.
pub struct Pools {
    pub kv: PerLayer<bf16>,
    pub states: PerLayer<f32>,
    pub histories: PerLayer<f32>,
}

impl Pools {
    pub fn new(gpu: &Gpu, config: &Config, sizes: PoolSizes) -> Result<Self> {
        let [attention, delta] = [LayerKind::Attention, LayerKind::DeltaNet].map(|kind| config.layer_count(kind));
        let page = 2 * config.attention.kv_heads * PAGE_TOKENS * config.attention.head_dim;
        Ok(Self {
            kv: PerLayer::new(gpu, attention, sizes.pages * page)?,
            states: PerLayer::new(gpu, delta, sizes.slots * config.delta.state_len())?,
            histories: PerLayer::new(gpu, delta, sizes.slots * history_len(&config.delta))?,
        })
    }
}
