//! Makes up the reports that tensor-parallel ranks would send.

use std::time::{Duration, Instant};

use stepwatch_timing::{Activity, Monitor, MonitorConfig, Phase, StepKind, StepRecord, StepReport, Timeline};

pub const US: u64 = 1_000;
/// What any phase takes on a healthy rank.
pub const PHASE: u64 = 100 * US;
pub const TRANSFER: u64 = 10 * US;
pub const PREP: u64 = 30 * US;
pub const BARRIER: u64 = 5 * US;
pub const SAMPLE: u64 = 20 * US;
pub const APPLY: u64 = 7 * US;

/// A two-layer hybrid: the phases between one collective and the next.
const STRETCHES: [&[Phase]; 6] =
    [&[Phase::Embed], &Phase::DELTA, &[Phase::Mlp], &[Phase::FullAttn], &[Phase::Mlp], &[Phase::LmHead]];

pub fn config(slos: &[&str]) -> MonitorConfig {
    let mut config = MonitorConfig::default();
    config.slos = slos.iter().map(|slo| slo.parse().unwrap()).collect();
    config
}

/// Where a delay is spent.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub stretch: usize,
    pub phase: Phase,
}

pub fn healthy(_: Place) -> u64 {
    0
}

pub fn slow(rank: usize, phase: Phase, ns: u64) -> impl Fn(Place) -> u64 + Copy {
    move |place| if (place.rank, place.phase) == (rank, phase) { ns } else { 0 }
}

pub struct Rig {
    pub monitor: Monitor,
    pub ranks: usize,
    pub profiling: bool,
    /// The next step's number, shape and start.
    pub next: StepReport,
}

impl Rig {
    pub fn new(ranks: usize) -> Self {
        Self::with(ranks, MonitorConfig::default())
    }

    pub fn with(ranks: usize, config: MonitorConfig) -> Self {
        let monitor = Monitor::new(ranks, config).unwrap();
        Self { monitor, ranks, profiling: true, next: StepReport::new(0, StepKind::Decode, 1, 1) }
    }

    /// One step's reports, not yet sent. Ranks leave each collective together.
    pub fn reports(&mut self, delay: impl Fn(Place) -> u64) -> (StepReport, Vec<Timeline>) {
        let mut timelines: Vec<Timeline> = (0..self.ranks).map(|_| Timeline::new(self.profiling)).collect();
        let mut elapsed = 0;
        for (stretch, phases) in STRETCHES.into_iter().enumerate() {
            let cost = |rank, phase| PHASE + delay(Place { rank, stretch, phase });
            let work = |rank| phases.iter().map(|&phase| cost(rank, phase)).sum::<u64>();
            let length = (0..self.ranks).map(work).max().unwrap() + TRANSFER;
            let collective = if phases == [Phase::LmHead] { Activity::Gather } else { Phase::Nccl.into() };
            for (rank, timeline) in timelines.iter_mut().enumerate() {
                phases.iter().for_each(|&phase| timeline.add(phase, cost(rank, phase)));
                timeline.add(collective, length - work(rank));
            }
            elapsed += length;
        }
        timelines[0].add(Activity::Sample, SAMPLE);

        let mut report = self.next;
        report.prep_ns = PREP;
        report.round_trip_ns = elapsed + SAMPLE + BARRIER;
        report.wall_ns = PREP + report.round_trip_ns + APPLY;
        self.next.step += 1;
        self.next.started += Duration::from_nanos(report.wall_ns);
        (report, timelines)
    }

    pub fn send(&self, (report, timelines): (StepReport, Vec<Timeline>)) {
        for (rank, mut timeline) in timelines.into_iter().enumerate() {
            self.monitor.rank(rank).record(report.step, &mut timeline);
        }
        self.monitor.steps().record(report);
    }

    /// Sends and collects `steps` steps, and gives the last one.
    pub fn run(&mut self, steps: usize, delay: impl Fn(Place) -> u64) -> StepRecord {
        for _ in 0..steps {
            let reports = self.reports(&delay);
            self.send(reports);
            self.monitor.collect_reports();
        }
        self.monitor.recent_steps(1).remove(0)
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
