//! One connection, from its first byte to its end.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use stepwatch_timing::Monitor;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use super::body::{self, Interrupted, RequestBody};
use super::error::ApiError;
use super::head::{RequestHead, start_request_log};
use super::socket::{Activity, Socket};

const MAX_HEAD_BYTES: usize = 64 << 10;

/// What all connections share.
pub(super) struct Handler {
    routes: TowerToHyperService<Router>,
    monitor: Monitor,
    permits: Arc<Semaphore>,
    client_timeout: Duration,
    closing: watch::Sender<bool>,
}

impl Handler {
    pub fn new(routes: Router, monitor: Monitor, permits: usize, client_timeout: Duration) -> Self {
        Self {
            routes: TowerToHyperService::new(routes),
            monitor,
            permits: Arc::new(Semaphore::new(permits)),
            client_timeout,
            closing: watch::Sender::new(false),
        }
    }

    /// Makes each connection end as soon as it owes no reply.
    pub fn close(&self) {
        self.closing.send_replace(true);
    }

    pub async fn serve(self: Arc<Self>, stream: TcpStream, activity: Activity) {
        let socket = TokioIo::new(Socket::new(stream, activity.clone(), self.client_timeout));
        let service = service_fn(|request| Arc::clone(&self).respond(request, activity.clone()));
        let mut builder = http1::Builder::new();
        // hyper counts this timeout from the end of the reply before, so it ends idle connections too.
        builder.timer(TokioTimer::new()).header_read_timeout(self.client_timeout).max_header_size(MAX_HEAD_BYTES);
        let mut connection = pin!(builder.serve_connection(socket, service));
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            () = self.closed() => {
                // hyper would wait for the rest of a connection's first head, though not of a later one.
                if !activity.has_had_request() {
                    return;
                }
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("closed a connection: {error}");
        }
    }

    async fn respond(self: Arc<Self>, request: Request<Incoming>, activity: Activity) -> Result<Response, Infallible> {
        activity.record_request();
        let mut request = request.map(|body| Body::new(RequestBody::new(body, Arc::clone(&self).interruption())));
        let head = RequestHead::of(&mut request);
        Ok(head.stamp(self.route(request, activity).await?))
    }

    async fn route(&self, request: Request<Body>, activity: Activity) -> Result<Response, Infallible> {
        if request.method() != Method::POST {
            return self.routes.call(request).await;
        }
        let Ok(permit) = Arc::clone(&self.permits).try_acquire_owned() else {
            return Ok(self.refuse(request).await);
        };
        let busy = activity.hold(permit);
        let response = self.routes.call(request).await?;
        // The closure passes frames through. It owns `busy`, so the permit is held until a streamed reply ends.
        let stay_busy = move |frame| {
            let _ = &busy;
            frame
        };
        Ok(response.map(|body| Body::new(body.map_frame(stay_busy))))
    }

    async fn refuse(&self, mut request: Request<Body>) -> Response {
        let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many requests are open; try again shortly");
        let head = RequestHead::of(&mut request);
        start_request_log(&self.monitor, head.info, head.arrived).finish(error.outcome(), Instant::now());
        body::discard(request.into_body()).await;
        ([(header::CONNECTION, "close")], error).into_response()
    }

    async fn interruption(self: Arc<Self>) -> Interrupted {
        tokio::select! {
            () = sleep(self.client_timeout) => Interrupted::TimedOut(self.client_timeout),
            () = self.closed() => Interrupted::ShuttingDown,
        }
    }

    async fn closed(&self) {
        self.closing.subscribe().wait_for(|&closing| closing).await.expect("this holds the sender");
    }
}
