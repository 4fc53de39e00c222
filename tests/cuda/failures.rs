//! What goes wrong at start-up and in mid-step.

use std::time::Duration;

use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::{Engine, EngineConfig, Health};

use crate::stand_in::{OLD_DEVICE, STAND_IN};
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
    let device = if target == Target::Host { 4 } else { 0 };
    let engine = target.start(fixture("llama"), &[device; 2], config);
    assert_eq!(greedy(&engine, 1, 1).unwrap_err(), "rank 1 is stuck in lm_head");
}

pub fn an_nccl_error_rebuilds_the_ranks_and_leaks_nothing() {
    const SYSTEM_ERROR: i32 = 2;
    let engine = Target::Host.start(fixture("llama"), &[5, 6], small_config());
    let healthy = greedy(&engine, 4, 3).unwrap();
    let used = STAND_IN.used_bytes(6);
    STAND_IN.break_link(6, SYSTEM_ERROR);
    assert_eq!(greedy(&engine, 4, 3).unwrap(), healthy, "the request that met the error resumes");
    assert_eq!(STAND_IN.used_bytes(6), used);
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 1"));
    engine.shutdown();
    wait_until("the memory is free", || STAND_IN.used_bytes(5) + STAND_IN.used_bytes(6) == 0);
}

pub fn a_poisoned_context_is_fatal_without_a_restart() {
    const ILLEGAL_ADDRESS: i32 = 700;
    let engine = Target::Host.start(fixture("llama"), &[7], small_config());
    STAND_IN.poison(7, ILLEGAL_ADDRESS);
    let message = greedy(&engine, 4, 3).unwrap_err();
    assert!(message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{message}");
    wait_until("the engine has failed", || matches!(engine.health(), Health::Failed(_)));
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 0"));
}

pub fn an_old_card_is_refused() {
    let message = refusal(Target::Host.options(&[OLD_DEVICE]));
    assert_eq!(message, "CUDA device 15 has compute capability 7.5; 8.0 or later is needed");
}

pub fn the_kv_pool_takes_what_the_memory_fraction_leaves() {
    const CARD: usize = 1 << 30;
    let mut options = Target::Host.options(&[8, 8]);
    options.memory_fraction = 0.5;
    let mut config = small_config();
    config.kv_tokens = None;
    let cuda = Cuda::new(fixture("qwen3_5_text"), options).unwrap();
    let engine = Engine::start(cuda.clone(), config).unwrap();
    assert!((CARD / 2 - (1 << 20)..=CARD / 2).contains(&STAND_IN.used_bytes(8)));
    let ranks = &engine.info().unwrap().ranks;
    assert_eq!(ranks[0].memory, ranks[1].memory);
    assert_eq!(ranks[0].gpu_uuid.as_deref(), Some("GPU-a8a8a8a8-a8a8-a8a8-a8a8-a8a8a8a8a8a8"));
    assert!(cuda.memory_bandwidth().unwrap().is_normal());
}

pub fn running_out_of_memory_says_what_to_lower() {
    let failure = |devices: &[usize], change: fn(&mut EngineConfig)| {
        let mut config = small_config();
        change(&mut config);
        Engine::start(Target::Host.cuda(fixture("qwen3_5_real_heads"), devices), config).err().unwrap().to_string()
    };
    let many_rows = |config: &mut EngineConfig| {
        config.max_batch = 700;
        config.step_tokens = 700;
    };
    for (message, advice) in [
        (failure(&[9], |config| config.kv_tokens = Some(1 << 24)), "lower kv_tokens"),
        (failure(&[9, 9], |config| config.step_tokens = 1 << 20), "lower step_tokens"),
        (failure(&[10], many_rows), "lower max_batch"),
    ] {
        assert!(message.contains(advice), "{message}");
    }
}

pub fn decode_steps_replay_graphs_unless_told_not_to() {
    for (device, graphs, launches) in [(11, true, 4), (12, false, 0)] {
        let mut options = Target::Host.options(&[device]);
        options.graphs = graphs;
        let engine = Engine::start(Cuda::new(fixture("llama"), options).unwrap(), small_config()).unwrap();
        greedy(&engine, 4, 5).unwrap();
        assert_eq!(STAND_IN.graph_launches(device), launches);
    }
}
