//! What a request is answered with.

use super::error::EngineError;
use crate::backend::{Logprobs, ScoredToken};
use crate::scheduler::Finish;

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Set if [`Sampling::logprobs`](crate::backend::Sampling::logprobs) asked.
    pub logprobs: Option<Logprobs>,
    /// Set if [`Sampling::return_logits`](crate::backend::Sampling::return_logits) asked.
    pub logits: Option<Vec<f32>>,
    /// Set on the last token.
    pub finish: Option<Finish>,
    /// How many of the prompt's tokens came from the prefix cache, or from a request that was
    /// submitted with this one.
    pub cached_tokens: usize,
}

pub(super) type Output = Result<Token, EngineError>;

pub(super) type PromptOutput = Result<Vec<ScoredToken>, EngineError>;
