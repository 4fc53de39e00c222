use std::time::{Duration, Instant};

use super::*;
use crate::measure::{Phase, RankReport, Snapshot, Span, StepKind, StepReport};
use crate::steps::join::Joined;

const MS: u64 = 1_000_000;
const SLOW_RANK: Culprit = Culprit::Rank(1, crate::measure::Activity::Phase(Phase::Mlp));
const SLOW_MLP: Culprit = Culprit::Part(crate::steps::critical_path::PathPart::Phase(Phase::Mlp));
const PROCESSES: [Process; 3] = [Process::Rank(0), Process::Rank(1), Process::Scheduler];

struct Engine {
    attributor: StepAttributor,
    now: Instant,
}

impl Engine {
    fn new() -> Self {
        Self { attributor: StepAttributor::default(), now: Instant::now() }
    }

    /// It is used to steps of 10 ms, during which the two ranks and the step loop wait `waits_ms` for a core.
    fn settled(waits_ms: [u64; 3]) -> Self {
        let mut engine = Self::new();
        (0..200).for_each(|_| assert_eq!(engine.waiting(10, waits_ms).computing([10, 10]), []));
        engine
    }

    fn stalled(&mut self, kind: StallKind, process: Process, window_ms: u64, ms: u64) -> &mut Self {
        let stall = Stall::new(kind, self.now, Duration::from_millis(ms));
        self.attributor.note_stall(Stall { process, window_ns: Some(window_ms * MS), ..stall });
        self
    }

    fn waiting(&mut self, window_ms: u64, waits_ms: [u64; 3]) -> &mut Self {
        for (process, ms) in PROCESSES.into_iter().zip(waits_ms) {
            self.stalled(StallKind::CoreWait, process, window_ms, ms);
        }
        self
    }

    /// The two ranks compute for these milliseconds, and meet once.
    fn computing(&mut self, ms: [u64; 2]) -> Vec<(Culprit, u64)> {
        let longest = ms[0].max(ms[1]);
        self.step(ms.map(|ms| vec![(Phase::Mlp, ms), (Phase::Nccl, longest - ms)]))
    }

    /// The losses of a step with these spans, all in milliseconds.
    fn step(&mut self, spans: [Vec<(Phase, u64)>; 2]) -> Vec<(Culprit, u64)> {
        let rank = |spans: Vec<(Phase, u64)>| {
            let mut snapshot = Snapshot::new();
            spans.iter().for_each(|&(phase, ms)| snapshot.add(phase, ms * MS));
            let spans = spans.into_iter().map(|(phase, ms)| Span { activity: phase.into(), ns: ms * MS }).collect();
            RankReport { snapshot: Some(snapshot), spans, ..RankReport::default() }
        };
        let ns = spans.iter().map(|spans| spans.iter().map(|(_, ms)| ms * MS).sum()).max().unwrap();
        let report = StepReport::new(0, StepKind::Decode, 1, 1);
        let host = StepReport { started: self.now, round_trip_ns: ns, wall_ns: ns, ..report };
        self.now += Duration::from_nanos(ns);
        let step = StepRecord::merge(0, &Joined { host, ranks: spans.map(rank).into() });
        let losses = self.attributor.attribute(&Arc::new(step)).losses;
        losses.iter().map(|(culprit, time)| (culprit, (time.0 / MS as f64).round() as u64)).collect()
    }
}

fn starved(process: Process, ms: u64) -> (Culprit, u64) {
    (Culprit::Stalled(StallKind::CoreWait, process), ms)
}

#[test]
fn waiting_for_a_core_outranks_a_slow_rank_and_names_the_rank_if_it_is_one() {
    let losses = |waits_ms, compute_ms| Engine::settled([0; 3]).waiting(40, waits_ms).computing(compute_ms);
    assert_eq!(losses([1, 28, 0], [10, 40]), [starved(Process::Rank(1), 30)]);
    assert_eq!(losses([25, 30, 0], [40, 40]), [starved(Process::Engine, 30)]);
    assert_eq!(losses([1, 9, 0], [10, 40]), [starved(Process::Rank(1), 9), (SLOW_RANK, 21)]);
    assert_eq!(losses([28, 1, 30], [10, 40]), [(SLOW_RANK, 30)], "those that wait for it cost nothing");
}

#[test]
fn waits_that_calm_steps_have_too_explain_nothing() {
    let mut engine = Engine::settled([3, 3, 9]);
    assert_eq!(engine.waiting(20, [6, 6, 19]).computing([10, 20]), [(SLOW_RANK, 10)]);
    assert_eq!(engine.waiting(20, [6, 6, 19]).computing([20, 20]), [(SLOW_MLP, 10)]);
}

#[test]
fn a_window_s_wait_explains_whichever_of_its_steps_overran_but_only_once() {
    let mut engine = Engine::settled([0; 3]);
    assert_eq!(engine.waiting(100, [0, 30, 0]).computing([10, 10]), []);
    assert_eq!(engine.computing([10, 40]), [starved(Process::Rank(1), 30)]);
    assert_eq!(engine.computing([10, 40]), [(SLOW_RANK, 30)]);
}

