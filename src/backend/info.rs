//! What the engine tells a rank that it builds, and what the rank answers.

use std::sync::Arc;
use std::time::Duration;

use stepwatch_timing::Phase;

use super::fault::Fault;
use super::progress::Progress;

/// What one rank must be able to hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankSetup {
    /// This rank, from 0.
    pub rank: usize,
    /// Ranks in the group.
    pub ranks: usize,
    /// The most rows in a step. Sequences live in state slots `0..max_batch`.
    pub max_batch: usize,
    /// The most tokens in a step. At least `max_batch`.
    pub step_tokens: usize,
    /// The longest sequence that the user allows, if they set a limit.
    pub max_context: Option<usize>,
    /// How many tokens the KV cache should hold. `None` leaves that to the backend.
    pub kv_tokens: Option<usize>,
    /// Whether the prefix cache is on. Without it, state snapshots are never used.
    pub prefix_cache: bool,
    /// Whether phases are timed.
    pub profile: bool,
    /// Whether this group replaces one that failed. `kv_tokens` is then what that one held, which
    /// requests have been accepted against.
    pub is_rebuild: bool,
    pub(crate) faults: Vec<Fault>,
    pub(crate) progress: Arc<Progress>,
}

impl RankSetup {
    /// The injected delay to spend each time `phase` starts, in the step being launched or run. [`Probe::enter`](super::Probe::enter)
    /// spends it on the host; a backend with its own clock spends it on the device.
    pub fn delay(&self, phase: Phase) -> Duration {
        let step = self.progress.step();
        let delays = self.faults.iter().filter_map(|fault| fault.delay(self.rank, phase));
        delays.filter(|(steps, _)| steps.contains(&step)).map(|(_, delay)| delay).sum()
    }

    /// Says that building this rank has got further, as after each layer. A rebuild that keeps
    /// saying so is never taken for a hang, however long it lasts.
    pub fn report_progress(&self) {
        self.progress.advance(None);
    }
}

/// What one rank can hold and do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendInfo {
    /// Token ids run from 0 to this, exclusive.
    pub vocab_size: usize,
    /// The longest sequence that the model takes.
    pub max_context: usize,
    /// How sequences are stored.
    pub memory: Memory,
    /// Whether [`Backend::launch`](super::Backend::launch) starts the work, so that planning the
    /// next step during this one pays. Such a backend must honour [`Row::carried`](super::Row::carried).
    pub overlaps: bool,
    /// Whether it honours [`Sample::allowed`](super::Sample::allowed), as [`Sampler`](crate::backend::Sampler) does.
    /// If not, it is given a bias against every other token, which is slower.
    pub masks: bool,
    /// Whether a row may ask for the logits of several positions. Such a backend honours
    /// [`Row::earlier_samples`](super::Row::earlier_samples), and [`Sample::target`](super::Sample::target) as
    /// [`Sampler`](crate::backend::Sampler) does. Any other refuses requests for prompt logprobs.
    pub multi_position: bool,
    /// Whether it counts a [carried](super::Row::carried) input as generated once more than
    /// [`Sample::seen`](super::Sample::seen) says. If not, steps do not overlap while a request has penalties.
    pub penalises_carried: bool,
    /// The device, in words, for logs and the `device` label.
    pub device: String,
    /// The GPU's UUID, to join with other exporters' metrics.
    pub gpu_uuid: Option<String>,
    /// The memory that a decode step must move on this rank.
    #[doc(hidden)]
    pub traffic: Traffic,
    /// How many drafters it has. A backend with any does not overlap its steps.
    pub(crate) drafters: usize,
}

impl BackendInfo {
    /// The simplest backend: no paging and no overlap.
    pub fn new(vocab_size: usize, max_context: usize) -> Self {
        Self {
            vocab_size,
            max_context,
            memory: Memory::Unpaged,
            overlaps: false,
            masks: false,
            multi_position: false,
            penalises_carried: false,
            device: "custom".to_owned(),
            gpu_uuid: None,
            traffic: Traffic::default(),
            drafters: 0,
        }
    }
}

/// How a backend stores sequences, which decides what the prefix cache can reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Each state slot holds a whole sequence. Page tables are empty and nothing is cached.
    Unpaged,
    /// A sequence is its KV pages.
    Paged {
        /// Pages in the pool.
        pages: usize,
    },
    /// A sequence is its KV pages and the recurrent state in its slot.
    Hybrid {
        /// Pages in the pool.
        pages: usize,
        /// State slots for the prefix cache, numbered from [`RankSetup::max_batch`].
        snapshots: usize,
    },
}

impl Memory {
    pub(crate) fn pages(self) -> Option<usize> {
        match self {
            Self::Unpaged => None,
            Self::Paged { pages } | Self::Hybrid { pages, .. } => Some(pages),
        }
    }

    pub(crate) fn snapshots(self) -> Option<usize> {
        match self {
            Self::Unpaged | Self::Paged { .. } => None,
            Self::Hybrid { snapshots, .. } => Some(snapshots),
        }
    }

    /// The smaller of two ranks' pools, or `None` if the ranks store sequences in different ways.
    pub(crate) fn common(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Unpaged, Self::Unpaged) => Some(self),
            (Self::Paged { pages }, Self::Paged { pages: others }) => Some(Self::Paged { pages: pages.min(others) }),
            (Self::Hybrid { pages, snapshots }, Self::Hybrid { pages: other_pages, snapshots: others }) => {
                Some(Self::Hybrid { pages: pages.min(other_pages), snapshots: snapshots.min(others) })
            }
            _ => None,
        }
    }
}

/// Bytes that a decode step cannot avoid moving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Weights, read once a step.
    pub weight_bytes: u64,
    /// Keys and values, read once for each token of each row's context.
    pub kv_bytes_per_token: u64,
    /// Recurrent state, read and written once for each row.
    pub state_bytes_per_row: u64,
}

impl Traffic {
    /// The bytes of one step with `rows` rows of `context` tokens each.
    pub fn bytes_per_step(&self, rows: u64, context: u64) -> u64 {
        self.weight_bytes + rows * (context * self.kv_bytes_per_token + 2 * self.state_bytes_per_row)
    }
}
