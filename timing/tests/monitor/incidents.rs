//! Which misses and events make one incident, and what a digest says of time.

use serde_json::{Value, json};
use stepwatch_timing::{Cause, Digest, Incident, Period};

use crate::record::{ALWAYS, MS, at_second, record_of, request, running, with};

const HOUR: u64 = 3_600;
const DAY: u64 = 24 * HOUR;

pub fn fine(engine: &str, second: u64) -> Value {
    with(request(&format!("fine-{second}"), second, 50), json!({"engine": engine}))
}

/// `count` requests, one each second, each a little later than the one before.
pub fn misses(engine: &str, cause: &str, second: u64, count: u64) -> Vec<Value> {
    let late =
        |n| json!({"engine": engine, "missed": ["ttft"], "cause": cause, "factor": cause, "ttft_ns": (900 + n) * MS});
    (0..count).map(|n| with(request(&format!("{cause}-{second}-{n}"), second + n, 9_000), late(n))).collect()
}

pub fn event(engine: &str, kind: &str, second: u64) -> Value {
    json!({"type": "event", "engine": engine, "at": at_second(second), "kind": kind, "message": kind})
}

fn digest_of(lines: impl IntoIterator<Item = Value>) -> Digest {
    record_of(lines).1.digest(ALWAYS).unwrap()
}

fn summaries(digest: &Digest) -> Vec<&str> {
    digest.incidents.iter().map(|incident| incident.summary.as_str()).collect()
}

/// Gaps of up to twice `mean` seconds, from a fixed sequence.
fn times_over_a_day(mean: u64) -> impl Iterator<Item = u64> {
    let mut state = 7_u64;
    let next = move |second: &u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        Some(second + 1 + (state >> 33) % (2 * mean))
    };
    std::iter::successors(Some(0), next).take_while(|&second| second < DAY)
}

#[test]
fn a_burst_is_one_incident_whatever_its_causes_and_a_gap_ends_it() {
    let premium = with(misses("a", "batch_full", 110, 1).remove(0), json!({"tier": "premium", "ttft_ns": 5_000 * MS}));
    let calm = [10, 101, 102, 400].map(|second| fine("a", second));
    let lines = [misses("a", "slow_rank", 100, 5), vec![premium], misses("a", "slow_rank", 300, 1), calm.into()];
    let digest = digest_of(lines.concat());
    assert_eq!(
        summaries(&digest),
        [
            "6 of 8 requests missed an SLO on a, mostly because a rank was slow.",
            "1 of 1 request missed an SLO on a, because a rank was slow."
        ]
    );
    let first = &digest.incidents[0];
    assert_eq!((first.began, first.ended), (at_second(100), at_second(115)));
    assert_eq!(first.tiers, ["default", "premium"]);
    assert_eq!(json!(first.causes[1]), json!({"cause": "batch_full", "clause": "the batch was full", "requests": 1}));
    let worst: Vec<&str> = first.worst.iter().map(|request| request.id.as_str()).collect();
    assert_eq!(worst, ["batch_full-110-0", "slow_rank-100-4", "slow_rank-100-3"]);
    assert_eq!(first.remedies, first.worst[1].advice(), "the remedy is for the commonest cause");
}

#[test]
fn engines_share_an_incident_only_if_they_share_its_cause_and_its_time() {
    let bursts = [("a", "kv_full", 100), ("b", "gc", 101), ("c", "kv_full", 103), ("d", "kv_full", 150)];
    let digest = digest_of(bursts.into_iter().flat_map(|(engine, cause, second)| misses(engine, cause, second, 5)));
    let engines: Vec<String> = digest.incidents.iter().map(|incident| incident.engines.join(" ")).collect();
    assert_eq!(engines, ["a c", "b", "d"]);
    assert_eq!(summaries(&digest)[0], "10 of 10 requests missed an SLO on a and c, because the KV cache was full.");
}

