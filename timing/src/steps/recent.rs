//! The flight recorder: the recent steps and the slowest ones, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::measure::{RankReport, StepKind};
use crate::steps::growth::Cause;
use crate::steps::record::StepRecord;
use crate::units::readable;

const RECENT_STEPS: usize = 2048;
/// Recent steps keep their timelines up to this many spans in all: a trace of a few megabytes.
const RECENT_SPANS: usize = 65_536;
/// How many of the slowest steps each kind keeps.
const SLOWEST_STEPS: usize = 16;
/// After this long a slow step gives way to any newer one, however mild.
const SLOWEST_TENURE: Duration = Duration::from_secs(3600);
/// A step is judged against the median of this many earlier ones of its shape, and at least three.
const PEERS: usize = 31;
/// An outlier takes this many times as long as is typical, and at least this much longer.
const OUTLIER: (f64, Duration) = (3.0, Duration::from_millis(2));
const LOG_EVERY: Duration = Duration::from_secs(10);

/// A step with its ranks' timelines.
#[derive(Clone, Debug)]
pub(crate) struct TracedStep {
    pub record: Arc<StepRecord>,
    pub reports: Arc<[RankReport]>,
}

impl TracedStep {
    fn spans(&self) -> usize {
        self.reports.iter().map(|report| report.spans.len()).sum()
    }
}

/// A step that was slow for its shape.
#[derive(Clone, Debug)]
pub(crate) struct SlowStep {
    pub step: TracedStep,
    pub typical: Arc<StepRecord>,
    /// Its wall time over the typical step's.
    pub ratio: f64,
    pub seen: Instant,
}

impl SlowStep {
    pub fn cause(&self) -> Cause {
        Cause::find(&self.step.record, &self.step.reports, &self.typical)
    }

    fn is_outlier(&self) -> bool {
        self.ratio >= OUTLIER.0 && Duration::from_nanos(self.step.record.wall_ns - self.typical.wall_ns) >= OUTLIER.1
    }
}

/// Steps are alike when their kind matches, and their rows and tokens within a power of two.
type Shape = (StepKind, Option<u32>, Option<u32>);

#[derive(Debug, Default)]
pub(crate) struct FlightRecorder {
    recent: VecDeque<Arc<StepRecord>>,
    traced: VecDeque<TracedStep>,
    traced_spans: usize,
    peers: HashMap<Shape, VecDeque<Arc<StepRecord>>>,
    slowest: [Vec<SlowStep>; StepKind::ALL.len()],
    log: OutlierLog,
}

impl FlightRecorder {
    pub fn record(&mut self, now: Instant, record: StepRecord, reports: Vec<RankReport>) {
        let step = TracedStep { record: Arc::new(record), reports: reports.into() };
        if let Some(typical) = self.typical(&step.record).filter(|typical| typical.wall_ns < step.record.wall_ns) {
            let ratio = step.record.wall_ns as f64 / typical.wall_ns.max(1) as f64;
            let slow = SlowStep { step: step.clone(), typical, ratio, seen: now };
            if slow.is_outlier() {
                self.log.write(&slow);
            }
            self.keep_if_slowest(slow);
        }

        // Nearly always the end: steps are joined out of order only when reports come so.
        let at = self.recent.partition_point(|earlier| earlier.step <= step.record.step);
        self.recent.insert(at, Arc::clone(&step.record));
        if self.recent.len() > RECENT_STEPS {
            self.recent.pop_front();
        }

        self.traced_spans += step.spans();
        self.traced.push_back(step);
        while self.traced_spans > RECENT_SPANS || self.traced.len() > RECENT_STEPS {
            self.traced_spans -= self.traced.pop_front().map_or(0, |oldest| oldest.spans());
        }
    }

    /// The `last` steps, oldest first.
    pub fn recent(&self, last: usize) -> Vec<Arc<StepRecord>> {
        self.recent.iter().skip(self.recent.len().saturating_sub(last)).cloned().collect()
    }

    /// The slowest steps of all kinds, the most unusual first.
    pub fn slowest(&self) -> Vec<SlowStep> {
        let mut slowest = self.slowest.concat();
        slowest.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
        slowest
    }

    /// Every step whose timelines are kept, once and in order.
    pub fn traced(&self) -> Vec<TracedStep> {
        let slowest = self.slowest.iter().flatten().map(|slow| &slow.step);
        let mut steps: Vec<TracedStep> = slowest.chain(&self.traced).cloned().collect();
        steps.sort_by_key(|step| step.record.step);
        steps.dedup_by_key(|step| step.record.step);
        steps
    }

    /// The median among the latest steps of `record`'s shape, which `record` then joins.
    fn typical(&mut self, record: &Arc<StepRecord>) -> Option<Arc<StepRecord>> {
        let shape = (record.kind, record.rows.checked_ilog2(), record.tokens.checked_ilog2());
        let peers = self.peers.entry(shape).or_default();
        let mut by_wall: Vec<&Arc<StepRecord>> = peers.iter().collect();
        let median = (peers.len() >= 3)
            .then(|| Arc::clone(by_wall.select_nth_unstable_by_key(peers.len() / 2, |peer| peer.wall_ns).1));
        if peers.len() == PEERS {
            peers.pop_front();
        }
        peers.push_back(Arc::clone(record));
        median
    }

    fn keep_if_slowest(&mut self, slow: SlowStep) {
        let (now, kept) = (slow.seen, &mut self.slowest[slow.step.record.kind as usize]);
        let claim = |step: &SlowStep| if now - step.seen < SLOWEST_TENURE { step.ratio } else { 0.0 };
        if kept.len() < SLOWEST_STEPS {
            kept.push(slow);
        } else if let Some(mildest) = kept.iter_mut().min_by(|a, b| claim(a).total_cmp(&claim(b)))
            && claim(mildest) < slow.ratio
        {
            *mildest = slow;
        }
    }
}

#[derive(Debug, Default)]
struct OutlierLog {
    written: Option<Instant>,
    suppressed: u64,
}

impl OutlierLog {
    fn write(&mut self, slow: &SlowStep) {
        if self.written.is_some_and(|written| slow.seen - written < LOG_EVERY) {
            self.suppressed += 1;
            return;
        }
        self.written = Some(slow.seen);
        let (record, cause) = (&slow.step.record, slow.cause());
        tracing::warn!(
            step = record.step,
            rank = cause.rank,
            phase = cause.phase,
            suppressed = std::mem::take(&mut self.suppressed),
            "slow {} step: {}, {:.1}× the usual; {cause}",
            record.kind.name(),
            readable(record.wall_ns),
            slow.ratio,
        );
    }
}
