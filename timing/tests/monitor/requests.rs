//! Request latencies, outcomes and SLOs.

use std::time::{Duration, Instant};

use stepwatch_timing::{Monitor, Outcome, Phase, StepKind};

use crate::rig::*;
use crate::scrape::Scrape;

const MS: u64 = 1_000_000;
const SLOS: [&str; 4] = ["ttft<10ms@99%", "itl<5ms@90%", "tpot<4ms@99.9%", "e2e<50ms@95%"];

fn monitor() -> Monitor {
    Monitor::new(1, config(&SLOS)).unwrap()
}

/// A request that waits 1 ms in the queue, and gets tokens at these times after its arrival.
fn serve(monitor: &Monitor, token_times: &[u64], outcome: Outcome) {
    let arrived = Instant::now();
    let at = |ns| arrived + Duration::from_nanos(ns);
    let mut log = monitor.request(arrived);
    log.admitted(at(MS), 20, 16);
    token_times.iter().for_each(|&ns| log.token(at(ns)));
    log.finish(outcome, at(*token_times.last().unwrap_or(&MS)));
}

/// Good and bad for ttft, itl, tpot, e2e and goodput.
fn verdicts(monitor: &Monitor) -> [(u64, u64); 5] {
    let scrape = Scrape::of(monitor);
    ["ttft", "itl", "tpot", "e2e", "goodput"].map(|name| scrape.slo(name))
}

#[test]
fn each_latency_runs_between_its_own_events() {
    let monitor = monitor();
    serve(&monitor, &[7 * MS, 9 * MS, 13 * MS], Outcome::Length);
    let scrape = Scrape::of(&monitor);
    for (family, count, ms) in [
        ("queue", 1.0, 1),
        ("time_to_first_token", 1.0, 7),
        ("inter_token_latency", 2.0, 6),
        ("time_per_output_token", 1.0, 3),
        ("request", 1.0, 13),
    ] {
        let found = (scrape.get(&format!("{family}_seconds_count")), scrape.ns(&format!("{family}_seconds_sum")));
        assert_eq!(found, (count, ms * MS), "{family}");
    }
    let counters = ["prompt_tokens_total", "cached_prompt_tokens_total", "generated_tokens_total"];
    assert_eq!(counters.map(|name| scrape.get(name)), [20.0, 16.0, 3.0]);
    assert_eq!((scrape.get("requests_total outcome=length"), scrape.get("requests_total")), (1.0, 1.0));
}

#[test]
fn five_milliseconds_are_reported_as_such_and_buckets_are_exact_at_their_bounds() {
    let monitor = monitor();
    serve(&monitor, &[5 * MS], Outcome::Stop);
    serve(&monitor, &[5 * MS + 1], Outcome::Stop);
    let scrape = Scrape::of(&monitor);
    let below = |bound| scrape.get(&format!("time_to_first_token_seconds_bucket le={bound}"));
    assert_eq!(["0.0025", "0.005", "0.01"].map(below), [0.0, 1.0, 2.0]);
    assert!(scrape.ns("recent_seconds series=ttft quantile=0.5").abs_diff(5 * MS) < 5 * MS / 100);
}

#[test]
fn a_milestone_never_reached_has_no_sample() {
    let monitor = monitor();
    monitor.request(Instant::now()).finish(Outcome::Cancelled, Instant::now());
    serve(&monitor, &[], Outcome::Error);
    monitor.count_refusal(Outcome::Rejected);
    let counts = || {
        let scrape = Scrape::of(&monitor);
        let families = ["queue", "time_to_first_token", "inter_token_latency", "time_per_output_token", "request"];
        families.map(|family| scrape.get(&format!("{family}_seconds_count")))
    };
    assert_eq!(counts(), [1.0, 0.0, 0.0, 0.0, 0.0]);
    assert!(Scrape::of(&monitor).get("recent_seconds series=ttft quantile=1").is_nan());
    serve(&monitor, &[MS], Outcome::Stop);
    assert_eq!(counts(), [2.0, 1.0, 0.0, 0.0, 1.0]);
}

#[test]
fn an_event_is_good_up_to_a_nanosecond_before_the_threshold() {
    let monitor = monitor();
    serve(&monitor, &[10 * MS - 1], Outcome::Stop);
    serve(&monitor, &[10 * MS], Outcome::Stop);
    assert_eq!(verdicts(&monitor), [(1, 1), (0, 0), (0, 0), (2, 0), (1, 1)]);
    let scrape = Scrape::of(&monitor);
    assert_eq!(
        (scrape.get("slo_objective_ratio slo=tpot"), scrape.get("slo_threshold_seconds slo=tpot")),
        (0.999, 0.004)
    );
}

