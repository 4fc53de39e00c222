//! The caller's end of a request.

use std::fmt;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::error::EngineError;
use super::request::{ScoresResult, Token, TokenResult};
use super::shared::{Command, StopOnDrop};
use crate::backend::ScoredToken;
use crate::scheduler::RequestId;

/// A request's tokens as they come, ending in one with a [`Finish`](crate::Finish) or in an error.
///
/// Dropping it cancels the request. Not reading it holds up nobody: it keeps at most the request's
/// `max_tokens`. The engine runs for as long as one of these does, unless it is shut down.
#[must_use = "dropping a generation cancels its request"]
pub struct Generation {
    pub(super) id: RequestId,
    pub(super) tokens: UnboundedReceiver<TokenResult>,
    pub(super) prompt_logprobs: Option<oneshot::Receiver<ScoresResult>>,
    pub(super) engine: Arc<StopOnDrop>,
}

impl Generation {
    /// The logprobs of the prompt's tokens from the second on, since nothing predicts the first. They are
    /// ready before the first output token. The list is empty unless
    /// [`Request::prompt_logprobs`](crate::Request::prompt_logprobs) asked for them and this is the first call.
    pub fn prompt_logprobs(&mut self) -> impl Future<Output = Result<Vec<ScoredToken>, EngineError>> + Send + use<> {
        let receiver = self.prompt_logprobs.take();
        async move {
            let Some(receiver) = receiver else { return Ok(Vec::new()) };
            receiver.await.unwrap_or(Err(EngineError::Stopped))
        }
    }

    /// [`prompt_logprobs`](Self::prompt_logprobs), blocking the thread.
    pub fn blocking_prompt_logprobs(&mut self) -> Result<Vec<ScoredToken>, EngineError> {
        pollster::block_on(self.prompt_logprobs())
    }

    /// The next token, or `None` after the end. It works on any executor and is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Token, EngineError>> {
        self.tokens.recv().await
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
