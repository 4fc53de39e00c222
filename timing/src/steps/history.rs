//! The critical path second by second, so that the live page shows when a change began.

use std::collections::VecDeque;
use std::time::Instant;

use serde::Serialize;

use crate::measure::StepKind;
use crate::steps::critical_path::CriticalPath;
use crate::steps::record::StepRecord;

const SECONDS: u64 = 120;

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    steps: u64,
    rows: u64,
    slowest_ns: u64,
    path: CriticalPath,
}

/// The mean step of one kind in one second.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Second {
    seconds_ago: u64,
    kind: StepKind,
    steps: u64,
    rows: f64,
    pub slowest_ns: u64,
    critical_path: CriticalPath,
}

#[derive(Debug)]
pub(crate) struct History {
    origin: Instant,
    /// The seconds since `origin` that had steps, oldest first.
    seconds: VecDeque<(u64, [Sums; StepKind::ALL.len()])>,
}

impl History {
    pub fn new() -> Self {
        Self { origin: Instant::now(), seconds: VecDeque::new() }
    }

    pub fn record(&mut self, now: Instant, record: &StepRecord) {
        let second = (now - self.origin).as_secs();
        if self.seconds.back().is_none_or(|&(latest, _)| latest < second) {
            self.seconds.retain(|&(earlier, _)| second - earlier < SECONDS);
            self.seconds.push_back((second, Default::default()));
        }
        let sums = &mut self.seconds.back_mut().expect("there is a current second").1[record.kind as usize];
        sums.steps += 1;
        sums.rows += record.rows as u64;
        sums.slowest_ns = sums.slowest_ns.max(record.wall_ns);
        sums.path.add(&record.critical_path);
    }

    pub fn read(&self, now: Instant) -> Vec<Second> {
        let current = (now - self.origin).as_secs();
        let means = self.seconds.iter().flat_map(|&(second, kinds)| {
            StepKind::ALL.into_iter().zip(kinds).filter(|(_, sums)| sums.steps > 0).map(move |(kind, sums)| Second {
                seconds_ago: current.saturating_sub(second),
                kind,
                steps: sums.steps,
                rows: sums.rows as f64 / sums.steps as f64,
                slowest_ns: sums.slowest_ns,
                critical_path: sums.path.divided_by(sums.steps),
            })
        });
        means.filter(|second| second.seconds_ago < SECONDS).collect()
    }
}
