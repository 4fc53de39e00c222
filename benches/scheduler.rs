//! The host's cost of a step: the whole engine, with a backend that does nothing.

mod null_backend;

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use null_backend::NullBackend;
use stepwatch::backend::RankSetup;
use stepwatch::{Engine, EngineConfig, Request};

const PROMPT: usize = 128;
const STEPS: usize = 1000;

/// The mean time of a step, from submitting the prompts until every token has been received.
fn with_readers(engine: &Engine, batch: usize) -> Duration {
    let requests = (0..batch).map(|row| Request::new(vec![row as u32; PROMPT], STEPS)).collect();
    let started = Instant::now();
    for generation in engine.submit_all(requests).unwrap() {
        assert_eq!(generation.wait().unwrap().len(), STEPS);
    }
    started.elapsed() / STEPS as u32
}

/// The median wall time of the same steps, as the engine records it.
fn median_step(engine: &Engine, batch: usize) -> Duration {
    with_readers(engine, batch);
    let mut nanos: Vec<u64> = engine.monitor().recent_steps(STEPS).iter().map(|step| step.wall_ns).collect();
    nanos.sort_unstable();
    Duration::from_nanos(nanos[nanos.len() / 2])
}

fn step(criterion: &mut Criterion) {
    for batch in [1, 128] {
        let mut config = EngineConfig::default();
        config.max_batch = batch;
        config.step_tokens = batch * PROMPT;
        config.profile = true;
        let engine = Engine::start(|_: &RankSetup| Ok(NullBackend), config).unwrap();
        for (name, measure) in
            [("median_step", median_step as fn(&Engine, usize) -> Duration), ("with_readers", with_readers)]
        {
            criterion.bench_function(&format!("{name}/{batch}"), |bencher| {
                bencher.iter_custom(|steps| {
                    let runs = steps.div_ceil(STEPS as u64) as u32;
                    ((0..runs).map(|_| measure(&engine, batch)).sum::<Duration>() / runs).mul_f64(steps as f64)
                });
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_secs(1));
    targets = step
}
criterion_main!(benches);
