//! Questions about records that are worked out by hand.
//!
//! Their engine runs one request at a time. A prompt of 100 tokens takes 20 ms and each decode step 10 ms, so a
//! request of 11 tokens takes 120 ms. Eight arrive at once, and the first three have their first tokens within 300 ms.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use stepwatch_timing::Timestamp;
use tempfile::TempDir;

use super::figures::Measure;
use super::words::Trust;
use super::*;

const MS: u64 = 1_000_000;
const BURST: u64 = 8;
const BURST_EVERY_MS: u64 = 2_000;

fn at(ms: u64) -> Timestamp {
    (UNIX_EPOCH + Duration::from_secs(1_800_000_000) + Duration::from_millis(ms)).into()
}

fn header(slos: &[&str]) -> Value {
    json!({"type": "header", "format": 1, "run": "process", "objectives": slos})
}

/// The lines that describe a run from `start_ms` on.
fn run(engine: &str, start_ms: u64, software: &str, settings: Value) -> Vec<Value> {
    let shapes = json!([
        {"steps": 1_000, "decode_rows": 1_000, "decode_context": 105_000, "ns": 10_000 * MS},
        {"steps": 100, "prompt_tokens": 10_000, "prompt_context": 495_000, "ns": 2_000 * MS},
    ]);
    let description = json!({"name": engine, "model": "m", "software": software, "settings": settings});
    vec![
        json!({"type": "baseline", "engine_run": format!("{engine} {start_ms}"), "started_at": at(start_ms), "engine": description}),
        json!({
            "type": "steps", "engine": engine, "started_at": at(start_ms), "ended_at": at(start_ms + 1_000),
            "steps": 1_100, "planned_ahead": 0, "kv_usage": 0.0, "shapes": shapes,
        }),
    ]
}

fn own_run(engine: &str, start_ms: u64, max_batch: u64) -> Vec<Value> {
    let settings = json!({"max-batch": max_batch.to_string(), "step-tokens": "512", "hold-slos": "false"});
    run(engine, start_ms, "stepwatch 1", settings)
}

fn request(engine: &str, arrived_ms: u64, ttft_ms: u64) -> Value {
    let missed = ttft_ms >= 300;
    json!({
        "type": "request", "id": format!("{arrived_ms} {ttft_ms}"), "factor": "unknown", "explanation": "",
        "engine": engine, "outcome": "length", "tier": "default", "arrived": at(arrived_ms),
        "prompt_tokens": 100, "cached_tokens": 0, "output_tokens": 11, "ttft_ns": ttft_ms * MS,
        "e2e_ns": (ttft_ms + 100) * MS, "parts": {},
        "missed": if missed { vec!["ttft"] } else { vec![] }, "cause": missed.then_some("batch_full"),
    })
}

fn bursts(engine: &str, start_ms: u64, count: u64) -> Vec<Value> {
    let request = |index| request(engine, start_ms + index / BURST * BURST_EVERY_MS, 20 + 120 * (index % BURST));
    (0..count * BURST).map(request).collect()
}

fn with(mut line: Value, more: Value) -> Value {
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    line
}

struct Record(TempDir);

impl Record {
    fn of(slos: &[&str], parts: impl IntoIterator<Item = Vec<Value>>) -> Self {
        let lines = [header(slos)].into_iter().chain(parts.into_iter().flatten());
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("a.jsonl"), lines.map(|line| format!("{line}\n")).collect::<String>())
            .unwrap();
        Self(folder)
    }

    fn new(parts: impl IntoIterator<Item = Vec<Value>>) -> Self {
        Self::of(&["ttft<300ms@99%"], parts)
    }

    fn overloaded() -> Self {
        Self::new([own_run("a", 0, 1), bursts("a", 0, 5)])
    }

    fn reader(&self) -> RecordReader {
        RecordReader::open(self.0.path()).unwrap()
    }

    fn try_ask(&self, period: Period, set: &[&str]) -> Result<Answer> {
        ask(&[self.reader()], period, &set.iter().map(|text| text.parse().unwrap()).collect::<Vec<_>>())
    }

    fn ask(&self, set: &[&str]) -> Value {
        serde_json::to_value(self.try_ask(Period::default(), set).unwrap()).unwrap()
    }

    fn refusal(&self, set: &[&str]) -> String {
        self.try_ask(Period::default(), set).unwrap_err().to_string()
    }
}

