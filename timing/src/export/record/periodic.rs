//! The lines that fall due with time: running requests, slow steps and the sums of steps.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::description::OfEngine;
use crate::explain::attributor::Attribution;
use crate::explain::shape_sums::ShapeSums;
use crate::explain::slow_steps::SlowStep;
use crate::export::record::line::{Line, SlowStepLine, StepSums};
use crate::export::record::record_writer::RecordWriter;
use crate::measure::StepKind;
use crate::requests::choices::TrackedRequest;
use crate::requests::record::RequestRecord;
use crate::requests::timeline::RequestTimeline;
use crate::steps::record::StepRecord;

/// A running request is written at this age, and whenever its age has doubled.
const FIRST_AGE: Duration = Duration::from_secs(1);
/// Under a second, so that a slow step is on the disk within one.
const SLOW_STEP_EVERY: Duration = Duration::from_millis(750);
const SUMS_EVERY: Duration = Duration::from_secs(5);

/// With its times copied out, so that a request's lock is taken only when it is due.
struct Running {
    request: Weak<TrackedRequest>,
    arrived: Instant,
    due_at_age: Duration,
}

/// The aggregator's side of the record.
pub(crate) struct PeriodicLines {
    engine: String,
    recorder: Arc<RecordWriter>,
    running: Vec<Running>,
    /// The worst outlier that is not written yet, and how many others there were.
    worst: Option<(SlowStep, u64)>,
    slow_step_due: Instant,
    sums: [Option<StepSums>; StepKind::ALL.len()],
    sums_due: Instant,
}

impl PeriodicLines {
    pub fn new(engine: String, recorder: Arc<RecordWriter>) -> Self {
        let now = Instant::now();
        Self {
            engine,
            recorder,
            running: Vec::new(),
            worst: None,
            slow_step_due: now,
            sums: Default::default(),
            sums_due: now + SUMS_EVERY,
        }
    }

    pub fn add_running(&mut self, request: &Weak<TrackedRequest>) {
        if let Some(arrived) = request.upgrade().map(|request| request.arrived()) {
            self.running.push(Running { request: request.clone(), arrived, due_at_age: FIRST_AGE });
        }
    }

    pub fn add_step(
        &mut self,
        step: &StepRecord,
        attribution: &Attribution,
        outlier: Option<&SlowStep>,
        kv_usage: f64,
    ) {
        let sums = self.sums[step.kind as usize].get_or_insert_with(|| StepSums::before(step));
        sums.add(step, ShapeSums::of(step, attribution), kv_usage);
        match (&mut self.worst, outlier) {
            (_, None) => {}
            (None, Some(outlier)) => self.worst = Some((outlier.clone(), 0)),
            (Some((worst, others)), Some(outlier)) => {
                *others += 1;
                if worst.excess_ns() < outlier.excess_ns() {
                    worst.clone_from(outlier);
                }
            }
        }
    }

    /// With `flush`, what is known of the steps is written whether it is due or not.
    pub fn write_due(
        &mut self,
        now: Instant,
        flush: bool,
        explain: impl Fn(&[RequestTimeline]) -> Option<RequestRecord>,
    ) {
        self.write_running(now, explain);
        if let Some((worst, others)) = self.worst.take_if(|_| flush || now >= self.slow_step_due) {
            let line = OfEngine { engine: self.engine.clone(), item: SlowStepLine::new(&worst, others) };
            self.recorder.write(Line::SlowStep(line.into()));
            self.slow_step_due = now + SLOW_STEP_EVERY;
        }
        if flush || now >= self.sums_due {
            for sums in self.sums.iter_mut().filter_map(Option::take) {
                self.recorder.write(Line::Steps(OfEngine { engine: self.engine.clone(), item: sums }.into()));
            }
            self.sums_due = now + SUMS_EVERY;
        }
    }

