//! The memory that all requests share, and what becomes of those that need more of it.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::response::Response;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};
use stepwatch::monitor::RequestRecord;
use stepwatch::server::{ServerConfig, routes};
use stepwatch::text::Tokenizer;
use stepwatch::{Engine, EngineConfig};
use tokio::runtime::Runtime;

use crate::client::{COMPLETIONS, wait_for};
use crate::process::fixture;

/// With the 64 KiB that each request has of its own, this is room for 1,365 tokens.
const POOL_BYTES: usize = 64 << 10;

struct Constant;

impl Backend for Constant {
    fn info(&self) -> BackendInfo {
        BackendInfo::new(512, 4096)
    }

    fn run(&mut self, _: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        Ok(vec![Sampled::new(48)])
    }
}

/// The routes with no socket in between, whose buffers would take an unread stream.
struct App {
    engine: Engine,
    routes: TowerToHyperService<Router>,
    runtime: Runtime,
}

impl App {
    fn new() -> Self {
        Self::with_pool(POOL_BYTES)
    }

    fn with_pool(bytes: usize) -> Self {
        let mut engine_config = EngineConfig::default();
        engine_config.max_batch = 1;
        let engine = Engine::start(|_: &RankSetup| Ok(Constant), engine_config).unwrap();
        let mut config = ServerConfig::new("constant");
        config.request_memory = bytes;
        let routes =
            TowerToHyperService::new(routes(engine.clone(), Tokenizer::open(fixture("qwen3")).unwrap(), config));
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(1).build().unwrap();
        Self { engine, routes, runtime }
    }

    fn call(&self, body: Value) -> impl Future<Output = Response> + use<> {
        let request = Request::post(COMPLETIONS).header("host", "localhost").header("x-request-id", "id");
        let reply = self.routes.call(request.body(Body::from(body.to_string())).unwrap());
        async { reply.await.unwrap() }
    }

    fn post(&self, body: Value) -> Response {
        self.runtime.block_on(self.call(body))
    }

    fn wait_for_end(&self) -> RequestRecord {
        wait_for("the latest request to end", || {
            self.engine.monitor().find_request("id").filter(|record| record.outcome != "running")
        })
    }
}

#[test]
fn a_stream_that_is_not_read_ends_when_the_memory_is_full_and_only_large_requests_notice() {
    let app = App::new();
    let unread = app.post(json!({"prompt": "a", "max_tokens": 4000, "stream": true}));
    let record = app.wait_for_end();
    assert_eq!(record.outcome, "error");
    // The body takes the room of one token until its intake has ended.
    assert!((1364..=1365).contains(&record.output_tokens), "{record:?}");

    let large = json!({"prompt": "a", "max_tokens": 1, "padding": "a".repeat(100_000)});
    assert_eq!(app.post(large.clone()).status(), 429);
    assert_eq!(app.post(json!({"prompt": "a", "max_tokens": 1000})).status(), 429);
    assert_eq!(app.post(json!({"prompt": "a", "max_tokens": 100})).status(), 200);

    let text = app.runtime.block_on(to_bytes(unread.into_body(), usize::MAX)).unwrap();
    assert!(String::from_utf8_lossy(&text).contains("unread answers fill the server's memory"));
    assert_eq!(app.post(large).status(), 200);
}

#[test]
fn a_stream_gives_back_the_memory_of_what_has_been_read() {
    let app = App::new();
    let stream = app.post(json!({"prompt": "a", "max_tokens": 1300, "stream": true}));
    assert_eq!(app.wait_for_end().outcome, "length");
    let mut chunks = stream.into_body().into_data_stream();
    for _ in 0..1000 {
        app.runtime.block_on(futures_util::StreamExt::next(&mut chunks)).unwrap().unwrap();
    }
    assert_eq!(app.post(json!({"prompt": "a", "max_tokens": 1000})).status(), 200);
}

#[test]
fn a_request_whose_client_leaves_while_it_waits_for_a_thread_is_not_worked_on() {
    let app = App::new();
    let barrier = Arc::new(std::sync::Barrier::new(2));
    let occupied = Arc::clone(&barrier);
    app.runtime.spawn_blocking(move || occupied.wait());
    let call = app.call(json!({"prompt": "a", "temperature": "not a number"}));
    assert!(app.runtime.block_on(async { tokio::time::timeout(Duration::from_millis(10), call).await }).is_err());
    barrier.wait();
    assert_eq!(app.wait_for_end().outcome, "cancelled");
}

#[test]
fn every_choice_is_charged_for_its_copy_of_the_grammar() {
    let app = App::with_pool(4 << 20);
    let constrained = |n| json!({"prompt": "a", "max_tokens": 1, "n": n, "structured_outputs": {"regex": "(?s).+"}});
    assert_eq!(app.post(constrained(1)).status(), 200);
    assert_eq!(app.post(constrained(128)).status(), 429);
}
