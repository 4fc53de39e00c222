//! A request's life: refusal, queueing, ending and cancelling.

use std::time::Duration;

use stepwatch::{Engine, EngineError, Finish, Generation, Health, Request, SubmitError, conformance};

use crate::cpu::cpu;
use crate::toy::{POISON, Toy, answer};
use crate::{config, eventually, ids, metric, outcomes};

#[test]
fn overlapping_steps_give_the_same_tokens_and_leave_no_gaps() {
    for overlaps in [false, true] {
        let engine = Engine::start(Toy { overlaps, ..Toy::default() }.factory(), config(|_| ())).unwrap();
        let mut stopped = Request::new(vec![2], 30);
        stopped.stop_tokens = vec![answer(&[2], 5)[4]];
        let generations = engine.submit_all(vec![Request::new(vec![1, 2], 30), stopped]).unwrap();
        assert_eq!(generations.into_iter().map(ids).collect::<Vec<_>>(), [answer(&[1, 2], 30), answer(&[2], 5)]);

        let steps = engine.monitor().recent_steps(100);
        assert_eq!(steps.iter().map(|step| step.step).collect::<Vec<_>>(), (0..30).collect::<Vec<_>>());
        for (step, next) in steps.iter().zip(&steps[1..]) {
            assert_eq!(step.started + Duration::from_nanos(step.wall_ns), next.started);
            assert!(step.timing.prep_ns > 0 && step.timing.forward_ns > 0 && step.timing.slowest_rank_ns > 0);
            assert_eq!(step.timing.tp_barrier_ns, step.timing.forward_ns.saturating_sub(step.timing.slowest_rank_ns));
        }
    }
}

#[test]
fn a_full_timing_channel_drops_and_counts_but_loses_no_token() {
    let engine = Engine::start(Toy::default().factory(), config(|config| config.monitor.channel_capacity = 1)).unwrap();
    assert_eq!(ids(engine.submit(Request::new(vec![1], 2000)).unwrap()), answer(&[1], 2000));
    assert!(metric(&engine, "timing_dropped_total") > 0.0);
    assert_eq!(metric(&engine, "generated_tokens_total"), 2000.0);
}

