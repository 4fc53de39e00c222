//! What the live page is sent.

use std::time::Duration;

use serde_json::{Value, json};
use stepwatch_timing::{Cause, EngineEvent, Outcome, Part, Phase, Stall, StallKind};

use crate::rig::*;
use crate::scene::*;

fn overview(rig: &Rig) -> Value {
    serde_json::to_value(rig.monitor.overview()).unwrap()
}

fn speeds(rig: &Rig) -> Value {
    overview(rig)["ranks"].as_array().unwrap().iter().map(|rank| rank["speed_ratio"].clone()).collect()
}

#[test]
fn a_speed_is_absent_without_steps_and_without_profiling() {
    let mut rig = Rig::new(2);
    assert_eq!(speeds(&rig), json!([null, null]));
    rig.profiling = false;
    rig.run(20, slow(1, Phase::Mlp, 5 * PHASE));
    assert_eq!(speeds(&rig), json!([null, null]));
}

#[test]
fn a_rank_that_turns_slow_shows_the_speed_for_which_it_is_named() {
    let mut rig = Rig::new(2);
    rig.run(100, |_| 999 * PHASE);
    rig.run(3, |place| if place.rank == 1 { 1999 * PHASE } else { 999 * PHASE });
    assert!(rig.monitor.overview().finding().starts_with("rank 1 is 2.0× slower"));
    assert_eq!(speeds(&rig), json!([1.0, 0.5]));
}

#[test]
fn a_rank_that_is_very_slow_from_the_start_is_named_after_one_step() {
    let mut rig = Rig::new(2);
    rig.run(1, slow(1, Phase::Mlp, 10_000 * PHASE));
    assert_eq!(rig.monitor.overview().finding(), "rank 1 is 2001.0× slower, in mlp");
}

#[test]
fn restarts_are_counted_and_dated_and_leave_the_start_as_it_was() {
    let rig = Rig::new(1);
    let before = overview(&rig);
    assert_eq!(before["restarts"], Value::Null);

    rig.monitor.writer().note_restart("a rank failed".into());
    rig.monitor.writer().note_restart("a rank failed".into());
    let after = overview(&rig);
    assert_eq!(after["restarts"]["count"], 2);
    let elapsed_ns = after["uptime_ns"].as_u64().unwrap() - before["uptime_ns"].as_u64().unwrap();
    assert!(after["restarts"]["latest_ns_ago"].as_u64().unwrap() <= elapsed_ns);
    assert_eq!(after["started"], before["started"]);
}

fn pause(scene: &Scene, ms: u64) {
    let stall = Stall::new(StallKind::Paused, scene.rig.next.started, Duration::from_millis(ms));
    scene.rig.monitor.writer().send(EngineEvent::Stall(stall));
}

#[test]
fn a_pause_for_which_a_request_missed_comes_before_other_troubles() {
    let mut scene = Scene::new(2, &["itl<400ms@99%"]);
    scene.prefill(10, 0).decode(5, 1, healthy);
    pause(&scene, 800);
    scene.decode(1, 1, everywhere(Phase::Embed, 800 * MS)).decode(40, 1, slow(1, Phase::Mlp, 40 * MS));
    assert_eq!(scene.end(Outcome::Stop).cause, Some(Cause::Paused));

    let finding = &overview(&scene.rig)["finding"];
    assert_eq!(finding["headline"], "the engine was paused for 800 ms of the last 10 s");
    assert_eq!([&finding["level"], &finding["straggler"]], [&json!("trouble"), &json!(1)]);
}

#[test]
fn requests_that_waited_for_a_paused_engine_between_steps_are_not_said_to_queue() {
    let mut scene = Scene::new(1, &[]);
    pause(&scene, 2_000);
    scene.log.enter(Part::Queued, scene.rig.next.started);
    scene.rig.next.started += Duration::from_secs(2);
    scene.prefill(10, 0).end(Outcome::Stop);

    let finding = &overview(&scene.rig)["finding"];
    assert_eq!(finding["headline"], "the engine was paused for 2.00 s of the last 10 s");
    assert_eq!([&finding["level"], &finding["cause"]], ["warning", "paused"]);
}

#[test]
fn a_rank_that_lags_only_in_stalls_is_neither_a_straggler_nor_well() {
    let mut scene = Scene::new(2, &[]);
    for _ in 0..10 {
        pause(&scene, 20);
        scene.rig.run(1, slow(1, Phase::Mlp, 10 * MS));
    }
    let finding = &overview(&scene.rig)["finding"];
    assert_eq!(finding["headline"], "rank 1 lagged while the engine was paused");
    assert_eq!([&finding["level"], &finding["straggler"]], [&json!("warning"), &Value::Null]);
}
