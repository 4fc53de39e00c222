//! A request's body, which times out, and which is drained before the request is refused.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use hyper::body::{Frame, Incoming, SizeHint};

use super::error::ApiError;

/// A client that is cut off while it still writes sees a reset and not the refusal, so this much is
/// read and thrown away first.
const MAX_DISCARDED_BYTES: usize = 64 << 20;

/// Why the server stopped waiting for a body.
#[derive(Debug, thiserror::Error)]
pub(super) enum Interrupted {
    #[error("the body did not arrive within {0:?}")]
    TimedOut(Duration),
    #[error("the server is shutting down")]
    ShuttingDown,
}

pub async fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    let mut seen = 0;
    while seen <= MAX_DISCARDED_BYTES
        && let Some(Ok(chunk)) = chunks.next().await
    {
        seen += chunk.len();
    }
}

/// The reply to a request whose body ended in `error`.
pub fn unreadable(error: axum::Error) -> ApiError {
    let cause = error.into_inner();
    let status = match cause.downcast_ref() {
        Some(Interrupted::TimedOut(_)) => StatusCode::REQUEST_TIMEOUT,
        Some(Interrupted::ShuttingDown) => StatusCode::SERVICE_UNAVAILABLE,
        None if is_hang_up(&*cause) => return ApiError::client_left(cause),
        None => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, cause)
}

fn is_hang_up(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    let kind = causes.find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
}

pub(super) struct RequestBody {
    incoming: Incoming,
    /// This is `None` once the body has been interrupted.
    interruption: Option<BoxFuture<'static, Interrupted>>,
}

impl RequestBody {
    /// A body that ends in an error if `interruption` happens while it waits for the client.
    pub fn new(incoming: Incoming, interruption: impl Future<Output = Interrupted> + Send + 'static) -> Self {
        Self { incoming, interruption: Some(interruption.boxed()) }
    }
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let Some(interruption) = &mut this.interruption else { return Poll::Ready(None) };
        if let frame @ Poll::Ready(_) = Pin::new(&mut this.incoming).poll_frame(context) {
            return frame.map_err(BoxError::from);
        }
        interruption.poll_unpin(context).map(|cause| {
            this.interruption = None;
            Some(Err(cause.into()))
        })
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
