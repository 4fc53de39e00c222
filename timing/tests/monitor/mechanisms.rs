//! The causes that rest on more than one run's steps: stalls, the prefix cache, the frontend and earlier runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stepwatch_timing::{
    CacheMiss, CacheMissReason, Cause, EngineEvent, Monitor, Outcome, Part, Phase, RequestInfo, Stall, StallKind,
};

use crate::rig::*;
use crate::scene::*;

#[test]
fn a_stall_in_a_slow_step_is_its_cause_and_is_listed_beside_the_others() {
    for (kind, cause, did) in [
        (StallKind::Gc, Cause::Gc, "was collecting garbage"),
        (StallKind::Compile, Cause::Compile, "was compiling"),
        (StallKind::Paused, Cause::Paused, "was paused"),
    ] {
        let mut scene = Scene::new(2, &["e2e<100ms@99%"]);
        scene.wait(Part::QueuedBatch, 90, healthy).prefill(10, 0).decode(5, 1, healthy);
        let stall = Stall::new(kind, scene.rig.next.started, Duration::from_millis(400));
        scene.rig.monitor.writer().send(EngineEvent::Stall(stall));
        let record = scene.decode(1, 1, slow(1, Phase::Embed, 400 * MS)).end(Outcome::Stop);
        assert!(record.explanation.ends_with(&format!("because the engine {did}.")), "{record:?}");
        assert_eq!((record.cause, record.rank, record.process.as_deref()), (Some(cause), None, Some("scheduler")));
        let listed: Vec<_> = record.causes.iter().map(|each| (each.cause, each.ns / MS)).collect();
        assert_eq!(listed, [(cause, 400), (Cause::BatchFull, 100)]);
    }
}

#[test]
fn a_stall_that_is_too_short_to_explain_a_slow_step_is_not_its_cause() {
    let mut scene = Scene::new(2, &["itl<100ms@99%"]);
    scene.prefill(10, 0).decode(5, 1, healthy);
    let stall = Stall::new(StallKind::Gc, scene.rig.next.started, Duration::from_millis(20));
    scene.rig.monitor.writer().send(EngineEvent::Stall(stall));
    assert_eq!(scene.decode(1, 1, slow(1, Phase::Embed, 400 * MS)).end(Outcome::Stop).cause, Some(Cause::SlowRank));
}

#[test]
fn a_wait_for_the_gil_and_a_pause_that_was_timed_short_take_all_of_a_slow_step() {
    for (kind, window_ms, cause) in [(StallKind::Gil, Some(150), Cause::Gil), (StallKind::Paused, None, Cause::Paused)]
    {
        let mut scene = Scene::new(1, &["itl<80ms@99%"]);
        scene.prefill(10, 0).decode(5, 1, healthy);
        let mut stall = Stall::new(kind, scene.rig.next.started, Duration::from_millis(80));
        stall.window_ns = window_ms.map(|ms: u64| ms * MS);
        scene.rig.monitor.writer().send(EngineEvent::Stall(stall));
        let record = scene.decode(1, 1, everywhere(Phase::Embed, 110 * MS)).end(Outcome::Stop);
        let listed: Vec<_> = record.causes.iter().map(|each| (each.cause, each.ns / MS)).collect();
        assert_eq!((record.process.as_deref(), &listed[..]), (Some("scheduler"), &[(cause, 110)][..]));
    }
}

#[test]
fn waiting_for_masks_is_put_down_to_the_grammar() {
    Scene::new(1, &["itl<20ms@99%"]).prefill(10, 0).wait(Part::Grammar, 50, healthy).decode(1, 1, healthy).expect(
        Cause::Grammar,
        "Its longest wait between tokens was 57.2 ms, against an SLO of 20.0 ms: \
         it waited 56.1 ms for its grammar to compile or to make its masks.",
    );
}

#[test]
fn a_short_stall_that_tips_a_long_request_over_is_its_cause_and_stalls_in_other_gaps_are_listed() {
    let stall = |scene: &mut Scene, kind, ms| {
        let stall = Stall::new(kind, scene.rig.next.started, Duration::from_millis(ms));
        scene.rig.monitor.writer().send(EngineEvent::Stall(stall));
        scene.decode(1, 1, everywhere(Phase::Embed, ms * MS)).decode(400, 1, healthy);
    };
    for slo in ["e2e<950ms@99%", "itl<20ms@99%"] {
        let mut scene = Scene::new(1, &[slo]);
        scene.prefill(10, 0);
        stall(&mut scene, StallKind::Compile, 40);
        stall(&mut scene, StallKind::Gc, 60);
        let record = scene.end(Outcome::Stop);
        let listed: Vec<_> = record.causes.iter().map(|each| (each.cause, each.ns / MS)).collect();
        assert_eq!(
            (record.cause, &listed[..]),
            (Some(Cause::Gc), &[(Cause::Gc, 60), (Cause::Compile, 40)][..]),
            "{slo}"
        );
    }
}

