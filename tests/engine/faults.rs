//! Dead ranks, hangs and a failing aggregator.

use std::time::Duration;

use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};
use stepwatch::{Engine, EngineError, Health, Request};

use crate::cpu::cpu;
use crate::toy::{FATAL, Toy, answer};
use crate::{config, eventually, ids, injecting, metric, outcomes};

#[test]
fn requests_resume_after_a_panic_with_the_very_same_tokens() {
    let answers = |faults: &[&str]| {
        let engine = Engine::start(cpu("qwen3_5", |options| options.ranks = 2), injecting(faults)).unwrap();
        let requests = [3, 40].map(|len| {
            let mut request = Request::new((0..len).collect(), 30);
            request.seed = Some(7);
            request.sampling.temperature = 1.0;
            request.sampling.frequency_penalty = 0.5;
            request
        });
        let answers: Vec<_> = engine.submit_all(requests.into()).unwrap().into_iter().map(ids).collect();
        assert_eq!(metric(&engine, "rank_restarts_total"), faults.len() as f64);
        assert_eq!(metric(&engine, "generated_tokens_total"), 60.0);
        assert_eq!(metric(&engine, "prompt_tokens_total"), 43.0);
        answers
    };
    assert_eq!(
        answers(&["panic,rank=1,step=0", "panic,rank=0,step=9,phase=nccl", "panic,rank=1,step=20"]),
        answers(&[])
    );
}

#[test]
fn a_panic_with_a_step_planned_ahead_loses_no_token() {
    let engine =
        Engine::start(Toy { overlaps: true, ..Toy::default() }.factory(), injecting(&["panic,rank=0,step=5"])).unwrap();
    assert_eq!(ids(engine.submit(Request::new(vec![1], 20)).unwrap()), answer(&[1], 20));
    assert_eq!(metric(&engine, "rank_restarts_total"), 1.0);
}

#[tokio::test]
async fn past_the_restart_bound_or_after_a_fatal_error_every_request_gets_the_cause() {
    let mut bounded = injecting(&["panic,rank=0,step=1", "panic,rank=0,step=3"]);
    bounded.max_restarts = 1;
    for (config, prompt, cause) in [(bounded, 1, "limit of 1 restarts"), (injecting(&[]), FATAL, "context is poisoned")]
    {
        let engine = Engine::start(Toy { traps: true, ..Toy::default() }.factory(), config).unwrap();
        let generation = engine.submit(Request::new(vec![prompt], 20)).unwrap();
        let error = engine.failed().await;
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(generation.collect().await, Err(error));
        assert!(!engine.health().is_live());
        assert_eq!(outcomes(&engine, "error"), 1.0);
    }
}

#[tokio::test]
async fn a_panic_in_the_delivery_thread_fails_the_engine_and_every_request() {
    struct PanicsOnDrop;
    impl Drop for PanicsOnDrop {
        fn drop(&mut self) {
            panic!("a caller's bug");
        }
    }
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let mut requests = [2, usize::MAX, usize::MAX].map(|max_tokens| Request::new(vec![1], max_tokens));
    // The first is dropped as its request ends, and the second while the engine fails.
    for request in &mut requests[..2] {
        let captured = PanicsOnDrop;
        request.stop_when = Some(Box::new(move |_| {
            let _ = &captured;
            false
        }));
    }
    let generations = engine.submit_all(requests.into()).unwrap();

    let error = tokio::time::timeout(Duration::from_secs(60), engine.failed()).await.unwrap();
    assert_eq!(error.to_string(), "internal error: the delivery of tokens failed: a caller's bug");
    for generation in generations.into_iter().skip(1) {
        assert_eq!(generation.collect().await, Err(error.clone()));
    }
    assert_eq!(outcomes(&engine, "error"), 2.0);
    engine.shutdown();
}

#[test]
fn a_hang_names_the_rank_and_phase_and_metrics_still_answer() {
    let mut config = injecting(&["hang,rank=1,step=3"]);
    config.step_timeout = Duration::from_secs(2);
    let engine = Engine::start(cpu("llama", |options| options.ranks = 4), config).unwrap();
    let error = engine.submit(Request::new(vec![1], 20)).unwrap().wait().unwrap_err();
    assert_eq!(error.to_string(), "rank 1 is stuck in mlp");
    assert!(matches!(engine.health(), Health::Hung(hang) if hang.rank == Some(1)));
    assert!(metric(&engine, "current_step_age_seconds") >= 2.0);
    eventually(|| metric(&engine, "requests_running") == 0.0);
}

#[test]
fn whichever_rank_hangs_is_the_one_named() {
    let mut hangs = Vec::new();
    for ranks in [2, 4] {
        for rank in 0..ranks {
            // On a model with no DeltaNet, a fault in `linear_attn` comes after the last collective.
            for phase in ["mlp", "nccl", "linear_attn"] {
                let mut config = injecting(&[&format!("hang,rank={rank},step=3,phase={phase}")]);
                config.step_timeout = Duration::from_secs(2);
                let cpu = cpu("llama", |options| {
                    options.ranks = ranks;
                    options.threads = Some(1);
                });
                let generation = Engine::start(cpu, config).unwrap().submit(Request::new(vec![1], 20)).unwrap();
                hangs.push((generation, format!("rank {rank} is stuck in {phase}")));
            }
        }
    }
    for (generation, expected) in hangs {
        assert_eq!(generation.wait().unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_step_longer_than_the_timeout_is_no_hang_while_it_makes_progress() {
    let mut config = injecting(&["slow,rank=0,phase=mlp,us=400000"]);
    config.step_timeout = Duration::from_secs(2);
    let engine = Engine::start(cpu("qwen3_5", |_| ()), config).unwrap();
    assert_eq!(ids(engine.submit(Request::new(vec![1], 1)).unwrap()).len(), 1);
    assert!(engine.monitor().recent_steps(1)[0].wall_ns > 3_000_000_000);
}

#[test]
fn a_setting_or_backend_that_cannot_start_says_why() {
    struct Never;
    impl Backend for Never {
        fn info(&self) -> BackendInfo {
            unreachable!()
        }
        fn run(&mut self, _: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
            unreachable!()
        }
    }
    let broken = |_: &RankSetup| Err::<Never, _>(BackendError::Failed("no such device".to_owned()));
    assert_eq!(Engine::start(broken, config(|_| ())).unwrap_err(), EngineError::Load("no such device".to_owned()));

    let refusal = |config| Engine::start(Toy::default().factory(), config).unwrap_err().to_string();
    assert_eq!(refusal(injecting(&["panic,rank=1,step=1"])), "a fault names rank 1, but ranks run from 0 to 0");
    assert_eq!(refusal(config(|config| config.max_batch = 0)), "max_batch is 0; it must be from 1 to 65536");
    assert!(refusal(config(|config| config.max_context = Some(1 << 21))).contains("the model takes 1048576"));
}
