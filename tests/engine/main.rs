//! The engine through its public handle: on the CPU backend, and on a toy one that tests can steer.

mod checkpoints;
mod conformance;
mod constraints;
mod cpu;
#[cfg(feature = "text")]
#[path = "../common/divergence.rs"]
mod divergence;
#[path = "../common/draft_head.rs"]
mod draft_head;
#[path = "../common/edited.rs"]
mod edited;
mod faults;
mod monitor;
mod parts;
mod penalties;
mod prompt_logprobs;
mod quality;
mod quantized_files;
mod rebuilding;
#[path = "../common/reference.rs"]
mod reference;
mod requests;
#[expect(dead_code, reason = "the timing crate's tests use the rest")]
#[path = "../../timing/tests/monitor/scrape.rs"]
mod scrape;
mod speculation;
mod toy;
mod weight_files;

use std::time::{Duration, Instant};

use stepwatch::{Engine, EngineConfig, Generation};

fn config(adjust: impl FnOnce(&mut EngineConfig)) -> EngineConfig {
    let mut config = EngineConfig::default();
    config.profile = true;
    // How many steps an answer takes would otherwise depend on the machine's speed.
    config.draft_depth = Some(0);
    adjust(&mut config);
    config
}

fn injecting(faults: &[&str]) -> EngineConfig {
    config(|config| config.faults = faults.iter().map(|fault| fault.parse().unwrap()).collect())
}

fn ids(generation: Generation) -> Vec<u32> {
    generation.wait().unwrap().iter().map(|token| token.id).collect()
}

/// The value of one series, named without the `stepwatch_` prefix.
fn metric(engine: &Engine, series: &str) -> f64 {
    let text = engine.monitor().metrics_text();
    let start = format!("stepwatch_{series} ");
    text.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_else(|| panic!("no {series}")).parse().unwrap()
}

fn outcomes(engine: &Engine, outcome: &str) -> f64 {
    metric(engine, &format!("requests_total{{outcome=\"{outcome}\"}}"))
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}
