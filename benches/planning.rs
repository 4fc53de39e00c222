//! What the SLO policy adds to a step, at batch 128 with 1,000 requests waiting.

mod null_backend;

use null_backend::NullBackend;
use stepwatch::backend::RankSetup;
use stepwatch::{Engine, EngineConfig, Request};

const BATCH: usize = 128;
const WAITING: usize = 1000;
const STEPS: usize = 1000;
const PAIRS: usize = 9;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn step_micros(holds: bool) -> f64 {
    let mut config = EngineConfig::default();
    config.max_batch = BATCH;
    config.hold_slos = holds;
    config.monitor.slos = ["ttft<60s@99%", "tpot<50ms@99%"].map(|slo| slo.parse().unwrap()).into();
    let engine = Engine::start(|_: &RankSetup| Ok(NullBackend), config).unwrap();
    let requests = (0..BATCH + WAITING).map(|index| Request::new(vec![index as u32 % 1000; 16], STEPS));
    let mut generations = engine.submit_all(requests.collect()).unwrap();
    generations.remove(0).wait().unwrap();
    let full = engine.monitor().recent_steps(STEPS).into_iter().filter(|step| step.rows == BATCH);
    median(full.map(|step| step.wall_ns as f64 / 1e3).collect())
}

fn main() {
    let (plain, held): (Vec<f64>, Vec<f64>) = (0..PAIRS).map(|_| (step_micros(false), step_micros(true))).unzip();
    println!("a step takes {:.0} µs, and {:.0} µs when it holds the SLOs", median(plain), median(held));
}