#[test]
fn a_quota_and_a_throttled_device_are_named_as_such() {
    let mut engine = Engine::settled([0; 3]);
    PROCESSES.into_iter().for_each(|process| _ = engine.stalled(StallKind::CpuQuota, process, 90, 78));
    let quota = Culprit::Stalled(StallKind::CpuQuota, Process::Engine);
    assert_eq!(engine.waiting(90, [80, 80, 0]).computing([90, 90]), [(quota, 80)]);
    let hot = Culprit::Stalled(StallKind::ThermalLimit, Process::Rank(1));
    assert_eq!(engine.stalled(StallKind::ThermalLimit, Process::Rank(1), 20, 9).computing([10, 20]), [(hot, 10)]);
}

#[test]
fn on_a_machine_that_is_busy_from_the_start_the_waits_are_lost_and_other_incidents_still_show() {
    let mut engine = Engine::new();
    for _ in 0..100 {
        assert_eq!(engine.waiting(20, [10, 10, 0]).computing([20, 20]), [starved(Process::Engine, 10)]);
    }
    assert_eq!(engine.waiting(220, [10, 10, 0]).computing([220, 220]), [(SLOW_MLP, 200)]);
    let gc = Culprit::Stalled(StallKind::Gc, Process::Rank(1));
    let losses =
        engine.stalled(StallKind::Gc, Process::Rank(1), 0, 900).waiting(920, [10, 460, 0]).computing([20, 920]);
    assert_eq!(losses[0], (gc, 900));
    let slow_steps: Vec<_> = (0..10).map(|_| engine.waiting(80, [10, 40, 0]).computing([20, 80])).collect();
    assert!(slow_steps[9].contains(&(SLOW_RANK, 60)), "{slow_steps:?}");
}

#[test]
fn a_rank_that_lags_only_because_its_core_is_more_crowded_is_starved_and_not_slow() {
    let mut engine = Engine::new();
    let steps: Vec<_> = (0..10).map(|_| engine.waiting(30, [10, 20, 0]).computing([20, 30])).collect();
    assert_eq!(steps[9], [starved(Process::Rank(1), 20)]);
}

#[test]
fn time_in_no_phase_is_still_placed() {
    let spans = [0, 30].map(|late_ms| vec![(Phase::Mlp, 10), (Phase::Nccl, late_ms)]);
    assert_eq!(Engine::settled([0; 3]).step(spans), [(Culprit::Forward { in_collectives: true }, 30)]);
}

#[test]
fn a_rank_that_the_others_wait_for_only_in_the_first_collective_started_late() {
    let spans =
        |[first, second]: [u64; 2]| vec![(Phase::Mlp, 5), (Phase::Nccl, first), (Phase::Mlp, 5), (Phase::Nccl, second)];
    assert_eq!(Engine::settled([0; 3]).step([[30, 0], [0, 0]].map(spans)), [(Culprit::LateRank(1), 30)]);
    let left_late = Engine::settled([0; 3]).step([[30, 0], [0, 30]].map(spans));
    assert_eq!(left_late, [(Culprit::Forward { in_collectives: true }, 30)]);
}

#[test]
fn a_pause_of_the_process_accuses_no_rank_and_costs_no_more_than_the_overrun() {
    let losses = Engine::settled([0; 3]).stalled(StallKind::Paused, Process::Engine, 0, 3_010).computing([10, 3_010]);
    assert_eq!(losses, [(Culprit::Stalled(StallKind::Paused, Process::Engine), 3_000)]);
}

#[test]
fn a_process_that_stalls_while_it_waits_for_a_slow_rank_does_not_take_the_blame() {
    let blamed = |process| Engine::settled([0; 3]).stalled(StallKind::Gc, process, 0, 600).computing([10, 610]);
    assert_eq!([Process::Rank(0), Process::Scheduler].map(blamed), [[(SLOW_RANK, 600)]; 2]);
    assert_eq!(blamed(Process::Rank(1)), [(Culprit::Stalled(StallKind::Gc, Process::Rank(1)), 600)]);
}

#[test]
fn several_culprits_of_one_step_each_get_their_time_and_a_collection_inside_a_compile_is_the_compile_s() {
    let mut engine = Engine::settled([0; 3]);
    engine.stalled(StallKind::Compile, Process::Rank(1), 0, 600).stalled(StallKind::Gc, Process::Rank(1), 0, 300);
    let compile = Culprit::Stalled(StallKind::Compile, Process::Rank(1));
    assert_eq!(engine.computing([10, 1_010]), [(compile, 600), (SLOW_RANK, 400)]);
}

#[test]
fn a_shape_that_took_less_in_an_earlier_run_is_unexplained_until_the_runs_can_be_compared() {
    let shape = StepShape { decode_rows: 1, ..StepShape::default() };
    let earlier_run = Arc::new(Baseline::restore(&Engine::settled([0; 3]).attributor.baseline.store()));
    let plausible_ms = |steps| {
        let mut engine = Engine::new();
        engine.attributor.earlier_run = Some(Arc::clone(&earlier_run));
        (0..steps).for_each(|_| _ = engine.computing([18, 18]));
        (engine.attributor.plausible_time(&shape).0 / MS as f64).round()
    };
    assert_eq!([1, 10, 20].map(plausible_ms), [14.0, 14.0, f64::INFINITY]);
}