#[test]
fn each_way_of_ending_gets_its_verdicts() {
    const GOOD: (u64, u64) = (1, 0);
    const BAD: (u64, u64) = (0, 1);
    const NONE: (u64, u64) = (0, 0);
    let long: Vec<u64> = (1..=20).map(|token| 3 * token).collect();
    for (case, token_ms, outcome, expected) in [
        ("on time", &[1, 2][..], Outcome::Stop, [GOOD; 5]),
        ("one long gap", &[1, 7, 8], Outcome::Stop, [GOOD, (1, 1), GOOD, GOOD, GOOD]),
        ("slow on average", &[1, 5], Outcome::Stop, [GOOD, GOOD, BAD, GOOD, BAD]),
        ("too long", &long, Outcome::Length, [GOOD, (19, 0), GOOD, BAD, BAD]),
        ("rejected", &[], Outcome::Rejected, [BAD; 5]),
        ("failed early", &[], Outcome::Error, [BAD; 5]),
        ("failed in mid-stream", &[1], Outcome::Error, [GOOD, BAD, BAD, BAD, BAD]),
        ("invalid", &[], Outcome::Invalid, [NONE; 5]),
        ("cancelled early", &[], Outcome::Cancelled, [NONE; 5]),
        ("cancelled in mid-stream", &[1, 2], Outcome::Cancelled, [GOOD, GOOD, NONE, NONE, NONE]),
    ] {
        let monitor = monitor();
        serve(&monitor, &token_ms.iter().map(|ms| ms * MS).collect::<Vec<_>>(), outcome);
        assert_eq!(verdicts(&monitor), expected, "{case}");
        let label = format!("{outcome:?}").to_lowercase();
        assert_eq!(Scrape::of(&monitor).get(&format!("requests_total outcome={label}")), 1.0);
    }
}

#[test]
fn the_step_slo_judges_decode_steps_and_its_burn_makes_the_finding() {
    let mut rig = Rig::with(1, config(&["step<2ms@90%"]));
    rig.run(3, healthy);
    assert_eq!(rig.monitor.overview().finding(), "a decode step takes 1.12 ms, 45% of it in linear_attn");
    rig.run(1, slow(0, Phase::Mlp, MS));
    rig.next.kind = StepKind::Prefill;
    rig.run(2, slow(0, Phase::Mlp, MS));
    assert_eq!(Scrape::of(&rig.monitor).slo("step"), (3, 1));
    assert_eq!(rig.monitor.overview().finding(), "the SLO step<2ms@90% is burning its budget 2.5× too fast");
}

#[test]
fn a_request_abandoned_after_a_threshold_is_bad_for_that_slo() {
    const NONE: (u64, u64) = (0, 0);
    const BAD: (u64, u64) = (0, 1);
    for (case, token_ms, left_ms, expected, misses) in [
        ("before any threshold", &[][..], 9, [NONE; 5], 0.0),
        ("with no first token", &[], 10, [BAD, NONE, NONE, NONE, BAD], 1.0),
        ("after a late first token", &[11], 12, [BAD, NONE, NONE, NONE, BAD], 1.0),
        ("in one long gap", &[1, 2, 3], 8, [(1, 0), (2, 1), NONE, NONE, NONE], 1.0),
        ("in a stall", &[1, 2], 50, [(1, 0), (1, 1), BAD, BAD, BAD], 3.0),
    ] {
        let monitor = monitor();
        let arrived = Instant::now();
        let mut log = monitor.request(arrived);
        token_ms.iter().for_each(|&ms| log.token(arrived + Duration::from_millis(ms)));
        log.finish(Outcome::Cancelled, arrived + Duration::from_millis(left_ms));
        assert_eq!(verdicts(&monitor), expected, "{case}");
        assert_eq!(Scrape::of(&monitor).get("slo_misses_total"), misses, "{case}");
    }
}

#[test]
fn the_same_slo_twice_is_refused() {
    let error = Monitor::new(1, config(&["ttft<1s@99%", "itl<1s@99%", "ttft<1000ms@99%"])).unwrap_err();
    assert_eq!(error.to_string(), "ttft has the same SLO twice; keep one");
}