fn goodputs(answer: &Value) -> [f64; 3] {
    ["recorded", "simulated", "changed"].map(|key| answer[key]["goodput"].as_f64().unwrap())
}

fn ms(ns: &Value) -> f64 {
    (ns.as_f64().unwrap() / MS as f64).round()
}

#[track_caller]
fn assert_warns(holder: &Value, words: &str) {
    assert!(holder["warnings"].to_string().contains(words), "{}", holder["warnings"]);
}

#[test]
fn the_replay_gives_the_record_again_and_replicas_and_rates_what_a_queue_would() {
    let record = Record::overloaded();
    let answer = record.ask(&["replicas=2"]);
    assert_eq!(goodputs(&answer), [0.375, 0.375, 0.75]);
    assert_eq!(
        ["ttft", "tpot", "e2e"].map(|name| ms(&answer["simulated"][format!("{name}_p50_ns")])),
        [380.0, 10.0, 480.0]
    );
    assert_eq!(answer["changed"]["summary"], "2 replicas in place of 1: 38% → 75% good (75 to 75)");
    assert_eq!(answer["warnings"], json!([]));
    // At four times the rate, each burst comes 460 ms before the engine is done with the one before.
    assert_eq!(goodputs(&record.ask(&["rate=4"]))[2], 3.0 / 40.0);
}

#[test]
fn a_batch_that_never_ran_gets_a_range_from_no_gain_upwards_in_the_engines_own_words() {
    let settings = json!({"max-num-seqs": "1", "max-num-batched-tokens": "1024"});
    let record = Record::new([run("a", 0, "vllm 0.36.0", settings), bursts("a", 0, 5)]);
    let changed = &record.ask(&["max-batch=4"])["changed"];
    assert_eq!(changed["set"], json!({"max-num-seqs": 4}));
    assert_eq!(changed["summary"], "--max-num-seqs 4: 38% → 100% good (50 to 100)");
    assert_warns(changed, "never measured, with up to 4 decode rows where about 1 was the most");
    assert!(record.refusal(&["hold-slos"]).contains("is \"vllm 0.36.0\""));
}

#[test]
fn of_changes_that_are_equal_a_flag_ranks_before_a_replica() {
    let answer = Record::overloaded().ask(&[]);
    let ranked = answer["ranked"].as_array().unwrap();
    assert!(ranked[0]["set"]["max-batch"].is_u64(), "{ranked:?}");
    assert_eq!(answer["changed"], ranked[0]);
    assert_eq!(ranked[1]["set"], json!({"replicas": 3}));
    assert_eq!([&ranked[0]["goodput"], &ranked[1]["goodput"]], [1.0, 1.0]);
}

#[test]
fn misses_from_a_pause_are_credited_to_no_flag() {
    let paused = |index: u64| {
        with(
            request("a", index * 1_000, if index < 4 { 900 } else { 20 }),
            json!({"cause": (index < 4).then_some("paused")}),
        )
    };
    let record = Record::new([own_run("a", 0, 1), (0..10).map(paused).collect()]);
    let answer = record.ask(&["max-batch=16"]);
    assert_eq!(goodputs(&answer), [0.6, 1.0, 1.0]);
    assert_eq!(answer["changed"]["summary"], "--max-batch 16: 100% → 100% good in the replay (60 to 100)");
    assert_warns(&answer, "far from the record");
    assert_warns(&answer, "a process was paused");
    assert_eq!(record.ask(&[])["ranked"], json!([]));
}

