//! Steps that were slow for their shape: finding them, keeping the worst, and logging a few.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::explain::attributor::Attribution;
use crate::explain::baseline::Baseline;
use crate::explain::culprit::Culprit;
use crate::measure::{StepKind, StepShape};
use crate::steps::recent::TracedStep;
use crate::steps::record::StepRecord;
use crate::units::{Nanos, nanos, readable};

/// How many of the slowest steps each kind keeps.
const SLOWEST_STEPS: usize = 16;
/// After this long a slow step gives way to any newer one, however mild.
const SLOWEST_RETENTION: Duration = Duration::from_secs(3600);
/// An outlier takes this many times as long as is typical, and at least this much longer.
const OUTLIER_RATIO: f64 = 3.0;
const OUTLIER_EXCESS: Duration = Duration::from_millis(2);
/// A stall can cover all of a step, which still did some work.
const MAX_RATIO_WITHOUT_BASELINE: u64 = 100;
const LOG_EVERY: Duration = Duration::from_secs(10);
/// An outlier with this many times the excess of the last one logged does not wait for the interval's end.
const MUCH_WORSE: u64 = 4;

/// Why a step was slow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    Lost(Culprit),
    /// It lost time, and its shape has no clean baseline. It is compared with itself without that loss.
    LostWithoutBaseline(Culprit),
    /// It was slow only for its decode rows, which waited for its prefill.
    Prefill,
    /// Its shape has no baseline, and its work cannot account for its time.
    Unexplained,
}

impl Reason {
    fn culprit(self) -> Option<Culprit> {
        if let Self::Lost(culprit) | Self::LostWithoutBaseline(culprit) = self { Some(culprit) } else { None }
    }
}

/// A step that took longer than the baseline expected.
#[derive(Clone, Debug)]
pub(crate) struct SlowStep {
    pub step: TracedStep,
    pub typical: Arc<StepRecord>,
    /// Its wall time over the typical step's.
    pub ratio: f64,
    pub seen: Instant,
    pub reason: Reason,
}

impl SlowStep {
    /// A step that lost time is compared with the baseline for its shape. If a mixed step's prefill cost its decode rows
    /// more than that loss, it is compared with a step of those rows alone. A request that waited for the step weighs the
    /// same two figures of `attribution`, so the two give the same reason.
    pub fn find(step: &TracedStep, attribution: &Attribution, baseline: &Baseline, now: Instant) -> Option<Self> {
        let record = &step.record;
        let against = |typical: Arc<StepRecord>, reason| {
            let ratio = record.wall_ns as f64 / typical.wall_ns.max(1) as f64;
            (typical.wall_ns < record.wall_ns).then(|| Self { step: step.clone(), typical, ratio, seen: now, reason })
        };
        let lost = attribution.losses.total();
        if record.kind == StepKind::Mixed && attribution.prefill > lost {
            let decode_only = baseline.typical_step(StepKind::Decode, &record.shape.without_prefill())?;
            return against(Arc::new(decode_only), Reason::Prefill).filter(Self::is_outlier);
        }
        let typical = attribution.typical.clone();
        match attribution.losses.costliest(|_| true) {
            _ if attribution.unexplained > lost => against(typical?, Reason::Unexplained),
            Some(culprit) if attribution.has_clean_baseline => against(typical?, Reason::Lost(culprit)),
            Some(culprit) => {
                let without_loss =
                    (Nanos::from(record.wall_ns) - lost).whole().max(record.wall_ns / MAX_RATIO_WITHOUT_BASELINE);
                against(Arc::new(record.scaled_to(without_loss)), Reason::LostWithoutBaseline(culprit))
            }
            None => {
                let typical = typical.filter(|_| attribution.has_clean_baseline)?;
                let culprit = Culprit::of_growth(record, &typical);
                against(typical, Reason::Lost(culprit))
            }
        }
    }

    pub fn is_outlier(&self) -> bool {
        self.ratio >= OUTLIER_RATIO && self.excess_ns() >= nanos(OUTLIER_EXCESS)
    }

    /// A clause such as "rank 1 was slow in mlp, which cost 8.00 ms". A request that waited for the step gives the same.
    pub fn reason(&self) -> String {
        let excess = readable(self.excess_ns());
        let StepShape { decode_rows, prompt_tokens, .. } = self.step.record.shape;
        match self.reason {
            Reason::Lost(culprit) | Reason::LostWithoutBaseline(culprit) => {
                let graph = if self.step.record.fell_out_of_graph() { "; it fell out of its CUDA graph" } else { "" };
                format!("{culprit}, which cost {excess}{graph}")
            }
            Reason::Prefill => {
                let requests = if decode_rows == 1 { "request" } else { "requests" };
                format!(
                    "prefilling {prompt_tokens} prompt tokens held up {decode_rows} decoding {requests} for {excess}"
                )
            }
            Reason::Unexplained => "its shape has no baseline yet, and the evidence names no cause".to_owned(),
        }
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
    pub fn write(self, engine: &str) {
        let record = &self.slow.step.record;
        let SlowStep { ratio, reason, .. } = self.slow;
        let comparison = match reason {
            Reason::Lost(_) => format!(", {ratio:.1}× the baseline"),
            Reason::Prefill => format!(", {ratio:.1}× the baseline of its decode rows"),
            Reason::LostWithoutBaseline(_) | Reason::Unexplained => String::new(),
        };
        tracing::warn!(
            step = record.step,
            rank = reason.culprit().and_then(Culprit::rank),
            phase = reason.culprit().and_then(Culprit::phase),
            suppressed = self.suppressed,
            engine = (!engine.is_empty()).then_some(engine),
            "slow {} step: {}{comparison}; {}",
            record.kind.name(),
            readable(record.wall_ns),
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
                log.offer(&SlowStep {
                    step,
                    typical: record(0, 1),
                    ratio: ms as f64,
                    seen: now,
                    reason: Reason::Prefill,
                });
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
