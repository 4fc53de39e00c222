//! Everything that the live page shows, read at one moment.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::explain::attribution_history::AttributionHistory;
use crate::explain::culprit::{Culprit, Losses};
use crate::explain::finding::{FindingInputs, JUST_ENDED, Misses, RECENT_WINDOW};
use crate::explain::slow_steps::SlowStep;
use crate::explain::stalls::stalled_times;
use crate::explain::stragglers::MIN_STEPS;
use crate::export::prometheus::Device;
use crate::health::Health;
use crate::measure::{Phase, SampledLayers, Snapshot, StepKind};
use crate::metrics::measurement::Measurement;
use crate::metrics::window::{Reading, WINDOW};
use crate::monitor::pipeline::Published;
use crate::monitor::status::{Restarts, Status, Unready};
use crate::requests::budget::{Counts, SloStatus};
use crate::requests::cause::Cause;
use crate::requests::metrics::Load;
use crate::requests::part::Parts;
use crate::requests::record::RequestRecord;
use crate::steps::history::Second;
use crate::steps::record::StepRecord;
use crate::sync::lock;
use crate::timestamp::Timestamp;
use crate::units::nanos;

/// How many of the latest steps the finding's mean step is drawn from.
const SAMPLE_STEPS: usize = 256;
const WORST_REQUESTS: usize = 8;

/// The state of the engine as the live page shows it.
///
/// It serialises as `/debug/overview`, whose layout follows the page and may change.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    #[serde(flatten)]
    pub(super) status: Status,
    version: &'static str,
    dropped: u64,
    history: Vec<Second>,
    ranks: Vec<RankView>,
    latencies: Vec<Reading>,
    slos: Vec<SloStatus>,
    goodput: Counts,
    slowest: Vec<SlowView>,
    misses: Vec<MissView>,
    /// The slowest requests of the last minute, those that missed an SLO first.
    worst_requests: Vec<RequestRecord>,
}

impl Overview {
    /// What an operator should know first, such as "rank 1 is 1.6× slower, in mlp".
    pub fn finding(&self) -> &str {
        &self.status.finding.headline
    }

    /// The cause that the [`finding`](Self::finding) names, if it names one.
    pub fn cause(&self) -> Option<Cause> {
        self.status.finding.cause
    }

    pub(crate) fn new(
        published: &Mutex<Published>,
        attributions: &Mutex<AttributionHistory>,
        gauges: Gauges,
        now: Instant,
    ) -> Self {
        let published = lock(published);
        let latest = published.recent.of_this_run(SAMPLE_STEPS);
        let slowest = published.slowest.all();
        let latencies = published.readings.clone();
        let history = published.history.read(now);
        let mut present = published.recent.covering(RECENT_WINDOW, MIN_STEPS);
        present.retain(|step| now - step.ended() < WINDOW);
        let span = present.first().zip(present.last()).map(|(first, last)| first.started..last.ended());
        let ended = published.requests.ended_since(|ended| now - ended < WINDOW);
        let running = published.requests.running();
        let replica_slowdown = published.replica_slowdown.filter(|_| !present.is_empty());
        drop(published);
        let attributions = lock(attributions);
        let present_totals = span.map(|span| attributions.between(span.start, span.end)).unwrap_or_default();
        let stalled = stalled_lately(&attributions, present.last().map_or(now, |step| step.ended().max(now)));
        drop(attributions);

        let mut parts = Parts::default();
        // Where more seem to run than the engine has, the oldest are those whose end was lost.
        let present_requests = running.iter().rev().take(gauges.max_requests.unwrap_or(usize::MAX));
        present_requests.for_each(|request| parts.add(&request.parts(now)));
        ended.iter().take_while(|(at, _)| now - *at < JUST_ENDED).for_each(|(_, record)| parts.add(&record.parts));
        let ended: Vec<Arc<RequestRecord>> = ended.into_iter().map(|(_, record)| record).collect();
        let misses = misses(&ended);

        let Gauges {
            engine,
            model,
            started,
            uptime,
            restarts,
            health,
            is_watched,
            awaits_reports_on,
            devices,
            load,
            dropped,
            absent,
            slos,
            goodput,
            current_step_age,
            ..
        } = gauges;
        let steps = sample(latest, now);
        let evidence = FindingInputs {
            steps: &steps,
            present: &present,
            present_totals: &present_totals,
            stalled: &stalled,
            replica_slowdown,
            misses: &misses,
            parts,
            slo_statuses: &slos,
            current_step_age,
        };
        let fastest_ns = (0..devices.len()).filter_map(|rank| median_compute_ns(rank, &present)).min();
        let ranks = devices.into_iter().enumerate();
        let status = Status {
            engine,
            model,
            now: Timestamp::of(now),
            started,
            uptime_ns: nanos(uptime),
            restarts,
            is_watched,
            awaits_reports_on,
            unready: Unready::of(&health, is_watched),
            finding: evidence.finding(),
            load,
            current_step_ns: nanos(current_step_age),
            longest_step_ns: history.iter().map(|second| second.slowest_ns).max().unwrap_or(0),
            absent,
        };
        Self {
            status,
            version: env!("CARGO_PKG_VERSION"),
            dropped,
            history,
            ranks: ranks.map(|(rank, device)| RankView::new(rank, device, &present, fastest_ns)).collect(),
            latencies,
            slos,
            goodput,
            slowest: slowest.iter().map(|slow| SlowView::new(slow, now)).collect(),
            misses: misses.into_iter().map(|misses| MissView { clause: misses.cause.clause(), misses }).collect(),
            worst_requests: worst(ended),
        }
    }
}