#[test]
fn cached_tokens_drafts_choices_and_time_outside_steps_all_count() {
    let simulated = |max_batch, more: Value| {
        let requests = (0..3).map(|index| with(request("a", index * 1_000, 20), more.clone())).collect();
        let answer = Record::new([own_run("a", 0, max_batch), requests]).ask(&["rate=1"]);
        ["ttft", "tpot", "e2e"].map(|name| ms(&answer["simulated"][format!("{name}_p50_ns")]))
    };
    assert_eq!(simulated(1, json!({"prompt_tokens": 1_100, "cached_tokens": 1_000})), [20.0, 10.0, 120.0]);
    assert_eq!(simulated(1, json!({"output_tokens": 21, "accepted_tokens": 10})), [20.0, 5.0, 120.0]);
    let parts = json!({"intake": 7 * MS, "queued": 2 * MS, "delivery": MS});
    assert_eq!(simulated(1, json!({"parts": parts})), [30.0, 10.0, 130.0]);
    // The second choice waits for the first, and then finds all but the end of its prompt cached.
    let [ttft, _, e2e] = simulated(1, json!({"choices": 2, "output_tokens": 22}));
    assert!((128.0..135.0).contains(&ttft) && e2e == ttft + 100.0, "{ttft}, {e2e}");
}

#[test]
fn requests_that_were_refused_or_given_up_are_bad_and_are_sent_again_whole() {
    let cut_short = |outcome, e2e_ms: u64, missed: &[&str]| {
        let more =
            json!({"outcome": outcome, "output_tokens": 0, "ttft_ns": null, "e2e_ns": e2e_ms * MS, "missed": missed});
        with(request("a", 0, 0), more)
    };
    let mut requests = bursts("a", 0, 1)[..3].to_vec();
    requests.push(cut_short("cancelled", 350, &["ttft"]));
    requests.push(cut_short("cancelled", 5, &[]));
    requests.push(with(cut_short("rejected", 0, &["ttft"]), json!({"prompt_tokens": 0})));
    requests.push(cut_short("invalid", 0, &[]));
    let record = Record::new([run("a", 0, "stepwatch 1", json!({"max-batch": "1", "max-queue": "4"})), requests]);
    assert_eq!(goodputs(&record.ask(&["replicas=3"])), [0.6, 0.6, 1.0]);
}

#[test]
fn each_run_and_each_engine_is_replayed_with_its_own_settings_and_traffic() {
    let restarted =
        Record::new([own_run("a", 0, 1), bursts("a", 0, 2), own_run("a", 9_000, 8), bursts("a", 10_000, 2)]);
    let answer = restarted.ask(&["max-batch=1"]);
    assert_eq!(goodputs(&answer)[1..], [(0.375 + 1.0) / 2.0, 0.375]);
    assert_warns(&answer, "differ in --max-batch");
    let later = restarted.try_ask(Period { since: Some(at(9_000)), until: None }, &["rate=1"]).unwrap();
    assert_eq!((later.requests, later.simulated.share(Measure::Goodput)), (16, 1.0));

    let fleet = Record::new([own_run("a", 0, 1), own_run("b", 0, 1), bursts("a", 0, 5), bursts("b", 0, 5)]);
    let answer = fleet.ask(&["replicas=4"]);
    assert_eq!(answer["changed"]["summary"], "4 replicas in place of 2: 38% → 75% good (75 to 75)");
    assert_eq!(answer["engines"], json!(["a", "b"]));
}

#[test]
fn clients_that_wait_for_answers_do_so_in_the_replay() {
    // Four clients keep the engine busy, so each request waits for the three others.
    let request = |index: u64| match index.checked_sub(4) {
        None => request("a", 0, 20 + 120 * index),
        Some(earlier) => request("a", 120 * (earlier + 1) + 2, 378),
    };
    let record = Record::new([own_run("a", 0, 1), (0..44).map(request).collect()]);
    let answer = record.ask(&["replicas=2"]);
    assert_warns(&answer, "closed loop");
    // Two replicas would be idle for half of the time if the arrivals stayed as they were. Each has two clients instead.
    assert_eq!(ms(&answer["changed"]["ttft_p50_ns"]), 138.0);
    assert!(record.refusal(&["rate=2"]).contains("closed loop"));
}

