//! How far a rank has come, for the watchdog.

use std::sync::atomic::{AtomicU64, Ordering};

use stepwatch_timing::{Activity, Phase};

/// How far a rank has come. In a hang, the rank with the lowest count is the one that the others
/// are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Rises at every boundary that the rank passes. Ranks that are at the same point of a step
    /// have the same count.
    pub count: u64,
    /// The activity that started at the latest boundary, or `None` between steps.
    pub activity: Option<Activity>,
}

impl Mark {
    const CODES: u64 = 256;

    fn activities() -> impl Iterator<Item = Option<Activity>> {
        let others = [Activity::Forward, Activity::Gather, Activity::Logits, Activity::Sample, Activity::Draft];
        [None].into_iter().chain(Phase::all().map(Activity::Phase).chain(others).map(Some))
    }

    /// Packs the mark into one word, so that another thread can read it atomically.
    pub(crate) fn pack(self) -> u64 {
        self.count * Self::CODES + Self::activities().position(|known| known == self.activity).unwrap_or(0) as u64
    }

    pub(crate) fn unpack(word: u64) -> Self {
        Self { count: word / Self::CODES, activity: Self::activities().nth((word % Self::CODES) as usize).flatten() }
    }
}

/// A [`Mark`] that one thread writes and others read.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Progress {
    mark: AtomicU64,
    /// The number of the step that the rank is launching or running.
    step: AtomicU64,
}

impl Progress {
    pub(super) fn advance(&self, activity: Option<Activity>) {
        let count = self.mark.load(Ordering::Relaxed) / Mark::CODES + 1;
        self.mark.store(Mark { count, activity }.pack(), Ordering::Relaxed);
    }

    pub(super) fn reset(&self) {
        self.mark.store(Mark { count: 0, activity: None }.pack(), Ordering::Relaxed);
    }

    pub fn set_step(&self, step: u64) {
        self.step.store(step, Ordering::Relaxed);
    }

    pub(super) fn step(&self) -> u64 {
        self.step.load(Ordering::Relaxed)
    }

    pub fn read(&self) -> Mark {
        Mark::unpack(self.mark.load(Ordering::Relaxed))
    }
}