/// What an overview shows that does not pass through the aggregator.
pub(crate) struct Gauges {
    pub engine: String,
    pub model: String,
    pub started: Timestamp,
    pub uptime: Duration,
    pub restarts: Option<Restarts>,
    pub health: Health,
    pub is_watched: bool,
    pub awaits_reports_on: Option<SocketAddr>,
    pub devices: Vec<Device>,
    pub load: Load,
    /// How many requests an engine in another process says that it has.
    pub max_requests: Option<usize>,
    pub dropped: u64,
    pub absent: Vec<Measurement>,
    pub slos: Vec<SloStatus>,
    pub goodput: Counts,
    pub current_step_age: Duration,
}

/// The stalls of the [`JUST_ENDED`] before `end`. A rank's count as far as they held up a step. Those of the other
/// processes count whole, since they also hold up requests that are in no step.
fn stalled_lately(attributions: &AttributionHistory, end: Instant) -> Losses {
    let start = end.checked_sub(JUST_ENDED).unwrap_or(end);
    let mut stalled = Losses::default();
    for own in stalled_times(&attributions.stalls_between(start, end), start, end) {
        stalled.add(Culprit::Stalled(own.kind, own.process), own.time);
    }
    let in_steps = attributions.between(start, end).losses;
    let of_ranks = in_steps.iter().filter(|(culprit, _)| culprit.stall_kind().and(culprit.rank()).is_some());
    of_ranks.for_each(|(culprit, time)| stalled.add(culprit, time));
    stalled
}

#[derive(Clone, Debug, Serialize)]
struct MissView {
    #[serde(flatten)]
    misses: Misses,
    clause: &'static str,
}

/// The commonest cause first. The `requests` come newest first.
fn misses(requests: &[Arc<RequestRecord>]) -> Vec<Misses> {
    let of_cause = |cause| {
        let mut missed = requests.iter().filter(|request| request.cause == Some(cause));
        let latest = missed.next()?;
        Some(Misses { cause, requests: 1 + missed.count(), example: latest.id.clone(), arrived: latest.arrived })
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

/// `None` without steps or without profiling.
fn median_compute_ns(rank: usize, steps: &[Arc<StepRecord>]) -> Option<u64> {
    let own = steps.iter().filter_map(|step| step.ranks.get(rank));
    let mut times: Vec<u64> = own.map(|own| own.compute_ns).filter(|&ns| ns > 0).collect();
    times.sort_unstable();
    times.get(times.len() / 2).copied()
}

/// One rank's mean step, over the steps by which the finding judges it, so that the two agree.
#[derive(Clone, Debug, Serialize)]
struct RankView {
    rank: usize,
    #[serde(flatten)]
    device: Device,
    speed_ratio: Option<f64>,
    forward_ns: u64,
    wait_ns: u64,
    blame_ns: u64,
    /// The step's time in transfers, which is the same for every rank.
    transfer_ns: u64,
    profile: Option<Snapshot>,
    sampled: Option<SampledLayers>,
}

impl RankView {
    fn new(rank: usize, device: Device, steps: &[Arc<StepRecord>], fastest_ns: Option<u64>) -> Self {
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
            speed_ratio: fastest_ns
                .zip(median_compute_ns(rank, steps))
                .map(|(fastest, own)| fastest as f64 / own as f64),
            forward_ns: mean(own.iter().map(|record| record.forward_ns).sum()),
            wait_ns: mean(own.iter().map(|record| record.wait_ns).sum()),
            blame_ns: mean(own.iter().map(|record| record.blame_ns).sum()),
            transfer_ns: mean(steps.iter().map(|step| step.critical_path[Phase::Nccl]).sum()),
            profile,
            sampled: SampledLayers::mean(own.iter().filter_map(|record| record.sampled)),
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
