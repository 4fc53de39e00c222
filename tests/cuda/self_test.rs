//! The backend's start-up self-test.

use stepwatch::backend::cuda::Cuda;
use stepwatch::{Engine, Model};

use crate::model::{odd_hybrid, odd_llama};
use crate::stand_in::{STAND_IN, private_device};
use crate::target::{Target, fixture, greedy, random_model, small_config};

fn proved(target: Target, model: Model, devices: &[usize]) -> Result<Cuda, String> {
    let mut options = target.options(devices);
    options.self_test = true;
    Cuda::new(model, options).map_err(|error| error.to_string())
}

pub fn a_proved_backend_answers_as_an_unproved_one(target: Target) {
    let model = random_model(&odd_hybrid());
    let proved = Engine::start(proved(target, model.clone(), &[0, 0]).unwrap(), small_config()).unwrap();
    let answer = greedy(&proved, 4, 4).unwrap();
    proved.shutdown();
    assert_eq!(answer, greedy(&target.start(model, &[0, 0], small_config()), 4, 4).unwrap());
}

/// With Qwen3.5's head sizes. It is short and launches every kernel, so the sanitizer runs it too.
pub fn the_self_test_passes_on_one_rank(target: Target) {
    proved(target, fixture("qwen3_5_real_heads"), &[target.own_device()]).unwrap();
}

pub fn the_self_test_covers_experts(target: Target) {
    let device = target.own_device();
    proved(target, fixture("qwen3_5_moe"), &[device]).unwrap();
    if target == Target::Host {
        STAND_IN.break_kernel(device, "contract_experts");
        let message = proved(target, fixture("qwen3_5_moe"), &[device]).unwrap_err();
        assert!(message.starts_with("the self-test failed in the experts: "), "{message}");
    }
}

pub fn the_self_test_passes_over_nccl(target: Target) {
    proved(target, random_model(&odd_llama()), &[0, 1]).unwrap();
}

pub fn the_self_test_launches_every_kernel() {
    let device = private_device();
    // The first has DeltaNet, and the second biases.
    proved(Target::Host, random_model(&odd_hybrid()), &[device; 2]).unwrap();
    assert_eq!(STAND_IN.idle_kernels(device), "add_bias");
    proved(Target::Host, random_model(&odd_llama()), &[device]).unwrap();
    assert_eq!(STAND_IN.idle_kernels(device), "");
}

pub fn a_broken_kernel_is_caught_and_its_operation_named() {
    let device = private_device();
    for (kernel, ranks, operation) in [
        ("measure_tick", 1, "the clock"),
        ("sum_parts", 2, "the collectives"),
        ("project_2", 1, "the embedding and the head"),
        ("find_cutoff", 1, "sampling"),
        ("project_gated_1", 1, "the MLP"),
        ("attend", 1, "attention"),
        ("delta_decode", 1, "DeltaNet"),
    ] {
        STAND_IN.break_kernel(device, kernel);
        let message = proved(Target::Host, random_model(&odd_hybrid()), &vec![device; ranks]).unwrap_err();
        assert!(message.starts_with(&format!("the self-test failed in {operation}: ")), "{kernel}: {message}");
    }
}
