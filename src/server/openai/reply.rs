//! Sending the choices as they are generated, or all at once.

use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{Stream, StreamExt, stream};

use super::request::ReplyOptions;
use super::response::ResponseBuilder;
use crate::server::completion::{Completion, Delta};
use crate::server::http::{ApiError, run_blocking};

/// It has a comment after 15 s of silence, which keeps a proxy from cutting off a request that is queued.
pub(super) fn event_stream(events: impl Stream<Item = Result<Event, axum::Error>> + Send + 'static) -> Response {
    // nginx would otherwise hold the chunks back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}

pub(super) struct Reply {
    pub options: ReplyOptions,
    pub builder: ResponseBuilder,
    pub completion: Completion,
}

impl Reply {
    pub async fn send(mut self) -> Result<Response, ApiError> {
        if self.options.stream {
            return Ok(event_stream(self.events()));
        }
        let choices = self.completion.collect().await?;
        let write = move || self.completion.memory().json_reply(&self.builder.build(&self.completion, &choices, true));
        Ok(run_blocking(write).await??)
    }

    /// One chunk for each token, even one that adds no text, and none before the first: clients
    /// time the chunks. Nothing is generated here until the client has taken the chunk before.
    fn events(self) -> impl Stream<Item = Result<Event, axum::Error>> {
        let chunks = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            match reply.completion.next().await {
                Ok(Some(delta)) => {
                    reply.completion.release(&delta);
                    Some((reply.chunk(&[delta], reply.options.continuous_usage), Some(reply)))
                }
                Ok(None) => reply.options.include_usage.then(|| (reply.chunk(&[], true), None)),
                Err(error) => Some((Event::default().json_data(ApiError::from(error).body()), None)),
            }
        });
        chunks.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
    }

    fn chunk(&self, deltas: &[Delta], with_usage: bool) -> Result<Event, axum::Error> {
        Event::default().json_data(self.builder.build(&self.completion, deltas, with_usage))
    }
}
