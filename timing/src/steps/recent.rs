//! The latest steps, in bounded memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::measure::RankReport;
use crate::steps::record::StepRecord;
use crate::units::nanos;

pub(crate) const RECENT_STEPS: usize = 2048;
/// The page's finding needs this many.
const MIN_RECENT_STEPS: usize = 256;
/// Recent steps keep their timelines up to this many spans in all: a trace of a few megabytes.
const RECENT_SPANS: usize = 65_536;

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

#[derive(Debug, Default)]
pub(crate) struct RecentSteps {
    records: VecDeque<Arc<StepRecord>>,
    traced: VecDeque<TracedStep>,
    traced_spans: usize,
    /// How many steps have come since the engine was last started.
    in_this_run: usize,
}

impl RecentSteps {
    /// It keeps one in `divisor` of the usual number.
    pub fn add(&mut self, step: TracedStep, divisor: usize) {
        let max_steps = (RECENT_STEPS / divisor).max(MIN_RECENT_STEPS);
        // Nearly always the end: steps are joined out of order only when reports come so.
        let at = self.records.partition_point(|earlier| earlier.order() <= step.record.order());
        self.records.insert(at, Arc::clone(&step.record));
        self.in_this_run = self.in_this_run.saturating_add(1);
        self.records.drain(..self.records.len().saturating_sub(max_steps));

        self.traced_spans += step.spans();
        self.traced.push_back(step);
        while self.traced_spans > RECENT_SPANS / divisor || self.traced.len() > max_steps {
            self.traced_spans -= self.traced.pop_front().map_or(0, |oldest| oldest.spans());
        }
    }

    /// The `last` steps, oldest first.
    pub fn last(&self, last: usize) -> Vec<Arc<StepRecord>> {
        self.records.iter().skip(self.records.len().saturating_sub(last)).cloned().collect()
    }

    /// The steps so far say nothing of the ranks that come now.
    pub fn start_run(&mut self) {
        self.in_this_run = 0;
    }

    /// The `last` steps since the engine was last started.
    pub fn of_this_run(&self, last: usize) -> Vec<Arc<StepRecord>> {
        self.last(last.min(self.in_this_run))
    }

    /// The latest steps of this run that together took `span`, and no fewer than `min_steps`, oldest first.
    pub fn covering(&self, span: Duration, min_steps: usize) -> Vec<Arc<StepRecord>> {
        let before = self.records.iter().rev().scan(0, |ns, step| Some(std::mem::replace(ns, *ns + step.wall_ns)));
        self.of_this_run(before.take_while(|&ns| ns < nanos(span)).count().max(min_steps))
    }

    /// The steps whose timelines are kept.
    pub fn traced(&self) -> impl Iterator<Item = &TracedStep> {
        self.traced.iter()
    }
}