#[test]
fn a_fault_is_an_incident_with_or_without_misses_and_an_orderly_life_is_none() {
    let life = [("start", 0), ("ready", 5), ("stall", 50), ("drain", 90), ("stop", 91), ("start", 99), ("ready", 104)];
    let hang = [("hang", 1_000), ("restart", 1_300), ("ready", 1_310), ("failure", 5_000)];
    let events = life.into_iter().chain(hang).map(|(kind, second)| event("a", kind, second));
    let stalls = (6_000..9_000).map(|second| event("a", "stall", second));
    let victims = [misses("a", "failed", 990, 3), misses("a", "refused", 1_200, 2), misses("b", "gc", 1_000, 3)];
    let digest = digest_of(events.chain(stalls).chain(victims.concat()));
    assert_eq!(
        summaries(&digest),
        [
            "There was a hang on a, and 5 of 5 requests missed an SLO, mostly because the engine hung or died.",
            "3 of 3 requests missed an SLO on b, because a process was collecting garbage.",
            "There was a failure on a."
        ]
    );
    let hang = &digest.incidents[0];
    assert_eq!((hang.began, hang.ended, hang.events.len()), (at_second(990), at_second(1_310), 3));
    assert!(hang.remedies[0].starts_with("Read the log"), "{:?}", hang.remedies);
    let unrecovered: Vec<String> = digest.incidents.iter().map(|incident| incident.unrecovered.join(" ")).collect();
    assert_eq!(unrecovered, ["", "", "a"]);
}

#[test]
fn a_trickle_of_any_rate_is_a_few_incidents_a_day_and_a_burst_stands_out_from_it() {
    for mean_gap in [10, 45, 200, 1_200] {
        for cause in ["long_prompt", "gc"] {
            let trickle = times_over_a_day(mean_gap).flat_map(|second| misses("a", "long_prompt", second, 1));
            let digest = digest_of(trickle.chain(misses("a", cause, 5 * HOUR, 240)));
            let (steady, bursts): (Vec<&Incident>, Vec<_>) = digest.incidents.iter().partition(|one| one.is_steady);
            let context = format!("{mean_gap} s, {cause}: {:#?}", summaries(&digest));
            assert!((7..=9).contains(&steady.len()) && bursts.len() <= 8, "{context}");
            assert_eq!(digest.incidents.iter().map(|incident| incident.missed).sum::<u64>(), digest.missed);
            let burst = bursts.iter().max_by_key(|incident| incident.missed).unwrap();
            assert!((240..280).contains(&burst.missed), "{context}");
            assert!(burst.began >= at_second(5 * HOUR - 300) && burst.ended <= at_second(5 * HOUR + 540), "{context}");
        }
    }
}

#[test]
fn an_hour_in_which_every_request_misses_is_one_incident_across_the_ends_of_windows() {
    let digest = digest_of((0..360).flat_map(|n| misses("a", "batch_full", HOUR / 2 + 10 * n, 1)));
    assert_eq!(summaries(&digest), ["360 of 360 requests missed an SLO on a, because the batch was full."]);
}

#[test]
fn of_too_many_incidents_the_gravest_are_kept_and_the_rest_counted() {
    let lone = (0..300).flat_map(|n| misses("a", "gc", 2 * HOUR * (n + 1), 1));
    let digest = digest_of(lone.chain(misses("a", "gc", 0, 3)).chain([event("a", "hang", 1_000)]));
    assert_eq!((digest.incidents.len(), digest.omitted_incidents), (100, 202));
    assert_eq!([digest.incidents[0].gravity(), digest.incidents[1].gravity()], [3, 100]);
}

