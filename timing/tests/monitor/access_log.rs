//! The access log's lines, and what it does when they cannot be written.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stepwatch_timing::{Monitor, Outcome, RequestInfo, RequestRecord, TraceContext};

use crate::rig::config;

const MS: Duration = Duration::from_millis(1);

fn logging_to(path: &Path) -> Monitor {
    let mut config = config(&["ttft<50ms@99%"]);
    config.access_log = Some(path.to_owned());
    Monitor::new(1, config).unwrap()
}

fn lines(monitor: &Monitor, path: &Path) -> Vec<Value> {
    monitor.flush().unwrap();
    std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn with_choices(id: &str, choices: usize) -> Arc<RequestInfo> {
    let mut info = RequestInfo::with_id(id).unwrap();
    info.choices = choices;
    Arc::new(info)
}

/// A choice that is admitted after `wait_ms`, and then gets a token each millisecond.
fn run(monitor: &Monitor, info: &Arc<RequestInfo>, arrived: Instant, wait_ms: u32, tokens: u32, outcome: Outcome) {
    let mut log = monitor.request_with(Arc::clone(info), arrived);
    log.admitted(arrived + wait_ms * MS, 9, 2);
    (1..=tokens).for_each(|token| log.token(arrived + (wait_ms + token) * MS));
    log.finish(outcome, arrived + (wait_ms + tokens) * MS);
}

fn dropped(monitor: &Monitor) -> usize {
    let text = monitor.metrics_text();
    text.lines().find_map(|line| line.strip_prefix("stepwatch_access_log_dropped_total ")).unwrap().parse().unwrap()
}

#[test]
fn a_line_is_the_requests_record_and_its_trace_after_what_the_file_held() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, "\"earlier\"\n").unwrap();
    let monitor = logging_to(&path);
    let id = r#"a"}\n{"b"#;
    let mut info = RequestInfo::with_id(id).unwrap();
    info.operation = Some("chat");
    info.trace = TraceContext::parse("00-000000000000000000000000000000ab-00000000000000cd-00", "");
    run(&monitor, &Arc::new(info), Instant::now(), 100, 3, Outcome::Stop);

    let mut expected = serde_json::to_value(monitor.find_request(id).unwrap()).unwrap();
    assert_eq!(expected["missed"], json!(["ttft"]));
    expected["operation"] = "chat".into();
    expected["trace_id"] = "000000000000000000000000000000ab".into();
    assert_eq!(lines(&monitor, &path), [json!("earlier"), expected]);
}

#[test]
fn choices_make_one_line_when_the_last_ends_even_beside_a_request_with_the_same_id() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let monitor = logging_to(&path);
    let arrived = Instant::now();
    let three = with_choices("same", 3);
    let two = with_choices("same", 2);
    run(&monitor, &three, arrived, 1, 2, Outcome::Error);
    run(&monitor, &two, arrived + MS, 1, 1, Outcome::Stop);
    run(&monitor, &three, arrived, 10, 4, Outcome::Length);
    assert_eq!(lines(&monitor, &path).len(), 0);

    run(&monitor, &three, arrived, 1, 8, Outcome::Stop);
    run(&monitor, &two, arrived + MS, 1, 5, Outcome::Length);
    monitor.request_with(with_choices("refused", 4), arrived).finish(Outcome::Rejected, arrived + MS);
    let keys = ["choices", "outcome", "output_tokens", "cached_tokens", "e2e_ns", "trace_id"];
    let summaries: Value = lines(&monitor, &path).iter().map(|line| json!(keys.map(|key| &line[key]))).collect();
    let expected = json!([
        [3, "error", 14, 2, 14_000_000, null],
        [2, "length", 6, 2, 6_000_000, null],
        [4, "rejected", 0, 0, 1_000_000, null],
    ]);
    assert_eq!(summaries, expected);
}

#[test]
fn a_request_misses_what_any_choice_missed_and_every_reader_says_the_same() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let monitor = logging_to(&path);
    let arrived = Instant::now() - 1000 * MS;
    let info = with_choices("two", 2);
    run(&monitor, &info, arrived, 1, 200, Outcome::Length);
    run(&monitor, &info, arrived, 99, 2, Outcome::Stop);

    let record = monitor.find_request("two").unwrap();
    assert_eq!((record.output_tokens, record.ttft_ns, record.e2e_ns), (202, Some(100_000_000), 201_000_000));
    assert_eq!((record.outcome.as_str(), record.parts.total_ns()), ("length", record.e2e_ns));
    assert_eq!(record.missed, ["ttft"]);
    assert!(record.explanation.starts_with("Its first token took 100 ms"), "{}", record.explanation);
    assert_eq!(monitor.recent_requests(9), std::slice::from_ref(&record));
    assert_eq!(serde_json::to_value(monitor.overview()).unwrap()["worst_requests"], json!([record]));
    let logged = lines(&monitor, &path).into_iter().map(|line| serde_json::from_value(line).unwrap());
    assert_eq!(logged.collect::<Vec<RequestRecord>>(), [record]);
}

#[test]
fn choices_that_are_all_rejected_make_one_line() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let monitor = logging_to(&path);
    let arrived = Instant::now();
    let info = with_choices("shed", 8);
    for log in [(); 8].map(|()| monitor.request_with(Arc::clone(&info), arrived)) {
        log.finish(Outcome::Rejected, arrived + MS);
    }
    let logged: Vec<Value> =
        lines(&monitor, &path).iter().map(|line| json!([line["outcome"], line["choices"]])).collect();
    assert_eq!(logged, [json!(["rejected", 8])]);
}

#[test]
fn a_request_whose_other_choices_never_end_is_written_when_its_room_is_needed() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let monitor = logging_to(&path);
    for request in 0..=10_000 {
        run(&monitor, &with_choices(&request.to_string(), 2), Instant::now(), 0, 0, Outcome::Cancelled);
        if request % 1000 == 0 {
            monitor.collect_reports();
        }
    }
    assert_eq!(lines(&monitor, &path).iter().map(|line| &line["id"]).collect::<Vec<_>>(), ["0"]);
}

#[test]
fn a_pipe_that_nobody_reads_holds_up_nothing_and_each_line_is_written_or_counted() {
    use std::io::{BufRead, BufReader};
    use std::os::fd::AsRawFd;

    const REQUESTS: usize = 5000;
    let (reader, writer) = std::io::pipe().unwrap();
    let monitor = logging_to(Path::new(&format!("/dev/fd/{}", writer.as_raw_fd())));
    drop(writer);
    (0..REQUESTS).for_each(|_| monitor.count_refusal(Outcome::Invalid));
    let lost = dropped(&monitor);
    assert!(lost > 0);

    drop(monitor);
    assert_eq!(BufReader::new(reader).lines().count(), REQUESTS - lost);
}

#[cfg(target_os = "linux")]
#[test]
fn lines_that_a_full_disk_refuses_are_counted() {
    let monitor = logging_to(Path::new("/dev/full"));
    (0..3).for_each(|_| monitor.count_refusal(Outcome::Invalid));
    assert!(monitor.flush().is_err());
    assert_eq!(dropped(&monitor), 3);
}

#[test]
fn a_file_that_cannot_be_opened_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = config(&[]);
    config.access_log = Some(folder.path().join("missing/access.log"));
    let message = Monitor::new(1, config).unwrap_err().to_string();
    assert!(message.starts_with("cannot write the access log") && message.contains("missing/access.log"), "{message}");
}
