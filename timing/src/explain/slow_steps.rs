//! Steps that were slow for their shape: finding them, keeping the worst, and logging a few.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::measure::StepKind;
use crate::steps::growth::Growth;
use crate::steps::recent::TracedStep;
use crate::steps::record::StepRecord;
use crate::units::{nanos, readable};

/// How many of the slowest steps each kind keeps.
const SLOWEST_STEPS: usize = 16;
/// After this long a slow step gives way to any newer one, however mild.
const SLOWEST_TENURE: Duration = Duration::from_secs(3600);
/// A step is judged against the median of this many earlier ones of its shape.
const PEERS: usize = 31;
const FEWEST_PEERS: usize = 3;
/// An outlier takes this many times as long as is typical, and at least this much longer.
const OUTLIER_RATIO: f64 = 3.0;
const OUTLIER_EXCESS: Duration = Duration::from_millis(2);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// A step that took longer than is typical.
#[derive(Clone, Debug)]
pub(crate) struct SlowStep {
    pub step: TracedStep,
    pub typical: Arc<StepRecord>,
    /// Its wall time over the typical step's.
    pub ratio: f64,
    pub seen: Instant,
}

impl SlowStep {
    pub fn growth(&self) -> Growth {
        Growth::find(&self.step.record, &self.step.reports, &self.typical)
    }

    pub fn is_outlier(&self) -> bool {
        self.ratio >= OUTLIER_RATIO && self.step.record.wall_ns - self.typical.wall_ns >= nanos(OUTLIER_EXCESS)
    }
}

/// Steps are alike when their kind matches, and their rows and tokens within a power of two.
type Likeness = (StepKind, Option<u32>, Option<u32>);

/// The latest steps of each shape.
#[derive(Debug, Default)]
pub(crate) struct Peers(HashMap<Likeness, VecDeque<Arc<StepRecord>>>);

impl Peers {
    /// Compares `step` with the median of its peers, which it then joins.
    pub fn compare(&mut self, now: Instant, step: &TracedStep) -> Option<SlowStep> {
        let record = &step.record;
        let peers =
            self.0.entry((record.kind, record.rows.checked_ilog2(), record.tokens.checked_ilog2())).or_default();
        let typical = median(peers).filter(|typical| typical.wall_ns < record.wall_ns);
        if peers.len() == PEERS {
            peers.pop_front();
        }
        peers.push_back(Arc::clone(record));

        let typical = typical?;
        let ratio = record.wall_ns as f64 / typical.wall_ns.max(1) as f64;
        Some(SlowStep { step: step.clone(), typical, ratio, seen: now })
    }
}

fn median(peers: &VecDeque<Arc<StepRecord>>) -> Option<Arc<StepRecord>> {
    let mut by_wall: Vec<&Arc<StepRecord>> = peers.iter().collect();
    (peers.len() >= FEWEST_PEERS)
        .then(|| Arc::clone(by_wall.select_nth_unstable_by_key(peers.len() / 2, |peer| peer.wall_ns).1))
}

/// The most unusual steps of each kind.
#[derive(Debug, Default)]
pub(crate) struct SlowestSteps([Vec<SlowStep>; StepKind::ALL.len()]);

impl SlowestSteps {
    pub fn offer(&mut self, slow: SlowStep) {
        let kept = &mut self.0[slow.step.record.kind as usize];
        let claim = |step: &SlowStep| if slow.seen - step.seen < SLOWEST_TENURE { step.ratio } else { 0.0 };
        if kept.len() < SLOWEST_STEPS {
            kept.push(slow);
        } else if let Some(mildest) = kept.iter_mut().min_by(|a, b| claim(a).total_cmp(&claim(b)))
            && claim(mildest) < slow.ratio
        {
            *mildest = slow;
        }
    }

    /// Those of all kinds, the most unusual first.
    pub fn all(&self) -> Vec<SlowStep> {
        let mut slowest = self.0.concat();
        slowest.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
        slowest
    }
}

/// Picks the outliers that get a line in the log.
#[derive(Debug, Default)]
pub(crate) struct OutlierLog {
    written: Option<Instant>,
    suppressed: u64,
    due: Option<OutlierLine>,
}

impl OutlierLog {
    pub fn offer(&mut self, slow: &SlowStep) {
        if self.written.is_some_and(|written| slow.seen - written < LOG_EVERY) {
            self.suppressed += 1;
        } else {
            self.written = Some(slow.seen);
            self.due = Some(OutlierLine { slow: slow.clone(), suppressed: std::mem::take(&mut self.suppressed) });
        }
    }

    pub fn take_due(&mut self) -> Option<OutlierLine> {
        self.due.take()
    }
}

/// Kept apart from its writing, because a log can block and so is never written under a lock.
#[derive(Debug)]
#[must_use]
pub(crate) struct OutlierLine {
    slow: SlowStep,
    suppressed: u64,
}

impl OutlierLine {
    pub fn write(self) {
        let record = &self.slow.step.record;
        let growth = self.slow.growth();
        tracing::warn!(
            step = record.step,
            rank = growth.rank,
            phase = growth.part_name(),
            suppressed = self.suppressed,
            "slow {} step: {}, {:.1}× the usual; {growth}",
            record.kind.name(),
            readable(record.wall_ns),
            self.slow.ratio,
        );
    }
}
