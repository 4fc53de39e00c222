//! Steps that were slow for their shape: finding them, keeping the worst, and logging a few.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::explain::judge::Culprit;
use crate::measure::{StepKind, StepShape};
use crate::steps::critical_path::PathPart;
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
/// An outlier with this many times the excess of the last one logged does not wait for the interval's end.
const MUCH_WORSE: u64 = 4;

/// A step that took longer than is typical.
#[derive(Clone, Debug)]
pub(crate) struct SlowStep {
    pub step: TracedStep,
    pub typical: Arc<StepRecord>,
    /// Its wall time over the typical step's.
    pub ratio: f64,
    pub seen: Instant,
    /// What the judge put its loss down to.
    pub culprit: Option<Culprit>,
}

impl SlowStep {
    pub fn growth(&self) -> Growth {
        Growth::find(&self.step.record, &self.step.reports, &self.typical)
    }

    pub fn is_outlier(&self) -> bool {
        self.ratio >= OUTLIER_RATIO && self.excess_ns() >= nanos(OUTLIER_EXCESS)
    }

    /// A clause such as "mlp grew by 8.00 ms on rank 1".
    pub fn reason(&self) -> String {
        let growth = self.growth();
        let excess = readable(self.excess_ns());
        let StepShape { decode_rows, prompt_tokens, .. } = self.step.record.shape;
        match self.culprit {
            _ if self.is_prompt_stall() => {
                let streams = if decode_rows == 1 { "1 stream".to_owned() } else { format!("{decode_rows} streams") };
                format!("reading {prompt_tokens} prompt tokens held up {streams} for {excess}")
            }
            Some(culprit @ (Culprit::Starved(_) | Culprit::Paused(_))) => format!("{culprit}, which cost {excess}"),
            Some(culprit) if growth.part == Some(PathPart::Other) => format!("{growth}: {culprit}"),
            _ => growth.to_string(),
        }
    }

    fn is_prompt_stall(&self) -> bool {
        self.step.record.kind != self.typical.kind
    }

    pub fn excess_ns(&self) -> u64 {
        self.step.record.wall_ns - self.typical.wall_ns
    }
}

/// Steps are alike when their kind matches, and their rows and tokens within a power of two.
type Likeness = (StepKind, Option<u32>, Option<u32>);

/// The latest steps of each shape.
#[derive(Debug, Default)]
pub(crate) struct Peers {
    by_likeness: HashMap<Likeness, VecDeque<Arc<StepRecord>>>,
    /// The typical step at the latest decode step: what streams are used to.
    decoding: Option<Arc<StepRecord>>,
}

impl Peers {
    /// Compares `step` with the median of its peers, which it then joins. A mixed step that is not
    /// slow for its shape is still slow for the streams in it, and is compared with a decode step.
    pub fn compare(&mut self, now: Instant, step: &TracedStep, culprit: Option<Culprit>) -> Option<SlowStep> {
        let record = &step.record;
        let likeness = (record.kind, record.rows.checked_ilog2(), record.tokens.checked_ilog2());
        let peers = self.by_likeness.entry(likeness).or_default();
        let typical = median(peers);
        if peers.len() == PEERS {
            peers.pop_front();
        }
        peers.push_back(Arc::clone(record));
        if record.kind == StepKind::Decode {
            self.decoding = typical.clone().or(self.decoding.take());
        }

        let against = |typical: Arc<StepRecord>| {
            let ratio = record.wall_ns as f64 / typical.wall_ns.max(1) as f64;
            (typical.wall_ns < record.wall_ns).then(|| SlowStep {
                step: step.clone(),
                typical,
                ratio,
                seen: now,
                culprit,
            })
        };
        let for_its_shape = typical.and_then(against);
        if record.kind != StepKind::Mixed || for_its_shape.as_ref().is_some_and(SlowStep::is_outlier) {
            return for_its_shape;
        }
        self.decoding.clone().and_then(against).filter(SlowStep::is_outlier).or(for_its_shape)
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

/// Picks the outliers that get a line in the log: the first after a quiet interval, any that is
/// much worse than the last line's, and the worst of the rest when the interval ends.
#[derive(Debug, Default)]
pub(crate) struct OutlierLog {
    /// When the last line was taken, and its step's excess.
    written: Option<(Instant, u64)>,
    worst: Option<SlowStep>,
    suppressed: u64,
}

impl OutlierLog {
    pub fn offer(&mut self, slow: &SlowStep) {
        self.suppressed += u64::from(self.worst.is_some());
        if self.worst.as_ref().is_none_or(|worst| worst.excess_ns() < slow.excess_ns()) {
            self.worst = Some(slow.clone());
        }
    }

    /// With `flush`, the interval ends now.
    pub fn take_due(&mut self, now: Instant, flush: bool) -> Option<OutlierLine> {
        let is_due = |worst: &mut SlowStep| {
            let waits =
                |(at, excess_ns): (Instant, u64)| now - at < LOG_EVERY && worst.excess_ns() / MUCH_WORSE < excess_ns;
            flush || !self.written.is_some_and(waits)
        };
        let slow = self.worst.take_if(is_due)?;
        self.written = Some((now, slow.excess_ns()));
        Some(OutlierLine { slow, suppressed: std::mem::take(&mut self.suppressed) })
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
        let growth = Some(self.slow.growth()).filter(|_| !self.slow.is_prompt_stall());
        let rank = match self.slow.culprit {
            Some(Culprit::Starved(rank) | Culprit::Paused(rank)) => rank,
            _ => growth.and_then(|growth| growth.rank),
        };
        tracing::warn!(
            step = record.step,
            rank,
            phase = growth.map(|growth| growth.part_name()),
            suppressed = self.suppressed,
            "slow {} step: {}, {:.1}× the usual; {}",
            record.kind.name(),
            readable(record.wall_ns),
            self.slow.ratio,
            self.slow.reason(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::{DecodeStepTiming, StepReport};

    fn record(step: u64, ms: u64) -> Arc<StepRecord> {
        let report = StepReport { wall_ns: ms * 1_000_000, ..StepReport::new(step, StepKind::Decode, 1, 1) };
        Arc::new(StepRecord::premerged(0, &report, DecodeStepTiming::new()))
    }

    #[test]
    fn a_blip_hides_no_worse_step_and_each_interval_ends_with_its_worst() {
        let start = Instant::now();
        let mut log = OutlierLog::default();
        let mut at_second = |second: u64, ms: Option<u64>| {
            let now = start + Duration::from_secs(second);
            if let Some(ms) = ms {
                let step = TracedStep { record: record(second, ms), reports: Arc::default() };
                log.offer(&SlowStep { step, typical: record(0, 1), ratio: ms as f64, seen: now, culprit: None });
            }
            log.take_due(now, second == 99).map(|line| (line.slow.step.record.step, line.suppressed))
        };
        assert_eq!(at_second(0, Some(3)), Some((0, 0)));
        assert_eq!(at_second(1, Some(4)), None);
        assert_eq!(at_second(2, Some(3_000)), Some((2, 1)), "at once, since it is much worse");
        assert_eq!([(3, 5), (4, 900), (5, 7)].map(|(second, ms)| at_second(second, Some(ms))), [None; 3]);
        assert_eq!([11, 12, 30].map(|second| at_second(second, None)), [None, Some((4, 2)), None]);
        assert_eq!([90, 91].map(|second| at_second(second, Some(5))), [Some((90, 0)), None]);
        assert_eq!(at_second(99, None), Some((91, 0)), "a flush ends the interval");
    }
}
