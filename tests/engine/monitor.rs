//! The figures of a running engine.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stepwatch::backend::cpu::{Cpu, CpuOptions};
use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};
use stepwatch::{Engine, EngineConfig, Model, Phase, Request};

use crate::scrape::Scrape;
use crate::toy::Toy;
use crate::{config, eventually, ids, metric};

fn profiling() -> EngineConfig {
    let mut config = EngineConfig::default();
    config.profile = true;
    config.monitor.slos = ["ttft<100s@99%", "step<100s@99%"].map(|slo| slo.parse().unwrap()).into();
    config
}

fn hybrid(ranks: usize, faults: &[&str]) -> Engine {
    let model = Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/qwen3_5")).unwrap();
    let mut options = CpuOptions::default();
    let mut config = profiling();
    options.ranks = ranks;
    options.threads = Some(1);
    config.faults = faults.iter().map(|fault| fault.parse().unwrap()).collect();
    Engine::start(Cpu::new(model, options).unwrap(), config).unwrap()
}

fn generate(engine: &Engine, tokens: usize) {
    assert_eq!(engine.submit(Request::new(vec![5, 6, 7], tokens)).unwrap().wait().unwrap().len(), tokens);
}

/// A device whose clock reads the step's number, and which stops while a test holds `gate`.
#[derive(Clone, Default)]
struct Scripted {
    overlaps: bool,
    gate: Arc<Mutex<()>>,
}

impl Scripted {
    fn start(&self, config: EngineConfig) -> Engine {
        let backend = self.clone();
        Engine::start(move |_: &RankSetup| Ok(backend.clone()), config).unwrap()
    }
}

impl Backend for Scripted {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(16, 1 << 20);
        info.overlaps = self.overlaps;
        info
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        drop(self.gate.lock());
        std::thread::sleep(Duration::from_millis(1));
        probe.timeline().add(Phase::Mlp, 1_000 + step.number());
        Ok(step.samples().map(|_| Sampled::new(1)).collect())
    }
}

#[test]
fn an_injected_delay_is_pinned_on_its_rank_and_phase() {
    let engine = hybrid(2, &["slow,rank=1,phase=mlp,us=20000"]);
    generate(&engine, 16);
    let overview = engine.monitor().overview();
    assert!(overview.finding().starts_with("rank 1 is") && overview.finding().ends_with("in mlp"), "{overview:?}");

    let scrape = Scrape::of(engine.monitor());
    assert!(scrape.get("rank_speed_ratio rank=1") < 0.5);
    assert!(scrape.get("rank_blame_seconds_total rank=1") > scrape.get("rank_blame_seconds_total rank=0"));
    assert!(scrape.get("rank_wait_seconds_total rank=0") > scrape.get("rank_wait_seconds_total rank=1"));
}

/// Both ranks do the same fixed work, so that a busy machine cannot make one of them a straggler.
#[test]
fn ranks_that_are_equally_slow_name_nobody() {
    let engine = hybrid(2, &["slow,rank=0,phase=lm_head,us=100000", "slow,rank=1,phase=lm_head,us=100000"]);
    generate(&engine, 16);
    assert_eq!(engine.monitor().overview().finding(), "no rank is a straggler");
}

#[test]
fn any_number_of_ranks_counts_once_and_agrees_with_the_client_s_clock() {
    for ranks in [1, 2, 4] {
        let engine = hybrid(ranks, &[]);
        let sent = Instant::now();
        let mut generation = engine.submit(Request::new(vec![5, 6, 7], 6)).unwrap();
        let received: Vec<f64> =
            std::iter::from_fn(|| generation.blocking_next().map(|_| sent.elapsed().as_secs_f64())).collect();

        let scrape = Scrape::of(engine.monitor());
        let counts = ["requests_total", "prompt_tokens_total", "generated_tokens_total", "step_seconds_count"];
        assert_eq!(counts.map(|name| scrape.get(name)), [1.0, 3.0, 6.0, 6.0], "{ranks} ranks");
        assert_eq!([scrape.slo("ttft"), scrape.slo("step"), scrape.slo("goodput")], [(1, 0), (5, 0), (1, 0)]);

        // The request lasted at least as long as its steps, and at most as long as its client saw.
        let seconds = |family: &str| scrape.get(&format!("{family}_seconds_sum"));
        let first_step = scrape.get("step_seconds_sum kind=prefill");
        assert!((first_step..=received[0]).contains(&seconds("time_to_first_token")), "{ranks} ranks");
        assert!((seconds("step")..=received[5]).contains(&seconds("request")), "{ranks} ranks");
        assert!((seconds("time_to_first_token") + seconds("inter_token_latency") - seconds("request")).abs() < 1e-9);
        let explained = scrape.get("critical_path_seconds_total") - scrape.get("critical_path_excess_seconds_total");
        assert!((explained - seconds("step")).abs() < 1e-9);
    }
}