    fn write_running(&mut self, now: Instant, explain: impl Fn(&[RequestTimeline]) -> Option<RequestRecord>) {
        self.running.retain(|running| running.request.strong_count() > 0);
        for running in self.running.iter_mut().filter(|running| now - running.arrived >= running.due_at_age) {
            while running.due_at_age <= now - running.arrived {
                running.due_at_age *= 2;
            }
            let record = running.request.upgrade().and_then(|request| explain(&request.timelines()));
            if let Some(record) = record.filter(|record| record.outcome == RequestRecord::RUNNING) {
                self.recorder.write(Line::Running(record.into()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use prometheus::IntCounter;
    use serde_json::Value;

    use super::*;
    use crate::config::MonitorConfig;
    use crate::explain::request::Explainer;
    use crate::explain::slow_steps::Reason;
    use crate::measure::{DecodeStepTiming, StepReport};
    use crate::metrics::catalog::Catalog;
    use crate::requests::budget::Budgets;
    use crate::requests::choices::OpenRequests;
    use crate::steps::recent::TracedStep;

    const MS: u64 = 1_000_000;

    /// Collects every 250 ms for 20 s, and gives `key` of each line of one type.
    fn written(
        wanted: &str,
        key: &str,
        mut before_collection: impl FnMut(&mut PeriodicLines, Instant, u64),
    ) -> Vec<u64> {
        let folder = tempfile::tempdir().unwrap();
        let config = MonitorConfig { record: Some(folder.path().into()), ..MonitorConfig::default() };
        let recorder = RecordWriter::open(1, &config, IntCounter::new("n", "n").unwrap()).unwrap().unwrap();
        let budgets = Budgets::new(&config, &mut Catalog::default()).unwrap();
        let explainer = Explainer::new(Arc::new(budgets), Default::default());
        let mut periodic_lines = PeriodicLines::new(String::new(), recorder);
        let start = Instant::now();
        for ms in (0..=20_000).step_by(250) {
            let now = start + Duration::from_millis(ms);
            before_collection(&mut periodic_lines, now, ms);
            periodic_lines.write_due(now, false, |timelines| Some(explainer.explain(timelines, now)?.record));
        }
        periodic_lines.recorder.flush().unwrap();

        let file = folder.path().read_dir().unwrap().next().unwrap().unwrap();
        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["type"] == wanted).map(|line| line[key].as_u64().unwrap()).collect()
    }

    fn step(ms: u64) -> Arc<StepRecord> {
        let report = StepReport { wall_ns: ms * MS, ..StepReport::new(0, StepKind::Decode, 1, 1) };
        Arc::new(StepRecord::premerged(0, &report, DecodeStepTiming::new()))
    }

    #[test]
    fn a_running_request_is_written_at_doubling_ages_until_it_is_gone() {
        let mut request = None;
        let ages = written("running", "e2e_ns", |periodic_lines, now, ms| match ms {
            0 => {
                let (opened, _) = OpenRequests::default().open(RequestTimeline::new(Arc::default(), now));
                periodic_lines.add_running(&Arc::downgrade(request.insert(opened)));
            }
            15_000 => request = None,
            _ => {}
        });
        assert_eq!(ages, [1_000, 2_000, 4_000, 8_000].map(|ms| ms * MS));
    }

    #[test]
    fn the_first_slow_step_is_written_at_once_and_then_the_worst_of_each_interval() {
        let stalls = |periodic_lines: &mut PeriodicLines, now, ms| {
            if let Some(&wall_ms) = [5, 7, 900, 6, 8].get(ms as usize / 250) {
                let traced = TracedStep { record: step(wall_ms), reports: Arc::default() };
                let slow = SlowStep {
                    step: traced,
                    typical: step(1),
                    ratio: wall_ms as f64,
                    seen: now,
                    reason: Reason::Prefill,
                };
                periodic_lines.add_step(&slow.step.record, &Attribution::default(), Some(&slow), 0.0);
            }
        };
        assert_eq!(written("slow_step", "wall_ns", stalls), [5 * MS, 900 * MS, 8 * MS]);
        assert_eq!(written("slow_step", "others", stalls), [0, 2, 0]);
    }

    #[test]
    fn steps_are_summed_every_five_seconds_and_an_idle_engine_writes_nothing() {
        let busy_at_first = |periodic_lines: &mut PeriodicLines, _, ms| {
            if (1..=7_000).contains(&ms) {
                periodic_lines.add_step(&step(3), &Attribution::default(), None, 0.0);
            }
        };
        assert_eq!(written("steps", "wall_ns", busy_at_first), [20 * 3 * MS, 8 * 3 * MS]);
    }
}
