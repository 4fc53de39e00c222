//! A request's body that does not wait for ever.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::BoxError;
use axum::body::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::server::body::Interrupted;

pub(super) struct RequestBody {
    incoming: Incoming,
    /// `None` once it has happened.
    interruption: Option<BoxFuture<'static, Interrupted>>,
}

impl RequestBody {
    /// A body that ends in an error if `interruption` happens while it waits for the client.
    pub fn new(incoming: Incoming, interruption: impl Future<Output = Interrupted> + Send + 'static) -> Self {
        Self { incoming, interruption: Some(interruption.boxed()) }
    }
}

impl Body for RequestBody {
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
