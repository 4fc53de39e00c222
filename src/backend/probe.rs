//! What a running rank tells the outside: its times, and how far it has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::fault::Crash;
use super::info::RankSetup;
use crate::timing::{Activity, Phase, Timeline};

/// How far a rank has come. In a hang, the rank with the lowest count is the one that the others
/// are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Rises at every boundary that the rank passes. Ranks that are at the same point of a step
    /// have the same count.
    pub count: u64,
    /// What it started at the last of them; `None` between steps.
    pub activity: Option<Activity>,
}

impl Mark {
    const CODES: u64 = 256;

    fn activities() -> impl Iterator<Item = Option<Activity>> {
        let others = [Activity::Forward, Activity::Gather, Activity::Logits, Activity::Sample];
        [None].into_iter().chain(Phase::all().map(Activity::Phase).chain(others).map(Some))
    }

    /// As one word, so that a reader never sees half of it.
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
pub(crate) struct Progress(AtomicU64);

impl Progress {
    fn advance(&self, activity: Option<Activity>) {
        let count = self.0.load(Ordering::Relaxed) / Mark::CODES + 1;
        self.0.store(Mark { count, activity }.pack(), Ordering::Relaxed);
    }

    fn reset(&self) {
        self.0.store(Mark { count: 0, activity: None }.pack(), Ordering::Relaxed);
    }

    pub fn read(&self) -> Mark {
        Mark::unpack(self.0.load(Ordering::Relaxed))
    }
}

/// Handed to [`Backend::run`](super::Backend::run). A backend that works on its own thread calls
/// [`enter`](Self::enter) at each boundary; one with a device clock adds spans to the
/// [`timeline`](Self::timeline). One that does neither is timed as a whole.
#[derive(Debug)]
pub struct Probe {
    setup: RankSetup,
    timeline: Timeline,
    progress: Arc<Progress>,
    /// An injected crash that is due in this step.
    pub(crate) crash: Option<Crash>,
}

impl Probe {
    pub(crate) fn new(setup: &RankSetup, progress: Arc<Progress>) -> Self {
        Self { setup: setup.clone(), timeline: Timeline::new(setup.profile), progress, crash: None }
    }

    /// Starts `activity`: reads the clock, moves the progress mark and triggers injected faults.
    pub fn enter(&mut self, activity: impl Into<Activity>) {
        let activity = activity.into();
        self.timeline.enter(activity);
        self.progress.advance(Some(activity));
        if let Activity::Phase(phase) = activity
            && !self.setup.faults.is_empty()
        {
            if let Some(crash) = self.crash.take_if(|crash| crash.is_due_in(phase)) {
                crash.trigger();
            }
            busy_wait(self.setup.delay(phase));
            // So that a rank held at the start of a collective is behind those that wait in it.
            self.progress.advance(Some(activity));
        }
    }

    /// This step's timeline.
    pub fn timeline(&mut self) -> &mut Timeline {
        &mut self.timeline
    }

    /// Triggers an injected crash on a backend that does not enter its phase on the host.
    pub(crate) fn crash_if_due(&mut self) {
        if let Some(crash) = self.crash {
            self.enter(crash.phase);
        }
    }

    /// Moves the progress mark alone.
    pub(crate) fn mark_launch(&self) {
        self.progress.advance(Some(Activity::Forward));
    }

    /// Counts from 0 again. Rank 0 passes more boundaries in a step than the others, as it alone
    /// samples, so counts that ran on would drift apart.
    pub(crate) fn mark_finish(&self) {
        self.progress.reset();
    }
}

/// Stays busy, as a slow device would: a sleep overshoots a short delay by more than its length.
fn busy_wait(delay: Duration) {
    let started = Instant::now();
    while started.elapsed() < delay {
        std::thread::yield_now();
    }
}
