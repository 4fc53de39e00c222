//! What the live page is sent.

use serde_json::{Value, json};
use stepwatch_timing::Phase;

use crate::rig::*;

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
