//! The routes, nested in someone else's app.

use std::time::Instant;

use axum::Router;
use serde_json::Value;
use stepwatch::monitor::{Outcome, RequestInfo};
use stepwatch::server::monitor_routes;
use stepwatch::timing::{StepKind, StepReport, Timeline};
use stepwatch::{Monitor, MonitorConfig};

use crate::client::{Client, wait_for};

#[test]
fn nested_routes_answer_with_the_right_types_and_refuse_a_bad_count() {
    let monitor = Monitor::new(1, MonitorConfig::default()).unwrap();
    for step in 0..5 {
        monitor.rank(0).record(step, &mut Timeline::new(true));
        monitor.steps().record(StepReport::new(step, StepKind::Decode, 1, 1));
    }
    let now = Instant::now();
    monitor.request_with(RequestInfo::with_id("a/b").unwrap().into(), now).finish(Outcome::Stop, now);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let base = format!("http://{}/watch", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, Router::new().nest("/watch", monitor_routes(monitor))).into_future());

    let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build());
    let get = |path: &str| client.get(format!("{base}{path}")).call().unwrap();
    for (path, status, content_type, text) in [
        ("", 200, "text/html", "<title>stepwatch</title>"),
        ("/metrics", 200, "text/plain; version=0.0.4", "stepwatch_tp_barrier_seconds_count{kind=\"decode\"} 5\n"),
        ("/debug/trace", 200, "application/json", "decode step 4"),
        ("/debug/overview", 200, "application/json", "a decode step takes"),
        ("/debug/requests?last=1", 200, "application/json", "[{\"id\":\"a/b\""),
        ("/debug/requests/a%2Fb", 200, "application/json", "{\"id\":\"a/b\""),
        ("/debug/requests/a", 404, "application/json", "has this id"),
        ("/debug/steps?last=-1", 400, "text/plain", "last: invalid digit"),
    ] {
        let mut response = get(path);
        assert_eq!(response.status(), status, "{path}");
        assert!(response.headers().contains_key("x-request-id"), "{path}");
        assert!(response.headers()["content-type"].to_str().unwrap().starts_with(content_type), "{path}");
        assert!(response.body_mut().read_to_string().unwrap().contains(text), "{path}");
    }

    for (query, expected) in [("", 0..5), ("?last=2", 3..5), ("?last=0", 0..0), ("?last=99999", 0..5)] {
        let steps: Vec<Value> = get(&format!("/debug/steps{query}")).body_mut().read_json().unwrap();
        assert!(steps.iter().map(|step| step["step"].as_u64().unwrap()).eq(expected), "{query}");
    }
}

#[test]
fn reads_that_wait_for_the_aggregator_hold_up_no_other_work() {
    let monitor = Monitor::new(1, MonitorConfig::default()).unwrap();
    // Each read waits in this mailbox until `release` is dropped.
    let (entered, reads) = crossbeam_channel::unbounded();
    let (release, released) = crossbeam_channel::bounded::<()>(0);
    let mailbox = move |_| {
        let _ = entered.send(());
        let _ = released.recv();
    };
    let mut aggregator = monitor.take_aggregator(mailbox).unwrap();

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).max_blocking_threads(7).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let client = Client::new(listener.local_addr().unwrap(), "");
    let tokenize = axum::routing::get(async || tokio::task::spawn_blocking(|| "done").await.unwrap());
    runtime.spawn(axum::serve(listener, monitor_routes(monitor).route("/work", tokenize)).into_future());

    let mut waiting = Vec::new();
    wait_for("two reads of each group of routes to wait", || {
        // A reader asks only an aggregator that has published lately.
        aggregator.collect();
        for path in ["/metrics", "/debug/overview", "/debug/requests/a", "/metrics"] {
            waiting.push(client.send_raw(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")));
        }
        assert_eq!(client.get("/work").text, "done");
        (reads.len() >= 6 && waiting.len() >= 16).then_some(())
    });
    drop(release);
}
