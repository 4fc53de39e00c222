//! Phase times from the device's clock.

use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags_enum, CUstreamCaptureMode};
use stepwatch::backend::cuda::DeviceClock;
use stepwatch::monitor::StepRecord;
use stepwatch::timing::{Activity, Timeline};
use stepwatch::{EngineConfig, Phase};

use crate::target::{Target, fixture, greedy, small_config, wait_until};

/// Runs a prefill step, and then decode steps from a graph.
fn steps(target: Target, devices: &[usize], config: EngineConfig) -> Vec<StepRecord> {
    let engine = target.start(fixture("qwen3_5_text"), devices, config);
    greedy(&engine, 9, 6).unwrap();
    wait_until("every step is recorded", || engine.monitor().recent_steps(6).len() == 6);
    engine.monitor().recent_steps(6)
}

/// In the decode steps, four of DeltaNet's phases are within one kernel.
fn check_phases(target: Target, devices: &[usize]) {
    let started = Instant::now();
    let steps = steps(target, devices, small_config());
    let on_device: u64 = steps.iter().map(|step| step.ranks[0].forward_ns).sum();
    assert!(u128::from(on_device) < started.elapsed().as_nanos());
    for step in steps {
        assert!(step.timing.logits_ns > 0 && step.timing.sample_ns > 0, "{step:?}");
        for rank in &step.ranks {
            let profile = rank.profile.unwrap();
            assert_eq!(profile.total_ns(), rank.forward_ns);
            for phase in Phase::all() {
                assert_eq!(profile.get(phase) > 0, phase != Phase::Nccl || devices.len() > 1, "{phase} in {step:?}");
            }
        }
    }
}

pub fn every_phase_is_timed_and_they_add_up(target: Target) {
    check_phases(target, &[0]);
}

pub fn collectives_are_timed_too(target: Target) {
    check_phases(target, &[0, 0]);
}

pub fn without_profiling_the_step_times_remain(target: Target) {
    let mut config = small_config();
    config.profile = false;
    for step in steps(target, &[0, 0], config) {
        assert!(step.timing.profile.is_none() && step.timing.sample_ns > 0, "{step:?}");
        assert!(step.ranks.iter().all(|rank| rank.forward_ns > 0), "{step:?}");
    }
}

pub fn a_delay_shows_in_its_phase_on_its_rank(target: Target) {
    const DELAY_NS: u64 = 50_000_000;
    let mut config = small_config();
    config.faults = vec![format!("slow,rank=1,phase=delta_gate,us={}", DELAY_NS / 1000).parse().unwrap()];
    let steps = steps(target, &[0, 0], config);
    // Take the minimum over the steps, since a busy machine can only add time. The fixture has three DeltaNet layers.
    let min_ns =
        |rank: usize, phase| steps.iter().map(|step| step.ranks[rank].profile.unwrap().get(phase)).min().unwrap();
    assert!(min_ns(1, Phase::DeltaGate) >= 3 * DELAY_NS);
    for (rank, phase) in [(0, Phase::DeltaGate), (1, Phase::DeltaConv), (1, Phase::DeltaRecurrent)] {
        assert!(min_ns(rank, phase) < 3 * DELAY_NS, "{phase} on rank {rank}");
    }
    assert!(steps.iter().any(|step| step.ranks[1].blame_ns >= DELAY_NS), "{steps:?}");
}

pub fn the_public_clock_times_a_users_stream_and_graph(target: Target) {
    target.load_libraries();
    let context = CudaContext::new(target.own_device()).unwrap();
    let stream = context.new_stream().unwrap();
    let mut clock = DeviceClock::new(stream.clone()).unwrap();
    let event = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
    let mut timeline = Timeline::new(true);

    let before = event();
    clock.enter(Phase::Embed).unwrap();
    clock.enter(Phase::Mlp).unwrap();
    stream.synchronize().unwrap();
    std::thread::sleep(Duration::from_millis(100));
    assert!(!clock.read(&mut timeline), "the step is not closed yet");
    clock.close().unwrap();
    let between_events = f64::from(before.elapsed_ms(&event()).unwrap()) * 1e6;
    assert!(clock.read(&mut timeline));
    assert!(timeline.snapshot().unwrap().mlp_ns >= 99_000_000);
    let share = timeline.forward_ns() as f64 / between_events;
    assert!(share <= 1.001 && (target == Target::Host || share >= 0.98), "the clock read {share} of the events' time");

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    clock.enter(Phase::LmHead).unwrap();
    clock.enter(Activity::Sample).unwrap();
    clock.close().unwrap();
    let graph = stream.end_capture(CUgraphInstantiate_flags_enum(0)).unwrap().unwrap();
    for _ in 0..2 {
        timeline.clear();
        assert!(!clock.read(&mut timeline), "this replay has not run yet");
        graph.launch().unwrap();
        stream.synchronize().unwrap();
        assert!(clock.read(&mut timeline));
        let activities: Vec<Activity> = timeline.spans().iter().map(|span| span.activity).collect();
        assert_eq!(activities, [Phase::LmHead.into(), Activity::Sample]);
    }
}

pub fn a_graph_may_outlive_the_clock_that_it_writes_to(target: Target) {
    target.load_libraries();
    let stream = CudaContext::new(target.own_device()).unwrap().new_stream().unwrap();
    let mut clock = DeviceClock::new(stream.clone()).unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    clock.enter(Phase::Mlp).unwrap();
    clock.close().unwrap();
    let graph = stream.end_capture(CUgraphInstantiate_flags_enum(0)).unwrap().unwrap();
    drop(clock);
    // Freed memory would be a fault here: of the device, or on the host of the process.
    graph.launch().unwrap();
    assert_eq!(stream.synchronize(), Ok(()));
}
