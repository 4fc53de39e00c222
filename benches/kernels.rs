//! The hot CPU kernels at Qwen3.5-0.8B's sizes, each read from the phase that it makes up.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use stepwatch::backend::cpu::{Cpu, CpuOptions, Kernels, Speculate};
use stepwatch::monitor::StepRecord;
use stepwatch::{Engine, EngineConfig, Model, Phase, Request};

/// Four layers of the real shape and an eighth of the vocabulary: still far larger than the caches.
fn model() -> Model {
    let mut config: serde_json::Value = serde_json::from_str(include_str!("shapes/qwen3.5-0.8b/config.json")).unwrap();
    let text = &mut config["text_config"];
    text["layer_types"].as_array_mut().unwrap().truncate(4);
    text["num_hidden_layers"] = 4.into();
    text["vocab_size"] = 31_040.into();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::random(folder.path()).unwrap()
}

/// The last step of `batch` sampled requests: a decode step if they ask for several tokens.
fn last_step(engine: &Engine, batch: usize, prompt: usize, tokens: usize) -> StepRecord {
    let request = |row| {
        let mut request = Request::new(vec![row as u32; prompt], tokens);
        request.sampling.temperature = 1.0;
        request.sampling.top_p = 0.9;
        request
    };
    for generation in engine.submit_all((0..batch).map(request).collect()).unwrap() {
        black_box(generation.wait().unwrap());
    }
    engine.monitor().recent_steps(1).remove(0)
}

fn kernels(criterion: &mut Criterion) {
    // `None` is the sampler.
    let cases = [
        ("matmul/1", Some(Phase::Mlp), 1, 1, 2),
        ("matmul/16", Some(Phase::Mlp), 16, 1, 2),
        ("matmul/128", Some(Phase::Mlp), 1, 128, 1),
        ("delta/decode_16", Some(Phase::DeltaRecurrent), 16, 1, 2),
        ("delta/prefill_128", Some(Phase::DeltaRecurrent), 1, 128, 1),
        ("attention/decode_at_1024", Some(Phase::FullAttn), 1, 1024, 2),
        ("sample/top_p", None, 1, 1, 2),
    ];
    for kernels in Kernels::available() {
        let mut options = CpuOptions::default();
        options.speculate = Speculate::Off;
        let mut config = EngineConfig::default();
        options.kernels = Some(kernels);
        config.profile = true;
        config.prefix_cache = false;
        let engine = Engine::start(Cpu::new(model(), options).unwrap(), config).unwrap();
        let mut group = criterion.benchmark_group(kernels.to_string());
        group.sampling_mode(SamplingMode::Flat);
        for (name, phase, batch, prompt, tokens) in cases {
            let nanos = || {
                let timing = last_step(&engine, batch, prompt, tokens).timing;
                phase.map_or(timing.sample_ns, |phase| timing.profile.unwrap().get(phase))
            };
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|runs| Duration::from_nanos((0..runs).map(|_| nanos()).sum()));
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = kernels
}
criterion_main!(benches);
