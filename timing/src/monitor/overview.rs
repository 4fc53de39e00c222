//! Everything that the live page shows, read at one moment.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::explain::finding::{Evidence, Finding};
use crate::explain::slow_steps::SlowStep;
use crate::export::prometheus::Device;
use crate::measure::{Phase, Snapshot, StepKind};
use crate::metrics::series::Reading;
use crate::metrics::window::WINDOW;
use crate::monitor::published::Published;
use crate::requests::budget::{Counts, Standing};
use crate::requests::load::Load;
use crate::steps::history::Second;
use crate::steps::record::StepRecord;
use crate::sync::lock;
use crate::units::nanos;

/// How many of the latest steps the finding and the ranks' means are drawn from.
const SAMPLE_STEPS: usize = 256;

/// The state of the engine as the live page shows it.
///
/// It serialises as `/debug/overview`, whose layout follows the page and may change.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    model: String,
    version: &'static str,
    finding: Finding,
    load: Load,
    dropped: u64,
    history: Vec<Second>,
    ranks: Vec<RankView>,
    latencies: Vec<Reading>,
    slos: Vec<Standing>,
    goodput: Counts,
    slowest: Vec<SlowView>,
}

impl Overview {
    /// What an operator should know first, such as "rank 1 is 1.6× slower, in mlp".
    pub fn finding(&self) -> &str {
        &self.finding.headline
    }

    pub(crate) fn new(published: &Mutex<Published>, gauges: Gauges, now: Instant) -> Self {
        let published = lock(published);
        let latest = published.recent.last(SAMPLE_STEPS);
        let slowest = published.slowest.all();
        let speed_ratios = published.speed_ratios.clone();
        let latencies = published.readings.clone();
        let history = published.history.read(now);
        drop(published);

        let Gauges { model, devices, load, dropped, slos, goodput, current_step_age } = gauges;
        let steps = sample(latest, now);
        let evidence = Evidence { steps: &steps, speed_ratios: &speed_ratios, standings: &slos, current_step_age };
        let ranks = devices.into_iter().zip(&speed_ratios).enumerate();
        Self {
            model,
            version: env!("CARGO_PKG_VERSION"),
            finding: evidence.finding(),
            load,
            dropped,
            history,
            ranks: ranks.map(|(rank, (device, &ratio))| RankView::new(rank, device, ratio, &steps)).collect(),
            latencies,
            slos,
            goodput,
            slowest: slowest.iter().map(|slow| SlowView::new(slow, now)).collect(),
        }
    }
}

/// What an overview shows that does not pass through the aggregator.
pub(crate) struct Gauges {
    pub model: String,
    pub devices: Vec<Device>,
    pub load: Load,
    pub dropped: u64,
    pub slos: Vec<Standing>,
    pub goodput: Counts,
    pub current_step_age: Duration,
}

/// Those of the `latest` steps that ended in the last minute and are of the commonest kind.
fn sample(mut latest: Vec<Arc<StepRecord>>, now: Instant) -> Vec<Arc<StepRecord>> {
    latest.retain(|step| nanos(now - step.started).saturating_sub(step.wall_ns) < nanos(WINDOW));
    let count = |kind: &StepKind| latest.iter().filter(|step| step.kind == *kind).count();
    let commonest = StepKind::ALL.into_iter().rev().max_by_key(count);
    latest.retain(|step| Some(step.kind) == commonest);
    latest
}

/// One rank's mean step.
#[derive(Clone, Debug, Serialize)]
struct RankView {
    rank: usize,
    #[serde(flatten)]
    device: Device,
    speed_ratio: f64,
    forward_ns: u64,
    wait_ns: u64,
    blame_ns: u64,
    /// The step's time in transfers, which is the same for every rank.
    transfer_ns: u64,
    profile: Option<Snapshot>,
}

impl RankView {
    fn new(rank: usize, device: Device, speed_ratio: f64, steps: &[Arc<StepRecord>]) -> Self {
        let own: Vec<_> = steps.iter().filter_map(|step| step.ranks.get(rank)).collect();
        let mean = |total: u64| total / own.len().max(1) as u64;
        let profiles = || own.iter().filter_map(|record| record.profile);
        let profile = profiles().next().map(|_| {
            let mut means = Snapshot::new();
            for phase in Phase::TOP_LEVEL {
                means.add(phase, mean(profiles().map(|profile| profile.get(phase)).sum()));
            }
            means
        });
        Self {
            rank,
            device,
            speed_ratio,
            forward_ns: mean(own.iter().map(|record| record.forward_ns).sum()),
            wait_ns: mean(own.iter().map(|record| record.wait_ns).sum()),
            blame_ns: mean(own.iter().map(|record| record.blame_ns).sum()),
            transfer_ns: mean(steps.iter().map(|step| step.critical_path[Phase::Nccl]).sum()),
            profile,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
struct SlowView {
    seconds_ago: u64,
    ratio: f64,
    cause: String,
    slow: StepRecord,
    typical: StepRecord,
}

impl SlowView {
    fn new(slow: &SlowStep, now: Instant) -> Self {
        Self {
            seconds_ago: (now - slow.seen).as_secs(),
            ratio: slow.ratio,
            cause: slow.growth().to_string(),
            slow: StepRecord::clone(&slow.step.record),
            typical: StepRecord::clone(&slow.typical),
        }
    }
}
