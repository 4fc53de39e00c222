//! Compares this run's baseline with those of earlier runs, since a run that is slow from its start has no other.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::backoff::Backoff;
use crate::description::EngineDescription;
use crate::explain::baseline::{Baseline, StoredCell};
use crate::explain::replicas::Replicas;
use crate::sync::lock;
use crate::timestamp::Timestamp;

/// A run is a regression if its steps take this many times as long. Two runs on one machine can differ by a third.
pub(super) const REGRESSION_RATIO: f64 = 1.4;
/// Or this many times, if the times are only estimates. They are if either run was on a busy machine, or if the shapes
/// that the runs share have had fewer than [`MIN_SHARED_STEPS`] in this one.
const ROUGH_REGRESSION_RATIO: f64 = 2.0;
pub(super) const MIN_SHARED_STEPS: u64 = 16;
const MAX_EARLIER_RUNS: usize = 256;
/// A young run is compared and stored often. Each wait is twice the one before, up to these.
const MAX_COMPARE_WAIT: Duration = Duration::from_secs(1);
const MAX_STORE_WAIT: Duration = Duration::from_secs(60);

/// One run's baseline, as a line of the record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredRun {
    /// The same in all lines of one engine's run. A watcher's record can hold many.
    pub engine_run: String,
    pub started_at: Timestamp,
    pub engine: EngineDescription,
    /// Such a run is never what a later one is compared with.
    pub is_regression: bool,
    pub shapes: Vec<StoredCell>,
}

#[derive(Debug)]
struct KnownRun {
    stored: StoredRun,
    baseline: Arc<Baseline>,
}

/// The latest runs that were no regression: those in the record, and those that this process has seen.
#[derive(Clone, Debug, Default)]
pub(crate) struct KnownRuns(Arc<Mutex<Vec<Arc<KnownRun>>>>);

impl KnownRuns {
    /// Replaces what was known of the same run.
    pub fn add(&self, stored: StoredRun) {
        let baseline = Arc::new(Baseline::restore(&stored.shapes));
        let mut runs = lock(&self.0);
        runs.retain(|run| run.stored.engine_run != stored.engine_run);
        if !stored.is_regression {
            runs.push(Arc::new(KnownRun { stored, baseline }));
            runs.sort_by_key(|run| std::cmp::Reverse(run.stored.started_at));
            runs.truncate(MAX_EARLIER_RUNS);
        }
    }

