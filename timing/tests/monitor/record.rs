//! The record, written by a monitor and read back.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde_json::{Value, json};
use stepwatch_timing::{
    Cause, Digest, Event, EventKind, Monitor, MonitorConfig, Outcome, Part, Period, RecordReader, RequestInfo,
    RequestRecord, Timestamp,
};
use tempfile::TempDir;

use crate::rig::*;

pub const MS: u64 = 1_000_000;
pub const HEADER: &str = r#"{"type":"header","format":1}"#;
pub const ALWAYS: Period = Period { since: None, until: None };

pub fn recording_in(folder: &Path) -> MonitorConfig {
    let mut config = config(&["ttft<100ms@99%"]);
    config.record = Some(folder.into());
    config
}

fn named(id: &str) -> Arc<RequestInfo> {
    Arc::new(RequestInfo::with_id(id).unwrap())
}

/// A request, or one choice of it, that waits for a place in the batch and then gets its one token.
pub fn serve(monitor: &Monitor, id: &str, arrived: Instant, ms: u64) {
    let ended = arrived + Duration::from_millis(ms);
    let mut log = monitor.request_with(named(id), arrived);
    log.enter(Part::QueuedBatch, arrived);
    log.token(ended);
    log.finish(Outcome::Length, ended);
}

pub fn at_second(second: u64) -> Timestamp {
    (UNIX_EPOCH + Duration::from_secs(1_800_000_000 + second)).into()
}

/// A line with only the keys that a reader needs.
pub fn request(id: &str, second: u64, ms: u64) -> Value {
    json!({
        "type": "request", "id": id, "outcome": "stop", "tier": "default", "arrived": at_second(second),
        "prompt_tokens": 1, "cached_tokens": 0, "output_tokens": 1, "e2e_ns": ms * MS, "parts": {"decode": ms * MS},
        "missed": [], "factor": "long_answer", "explanation": "",
    })
}

pub fn with(mut line: Value, more: Value) -> Value {
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    line
}

pub fn running(id: &str, second: u64, ms: u64) -> Value {
    with(request(id, second, ms), json!({"type": "running", "outcome": "running"}))
}

pub fn folder_of(text: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("a.jsonl");
    fs::write(&file, text).unwrap();
    (folder, file)
}

pub fn record_of(lines: impl IntoIterator<Item = Value>) -> (TempDir, RecordReader) {
    let text = lines.into_iter().fold(format!("{HEADER}\n"), |text, line| text + &line.to_string() + "\n");
    let (folder, file) = folder_of(text);
    (folder, RecordReader::open(file).unwrap())
}

fn ids_and_ms(requests: &[RequestRecord]) -> Vec<(&str, u64)> {
    requests.iter().map(|request| (request.id.as_str(), request.e2e_ns / MS)).collect()
}