#[test]
fn a_pause_while_no_step_runs_is_the_cause_of_the_wait_and_a_later_arrival_may_have_waited_unseen() {
    let mut scene = Scene::new(1, &["ttft<1s@99%"]);
    let pause = Stall::new(StallKind::Paused, scene.rig.next.started, Duration::from_secs(3));
    scene.rig.monitor.writer().send(EngineEvent::Stall(pause));
    scene.rig.next.started += Duration::from_secs(3);
    let record = scene.prefill(10, 0).end(Outcome::Stop);
    assert_eq!((record.cause, record.may_have_waited_ns), (Some(Cause::Paused), None));

    let record = scene.prefill(10, 0).decode(300, 1, healthy).end(Outcome::Stop);
    assert_eq!((record.factor, record.may_have_waited_ns.map(|ns| ns / MS)), (Cause::LongAnswer, Some(3_001)));
    assert!(record.explanation.contains("It may have waited up to 3.00 s more"), "{record:?}");
    assert_eq!(scene.prefill(10, 0).end(Outcome::Stop).may_have_waited_ns, None);
    assert_eq!(scene.rig.monitor.recent_events()[0].message, "the engine was paused for 3.00 s");
}

#[test]
fn on_a_busy_machine_starvation_is_the_cause_only_where_it_made_the_difference() {
    let cause = |slo, earlier_tokens, waits: usize, prompt_tokens: u64| {
        let mut scene = Scene::new(1, &[slo]);
        (0..6).for_each(|_| scene.step(Part::Queued, 0, prompt_tokens as usize, healthy));
        scene.end(Outcome::Cancelled);
        scene.prefill(earlier_tokens, 0).end(Outcome::Stop);
        // Half of the next second goes in waiting for a core.
        let mut waits_for_a_core = Stall::new(StallKind::CoreWait, scene.rig.next.started, Duration::from_millis(500));
        waits_for_a_core.window_ns = Some(1_000 * MS);
        scene.rig.monitor.writer().send(EngineEvent::Stall(waits_for_a_core));
        scene.wait(Part::QueuedBatch, waits, everywhere(Phase::LmHead, 1_122 * US));
        scene.log.admitted(scene.rig.next.started, prompt_tokens as usize, 0);
        scene.step(
            Part::Prefill,
            0,
            prompt_tokens as usize,
            everywhere(Phase::LmHead, (1_200 + 52 * prompt_tokens) * US),
        );
        scene.token().end(Outcome::Stop).cause.unwrap()
    };
    assert_eq!(cause("ttft<70ms@99%", 900, 0, 1_000), Cause::CpuStarved);
    assert_eq!(cause("ttft<70ms@99%", 10, 0, 1_000), Cause::LongPrompt, "no such prompt has been in time");
    assert_eq!(cause("ttft<30ms@99%", 900, 0, 1_000), Cause::LongPrompt);
    assert_eq!(cause("ttft<70ms@99%", 10, 50, 10), Cause::BatchFull);
}

#[test]
fn a_wait_for_a_place_that_has_not_ended_is_the_batch_s_on_a_busy_machine_too() {
    let mut scene = Scene::new(1, &["ttft<70ms@99%"]);
    scene.log = scene.rig.monitor.request_with(named("waiting"), scene.rig.next.started);
    let mut waits_for_a_core = Stall::new(StallKind::CoreWait, scene.rig.next.started, Duration::from_millis(900));
    waits_for_a_core.window_ns = Some(1_000 * MS);
    scene.rig.monitor.writer().send(EngineEvent::Stall(waits_for_a_core));
    scene.wait(Part::QueuedBatch, 20, everywhere(Phase::LmHead, 5 * MS));
    scene.log.enter(Part::QueuedBatch, scene.rig.next.started);
    assert_eq!(scene.rig.monitor.find_request("waiting").unwrap().cause, Some(Cause::BatchFull));
}

#[test]
fn a_prefill_of_tokens_that_had_been_seen_is_a_cache_miss() {
    let mut scene = Scene::new(1, &["ttft<20ms@99%"]);
    scene.log.missed_cache(CacheMiss { reason: CacheMissReason::Changed, at_token: 37, lost_tokens: 900 });
    let record = scene.prefill(1_000, 0).expect(
        Cause::CacheMiss,
        "Its first token took 51.1 ms, against an SLO of 20.0 ms: it lost 46.0 ms because 900 prompt tokens that had been \
         seen lately were computed again, since the prompt had changed at token 37.",
    );
    assert!(record.remedies[0].starts_with("Move what changes"), "{record:?}");
}