#[test]
fn gauges_return_to_zero_when_every_request_is_cancelled() {
    let mut config = profiling();
    config.max_batch = 2;
    let engine = Scripted::default().start(config);
    let generations: Vec<_> = (0..5).map(|_| engine.submit(Request::new(vec![1], 100_000)).unwrap()).collect();
    let gauges = || {
        let scrape = Scrape::of(engine.monitor());
        ["requests_running", "requests_waiting", "state_slots_usage_ratio"].map(|name| scrape.get(name))
    };
    eventually(|| gauges() == [2.0, 3.0, 1.0]);

    drop(generations);
    eventually(|| Scrape::of(engine.monitor()).get("requests_total outcome=cancelled") == 5.0);
    assert_eq!(gauges(), [0.0; 3]);
    eventually(|| Scrape::of(engine.monitor()).get("current_step_age_seconds") == 0.0);
    let scrape = Scrape::of(engine.monitor());
    assert_eq!((scrape.get("kv_cache_usage_ratio"), scrape.slo("goodput")), (0.0, (0, 0)));
}

#[test]
fn scrapes_are_answered_while_a_step_hangs_and_show_its_age() {
    let backend = Scripted::default();
    let mut config = profiling();
    config.step_timeout = Duration::from_secs(600);
    let engine = backend.start(config);
    let held = backend.gate.lock().unwrap();
    let generation = engine.submit(Request::new(vec![1], 1)).unwrap();
    eventually(|| Scrape::of(engine.monitor()).get("current_step_age_seconds") > 0.2);
    assert_eq!(Scrape::of(engine.monitor()).get("step_seconds_count"), 0.0);

    drop(held);
    generation.wait().unwrap();
    assert!(Scrape::of(engine.monitor()).get("step_seconds_sum") > 0.2);
}

#[test]
fn overlapping_steps_each_keep_their_own_times_and_leave_no_gaps() {
    let engine = Scripted { overlaps: true, ..Scripted::default() }.start(profiling());
    generate(&engine, 20);
    let steps = engine.monitor().recent_steps(20);
    assert_eq!(steps.len(), 20);
    for step in &steps {
        assert_eq!(step.timing.profile.unwrap().mlp_ns, 1_000 + step.step);
        assert!(step.timing.prep_ns > 0 && step.timing.forward_ns > 0, "{step:?}");
    }
    for pair in steps.windows(2) {
        assert_eq!(pair[0].started + Duration::from_nanos(pair[0].wall_ns), pair[1].started);
        assert_eq!(pair[1].critical_path.get("prep"), 0, "prep is hidden");
    }
}

/// Nothing reads until the end, and the channels hold a fifth of the steps, so only a restarted
/// aggregator can have collected the rest.
#[test]
fn a_failed_aggregator_is_restarted_and_the_counts_outlive_it() {
    let mut config = profiling();
    config.faults.push("aggregator,step=5".parse().unwrap());
    config.monitor.channel_capacity = 200;
    let engine = Scripted::default().start(config);
    generate(&engine, 1_000);
    let scrape = Scrape::of(engine.monitor());
    assert_eq!(scrape.get("aggregator_restarts_total"), 1.0);
    assert_eq!(scrape.get("generated_tokens_total"), 1_000.0);
    assert_eq!([scrape.slo("step"), scrape.slo("ttft")], [(999, 0), (1, 0)]);
    assert!(scrape.get("step_seconds_count") > 500.0);
}

#[test]
fn an_itl_that_is_too_near_a_lone_step_to_be_held_is_reported() {
    let config = config(|config| {
        config.hold_slos = true;
        config.monitor.slos = ["itl<120ms@99%", "tpot<10s@99%"].map(|slo| slo.parse().unwrap()).into();
        config.faults = vec!["slow,rank=0,phase=mlp,us=100000".parse().unwrap()];
    });
    let engine = Engine::start(Toy::default().factory(), config).unwrap();
    ids(engine.submit(Request::new(vec![1], 10)).unwrap());
    let is_unmeetable = |slo| metric(&engine, &format!("slo_unmeetable{{slo=\"{slo}\"}}"));
    assert_eq!(["itl", "tpot"].map(is_unmeetable), [1.0, 0.0]);
}
