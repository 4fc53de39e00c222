//! How a rank shares out its card's memory.

use stepwatch::backend::cuda::Cuda;
use stepwatch::{Engine, EngineConfig};

use crate::stand_in::{STAND_IN, private_device};
use crate::target::{Target, fixture, greedy, small_config};

const CARD: usize = 1 << 30;

/// With a KV cache of whatever size the fraction leaves.
fn start_within(fraction: f64, devices: &[usize], mut config: EngineConfig) -> Result<Engine, String> {
    let mut options = Target::Host.options(devices);
    options.memory_fraction = fraction;
    config.kv_tokens = None;
    Engine::start(Cuda::new(fixture("qwen3_5_text"), options).unwrap(), config).map_err(|error| error.to_string())
}

pub fn the_kv_pool_takes_what_the_memory_fraction_leaves() {
    const GRAPHS: usize = 4 << 20;
    let device = private_device();
    let engine = start_within(0.5, &[device; 2], small_config()).unwrap();
    assert!((CARD / 2 - (1 << 20)..=CARD / 2 + GRAPHS).contains(&STAND_IN.used_bytes(device)));
    let ranks = &engine.info().unwrap().ranks;
    assert_eq!(ranks[0].memory, ranks[1].memory);
    let uuid = "GPU-xxxx-xx-xx-xx-xxxxxx".replace('x', &format!("{:x}", 0xa0 + device));
    assert_eq!(ranks[0].gpu_uuid, Some(uuid));
}

pub fn a_fraction_that_leaves_nothing_for_graphs_is_refused_by_name() {
    let message = start_within(1.0, &[private_device()], small_config()).err().unwrap();
    assert!(message.ends_with("the graphs need 0.03 GiB; lower memory_fraction"), "{message}");
}

pub fn a_restart_succeeds_after_another_process_has_grown() {
    let device = private_device();
    let mut config = small_config();
    config.prefix_cache = false;
    config.faults = vec!["panic,rank=0,step=6".parse().unwrap()];
    let engine = start_within(0.5, &[device], config).unwrap();
    let healthy = greedy(&engine, 4, 4).unwrap();
    STAND_IN.take_bytes(device, 64 << 20);
    assert_eq!(greedy(&engine, 4, 4).unwrap(), healthy);
    assert!(engine.monitor().metrics_text().contains("rank_restarts_total 1"));
}

pub fn running_out_of_memory_says_what_to_lower() {
    let failure = |devices: &[usize], change: fn(&mut EngineConfig)| {
        let mut config = small_config();
        change(&mut config);
        Engine::start(Target::Host.cuda(fixture("qwen3_5_real_heads"), devices), config).err().unwrap().to_string()
    };
    let [first, second, third] = [(); 3].map(|()| private_device());
    let many_rows = |config: &mut EngineConfig| {
        config.max_batch = 700;
        config.step_tokens = 700;
    };
    for (message, advice) in [
        (failure(&[first], |config| config.kv_tokens = Some(1 << 24)), "lower kv_tokens"),
        (failure(&[second; 2], |config| config.step_tokens = 1 << 20), "lower step_tokens"),
        (failure(&[third], many_rows), "lower max_batch"),
    ] {
        assert!(message.contains(advice), "{message}");
    }
}