#[test]
fn intake_is_the_frontend_s_time_but_for_the_upload_and_the_grammar() {
    let cause = |upload_ms, grammar_ms| {
        let monitor = Monitor::new(1, config(&["ttft<1s@99%"])).unwrap();
        let mut info = RequestInfo::default();
        [info.upload, info.grammar_compile] = [upload_ms, grammar_ms].map(Duration::from_millis);
        let arrived = Instant::now();
        let mut log = monitor.request_with(Arc::new(info), arrived);
        log.enter(Part::Intake, arrived);
        log.token(arrived + Duration::from_secs(2));
        log.finish(Outcome::Stop, arrived + Duration::from_secs(2));
        monitor.recent_requests(1)[0].cause.unwrap()
    };
    assert_eq!([cause(0, 0), cause(1_900, 0), cause(0, 1_900)], [Cause::Frontend, Cause::Unknown, Cause::Grammar]);
}

#[test]
fn a_run_that_is_slow_from_its_start_is_a_regression_until_it_is_mended() {
    let folder = tempfile::tempdir().unwrap();
    let run = |threads: &str, delay_ns| {
        let mut config = config(&["tpot<2ms@99%"]);
        config.model = "a model".into();
        config.record = Some(folder.path().into());
        config.settings.insert("threads".into(), threads.into());
        let rig = Rig::with(1, config);
        let mut scene = Scene { log: rig.monitor.request(rig.next.started), rig };
        // The record is read in the background, and the runs are compared by the real clock.
        let is_compared =
            |monitor: &Monitor| delay_ns == 0 || monitor.recent_events().iter().any(|event| event.kind == "regression");
        wait_until("the runs are compared", || {
            is_compared(&scene.decode(20, 1, everywhere(Phase::Mlp, delay_ns)).rig.monitor)
        });
        scene.end(Outcome::Stop);
        let record = scene.token().decode(20, 1, everywhere(Phase::Mlp, delay_ns)).end(Outcome::Stop);
        scene.rig.monitor.flush().unwrap();
        record
    };
    assert_eq!(run("4", 0).cause, None);
    for _ in 0..2 {
        let record = run("1", MS);
        assert_eq!(record.cause, Some(Cause::Regression));
        assert!(record.explanation.contains("lost 40.0 ms because this run is 2.8× slower"), "{record:?}");
        assert!(record.explanation.ends_with("and changed --threads from 4 to 1."), "{record:?}");
    }
    assert_eq!(run("4", 0).factor, Cause::LongAnswer);
}

#[test]
fn a_regression_of_prefill_alone_is_never_put_down_to_the_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let mut config = config(&["ttft<60ms@99%"]);
        config.model = "a model".into();
        config.record = Some(folder.path().into());
        let rig = Rig::with(1, config);
        Scene { log: rig.monitor.request(rig.next.started), rig }
    };
    let request = |scene: &mut Scene, delay_ns| {
        scene.log.admitted(scene.rig.next.started, 1_000, 0);
        scene.step(Part::Prefill, 0, 1_000, everywhere(Phase::Embed, delay_ns));
        scene.token().decode(30, 1, healthy).end(Outcome::Stop).cause
    };
    let mut scene = start();
    (0..6).for_each(|_| assert_eq!(request(&mut scene, 0), None));
    scene.rig.monitor.flush().unwrap();
    drop(scene);

    let mut scene = start();
    wait_until("the runs are compared", || request(&mut scene, 100 * MS) == Some(Cause::Regression));
    let events = scene.rig.monitor.recent_events();
    assert!(events.iter().any(|event| event.message.contains("3.0× slower on the same prefill shapes")), "{events:?}");
}

#[test]
fn a_queue_behind_an_engine_that_stood_still_is_not_put_down_to_the_batch() {
    let waiting = || {
        let mut scene = Scene::new(1, &["ttft<100ms@99%"]);
        scene.wait(Part::QueuedBatch, 20, healthy);
        scene
    };
    let cause = |scene: &mut Scene| scene.wait(Part::QueuedBatch, 20, healthy).prefill(10, 0).end(Outcome::Stop).cause;
    let freeze = everywhere(Phase::Embed, 900 * MS);
    assert_eq!(cause(waiting().wait(Part::QueuedBatch, 1, freeze)), Some(Cause::SlowSteps));

    let mut in_a_new_shape = waiting();
    in_a_new_shape.step(Part::QueuedBatch, 4, 0, freeze);
    assert_eq!(cause(&mut in_a_new_shape), Some(Cause::Unknown));

    let mut between_steps = waiting();
    between_steps.rig.next.started += Duration::from_millis(900);
    assert_eq!(cause(&mut between_steps), Some(Cause::Unknown));
}
