//! Drafting from a request's own tokens: what followed the last time that it ended as it does now.

use std::fmt;
use std::sync::Arc;

use super::{Draft, Drafter};
use crate::backend::{BackendError, Step};

/// A longer match than this is no better evidence.
const MAX_MATCH: usize = 24;

/// Guesses up to this many tokens that follow a sequence. All ranks must get the same answer.
#[doc(hidden)]
#[derive(Clone)]
pub struct Guess(pub Arc<GuessFn>);

type GuessFn = dyn Fn(&[u32], usize) -> Vec<u32> + Send + Sync;

impl fmt::Debug for Guess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guess")
    }
}

/// A drafter that needs nothing but a sequence's tokens.
pub struct TokenDrafter(pub Guess);

impl Drafter for TokenDrafter {
    fn draft(&mut self, _: &Step, drafts: &mut [Draft]) -> Result<(), BackendError> {
        drafts.iter_mut().for_each(|draft| draft.tokens = (self.0.0)(draft.sequence, draft.depth));
        Ok(())
    }

    fn is_model(&self) -> bool {
        false
    }
}

/// Takes the longest match of at least `min_match` tokens, and of equal ones the latest.
pub fn lookup(min_match: usize) -> Guess {
    Guess(Arc::new(move |sequence, depth| {
        let Some((end, len)) = longest_match(sequence).filter(|&(_, len)| len >= min_match) else { return Vec::new() };
        // A short match seldom goes on for long. One that runs into the present is a repetition, and goes round again.
        sequence[end..].iter().cycle().take(depth.min(len)).copied().collect()
    }))
}

/// Where an earlier copy of the sequence's end stops, and how long it is.
fn longest_match(sequence: &[u32]) -> Option<(usize, usize)> {
    let (&last, earlier) = sequence.split_last()?;
    let mut best: Option<(usize, usize)> = None;
    for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, &token)| token == last) {
        let pairs = sequence[..=at].iter().rev().zip(sequence.iter().rev()).take(MAX_MATCH);
        let len = pairs.take_while(|(a, b)| a == b).count();
        if best.is_none_or(|(_, longest)| len > longest) {
            best = Some((at + 1, len));
        }
        if len == MAX_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued_for_as_long_as_it_is() {
        let guess = |sequence: &[u32], depth| lookup(2).0(sequence, depth);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3], 9), [4, 5, 6]);
        assert_eq!(guess(&[2, 3, 4, 9, 2, 3, 8, 7, 2, 3], 1), [8]);
        assert_eq!(guess(&[5, 6, 5, 6, 5, 6, 5], 9), [6, 5, 6, 5, 6]);
        assert!(guess(&[3, 4, 1, 3], 9).is_empty());
    }
}
