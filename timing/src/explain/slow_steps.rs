//! Steps that were slow for their shape: finding them, keeping the worst, and logging a few.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::explain::attributor::{Attribution, Culprit};
use crate::explain::baseline::Baseline;
use crate::measure::{StepKind, StepShape};
use crate::steps::recent::TracedStep;
use crate::steps::record::StepRecord;
use crate::units::{nanos, readable};

/// How many of the slowest steps each kind keeps.
const SLOWEST_STEPS: usize = 16;
/// After this long a slow step gives way to any newer one, however mild.
const SLOWEST_RETENTION: Duration = Duration::from_secs(3600);
/// An outlier takes this many times as long as is typical, and at least this much longer.
const OUTLIER_RATIO: f64 = 3.0;
const OUTLIER_EXCESS: Duration = Duration::from_millis(2);
const LOG_EVERY: Duration = Duration::from_secs(10);
/// An outlier with this many times the excess of the last one logged does not wait for the interval's end.
const MUCH_WORSE: u64 = 4;

/// A step that took longer than the baseline expected.
#[derive(Clone, Debug)]
pub(crate) struct SlowStep {
    pub step: TracedStep,
    pub typical: Arc<StepRecord>,
    /// Its wall time over the typical step's.
    pub ratio: f64,
    pub seen: Instant,
    /// `None` if it was slow only for its decode rows, which waited for its prefill.
    pub culprit: Option<Culprit>,
}

impl SlowStep {
    /// A step that lost time is compared with the baseline for its shape. If a mixed step's prefill cost its decode rows
    /// more than that loss, it is compared with a step of those rows alone. A request that waited for the step weighs the
    /// same two figures of `attribution`, so the two give the same reason.
    pub fn find(step: &TracedStep, attribution: &Attribution, baseline: &Baseline, now: Instant) -> Option<Self> {
        let record = &step.record;
        let against = |typical: Arc<StepRecord>, culprit| {
            let ratio = record.wall_ns as f64 / typical.wall_ns.max(1) as f64;
            (typical.wall_ns < record.wall_ns).then(|| Self { step: step.clone(), typical, ratio, seen: now, culprit })
        };
        if record.kind == StepKind::Mixed && attribution.prefill > attribution.lost() {
            let decode_only = baseline.typical_step(StepKind::Decode, &record.shape.without_prefill())?;
            return against(Arc::new(decode_only), None).filter(Self::is_outlier);
        }
        let typical = attribution.typical.clone()?;
        let culprit = attribution.culprit().unwrap_or_else(|| Culprit::of_growth(record, &typical));
        against(typical, Some(culprit))
    }

    pub fn is_outlier(&self) -> bool {
        self.ratio >= OUTLIER_RATIO && self.excess_ns() >= nanos(OUTLIER_EXCESS)
    }

    /// A clause such as "rank 1 was slow in mlp, which cost 8.00 ms". A request that waited for the step gives the same.
    pub fn reason(&self) -> String {
        let excess = readable(self.excess_ns());
        let Some(culprit) = self.culprit else {
            let StepShape { decode_rows, prompt_tokens, .. } = self.step.record.shape;
            let requests = format!("{decode_rows} decoding request{}", if decode_rows == 1 { "" } else { "s" });
            return format!("prefilling {prompt_tokens} prompt tokens held up {requests} for {excess}");
        };
        format!("{culprit}, which cost {excess}")
    }

    pub fn excess_ns(&self) -> u64 {
        self.step.record.wall_ns - self.typical.wall_ns
    }
}

/// The most unusual steps of each kind.
#[derive(Debug, Default)]
pub(crate) struct SlowestSteps([Vec<SlowStep>; StepKind::ALL.len()]);

impl SlowestSteps {
    pub fn offer(&mut self, slow: SlowStep) {
        let kept = &mut self.0[slow.step.record.kind as usize];
        let claim = |step: &SlowStep| if slow.seen - step.seen < SLOWEST_RETENTION { step.ratio } else { 0.0 };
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
        let of_what = if self.slow.culprit.is_none() { " of its decode rows" } else { "" };
        tracing::warn!(
            step = record.step,
            rank = self.slow.culprit.and_then(Culprit::rank),
            phase = self.slow.culprit.and_then(Culprit::phase),
            suppressed = self.suppressed,
            "slow {} step: {}, {:.1}× the baseline{of_what}; {}",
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
