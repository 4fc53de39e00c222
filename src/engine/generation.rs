//! The caller's end of a request.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::mpsc::UnboundedReceiver;

use super::command::Command;
use super::error::EngineError;
use super::shared::StopOnDrop;
use super::token::{Output, Token};
use crate::scheduler::RequestId;

/// A request's tokens as they come, ending in one with a [`Finish`](crate::Finish) or in an error.
///
/// Dropping it cancels the request. Not reading it holds up nobody: it keeps at most the request's
/// `max_tokens`. The engine runs for as long as one of these does, unless it is shut down.
#[must_use = "dropping a generation cancels its request"]
pub struct Generation {
    id: RequestId,
    tokens: UnboundedReceiver<Output>,
    engine: Arc<StopOnDrop>,
}

impl Generation {
    pub(super) fn new(id: RequestId, tokens: UnboundedReceiver<Output>, engine: Arc<StopOnDrop>) -> Self {
        Self { id, tokens, engine }
    }

    /// The next token, or `None` after the end. It works on any executor and is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Token, EngineError>> {
        self.tokens.recv().await
    }

    /// [`next`](Self::next) for a hand-written future or stream.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Token, EngineError>>> {
        self.tokens.poll_recv(context)
    }

    /// [`next`](Self::next), blocking the thread.
    pub fn blocking_next(&mut self) -> Option<Result<Token, EngineError>> {
        pollster::block_on(self.next())
    }

    /// All the tokens that are left.
    pub async fn collect(mut self) -> Result<Vec<Token>, EngineError> {
        let mut tokens = Vec::new();
        while let Some(token) = self.next().await {
            tokens.push(token?);
        }
        Ok(tokens)
    }

    /// [`collect`](Self::collect), blocking the thread.
    pub fn wait(self) -> Result<Vec<Token>, EngineError> {
        pollster::block_on(self.collect())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.tokens.is_closed()
            && let Some(loaded) = self.engine.0.loaded.get()
        {
            let _ = loaded.step_loop.cast(Command::Cancel(self.id));
        }
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("id", &self.id).finish_non_exhaustive()
    }
}
