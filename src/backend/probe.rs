//! What a running rank tells the outside: its times, and how far it has come.

use std::time::{Duration, Instant};

use stepwatch_timing::{Activity, Timeline};

use super::fault::Crash;
use super::info::RankSetup;

/// Handed to [`Backend::run`](super::Backend::run). A backend that works on its own thread calls
/// [`enter`](Self::enter) at each boundary; one with a device clock adds spans to the
/// [`timeline`](Self::timeline). One that does neither is timed as a whole.
#[derive(Debug)]
pub struct Probe {
    setup: RankSetup,
    timeline: Timeline,
    /// An injected crash that is due in this step.
    pub(crate) crash: Option<Crash>,
}

impl Probe {
    pub(crate) fn new(setup: &RankSetup) -> Self {
        // Loading advanced the progress mark, and steps count from 0.
        setup.progress.reset();
        Self { setup: setup.clone(), timeline: Timeline::new(setup.profile), crash: None }
    }

    /// For work that is timed as a whole by another probe. It injects no faults, and moves no rank's mark.
    pub(crate) fn detached(setup: &RankSetup) -> Self {
        Self::new(&RankSetup { profile: false, faults: Vec::new(), progress: Default::default(), ..setup.clone() })
    }

    /// Starts `activity`: reads the clock, moves the progress mark and triggers injected faults.
    pub fn enter(&mut self, activity: impl Into<Activity>) {
        let activity = activity.into();
        self.timeline.enter(activity);
        self.setup.progress.advance(Some(activity));
        if let Activity::Phase(phase) = activity
            && !self.setup.faults.is_empty()
        {
            if let Some(crash) = self.crash.take_if(|crash| crash.is_due_in(phase)) {
                crash.trigger();
            }
            busy_wait(self.setup.delay(phase));
            // The mark advances again, so that a rank delayed before a collective is behind those waiting in it.
            self.setup.progress.advance(Some(activity));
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

    /// Advances the progress mark, and leaves the timeline as it is.
    pub(crate) fn mark_launch(&self) {
        self.setup.progress.advance(Some(Activity::Forward));
    }

    /// Resets the progress mark. Rank 0 passes more boundaries in a step than the others, as it alone
    /// samples, so counts that ran on would drift apart.
    pub(crate) fn mark_finish(&self) {
        self.setup.progress.reset();
    }
}

/// Stays busy, as a slow device would: a sleep overshoots a short delay by more than its length.
fn busy_wait(delay: Duration) {
    let started = Instant::now();
    while started.elapsed() < delay {
        std::thread::yield_now();
    }
}
