//! Limiting a request's tokens to what a grammar, or any other rule, allows.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::backend::TokenMask;

/// A mask that has been computing for this long ends its request.
pub(crate) const MASK_TIMEOUT: Duration = Duration::from_secs(2);

/// Says, token by token, which may come next.
///
/// It runs on a worker thread after each token, and should take microseconds. Steps go on without a
/// request whose mask is late. An error, a panic or a mask that takes 2 s ends that request alone.
pub trait Constraint: Send {
    /// The tokens that may come next, or `None` for all.
    fn allowed(&mut self) -> Result<Option<TokenMask>, String>;

    /// `token` came. It is not called for a request's last.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

/// Makes a request generate these tokens, so that its logprobs or logits score them.
#[derive(Debug)]
pub struct Forced(std::vec::IntoIter<u32>);

impl Forced {
    /// After the last, any token may come.
    pub fn new(tokens: Vec<u32>) -> Self {
        Self(tokens.into_iter())
    }
}

impl Constraint for Forced {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        Ok(self.0.as_slice().first().copied().map(TokenMask::only))
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0.next();
        Ok(())
    }
}

/// A sequence's constraint, with the mask for its next token. It outlives a preemption or a restart.
pub(crate) struct Constrained {
    constraint: Box<dyn Constraint>,
    vocab_size: u32,
    pub(super) allowed: Option<TokenMask>,
    /// The latest token, until the constraint has accepted it.
    pub(super) new_token: Option<u32>,
    /// How many of its latest masks in a row were slow, as their workers judged.
    pub slow_streak: u32,
}

/// A constraint whose next mask has been computed, or why it could not be.
pub(crate) type MaskResult = Result<Constrained, String>;

impl Constrained {
    pub fn new(constraint: Box<dyn Constraint>, vocab_size: usize) -> Self {
        Self { constraint, vocab_size: vocab_size as u32, allowed: None, new_token: None, slow_streak: 0 }
    }

    /// Runs the constraint's own code, which may take any time.
    pub fn compute_mask(&mut self) -> Result<(), String> {
        let ask = AssertUnwindSafe(|| {
            self.new_token.take().map_or(Ok(()), |token| self.constraint.accept(token))?;
            self.constraint.allowed()
        });
        self.allowed = catch_unwind(ask).map_err(|_| "it panicked")??;
        let first = |mask: &TokenMask| {
            (0..).zip(mask.words()).find(|(_, word)| **word != 0).map(|(at, word)| 32 * at + word.trailing_zeros())
        };
        let has_token = self.allowed.as_ref().is_none_or(|mask| first(mask).is_some_and(|id| id < self.vocab_size));
        if has_token { Ok(()) } else { Err("it allows no token".into()) }
    }

    pub(super) fn banned(&self) -> impl Iterator<Item = u32> {
        (0..self.vocab_size).filter(|&id| self.allowed.as_ref().is_some_and(|mask| !mask.allows(id)))
    }
}

impl fmt::Debug for Constrained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constrained").finish_non_exhaustive()
    }
}
