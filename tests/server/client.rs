//! An HTTP client for a server on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{HeaderMap, Response};
use ureq::{Agent, Body};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

/// Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_for<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// All that the server sends before it closes the connection.
#[track_caller]
pub fn read_to_close(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// `body` with the fields of `more` added.
pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The strings or lists at `pointer` in each chunk, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> Value {
    let parts: Vec<&Value> = chunks.iter().filter_map(|chunk| chunk.pointer(pointer)).collect();
    match parts.first() {
        Some(Value::Array(_)) => parts.iter().flat_map(|part| part.as_array().unwrap().clone()).collect(),
        _ => parts.iter().map(|part| part.as_str().unwrap()).collect::<String>().into(),
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    fn read(mut response: Response<Body>) -> Self {
        let text = response.body_mut().with_config().limit(u64::MAX).read_to_string().unwrap();
        Self { status: response.status().as_u16(), headers: response.headers().clone(), text }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The error object, which must have this status and OpenAI's shape.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        assert_eq!(error.as_object().unwrap().keys().collect::<Vec<_>>(), ["message", "type", "param", "code"]);
        error
    }
}

#[derive(Clone)]
pub struct Client {
    address: SocketAddr,
    prefix: &'static str,
    headers: BTreeMap<&'static str, String>,
    agent: Agent,
}

impl Client {
    pub fn new(address: SocketAddr, prefix: &'static str) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(TIMEOUT));
        Self { address, prefix, headers: BTreeMap::new(), agent: config.build().into() }
    }

    pub fn url(&self) -> String {
        format!("http://{}{}", self.address, self.prefix)
    }

    pub fn authorized(&self, authorization: &str) -> Self {
        self.with_header("authorization", authorization)
    }

    pub fn with_id(&self, id: &str) -> Self {
        self.with_header("x-request-id", id)
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.insert(name, value.to_owned());
        client
    }

    fn send(&self, method: &str, path: &str, body: &[u8]) -> Response<Body> {
        let url = format!("http://{}{}{path}", self.address, self.prefix);
        let mut request = ureq::http::Request::builder().method(method).uri(url);
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        match method {
            "GET" => self.agent.run(request.body(()).unwrap()).unwrap(),
            _ => self.agent.run(request.body(body).unwrap()).unwrap(),
        }
    }

    pub fn get(&self, path: &str) -> Answer {
        Answer::read(self.send("GET", path, &[]))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Answer {
        Answer::read(self.send("POST", path, body.to_string().as_bytes()))
    }

    /// The chunks as they come. The stream must end with `[DONE]`.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + Send + use<> {
        let response = self.send("POST", path, with(body, serde_json::json!({"stream": true})).to_string().as_bytes());
        assert_eq!(response.status(), 200, "{:?}", Answer::read(response));
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        std::iter::from_fn(move || {
            let line = lines.find(|line| !line.is_empty()).expect("the stream ended without [DONE]");
            let data = line.strip_prefix("data: ").unwrap();
            (data != "[DONE]").then(|| serde_json::from_str(data).unwrap())
        })
        .fuse()
    }

    /// Sends a request and reads nothing. Dropping the socket hangs up.
    pub fn send_and_wait(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.send_raw(&format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    }

    /// Each probe has a new connection, as Kubernetes' do.
    #[track_caller]
    pub fn assert_probes_answer(&self) {
        for path in ["/live", "/health", "/metrics"] {
            assert_eq!(Self::new(self.address, self.prefix).get(path).status, 200, "{path}");
        }
    }

    /// One series of `/metrics`, named without its prefix.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").text;
        let start = format!("stepwatch_{series} ");
        text.lines().find_map(|line| line.strip_prefix(&start)).expect(series).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: usize) {
        wait_for(&format!("{series} to be {value}"), || (self.metric(series) == value as f64).then_some(()));
    }

    #[track_caller]
    pub fn wait_for_outcomes(&self, outcome: &str, count: usize) {
        self.wait_for_metric(&format!("requests_total{{outcome=\"{outcome}\"}}"), count);
    }

    /// Waits until `/health` has this status, and gives its reason.
    #[track_caller]
    pub fn wait_for_health(&self, status: u16) -> String {
        wait_for("/health", || Some(self.get("/health")).filter(|health| health.status == status)).text
    }
}