#[test]
fn digests_of_each_engine_merge_into_the_digest_of_all_even_through_json() {
    let of_engine = |n: u64| {
        let name = format!("engine-{n}");
        let mut lines = misses(&name, ["gc", "kv_full"][n as usize % 2], 500 + 7 * n, 20 + n);
        lines.extend(times_over_a_day(600 + n).flat_map(|second| misses(&name, "long_prompt", second + n, 1)));
        lines.extend([fine(&name, DAY * n / 2), event(&name, "hang", 9_000 + n)]);
        lines
    };
    for period in [ALWAYS, Period { since: Some(at_second(510)), until: Some(at_second(3 * HOUR)) }] {
        let digest = |lines: Vec<Value>| {
            let mut digest = record_of(lines).1.digest(period).unwrap();
            digest.sources.clear();
            serde_json::from_value::<Digest>(json!(digest)).unwrap()
        };
        let whole = digest((0..5).flat_map(of_engine).collect());
        let parts =
            [vec![0, 3], vec![1], vec![4, 2]].map(|part| digest(part.into_iter().flat_map(of_engine).collect()));
        assert_eq!(Digest::merge(parts, period), whole);
        assert_eq!(whole.engines.len(), 5);
    }
}

#[test]
fn the_timeline_has_round_buckets_over_the_period_and_adds_up() {
    let lines = (0..DAY).step_by(100).map(|second| fine("a", second)).chain(misses("a", "gc", 1_799, 2));
    let (_folder, record) = record_of(lines);
    let hour = Period { since: Some(at_second(0)), until: Some(at_second(HOUR)) };
    for (period, seconds, buckets) in [(ALWAYS, 900, 96), (hour, 30, 38)] {
        let digest = record.digest(period).unwrap();
        assert_eq!((digest.timeline[0].seconds, digest.timeline.len()), (seconds, buckets));
        assert_eq!(digest.timeline.iter().map(|bucket| bucket.requests).sum::<u64>(), digest.requests);
        let with_misses = digest.timeline.iter().filter(|bucket| bucket.misses_by_cause == [(Cause::Gc, 1)].into());
        assert!(with_misses.map(|bucket| bucket.at).eq([1_800 - seconds, 1_800].map(at_second)));
    }
}

#[test]
fn a_run_with_no_end_was_killed_only_if_its_engine_was_started_again() {
    let start = |engine, second| with(event(engine, "start", second), json!({"version": "1"}));
    let digest_of_runs = |runs: &[Vec<Value>]| {
        let folder = tempfile::tempdir().unwrap();
        for (run, lines) in runs.iter().enumerate() {
            let header = json!({"type": "header", "format": 1, "run": run.to_string()});
            let text: String = [&header].into_iter().chain(lines).map(|line| format!("{line}\n")).collect();
            std::fs::write(folder.path().join(format!("{run}.jsonl")), text).unwrap();
        }
        stepwatch_timing::RecordReader::open(folder.path()).unwrap().digest(ALWAYS).unwrap()
    };
    let idle = vec![start("a", 0), event("a", "ready", 1)];
    let busy = [idle.clone(), vec![with(running("cut", 500, 2_000), json!({"engine": "a"}))]].concat();
    let stopped = [idle.clone(), vec![event("a", "stop", 9)]].concat();
    let again = vec![start("a", 900), event("a", "ready", 910), event("a", "stop", 990)];
    let spans =
        |runs: &[Vec<Value>]| Vec::from_iter(digest_of_runs(runs).incidents.iter().map(|one| (one.began, one.ended)));

    assert_eq!(spans(&[busy.clone(), again.clone()]), [(at_second(502), at_second(910))]);
    assert_eq!(spans(&[idle.clone(), again.clone()]), [(at_second(900), at_second(910))]);
    assert_eq!(spans(&[stopped, again]), []);
    assert_eq!(spans(&[idle, vec![start("b", 900)]]), []);
    let source = digest_of_runs(&[busy]).sources.remove(0);
    assert_eq!((source.since, source.until), (Some(at_second(0)), Some(at_second(502))));
    assert!(source.notes[0].starts_with("It ends with no stop"), "{source:?}");
}

#[test]
fn the_end_of_one_engine_does_not_end_a_record_in_which_others_go_on() {
    let has_no_end = |engine| {
        let digest = digest_of([event("a", "failure", 100), fine(engine, 200)]);
        digest.sources[0].notes.iter().any(|note| note.starts_with("It ends with no stop"))
    };
    assert_eq!(["a", "b"].map(has_no_end), [false, true]);
}
