//! What a request's head says of it: its id, which the reply repeats, and its caller's trace.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use stepwatch_timing::{Monitor, Part, RequestInfo, RequestLog, TraceContext};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// A request's id, trace context and time of arrival. It is kept in the request's extensions.
#[derive(Clone)]
pub struct RequestHead {
    pub info: RequestInfo,
    pub arrived: Instant,
}

impl RequestHead {
    /// The first call reads the headers and later calls return the same head, so every layer sees one id.
    pub fn of(request: &mut Request) -> Self {
        if let Some(known) = request.extensions().get::<Self>() {
            return known.clone();
        }
        let head = Self { arrived: Instant::now(), info: read(request.headers()) };
        request.extensions_mut().insert(head.clone());
        head
    }

    pub fn stamp(&self, mut response: Response) -> Response {
        let id = HeaderValue::from_str(&self.info.id).expect("an id is visible ASCII");
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }
}

/// The middleware that gives each request its [`RequestHead`], and each reply its id.
pub async fn identify(mut request: Request, next: Next) -> Response {
    let head = RequestHead::of(&mut request);
    head.stamp(next.run(request).await)
}

/// Starts the log of a request that no engine has yet. It is recorded only if it is finished.
pub fn start_request_log(monitor: &Monitor, info: RequestInfo, arrived: Instant) -> RequestLog {
    let mut log = monitor.request_with(Arc::new(info), arrived);
    log.mark_auxiliary();
    log.enter(Part::Intake, arrived);
    log
}

fn read(headers: &HeaderMap) -> RequestInfo {
    // Repeated headers are joined with commas. Two `traceparent`s are then malformed, as W3C Trace Context requires.
    let joined = |name| headers.get_all(name).iter().flat_map(HeaderValue::to_str).collect::<Vec<_>>().join(",");
    let given_id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let mut info = given_id.and_then(RequestInfo::with_id).unwrap_or_default();
    info.trace = TraceContext::parse(&joined("traceparent"), &joined("tracestate"));
    info
}