#[test]
fn a_request_that_can_never_run_names_its_field() {
    let engine = Engine::start(Toy::default().factory(), config(|config| config.max_context = Some(64))).unwrap();
    let refusal = |change: fn(&mut Request)| {
        let mut request = Request::new(vec![1], 1);
        change(&mut request);
        match engine.submit(request) {
            Err(SubmitError::Invalid { field, message }) => format!("{field}: {message}"),
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(refusal(|r| r.prompt.clear()), "prompt: the prompt is empty");
    assert!(
        refusal(|r| r.prompt = vec![1; 65]).starts_with("prompt: the prompt has 65 tokens, but the context holds 64")
    );
    assert!(refusal(|r| r.prompt = vec![5000]).starts_with("prompt: token id 5000"));
    assert!(refusal(|r| r.max_tokens = 0).starts_with("max_tokens:"));
    assert!(refusal(|r| r.sampling.temperature = f32::NAN).starts_with("temperature:"));
    assert!(refusal(|r| r.sampling.logit_bias = vec![(5000, 1.0)]).starts_with("logit_bias:"));
    assert!(refusal(|r| r.sampling.logprobs = Some(21)).starts_with("logprobs:"));
    assert_eq!(outcomes(&engine, "invalid"), 7.0);

    let last = engine.submit(Request::new(vec![1; 63], 9)).unwrap().wait().unwrap();
    assert_eq!(last.iter().map(|token| token.finish).collect::<Vec<_>>(), [Some(Finish::Length)]);
}

#[test]
fn a_full_queue_refuses_at_once_and_takes_requests_again_later() {
    let toy = Toy::default();
    let mut config = config(|config| config.max_batch = 1);
    config.max_queue = 2;
    let engine = Engine::start(toy.factory(), config).unwrap();
    toy.allow(Some(0));
    let submit = || engine.submit(Request::new(vec![1], 3));
    let accepted = [submit(), submit(), submit()].map(Result::unwrap);
    assert_eq!(submit().unwrap_err(), SubmitError::Overloaded);
    assert_eq!(engine.check_room(1), Err(SubmitError::Overloaded));
    eventually(|| metric(&engine, "requests_waiting") == 2.0);

    toy.allow(None);
    assert_eq!(accepted.map(ids), [0; 3].map(|_| answer(&[1], 3)));
    assert_eq!(ids(submit().unwrap()).len(), 3);
    assert_eq!(outcomes(&engine, "rejected"), 1.0);
}

#[test]
fn more_requests_than_can_ever_be_open_are_invalid_and_not_an_overload() {
    let mut config = config(|config| config.max_batch = 2);
    config.max_queue = 2;
    let engine = Engine::start(Toy::default().factory(), config).unwrap();
    let submit = |count| engine.submit_all((0..count).map(|_| Request::new(vec![1], 1)).collect());
    assert_eq!(engine.info().unwrap().max_requests, 4);

    let refusal = submit(5).unwrap_err();
    assert!(matches!(refusal, SubmitError::Invalid { field: "requests", .. }), "{refusal:?}");
    assert_eq!(engine.check_room(5), Err(refusal));
    assert_eq!(["invalid", "rejected"].map(|outcome| outcomes(&engine, outcome)), [1.0, 0.0]);

    assert_eq!(engine.check_room(4), Ok(()));
    assert_eq!(submit(4).unwrap().into_iter().map(ids).count(), 4);
}

#[test]
fn choices_prefill_their_prompt_once_and_get_the_same_bits_as_alone() {
    let choice = |seed| {
        let mut request = Request::new((0..100).collect(), 6);
        request.seed = Some(seed);
        request.sampling.temperature = 1.0;
        request.sampling.return_logits = true;
        request
    };
    let bits = |generation: Generation| -> Vec<_> {
        generation.wait().unwrap().into_iter().map(|token| (token.id, token.logits.unwrap())).collect()
    };
    for (model, prefix_cache) in [("llama", true), ("llama", false), ("qwen3_5", true)] {
        let engine = Engine::start(cpu(model, |_| ()), config(|config| config.prefix_cache = false)).unwrap();
        let alone: Vec<_> = (0..4).map(|seed| bits(engine.submit(choice(seed)).unwrap())).collect();

        let engine = Engine::start(cpu(model, |_| ()), config(|config| config.prefix_cache = prefix_cache)).unwrap();
        let together: Vec<_> = engine.submit_all((0..4).map(choice).collect()).unwrap().into_iter().map(bits).collect();
        assert!(together == alone, "{model}");
        let tokens_computed = || engine.monitor().recent_steps(100).iter().map(|step| step.tokens).sum::<usize>();
        // The prompt, what follows its last page boundary for the other three, and five decodes each.
        eventually(|| tokens_computed() == 100 + 3 * 4 + 4 * 5);
    }
}

#[test]
fn dropping_frees_a_running_a_prefilling_and_a_queued_request_without_another_step() {
    let toy = Toy::default();
    let engine = Engine::start(toy.factory(), config(|config| config.max_batch = 2)).unwrap();
    toy.allow(Some(1));
    let mut generations = engine.submit_all([1, 5000, 1].map(|len| Request::new(vec![1; len], 99)).into()).unwrap();
    generations[0].blocking_next().unwrap().unwrap();
    drop(generations);
    eventually(|| outcomes(&engine, "cancelled") == 3.0);
    assert_eq!(
        ["requests_running", "requests_waiting", "state_slots_usage_ratio"].map(|name| metric(&engine, name)),
        [0.0; 3]
    );

    toy.allow(None);
    assert_eq!(ids(engine.submit(Request::new(vec![7], 4)).unwrap()), answer(&[7], 4));
}

#[test]
fn a_reader_that_stops_holds_up_nobody() {
    let engine = Engine::start(Toy::default().factory(), config(|config| config.max_batch = 1)).unwrap();
    let unread = engine.submit(Request::new(vec![1], 500)).unwrap();
    assert_eq!(ids(engine.submit(Request::new(vec![2], 5)).unwrap()), answer(&[2], 5));
    assert_eq!(ids(unread), answer(&[1], 500));
}

#[test]
fn stop_when_ends_a_request_and_its_panic_or_bad_logits_harm_no_other() {
    let engine =
        Engine::start(Toy { overlaps: true, traps: true, ..Toy::default() }.factory(), config(|_| ())).unwrap();
    let mut requests = [1, 2, POISON, 4].map(|token| Request::new(vec![token], usize::MAX));
    let mut seen = 0;
    requests[0].stop_when = Some(Box::new(move |_| {
        seen += 1;
        seen == 3
    }));
    requests[1].stop_when = Some(Box::new(|_| panic!("a caller's bug")));
    requests[3].max_tokens = 20;
    let results: Vec<_> =
        engine.submit_all(requests.into()).unwrap().into_iter().map(|generation| generation.wait()).collect();

    let finishes: Vec<_> = results[0].as_ref().unwrap().iter().map(|token| token.finish).collect();
    assert_eq!(finishes, [None, None, Some(Finish::Stop)]);
    assert!(matches!(results[1..], [Err(EngineError::Internal(_)), Err(EngineError::NotFinite), Ok(_)]));
    eventually(|| metric(&engine, "requests_running") == 0.0);
    assert_eq!(
        ["stop", "error", "length", "cancelled"].map(|outcome| outcomes(&engine, outcome)),
        [1.0, 2.0, 1.0, 0.0]
    );
}

#[test]
fn latencies_count_the_time_that_tokens_wait_behind_another_requests_stop_when() {
    const STALL: Duration = Duration::from_millis(100);
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let mut stalling = Request::new(vec![1], 3);
    stalling.stop_when = Some(Box::new(|_| {
        std::thread::sleep(STALL);
        false
    }));
    let generations = engine.submit_all(vec![stalling, Request::new(vec![2], 3)]).unwrap();
    generations.into_iter().for_each(|generation| drop(ids(generation)));

    // Each of the two requests is stalled once before each of its tokens.
    for (latency, stalls) in [("time_to_first_token", 2), ("inter_token_latency", 4), ("request", 6)] {
        let seconds = metric(&engine, &format!("{latency}_seconds_sum"));
        assert!(seconds >= (STALL * stalls).as_secs_f64(), "{latency} adds up to {seconds} s");
    }
}

#[tokio::test]
async fn a_drain_refuses_new_requests_and_ends_the_rest_at_its_deadline() {
    let toy = Toy::default();
    let engine = Engine::start(toy.factory(), config(|_| ())).unwrap();
    let short = engine.submit(Request::new(vec![1], 200)).unwrap();
    engine.drain(Duration::from_secs(60)).await;
    assert_eq!(short.collect().await.unwrap().len(), 200);
    assert_eq!(engine.health(), Health::Draining);
    assert!(matches!(engine.submit(Request::new(vec![1], 1)), Err(SubmitError::Unavailable(_))));

    let engine = Engine::start(toy.factory(), config(|_| ())).unwrap();
    toy.allow(Some(0));
    let stuck = engine.submit(Request::new(vec![1], 1)).unwrap();
    engine.drain(Duration::from_millis(10)).await;
    assert_eq!(stuck.collect().await, Err(EngineError::Stopped));
    toy.allow(None);
}

#[test]
fn the_last_handle_takes_the_backend_with_it() {
    let toy = Toy::default();
    let generation = Engine::start(toy.factory(), config(|_| ())).unwrap().submit(Request::new(vec![1], 50)).unwrap();
    assert_eq!(ids(generation), answer(&[1], 50));
    eventually(|| std::sync::Arc::strong_count(&toy.allowance) == 1);
}

#[test]
fn the_conformance_suite_passes_a_sound_backend_and_catches_stale_state() {
    conformance::check(Toy::default().factory(), 0.0).unwrap();
    let failure = conformance::check(Toy { ignores_fresh: true, ..Toy::default() }.factory(), 0.0).unwrap_err();
    assert_eq!(failure.check, "a reused slot equals a fresh one");
}