    /// The runs of `engine`'s model that began before `started_at`: those under its own name first, and then the latest.
    /// Those of the engines that run beside it are left out, since they are its peers and not its past.
    fn before(&self, engine: &EngineDescription, started_at: Timestamp, replicas: &Replicas) -> Vec<Arc<KnownRun>> {
        let mut runs = lock(&self.0).clone();
        runs.retain(|run| run.stored.engine.name == engine.name || !replicas.contains(&run.stored.engine.name));
        runs.retain(|run| run.stored.started_at < started_at && run.stored.engine.model == engine.model);
        runs.sort_by_key(|run| run.stored.engine.name != engine.name);
        runs
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Regression {
    pub faster_run: Arc<Baseline>,
    /// Such as "this run is 2.1× slower than that of …, and changed --threads from 2 to 1".
    pub clause: String,
}

/// One engine's present run.
#[derive(Debug)]
pub(crate) struct RunComparison {
    known: KnownRuns,
    replicas: Arc<Replicas>,
    id: String,
    started_at: Timestamp,
    /// The baseline of the earlier run that is likeliest to be like this one.
    pub earlier_run: Option<Arc<Baseline>>,
    pub regression: Option<Regression>,
    compare: Backoff,
    store: Backoff,
    has_unstored_steps: bool,
}

impl RunComparison {
    pub fn new(known: KnownRuns, replicas: Arc<Replicas>) -> Self {
        Self {
            known,
            replicas,
            id: format!("{:016x}", RandomState::new().hash_one(())),
            started_at: Timestamp::now(),
            earlier_run: None,
            regression: None,
            compare: Backoff::new(MAX_COMPARE_WAIT),
            store: Backoff::new(MAX_STORE_WAIT),
            has_unstored_steps: false,
        }
    }

    /// Call it after steps have run. It returns true if the run has just proved to be a regression.
    pub fn compare(&mut self, baseline: &Baseline, engine: &EngineDescription, now: Instant) -> bool {
        self.has_unstored_steps = true;
        if engine.model.is_empty() || !self.compare.is_due(now) {
            return false;
        }
        let earlier_runs = self.known.before(engine, self.started_at, &self.replicas);
        self.earlier_run = earlier_runs.first().map(|run| Arc::clone(&run.baseline));
        let own = baseline.store();
        if own.is_empty() {
            return false;
        }
        self.compare.restart(now);
        // Decode steps far outnumber the others, and would hide a change that slows only prefill.
        let (decode, prefill): (Vec<_>, Vec<_>) = own.into_iter().partition(|cell| cell.shape.prompt_tokens == 0);
        let regression = [(decode, "decode"), (prefill, "prefill")].into_iter().find_map(|(own, kind)| {
            let compare = |run: &'_ Arc<KnownRun>| Some((Arc::clone(run), median_comparison(&own, &run.baseline)?));
            let (run, median) = earlier_runs.iter().find_map(compare).filter(|(_, median)| median.is_regression())?;
            Some(Regression {
                faster_run: Arc::clone(&run.baseline),
                clause: clause(median.ratio, kind, engine, &run.stored),
            })
        });
        let was_known = std::mem::replace(&mut self.regression, regression).is_some();
        self.regression.is_some() && !was_known
    }

    /// The line for the record, if one is due. With `flush` it is due if any step has run since the last.
    pub fn take_due(
        &mut self,
        baseline: &Baseline,
        engine: &EngineDescription,
        now: Instant,
        flush: bool,
    ) -> Option<StoredRun> {
        if !self.has_unstored_steps || !(flush || self.store.is_due(now)) {
            return None;
        }
        self.has_unstored_steps = false;
        let shapes = Some(baseline.store()).filter(|shapes| !shapes.is_empty())?;
        self.store.restart(now);
        let run = StoredRun {
            engine_run: self.id.clone(),
            started_at: self.started_at,
            engine: engine.clone(),
            is_regression: self.regression.is_some(),
            shapes,
        };
        self.known.add(run.clone());
        Some(run)
    }
}

/// One shape that has settled in both runs.
struct Comparison {
    /// This run's time over the earlier one's.
    ratio: f64,
    steps: u64,
    is_sound: bool,
}

impl Comparison {
    fn is_regression(&self) -> bool {
        self.ratio >= if self.is_sound { REGRESSION_RATIO } else { ROUGH_REGRESSION_RATIO }
    }
}

/// The comparison for the median step of this run.
fn median_comparison(own: &[StoredCell], earlier: &Baseline) -> Option<Comparison> {
    let compare = |cell: &StoredCell| {
        let before = earlier.expected(&cell.shape)?;
        let is_sound = cell.is_clean && before.is_clean;
        Some(Comparison { ratio: cell.ns as f64 / before.time.0, steps: cell.steps.into(), is_sound })
    };
    let mut shapes: Vec<Comparison> = own.iter().filter_map(compare).collect();
    shapes.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
    let total: u64 = shapes.iter().map(|shape| shape.steps).sum();
    let mut counted = 0;
    let median = shapes.into_iter().find(|shape| {
        counted += shape.steps;
        2 * counted >= total
    })?;
    Some(Comparison { is_sound: median.is_sound && total >= MIN_SHARED_STEPS, ..median })
}

fn clause(ratio: f64, kind: &str, engine: &EngineDescription, earlier: &StoredRun) -> String {
    let started = humantime::format_rfc3339_seconds(earlier.started_at.into());
    let changes = engine.changes_since(&earlier.engine);
    let changed = if changes.is_empty() {
        "with the same settings".to_owned()
    } else {
        format!("and changed {}", changes.join(", "))
    };
    format!("this run is {ratio:.1}× slower on the same {kind} shapes than the run of {started}, {changed}")
}
