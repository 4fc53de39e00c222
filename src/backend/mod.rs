//! The seam between the engine and whatever runs the model, and the two devices behind it.
//!
//! A [`BackendFactory`] makes a [`RankGroup`] at start-up and again after a rank fails. The group
//! builds one [`Backend`] on each rank's own thread, so a backend need not be `Send`. Every rank
//! then runs the same [`Step`]s in the same order. No tensor type crosses the seam.

#[doc(hidden)]
pub mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod fault;
mod info;
mod probe;
mod progress;
mod sampling;
pub(crate) mod self_test;
mod speculation;
mod step;

use std::sync::Arc;

pub use cpu::ops::Sampler;
pub use fault::Fault;
pub(crate) use info::Traffic;
pub use info::{BackendInfo, Memory, RankSetup};
pub use probe::Probe;
pub use progress::Mark;
pub(crate) use progress::Progress;
pub use sampling::{Logprobs, Sample, Sampled, Sampling, ScoredToken, SeenToken, TokenMask};
pub(crate) use sampling::{PenaltyHistory, Verification};
pub(crate) use speculation::{Depths, MAX_DEPTH, MAX_DRAFTERS, Speculation};
pub(crate) use step::StateSave;
pub use step::{PAGE_TOKENS, Row, StateSegment, Step};

/// One rank's share of a model.
pub trait Backend {
    /// What this rank can hold and do. It is read once, after building.
    fn info(&self) -> BackendInfo;

    /// Starts `step` without waiting for it. Only a backend that [overlaps](BackendInfo::overlaps)
    /// needs this: it may be given step n + 1 here before step n is given to [`run`](Self::run).
    fn launch(&mut self, step: &Step) -> Result<(), BackendError> {
        let _ = step;
        Ok(())
    }

    /// Runs `step` to its end, telling `probe` where the time goes.
    ///
    /// Rank 0 returns one [`Sampled`] for each of [`Step::samples`], in that order. What the
    /// other ranks return is ignored.
    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError>;
}

/// What the ranks of one model share, such as their collectives.
pub trait RankGroup: Send + Sync {
    /// Builds one rank's backend. All ranks are built at the same time, each on its own thread.
    /// A long load should [report its progress](RankSetup::report_progress).
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError>;

    /// Makes every rank that waits in a collective, now or later, fail with
    /// [`BackendError::Aborted`]. It is called from another thread, perhaps during `build`.
    fn abort(&self) {}

    /// How far `rank` has come, for a device that runs apart from its host thread. Without it the
    /// engine goes by the rank's calls to [`Probe::enter`].
    fn mark(&self, rank: usize) -> Option<Mark> {
        let _ = rank;
        None
    }
}

/// Makes rank groups. A function from [`RankSetup`] to a backend is a factory for one rank.
pub trait BackendFactory: Send + Sync + 'static {
    /// How many ranks a group has.
    fn ranks(&self) -> usize;

    /// A new group that shares nothing broken with an earlier one.
    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError>;
}

impl<F, B> RankGroup for F
where
    F: Fn(&RankSetup) -> Result<B, BackendError> + Send + Sync,
    B: Backend + 'static,
{
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        Ok(Box::new(self(setup)?))
    }
}

impl<F, B> BackendFactory for F
where
    F: Fn(&RankSetup) -> Result<B, BackendError> + Clone + Send + Sync + 'static,
    B: Backend + 'static,
{
    fn ranks(&self) -> usize {
        1
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(self.clone()))
    }
}

/// Why a rank could not be built or could not finish a step.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// This rank failed. A new group may succeed.
    #[error("{0}")]
    Failed(String),
    /// This rank failed in a way that only a new process cures, such as a poisoned CUDA context.
    #[error("{0}")]
    Fatal(String),
    /// The settings cannot work on this device, for example because a pool does not fit in its memory.
    #[error(transparent)]
    Config(#[from] crate::ConfigError),
    /// The group was aborted, because of another rank.
    #[error("released from a collective because another rank failed")]
    Aborted,
}
