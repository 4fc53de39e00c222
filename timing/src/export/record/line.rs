//! The lines of a record, as they are written. Within a format, keys and types are only ever added.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;

use crate::config::MonitorConfig;
use crate::description::OfEngine;
use crate::explain::regression::StoredRun;
use crate::explain::shape_sums::{ShapeSums, SumsByShape};
use crate::explain::shape_times::LikeSteps;
use crate::explain::slow_steps::SlowStep;
use crate::lifecycle::Event;
use crate::measure::StepKind;
use crate::requests::record::RequestRecord;
use crate::steps::critical_path::{CriticalPath, PathPart};
use crate::steps::record::StepRecord;
use crate::timestamp::Timestamp;

/// The format that is written, and the newest that can be read.
pub(crate) const FORMAT: u64 = 1;

/// How many shapes a line of sums lists.
const MAX_SHAPES: usize = 256;

/// Boxed, since the queue to the disk holds room for thousands.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Line {
    Header(Box<Header>),
    Request(Box<RequestRecord>),
    Running(Box<RequestRecord>),
    SlowStep(Box<OfEngine<SlowStepLine>>),
    Steps(Box<OfEngine<StepSums>>),
    Event(Box<Event>),
    Baseline(Box<StoredRun>),
    LikeSteps(Box<LikeSteps>),
}

impl Line {
    /// With its newline.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("every key is a string");
        bytes.push(b'\n');
        bytes
    }
}

/// The same in every file that one monitor writes, so that each file stands alone.
#[derive(Debug, Serialize)]
pub(crate) struct Header {
    format: u64,
    pub run: String,
    started_at: Timestamp,
    version: &'static str,
    model: String,
    /// `None` for a watcher, whose engines come and go.
    ranks: Option<usize>,
    objectives: Vec<String>,
}

impl Header {
    pub fn new(ranks: usize, config: &MonitorConfig) -> Self {
        Self {
            format: FORMAT,
            run: format!("{:016x}", RandomState::new().hash_one(())),
            started_at: Timestamp::now(),
            version: env!("CARGO_PKG_VERSION"),
            model: config.model.clone(),
            ranks: (ranks > 0).then_some(ranks),
            objectives: config.slos.iter().map(ToString::to_string).collect(),
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct SlowStepLine {
    reason: String,
    typical_ns: u64,
    /// The milder outliers since the previous such line.
    others: u64,
    #[serde(flatten)]
    step: StepRecord,
}

impl SlowStepLine {
    pub fn new(slow: &SlowStep, others: u64) -> Self {
        let step = StepRecord::clone(&slow.step.record);
        Self { reason: slow.reason(), typical_ns: slow.typical.wall_ns, others, step }
    }
}

/// The sums over some steps of one kind.
#[derive(Debug, Serialize)]
pub(crate) struct StepSums {
    kind: StepKind,
    started_at: Timestamp,
    ended_at: Timestamp,
    steps: u64,
    rows: u64,
    tokens: u64,
    wall_ns: u64,
    slowest_ns: u64,
    critical_path: CriticalPath,
    ranks: Vec<RankSums>,
    /// How many were planned while the step before ran.
    planned_ahead: u64,
    /// The sum of the KV cache's usage, as each step was taken in.
    kv_usage: f32,
    shapes: SumsByShape<MAX_SHAPES>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
struct RankSums {
    forward_ns: u64,
    wait_ns: u64,
    blame_ns: u64,
}

impl StepSums {
    /// Empty sums, to which `first` is about to be added.
    pub fn before(first: &StepRecord) -> Self {
        Self {
            kind: first.kind,
            started_at: first.started_at,
            ended_at: first.started_at,
            steps: 0,
            rows: 0,
            tokens: 0,
            wall_ns: 0,
            slowest_ns: 0,
            critical_path: CriticalPath::default(),
            ranks: Vec::new(),
            planned_ahead: 0,
            kv_usage: 0.0,
            shapes: SumsByShape::default(),
        }
    }

    pub fn add(&mut self, step: &StepRecord, shape: Option<ShapeSums>, kv_usage: f64) {
        self.ended_at = step.started_at.after(step.wall_ns);
        self.steps += 1;
        self.rows += step.rows as u64;
        self.tokens += step.tokens as u64;
        self.wall_ns += step.wall_ns;
        self.slowest_ns = self.slowest_ns.max(step.wall_ns);
        self.critical_path.add(&step.critical_path);
        self.planned_ahead += u64::from(step.critical_path[PathPart::Prep] < step.timing.prep_ns);
        self.kv_usage += kv_usage as f32;
        shape.iter().for_each(|shape| self.shapes.add(shape));
        self.ranks.resize(self.ranks.len().max(step.ranks.len()), RankSums::default());
        for (sums, rank) in self.ranks.iter_mut().zip(&step.ranks) {
            sums.forward_ns += rank.forward_ns;
            sums.wait_ns += rank.wait_ns;
            sums.blame_ns += rank.blame_ns;
        }
    }
}
