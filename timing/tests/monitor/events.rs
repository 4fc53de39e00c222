//! An engine's events, in memory and over a socket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stepwatch_timing::{
    Arrival, Batch, EngineEvent, FleetReader, Monitor, MonitorConfig, Outcome, Part, RemoteConfig, RemoteLoop,
    RequestInfo, RequestKey, RequestRecord, TraceContext, WatchConfig, Watcher,
};

use crate::rig::config;
use crate::scrape::Scrape;

const TRACE: &str = "0123456789abcdef0123456789abcdef";

/// A request of the tier `chat` that waits for a place, is prefilled, is preempted, and ends a second after `start`.
fn a_request_s_life(start: Instant) -> Vec<EngineEvent> {
    let at = |ms| start + Duration::from_millis(ms);
    let key = || RequestKey::Number(7);
    let batch = |ms, part: Option<Part>, waiting| {
        EngineEvent::Batch(Batch { started: at(ms), running: Vec::from_iter(part.map(|part| (key(), part))), waiting })
    };
    let token = |ms| EngineEvent::Tokens { requests: vec![key()], at: at(ms + 10), step_ended: Some(at(ms)) };
    let mut info = RequestInfo::with_id("order-7").unwrap();
    info.tier = "chat".parse().unwrap();
    info.trace = TraceContext::parse(&format!("00-{TRACE}-00000000000000a7-01"), "");
    let arrival = Arrival { request: key(), at: at(0), submitted: at(50), info: Arc::new(info) };
    vec![
        EngineEvent::Arrived(Box::new(arrival)),
        batch(50, None, Part::QueuedBatch),
        EngineEvent::Admitted { request: key(), at: at(400), prompt_tokens: 9, cached_tokens: 4, cache: None },
        batch(400, Some(Part::Prefill), Part::Queued),
        batch(600, Some(Part::Decode), Part::Queued),
        token(600),
        EngineEvent::Preempted { request: key(), at: at(690) },
        batch(700, None, Part::QueuedMemory),
        batch(900, Some(Part::Prefill), Part::Queued),
        token(990),
        EngineEvent::Ended { request: key(), at: at(1_000), outcome: Outcome::Length },
    ]
}

fn only_request(fleet: &FleetReader) -> RequestRecord {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(request) = fleet.recent_requests(1).pop() {
            return request;
        }
        assert!(Instant::now() < deadline, "no request ended");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn the_same_events_give_the_same_account_in_memory_and_over_a_socket() {
    let folder = tempfile::tempdir().unwrap();
    let events = a_request_s_life(Instant::now() - Duration::from_secs(2));
    let local = Monitor::new(0, config(&["chat:ttft<100ms@99%"])).unwrap();
    events.iter().cloned().for_each(|event| local.writer().send(event));

    let mut logging = config(&["chat:ttft<100ms@99%"]);
    logging.access_log = Some(folder.path().join("access"));
    let watching = Monitor::new(0, logging).unwrap();
    let watcher = Watcher::start("127.0.0.1:0", watching.clone(), WatchConfig::default()).unwrap();
    let remote = RemoteLoop::new(RemoteConfig::new(watcher.local_addr().to_string()), 0).unwrap();
    events.into_iter().for_each(|event| remote.send(event));

    for fleet in [local.reader().into(), watcher.fleet()] {
        let request = only_request(&fleet);
        // The watcher may correct the sender's clock between two lines, by microseconds.
        let ms = |part| (request.parts[part] as f64 / 1e6).round();
        let parts = [Part::Intake, Part::QueuedBatch, Part::Prefill, Part::Preempted].map(ms);
        assert_eq!(parts, [50.0, 350.0, 200.0, 290.0], "{request:?}");
        assert_eq!((request.tier.as_str(), request.cached_tokens, request.output_tokens), ("chat", 4, 2));
        assert_eq!(request.cause.map(|cause| cause.name()), Some("batch_full"));
        assert_eq!(Scrape::of(&fleet.engines()[0]).get("preemptions_total"), 1.0);
    }
    watching.flush().unwrap();
    assert!(std::fs::read_to_string(folder.path().join("access")).unwrap().contains(TRACE));
}

#[test]
fn the_monitors_of_one_process_count_apart_and_share_their_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = MonitorConfig::default();
    config.access_log = Some(folder.path().join("access"));
    config.record = Some(folder.path().join("record"));
    let first = Monitor::new(1, config).unwrap();
    let second = first.for_another_engine("another", 2);
    for (monitor, id) in [(&first, "a"), (&second, "b"), (&second, "c")] {
        let now = Instant::now();
        monitor.writer().arrived(id, now);
        monitor.writer().ended(id, Outcome::Stop, now);
        monitor.flush().unwrap();
    }

    assert_eq!([&first, &second].map(|monitor| monitor.recent_requests(9).len()), [1, 2]);
    assert_eq!(second.recent_requests(1)[0].engine, "another");
    assert_eq!(std::fs::read_to_string(folder.path().join("access")).unwrap().lines().count(), 3);
    let record = stepwatch_timing::RecordReader::open(folder.path().join("record")).unwrap();
    assert!(["a", "b", "c"].iter().all(|id| record.find(id, Default::default()).unwrap().is_some()));
}
