//! What a running process says of its past, from its record and from its memory.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stepwatch_timing::{CoverageKind, FleetReader, Monitor, Period, RecordReader, RequestQuery};
use tempfile::TempDir;

use crate::incidents::{event, fine, misses};
use crate::record::{ALWAYS, HEADER, MS, at_second, recording_in, running, serve, with};
use crate::rig::config;

fn text_of(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

#[test]
fn a_server_says_what_a_reader_of_its_record_says_as_files_grow_and_go() {
    let folder = TempDir::new().unwrap();
    let monitor = Monitor::new(1, recording_in(folder.path())).unwrap();
    let fleet = FleetReader::from(monitor.reader());
    let assert_same = |requests: u64| {
        let record = RecordReader::open(folder.path()).unwrap();
        let part = |since, until| Period { since: Some(at_second(since)), until: Some(at_second(until)) };
        for period in [ALWAYS, part(150, 2_600), part(0, 20)] {
            let mut served = fleet.digest(period, None);
            let mut read = record.digest(period).unwrap();
            served.sources[0].name.clone_from(&read.sources[0].name);
            // A line that is still being written is damage only to a reader that will not come back.
            read.unreadable_lines = 0;
            assert_eq!(served, read);
        }
        assert_eq!(fleet.digest(ALWAYS, None).requests, requests);
    };
    // The padding makes the file several chunks long.
    let padded = |second| with(fine("a", second), json!({"explanation": "x".repeat(4_000)}));
    let long = with(running("long", 10, 1_000), json!({"engine": "a"}));
    let lines = [long.clone(), event("a", "hang", 200)].into_iter().chain((0..3_000).map(padded));
    let path = folder.path().join("earlier.jsonl");
    let mut file = File::create(&path).unwrap();
    write!(file, "{HEADER}\n{}", text_of(lines.chain(misses("b", "gc", 2_590, 20)))).unwrap();
    assert_same(3_021);

    let end = text_of([
        with(long, json!({"type": "request", "outcome": "stop", "e2e_ns": 3_000_000 * MS})),
        fine("a", 3_001),
    ]);
    let (first_part, rest) = end.split_at(end.len() - 20);
    file.write_all(first_part.as_bytes()).unwrap();
    assert_same(3_021);
    file.write_all(rest.as_bytes()).unwrap();
    assert_same(3_022);
    assert_eq!(fleet.digest(ALWAYS, Some("b")).requests, 20);
    assert_eq!(fleet.search(&RequestQuery::new("long", ALWAYS)).unwrap().request.outcome, "stop");

    fs::remove_file(path).unwrap();
    assert_same(0);
}

#[test]
fn a_finished_chunk_is_read_only_once() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("earlier.jsonl");
    let text = format!("{HEADER}\n{}", text_of((0..100).map(|second| fine("a", second))));
    fs::write(&path, &text).unwrap();
    let monitor = Monitor::new(1, recording_in(folder.path())).unwrap();
    let fleet = FleetReader::from(monitor.reader());
    assert_eq!(fleet.digest(ALWAYS, None).requests, 100);

    fs::write(&path, text.replace("request", "unknown")).unwrap();
    assert_eq!(fleet.digest(ALWAYS, None).requests, 100);
    assert_eq!(fleet.digest(Period { since: Some(at_second(50)), until: None }, None).requests, 0);
}

#[test]
fn running_requests_count_once_and_the_source_says_what_it_is() {
    let folder = TempDir::new().unwrap();
    for (config, kind) in
        [(config(&["ttft<100ms@99%"]), CoverageKind::Memory), (recording_in(folder.path()), CoverageKind::Record)]
    {
        let monitor = Monitor::new(1, config).unwrap();
        let fleet = FleetReader::from(monitor.reader());
        assert!(!fleet.digest(ALWAYS, None).sources[0].has_requests);

        let now = Instant::now();
        let _with_a_line = monitor.request(now - Duration::from_secs(3));
        let _too_young_for_one = monitor.request(now);
        serve(&monitor, "late", now - Duration::from_secs(1), 500);
        let digest = fleet.digest(ALWAYS, None);
        assert_eq!((digest.requests, digest.unfinished, digest.incidents.len()), (3, 2, 1));
        assert_eq!(
            (digest.sources[0].kind, digest.sources[0].has_requests, digest.sources[0].until),
            (kind, true, None)
        );
    }
}

#[test]
fn a_full_memory_reaches_back_only_to_its_oldest_request() {
    let monitor = Monitor::new(1, config(&[])).unwrap();
    let fleet = FleetReader::from(monitor.reader());
    let started = fleet.digest(ALWAYS, None).sources[0].since;
    for request in 0..10_050 {
        serve(&monitor, "a", Instant::now(), 0);
        if request % 100 == 0 {
            monitor.collect_reports();
        }
    }
    let digest = fleet.digest(ALWAYS, None);
    assert!(digest.sources[0].since > started && digest.sources[0].since == digest.first_arrived);
    assert_eq!(fleet.search(&RequestQuery::new("a", ALWAYS)).unwrap().namesakes.len(), 64);
}
