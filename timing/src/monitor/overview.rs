//! Everything that the live page shows, read at one moment.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::explain::finding::{Evidence, Finding, Misses, PRESENT};
use crate::explain::slow_steps::SlowStep;
use crate::explain::stragglers::FEWEST_STEPS;
use crate::export::prometheus::Device;
use crate::measure::{Phase, Snapshot, StepKind};
use crate::metrics::series::Reading;
use crate::metrics::window::WINDOW;
use crate::monitor::published::Published;
use crate::requests::budget::{Counts, Standing};
use crate::requests::cause::Cause;
use crate::requests::load::Load;
use crate::requests::part::Parts;
use crate::requests::record::RequestRecord;
use crate::steps::history::Second;
use crate::steps::record::StepRecord;
use crate::sync::lock;

/// How many of the latest steps the finding and the ranks' means are drawn from.
const SAMPLE_STEPS: usize = 256;
/// Requests that ended this recently still show how the queue is doing.
const JUST_ENDED: Duration = Duration::from_secs(10);
const WORST_REQUESTS: usize = 8;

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
    misses: Vec<Misses>,
    /// The slowest requests of the last minute, those that missed an objective first.
    worst_requests: Vec<RequestRecord>,
}

impl Overview {
    /// What an operator should know first, such as "rank 1 is 1.6× slower, in mlp".
    pub fn finding(&self) -> &str {
        &self.finding.headline
    }

    /// The cause that the [`finding`](Self::finding) names, if it names one.
    pub fn cause(&self) -> Option<Cause> {
        self.finding.cause
    }

    pub(crate) fn new(published: &Mutex<Published>, gauges: Gauges, now: Instant) -> Self {
        let published = lock(published);
        let latest = published.recent.last(SAMPLE_STEPS);
        let slowest = published.slowest.all();
        let speed_ratios = published.speed_ratios.clone();
        let latencies = published.readings.clone();
        let history = published.history.read(now);
        let mut present = published.recent.covering(PRESENT, FEWEST_STEPS);
        present.retain(|step| now - step.ended() < WINDOW);
        let span = present.first().zip(present.last()).map(|(first, last)| first.started..last.ended());
        let present_totals = span.map(|span| published.ledger.between(span.start, span.end)).unwrap_or_default();
        let ended = published.requests.ended_since(|ended| now - ended < WINDOW);
        let running = published.requests.running();
        drop(published);

        let mut parts = Parts::default();
        running.iter().for_each(|life| parts.add(&lock(life).whole(now).parts));
        ended.iter().take_while(|(at, _)| now - *at < JUST_ENDED).for_each(|(_, record)| parts.add(&record.parts));
        let ended: Vec<Arc<RequestRecord>> = ended.into_iter().map(|(_, record)| record).collect();
        let misses = misses(&ended);

        let Gauges { model, devices, load, dropped, slos, goodput, current_step_age } = gauges;
        let steps = sample(latest, now);
        let evidence = Evidence {
            steps: &steps,
            present: &present,
            present_totals: &present_totals,
            misses: &misses,
            parts,
            standings: &slos,
            current_step_age,
        };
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
            misses,
            worst_requests: worst(ended),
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

/// The commonest cause first. The `requests` come newest first.
fn misses(requests: &[Arc<RequestRecord>]) -> Vec<Misses> {
    let of_cause = |cause| {
        let mut missed = requests.iter().filter(|request| request.cause == Some(cause));
        let example = missed.next()?.id.clone();
        Some(Misses { cause, requests: 1 + missed.count(), example })
    };
    let mut misses: Vec<Misses> = Cause::ALL.into_iter().filter_map(of_cause).collect();
    misses.sort_by_key(|misses| Reverse(misses.requests));
    misses
}

fn worst(mut requests: Vec<Arc<RequestRecord>>) -> Vec<RequestRecord> {
    requests.sort_by_key(|request| Reverse((request.cause.is_some(), request.e2e_ns)));
    requests.into_iter().take(WORST_REQUESTS).map(Arc::unwrap_or_clone).collect()
}

/// Those of the `latest` steps that ended in the last minute and are of the commonest kind.
fn sample(mut latest: Vec<Arc<StepRecord>>, now: Instant) -> Vec<Arc<StepRecord>> {
    latest.retain(|step| now - step.ended() < WINDOW);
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
            cause: slow.reason(),
            slow: StepRecord::clone(&slow.step.record),
            typical: StepRecord::clone(&slow.typical),
        }
    }
}
