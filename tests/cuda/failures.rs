//! What goes wrong at start-up and in mid-step.

use std::thread;
use std::time::Duration;

use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::{Engine, Health};

use crate::stand_in::{OLD_DEVICE, STAND_IN, private_device};
use crate::target::{Target, fixture, greedy, small_config, wait_until};

fn refusal(options: CudaOptions) -> String {
    Cuda::new(fixture("llama"), options).unwrap_err().to_string()
}

#[test]
fn bad_options_are_refused_by_name() {
    for (devices, fraction, cause) in [
        (vec![], 0.9, "list of CUDA devices is empty"),
        (vec![0, 0, 1, 1], 0.9, "all different or all the same"),
        (vec![0, 1, 2], 0.9, "cannot be split over 3 ranks"),
        (vec![0], 1.5, "fraction is 1.5"),
        (vec![0], f64::NAN, "fraction is NaN"),
    ] {
        let mut options = CudaOptions::default();
        options.devices = devices;
        options.memory_fraction = fraction;
        let message = refusal(options);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_missing_driver_or_device_is_an_error_that_names_it() {
    let message = refusal(Target::Gpu.options(&[4096]));
    let causes = ["cannot load libcuda.so.1", "there is no CUDA device 4096", "CUDA_ERROR_"];
    assert!(causes.iter().any(|cause| message.starts_with(cause)), "{message}");
}

fn a_panic_is_survived(target: Target, devices: &[usize]) {
    let mut config = small_config();
    config.faults = vec!["panic,rank=1,step=3".parse().unwrap()];
    let healthy = greedy(&target.start(fixture("qwen3_5_text"), devices, small_config()), 4, 6).unwrap();
    let engine = target.start(fixture("qwen3_5_text"), devices, config);
    assert_eq!(greedy(&engine, 4, 6).unwrap(), healthy, "the request that was running resumes");
    assert_eq!(greedy(&engine, 4, 6).unwrap(), healthy);
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 1"));
}

fn a_hang_is_blamed_on_its_rank(target: Target, devices: &[usize]) {
    let mut config = small_config();
    config.faults = vec!["hang,rank=1,step=2".parse().unwrap()];
    config.step_timeout = Duration::from_secs(3);
    let engine = target.start(fixture("llama"), devices, config);
    assert_eq!(greedy(&engine, 1, 8).unwrap_err(), "rank 1 is stuck in mlp");
}

pub fn ranks_on_one_card_survive_a_panic_and_name_a_hang(target: Target) {
    a_panic_is_survived(target, &[0, 0]);
    a_hang_is_blamed_on_its_rank(target, &[0, 0]);
}

pub fn nccl_ranks_survive_a_panic_and_name_a_hang(target: Target) {
    a_panic_is_survived(target, &[0, 1]);
    a_hang_is_blamed_on_its_rank(target, &[0, 1]);
}

pub fn a_stuck_device_is_found_by_its_mark(target: Target) {
    let mut config = small_config();
    config.faults = vec!["slow,rank=1,phase=lm_head,us=6000000".parse().unwrap()];
    config.step_timeout = Duration::from_secs(2);
    // Freeing memory waits for the whole card, so on the host this keeps off the other tests' cards.
    let device = target.own_device();
    let engine = target.start(fixture("llama"), &[device; 2], config);
    assert_eq!(greedy(&engine, 1, 1).unwrap_err(), "rank 1 is stuck in lm_head");
}

pub fn an_nccl_error_rebuilds_the_ranks_and_leaks_nothing() {
    const SYSTEM_ERROR: i32 = 2;
    let devices = [private_device(), private_device()];
    let engine = Target::Host.start(fixture("llama"), &devices, small_config());
    let healthy = greedy(&engine, 4, 3).unwrap();
    let used = STAND_IN.used_bytes(devices[1]);
    STAND_IN.break_link(devices[1], SYSTEM_ERROR);
    assert_eq!(greedy(&engine, 4, 3).unwrap(), healthy, "the request that met the error resumes");
    assert_eq!(STAND_IN.used_bytes(devices[1]), used);
    assert_eq!(devices.map(|device| STAND_IN.starts_during_aborts(device)), [0, 0]);
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 1"));
    engine.shutdown();
    wait_until("the memory is free", || STAND_IN.used_bytes(devices[0]) + STAND_IN.used_bytes(devices[1]) == 0);
}

pub fn a_rank_that_waits_in_an_nccl_call_can_be_aborted() {
    let devices = [private_device(), private_device()];
    let mut config = small_config();
    config.step_timeout = Duration::from_secs(2);
    let engine = Target::Host.start(fixture("llama"), &devices, config);
    STAND_IN.stall_link(devices[1]);
    // Both ranks have reached the same collective, so either may be named.
    let message = greedy(&engine, 4, 3).unwrap_err();
    assert!(message.ends_with("is stuck in nccl"), "{message}");
    drop(engine);
    wait_until("both ranks are gone", || devices.iter().all(|&device| STAND_IN.used_bytes(device) == 0));
}

pub fn engines_that_start_and_stop_leave_anothers_capture_alone() {
    let device = private_device();
    let start = || Engine::start(Target::Host.cuda(fixture("llama"), &[device]), small_config());
    let stopping = start().unwrap();
    let expected = greedy(&stopping, 4, 3).unwrap();
    STAND_IN.hold_captures(device, true);
    thread::scope(|scope| {
        let capturing = scope.spawn(start);
        wait_until("a capture is open", || STAND_IN.open_captures(device) > 0);
        let starting = scope.spawn(start);
        scope.spawn(|| stopping.shutdown());
        // This gives the fault time to show. On a busy machine it may be too short, but it is never too long.
        thread::sleep(Duration::from_millis(500));
        STAND_IN.hold_captures(device, false);
        for started in [capturing, starting] {
            assert_eq!(greedy(&started.join().unwrap().unwrap(), 4, 3).unwrap(), expected);
        }
    });
}

pub fn a_poisoned_context_is_fatal_without_a_restart() {
    const ILLEGAL_ADDRESS: i32 = 700;
    let device = private_device();
    let engine = Target::Host.start(fixture("llama"), &[device], small_config());
    STAND_IN.poison(device, ILLEGAL_ADDRESS);
    let message = greedy(&engine, 4, 3).unwrap_err();
    assert!(message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{message}");
    wait_until("the engine has failed", || matches!(engine.health(), Health::Failed { .. }));
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 0"));
}

pub fn an_old_card_is_refused() {
    let message = refusal(Target::Host.options(&[OLD_DEVICE]));
    assert_eq!(message, "CUDA device 15 has compute capability 7.5; 8.0 or later is needed");
}
