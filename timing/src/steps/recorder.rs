//! The step loop's bounded, lock-free line to the aggregator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::measure::{DecodeStepTiming, StepKind, StepReport};
use crate::requests::budget::Budgets;
use crate::requests::slo::Indicator;
use crate::requests::tier::Tier;
use crate::units::nanos;

const IDLE: u64 = u64::MAX;

/// A step's report, with its timing if the step loop joined the ranks itself.
pub(crate) type HostReport = (StepReport, Option<DecodeStepTiming>);

/// Sends the step loop's reports. No method waits, allocates or wakes a thread.
#[derive(Clone, Debug)]
pub struct StepRecorder {
    reports: Sender<HostReport>,
    dropped: Arc<AtomicU64>,
    budgets: Arc<Budgets>,
    origin: Instant,
    /// Nanoseconds from `origin` to the running step's start, or `IDLE`.
    running_since: Arc<AtomicU64>,
}

impl StepRecorder {
    pub(crate) fn new(capacity: usize, dropped: Arc<AtomicU64>, budgets: Arc<Budgets>) -> (Self, Receiver<HostReport>) {
        let (reports, inbox) = bounded(capacity);
        (Self { reports, dropped, budgets, origin: Instant::now(), running_since: Arc::new(IDLE.into()) }, inbox)
    }

    /// Times a step from `report.started`, for a loop that runs one step at a time.
    pub fn start(&self, report: StepReport) -> StepClock<'_> {
        self.set_running(Some(report.started));
        StepClock { recorder: self, lap: report.started, report }
    }

    /// Reports a step that every rank reports too, before or after.
    ///
    /// When the channel is full, the report is dropped and counted. The `step` SLO is judged
    /// here, and so sees the step even then.
    pub fn record(&self, report: StepReport) {
        self.send(report, None);
    }

    /// Reports a step whose ranks the caller has joined itself, taking its times from
    /// [`DecodeStepTiming::current`], and clears that holder.
    ///
    /// The ranks send nothing for such a step, so it has no waiting, blame or speed ratio. Of
    /// `report`'s times, only `started` and `wall_ns` are read.
    ///
    /// # Panics
    /// If the holder is still borrowed.
    pub fn record_current(&self, report: StepReport) {
        self.send(report, Some(DecodeStepTiming::current().take()));
    }

    /// Says since when the step in progress has run, or with `None` that the engine is idle.
    pub fn set_running(&self, since: Option<Instant>) {
        self.running_since.store(since.map_or(IDLE, |since| nanos(since - self.origin)), Ordering::Relaxed);
    }

    pub(crate) fn current_step_age(&self, now: Instant) -> Duration {
        Duration::from_nanos(nanos(now - self.origin).saturating_sub(self.running_since.load(Ordering::Relaxed)))
    }

    fn send(&self, report: StepReport, timing: Option<DecodeStepTiming>) {
        if report.kind == StepKind::Decode {
            self.budgets.of(Tier::default()).judge(Indicator::Step, report.wall_ns);
        }
        if self.reports.try_send((report, timing)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// Fills in a [`StepReport`] as the step goes. Dropped unfinished, it reports nothing.
#[derive(Debug)]
#[must_use = "a step is reported only when it is finished"]
pub struct StepClock<'a> {
    recorder: &'a StepRecorder,
    report: StepReport,
    /// When the latest stage ended.
    lap: Instant,
}

impl StepClock<'_> {
    /// Prep is over, and the ranks are about to get the step.
    pub fn dispatched(&mut self) {
        self.report.prep_ns = self.lap();
    }

    /// The last rank has replied.
    pub fn replied(&mut self) {
        self.report.round_trip_ns = self.lap();
    }

    /// The loop has extracted the logits itself, since the replies.
    pub fn extracted_logits(&mut self) {
        self.report.host_logits_ns = self.lap();
    }

    /// The loop has chosen the tokens itself, since the replies or the logits.
    pub fn sampled(&mut self) {
        self.report.host_sample_ns = self.lap();
    }

    /// The tokens are applied: reports the step.
    pub fn finish(mut self) {
        self.report.wall_ns = nanos(self.report.started.elapsed());
        self.recorder.record(self.report);
    }

    fn lap(&mut self) -> u64 {
        let now = Instant::now();
        nanos(now - std::mem::replace(&mut self.lap, now))
    }
}

impl Drop for StepClock<'_> {
    fn drop(&mut self) {
        self.recorder.set_running(None);
    }
}