#[test]
fn the_record_says_of_each_request_and_event_what_the_monitor_said() {
    let folder = TempDir::new().unwrap();
    let monitor = Monitor::new(1, recording_in(folder.path())).unwrap();
    monitor.writer().note(Event::start("an engine", "1.2", vec!["--fast".into()]));
    let arrived = Instant::now() - Duration::from_secs(1);
    let ids = ["quick", r#"a"b\c/?%"#, "id", "choices"];
    let last_choice = monitor.request_with(named("choices"), arrived);
    for (id, ms) in ids.into_iter().zip([5, 200, 300, 400]).chain([("choices", 700)]) {
        serve(&monitor, id, arrived, ms);
    }
    last_choice.finish(Outcome::Stop, arrived + Duration::from_millis(50));
    monitor.writer().note(Event::new(EventKind::Restart, "é".repeat(1 << 20)));
    monitor.flush().unwrap();

    let record = RecordReader::open(folder.path()).unwrap();
    for id in ids {
        assert_eq!(record.find(id, ALWAYS).unwrap().unwrap(), monitor.find_request(id).unwrap());
    }
    let mut lines = Vec::new();
    record.visit(|request| lines.push((request.choices, request.output_tokens)), drop).unwrap();
    assert_eq!(lines, [(1, 1), (1, 1), (1, 1), (3, 2)]);
    assert_eq!(record.find("length", ALWAYS).unwrap(), None, "that is an outcome");
    let mut digest = record.digest(ALWAYS).unwrap();
    digest.sources.clear();
    assert_eq!(digest, Digest::new(&monitor.recent_requests(9), monitor.recent_events(), ALWAYS));
    assert_eq!(ids_and_ms(&digest.worst), [("choices", 700), ("id", 300), (ids[1], 200), ("quick", 5)]);
    assert_eq!(digest.misses_by_cause, [(Cause::BatchFull, 3)].into());
    assert_eq!(digest.events.iter().map(|event| event.message.len()).collect::<Vec<_>>(), [13, 2_000]);
}

#[test]
fn a_request_that_never_ends_is_in_the_record_with_no_flush() {
    let folder = TempDir::new().unwrap();
    let monitor = Monitor::new(1, recording_in(folder.path())).unwrap();
    let arrived = Instant::now() - Duration::from_secs(3);
    let mut log = monitor.request_with(named("stuck"), arrived);
    log.enter(Part::QueuedMemory, arrived);
    monitor.collect_reports();

    let record = RecordReader::open(folder.path()).unwrap();
    wait_until("it is written", || record.find("stuck", ALWAYS).unwrap().is_some());
    let digest = record.digest(ALWAYS).unwrap();
    assert_eq!((digest.requests, digest.unfinished, digest.worst.len()), (1, 1, 0));
    let stuck = &digest.worst_unfinished[0];
    assert_eq!((stuck.outcome.as_str(), stuck.cause), ("running", Some(Cause::KvFull)));
}

#[test]
fn a_folder_or_a_limit_that_cannot_work_is_refused_at_once_by_name() {
    let (folder, file) = folder_of("");
    let message = Monitor::new(1, recording_in(&file)).unwrap_err().to_string();
    assert!(message.starts_with("cannot keep a record in") && message.contains("a.jsonl"), "{message}");

    let mut config = recording_in(folder.path());
    config.record_limit = 1_000;
    let message = Monitor::new(1, config).unwrap_err().to_string();
    assert_eq!(message, "record_limit is 1000 bytes, and must be at least 16 KiB");
}

#[test]
fn an_id_finds_the_latest_to_arrive_in_the_period_and_an_end_outranks_a_sighting() {
    let reply = json!({"response_id": "cmpl-1"});
    let lines = [request("a", 20, 5), running("a", 10, 1_001), with(request("a", 10, 1_000), reply)];
    let (_folder, record) = record_of(lines);
    let found = |id, since: Option<u64>, until: Option<u64>| {
        let period = Period { since: since.map(at_second), until: until.map(at_second) };
        record.find(id, period).unwrap().map(|request| request.e2e_ns / MS)
    };
    assert_eq!(found("a", None, None), Some(5));
    assert_eq!(found("a", None, Some(19)), Some(1_000));
    assert_eq!(found("a", Some(11), Some(19)), Some(1_000), "it ended as the period began");
    assert_eq!(found("a", Some(12), Some(19)), None);
    assert_eq!(found("cmpl-1", None, None), Some(1_000));
}

#[test]
fn a_record_with_a_line_for_each_choice_reads_as_one_request() {
    let late = json!({"output_tokens": 10, "ttft_ns": 600 * MS, "missed": ["ttft"], "cause": "kv_full"});
    let lines = [
        running("a", 10, 1_000),
        with(request("a", 10, 1_100), late),
        request("b", 10, 5),
        running("a", 10, 1_050),
        with(request("a", 10, 9_000), json!({"output_tokens": 30, "ttft_ns": MS})),
    ];
    let (_folder, record) = record_of(lines);
    for period in [ALWAYS, Period { since: Some(at_second(15)), until: None }] {
        let found = record.find("a", period).unwrap().unwrap();
        assert_eq!((found.choices, found.output_tokens, found.e2e_ns), (2, 40, 9_000 * MS));
        assert_eq!((found.ttft_ns, found.cause), (Some(600 * MS), Some(Cause::KvFull)));
        let digest = record.digest(period).unwrap();
        assert_eq!((digest.missed, digest.unfinished, &digest.worst[0]), (1, 0, &found));
    }
}

#[test]
fn the_worst_are_ranked_by_the_latency_that_they_missed() {
    let missed = |objective, key: &str, ms| json!({"missed": [objective], "cause": "kv_full", key: ms * MS});
    let misses = [
        with(request("long answer", 1, 9_000), missed("ttft", "ttft_ns", 600)),
        with(request("long wait", 2, 3_000), missed("ttft<1s@99%", "ttft_ns", 2_900)),
        with(request("long gap", 3, 4_000), missed("itl", "max_itl_ns", 700)),
    ];
    let (_folder, record) = record_of((0..20).map(|n| request("fine", n, 20_000 + n)).chain(misses));
    let worst = record.digest(ALWAYS).unwrap().worst;
    assert_eq!(worst.len(), 10);
    assert_eq!(
        ids_and_ms(&worst)[..4],
        [("long wait", 3_000), ("long gap", 4_000), ("long answer", 9_000), ("fine", 20_019)]
    );
}

#[test]
fn a_request_counts_once_however_many_others_end_while_it_runs() {
    let other = request("ID", 5, 1).to_string() + "\n";
    let others: String = (0..60_000).map(|n| other.replace("ID", &n.to_string())).collect();
    let text = format!("{HEADER}\n{}\n{others}{}\n", running("long", 0, 1_000), request("long", 0, 90_000));
    let (folder, _) = folder_of(text);
    let digest = RecordReader::open(folder.path()).unwrap().digest(ALWAYS).unwrap();
    assert_eq!((digest.requests, digest.unfinished), (60_001, 0));
    assert_eq!((digest.first_arrived, digest.last_arrived), (Some(at_second(0)), Some(at_second(5))));
}

#[test]
fn only_the_latest_events_of_the_period_are_kept() {
    let event = |second| json!({"type": "event", "at": at_second(second), "kind": "restart", "message": ""});
    let (_folder, record) = record_of((0..1_000).rev().map(event));
    let events = record.digest(Period { since: None, until: Some(at_second(899)) }).unwrap().events;
    assert!(events.iter().map(|event| event.at).eq((900 - 256..900).map(at_second)));
}

#[test]
fn damaged_lines_are_skipped_and_counted_wherever_they_are_torn() {
    let whole = request("whole", 0, 5).to_string();
    let torn = request("torn", 1, 9).to_string();
    let mut text = format!("{HEADER}\n{}\n", "\0".repeat(3 << 20)).into_bytes();
    text.extend(b"\xff\xfe\n");
    (1..torn.len()).for_each(|length| text.extend(format!("{}\n", &torn[..length]).bytes()));
    text.extend(format!("{whole}\n{}", &torn[..torn.len() - 1]).bytes());
    let (folder, _) = folder_of(text);

    let record = RecordReader::open(folder.path()).unwrap();
    let digest = record.digest(ALWAYS).unwrap();
    assert_eq!(ids_and_ms(&digest.worst), [("whole", 5)]);
    assert_eq!(digest.unreadable_lines, 2 + torn.len() as u64);
    assert_eq!(record.find("torn", ALWAYS).unwrap(), None);
}

#[test]
fn a_file_that_an_editor_or_a_script_has_saved_again_reads_the_same() {
    let mut line = request("a/b", 0, 5);
    line.sort_all_objects();
    let line = line.to_string().replace("\":", "\": ").replace('/', "\\/");
    let (folder, file) = folder_of(format!("\u{feff}{HEADER}\r\n\r\n{line}\r\n"));
    fs::write(folder.path().join("other.jsonl"), request("not of the record", 0, 9).to_string()).unwrap();
    fs::write(folder.path().join("empty.jsonl"), "").unwrap();
    for path in [folder.path(), &file] {
        let record = RecordReader::open(path).unwrap();
        assert_eq!(record.find("a/b", ALWAYS).unwrap().unwrap().e2e_ns, 5 * MS);
        let digest = record.digest(ALWAYS).unwrap();
        assert_eq!((digest.requests, digest.unreadable_lines), (1, 0));
    }
}

#[test]
fn what_a_later_version_adds_is_skipped_and_a_later_format_is_refused() {
    let additions = json!({"colour": [1], "parts": {"decode": 4, "dreaming": 1}, "missed": ["ttft"], "cause": "moon"});
    let (_folder, record) = record_of([with(request("a", 0, 5), additions), json!({"type": "weather", "id": 7})]);
    let digest = record.digest(ALWAYS).unwrap();
    assert_eq!((digest.requests, digest.unreadable_lines), (1, 0));
    assert_eq!((digest.worst[0].cause, digest.worst[0].parts.total_ns()), (Some(Cause::Unknown), 4));

    let newer = json!({"type": "header", "format": 2, "run": {}});
    let (folder, _) = folder_of(newer.to_string());
    let (_joined, joined) = record_of([newer]);
    for error in [RecordReader::open(folder.path()).unwrap_err(), joined.find("a", ALWAYS).unwrap_err()] {
        assert!(
            error.to_string().contains("a.jsonl is in format 2, and this version reads formats up to 1"),
            "{error}"
        );
    }
}

#[test]
fn a_path_with_no_record_is_refused_by_name() {
    let (folder, file) = folder_of("some,other\nfile,entirely\n");
    for path in [folder.path(), &file] {
        let message = RecordReader::open(path).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{} is no record", path.display())), "{message}");
    }
    let message = RecordReader::open(folder.path().join("absent")).unwrap_err().to_string();
    assert!(message.starts_with("cannot read the record") && message.contains("absent"), "{message}");
}

/// The sample is what a server wrote, and must never change.
#[test]
fn format_1_reads_whole() {
    let record = RecordReader::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/records/format-1")).unwrap();
    let digest = serde_json::to_value(record.digest(Period::default()).unwrap()).unwrap();
    assert_eq!([&digest["requests"], &digest["unreadable_lines"], &digest["unfinished"]], [5, 0, 0]);
    assert_eq!(digest["misses_by_cause"], json!({"slow_rank": 2, "restart": 1}));
    let kinds: Vec<&Value> = digest["events"].as_array().unwrap().iter().map(|event| &event["kind"]).collect();
    assert_eq!(kinds, ["start", "ready", "restart", "ready", "drain", "stop"]);

    let queued = record.find("queued", Period::default()).unwrap().unwrap();
    assert_eq!((queued.ttft_ns, queued.rank, queued.phase.as_deref()), (Some(2_137_297_218), Some(1), Some("mlp")));
    assert_eq!(queued.parts.total_ns(), queued.e2e_ns);
    let mut steps = Vec::new();
    record.visit(drop, |sums| steps.push((sums.steps, sums.wall_ns))).unwrap();
    assert_eq!(steps, [(90, 2_479_808_376), (5, 13_532_962)]);
}
