//! The parts that a running engine gives its requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stepwatch::monitor::{Cause, Part, RequestInfo, RequestRecord, StepRecord};
use stepwatch::timing::StepKind;
use stepwatch::{Engine, Phase, Request};

use crate::cpu::cpu;
use crate::toy::Toy;
use crate::{config, eventually, ids, injecting};

fn named(id: &str, prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut request = Request::new(prompt, max_tokens);
    request.info = RequestInfo::with_id(id).map(Arc::new);
    request
}

/// Runs the requests together, and gives their records.
fn serve<const N: usize>(engine: &Engine, requests: [Request; N]) -> [RequestRecord; N] {
    let names = requests.each_ref().map(|request| request.info.as_ref().unwrap().id.clone());
    engine.submit_all(requests.into()).unwrap().into_iter().for_each(|generation| drop(ids(generation)));
    names.map(|id| engine.monitor().find_request(&id).unwrap())
}

/// The wall time of the steps with these numbers.
fn wall_ns(steps: &[StepRecord], numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().map(|number| steps[number].wall_ns).sum()
}

fn nonzero(record: &RequestRecord) -> Vec<Part> {
    assert_eq!(record.parts.total_ns(), record.e2e_ns);
    record.parts.iter().filter(|&(_, ns)| ns > 0).map(|(part, _)| part).collect()
}

#[test]
fn every_step_counts_whole_towards_each_request_that_it_concerns() {
    for overlaps in [false, true] {
        let config = config(|config| {
            config.max_batch = 2;
            config.step_tokens = 17;
        });
        let engine = Engine::start(Toy { overlaps, ..Toy::default() }.factory(), config).unwrap();
        // Step 0 prefills the first prompt and 16 tokens of the second, and steps 1 and 2 the rest of that.
        let [decoding, long, last] =
            serve(&engine, [named("decoding", vec![1], 8), named("long", vec![2; 48], 30), named("last", vec![3], 1)]);
        let steps = engine.monitor().recent_steps(usize::MAX);
        let admitted = steps.iter().rposition(|step| step.kind == StepKind::Mixed).unwrap();

        assert_eq!(decoding.parts[Part::Prefill], wall_ns(&steps, [0]));
        assert_eq!(decoding.parts[Part::BesidePrefill], wall_ns(&steps, 1..3));
        assert_eq!(decoding.parts[Part::Decode], wall_ns(&steps, 3..8));
        assert_eq!(long.parts[Part::Prefill], wall_ns(&steps, 0..3));
        assert_eq!(long.parts[Part::BesidePrefill], wall_ns(&steps, [admitted]));
        assert_eq!(last.parts[Part::QueuedBatch], wall_ns(&steps, 0..admitted));
        assert_eq!(nonzero(&last), [Part::Intake, Part::QueuedBatch, Part::Queued, Part::Prefill, Part::Delivery]);

        let shape = steps[2].shape;
        assert_eq!([shape.decode_rows, shape.prompt_tokens], [1, 16]);
        assert_eq!([shape.decode_context, shape.prompt_context], [2, (32..48).sum()]);
    }
}

#[test]
fn a_prompt_that_gets_no_share_of_a_step_waits_for_the_others() {
    let config = config(|config| {
        config.max_batch = 4;
        config.step_tokens = 16;
    });
    let engine = Engine::start(Toy::default().factory(), config).unwrap();
    let [_, second] = serve(&engine, [named("first", vec![1; 48], 1), named("second", vec![2; 4], 1)]);
    assert_eq!(second.parts[Part::QueuedPrompts], wall_ns(&engine.monitor().recent_steps(9), 0..3));
}

#[test]
fn a_small_pool_shows_as_waiting_for_memory_and_as_preemption() {
    let config = config(|config| {
        config.kv_tokens = Some(64);
        config.prefix_cache = false;
    });
    let engine = Engine::start(cpu("llama", |_| ()), config).unwrap();
    let [first, victim, large] =
        serve(&engine, [named("first", vec![1], 60), named("victim", vec![2], 60), named("large", vec![3; 50], 1)]);
    assert_eq!([&first, &victim].map(|record| record.parts[Part::Preempted] > 0), [false, true]);
    // The first runs on alone for steps 32 to 59, and step 60 recomputes the victim.
    assert_eq!(victim.parts[Part::Preempted], wall_ns(&engine.monitor().recent_steps(usize::MAX), 32..=60));
    assert_eq!(nonzero(&large), [Part::Intake, Part::QueuedMemory, Part::Queued, Part::Prefill, Part::Delivery]);
}

#[test]
fn a_restart_runs_from_the_failed_step_to_the_next_token() {
    let engine = Engine::start(Toy::default().factory(), injecting(&["panic,rank=0,step=3"])).unwrap();
    let [record] = serve(&engine, [named("a", vec![1], 6)]);
    let steps = engine.monitor().recent_steps(9);
    assert_eq!(steps.iter().map(|step| step.step).collect::<Vec<_>>(), [0, 1, 2, 4, 5, 6]);
    let lost = steps[4].started - (steps[2].started + Duration::from_nanos(steps[2].wall_ns));
    assert_eq!(Duration::from_nanos(record.parts[Part::Restart]), lost);
    assert_eq!(record.parts[Part::Decode], wall_ns(&steps, [1, 2, 4, 5]));
}

#[test]
fn a_running_request_answers_and_a_refused_one_keeps_its_id() {
    let toy = Toy::default();
    toy.allow(Some(2));
    let config = config(|config| {
        config.max_batch = 1;
        config.max_queue = 0;
        config.monitor.slos = vec!["e2e<1h@99%".parse().unwrap()];
    });
    let engine = Engine::start(toy.factory(), config).unwrap();
    let mut request = named("held", vec![1], 9);
    request.arrived = Instant::now() - Duration::from_secs(5);
    let _generation = engine.submit(request).unwrap();
    let held = || engine.monitor().find_request("held").unwrap();
    eventually(|| held().output_tokens == 2 && held().parts[Part::Decode] > 50_000_000);
    assert_eq!(held().outcome, RequestRecord::RUNNING);
    assert!(held().parts[Part::Intake] >= 5_000_000_000);

    assert!(engine.submit(named("late", vec![1], 1)).is_err());
    let late = engine.monitor().find_request("late").unwrap();
    assert_eq!((late.outcome.as_str(), late.cause), ("rejected", Some(Cause::Refused)));
    assert_eq!(nonzero(&late), [Part::Intake]);
    toy.allow(None);
}

#[test]
fn an_injected_delay_keeps_to_its_first_and_last_step() {
    // So long that no other step can be taken for a delayed one, however busy the machine.
    let engine =
        Engine::start(Toy::default().factory(), injecting(&["slow,rank=0,phase=mlp,us=900000,first=2,last=3"]))
            .unwrap();
    serve(&engine, [named("a", vec![1], 6)]);
    let steps = engine.monitor().recent_steps(9);
    let delayed = steps.iter().filter(|step| step.critical_path[Phase::Mlp] >= 900_000_000);
    assert_eq!(delayed.map(|step| step.step).collect::<Vec<_>>(), [2, 3]);
}