#[test]
fn a_sample_of_a_long_period_gives_what_the_whole_does() {
    let calm = (0..4_000).map(|index| request("a", 400_000 + index * 500, 20)).collect();
    let record = Record::new([own_run("a", 0, 1), bursts("a", 0, 128), calm]);
    let traffic = Traffic::read(&[record.reader()], &[TrafficQuery::default()]).unwrap().remove(0);
    let workload = Workload::new(traffic, Period::default()).unwrap();
    let sample = sample::choose(&workload, 1.0);
    assert!(sample.iter().map(|stretch| stretch.replayed.len()).sum::<usize>() < workload.jobs.len() / 4);
    let Trust { recorded, simulated, .. } = Study::new(&workload, sample).trust(Measure::Goodput);
    assert!(recorded < 0.88 && (simulated - recorded).abs() < 0.01, "{simulated} against {recorded}");
}

#[test]
fn an_incident_is_given_a_change_only_if_that_would_have_helped() {
    let later = |cause: &str, start_ms: u64| {
        let late = |index: u64| with(request("a", start_ms + index * 1_000, 900), json!({"cause": cause}));
        (0..10).map(late).collect()
    };
    // The lone requests of the last two cannot have waited for a place, whatever they are said to have.
    let record = Record::new([
        own_run("a", 0, 1),
        bursts("a", 0, 5),
        later("paused", 3_600_000),
        later("batch_full", 7_200_000),
    ]);
    let mut incidents = record.reader().digest(Period::default()).unwrap().incidents;
    quote_best_changes(&[record.reader()], &mut incidents);
    let changes: Vec<_> = incidents.iter().map(|incident| incident.best_change.as_deref()).collect();
    assert!(
        matches!(changes[..], [Some(first), None, None] if first.starts_with("--max-batch") && first.contains("38% → 100% good")),
        "{changes:?}"
    );
}

#[test]
fn a_record_that_cannot_answer_says_what_it_lacks() {
    let no_slos = Record::of(&["step<5ms@99%"], [own_run("a", 0, 1), bursts("a", 0, 1)]);
    assert!(no_slos.refusal(&[]).contains("no SLO on requests"));
    let no_sums = Record::new([own_run("a", 0, 1)[..1].to_vec(), bursts("a", 0, 1)]);
    assert!(no_sums.refusal(&[]).contains("lacks the costs of steps"));
    assert!(Record::new([own_run("a", 0, 1)]).refusal(&[]).contains("no request has ended"));
    let released = RecordReader::open(concat!(env!("CARGO_MANIFEST_DIR"), "/timing/tests/records/format-1")).unwrap();
    assert!(ask(&[released], Period::default(), &[]).unwrap_err().to_string().contains("version 0.1.0 did not write"));
    assert!(Record::overloaded().refusal(&["max-batch=2", "max-num-seqs=3"]).contains("twice"));
}

#[test]
fn only_a_wait_before_the_first_token_delays_each_request_of_a_replay() {
    let parts = json!({"parts": {"queued": 50 * MS, "prefill": 20 * MS}});
    let requests = (0..5).map(|index| with(request("a", index * 1_000, 23), parts.clone())).collect();
    let cancelled = with(request("a", 4_010, 23), json!({"outcome": "cancelled", "parts": {"delivery": 60 * MS}}));
    let record = Record::new([own_run("a", 0, 1), requests, vec![cancelled]]);
    let traffic = Traffic::read(&[record.reader()], &[TrafficQuery::default()]).unwrap().remove(0);
    let engine = Workload::new(traffic, Period::default()).unwrap().engines.remove(0);
    assert_eq!((engine.handover.0, engine.delivery.0), (3e6, 0.0));
}
