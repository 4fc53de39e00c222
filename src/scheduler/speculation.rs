//! Comparing a row's drafts with the tokens that the model chose.
//!
//! A token is always the model's own choice at its position, so drafts decide only how many tokens a step gives.

use std::collections::VecDeque;

use crate::backend::{Sampled, Verification};

#[derive(Debug, Default)]
pub(super) struct Unverified {
    drafter: usize,
    /// Each draft, with the result that follows it.
    drafts: VecDeque<(u32, Sampled)>,
}

impl Unverified {
    pub fn new(Verification { drafter, drafts, results, .. }: Verification) -> Self {
        Self { drafter, drafts: drafts.into_iter().zip(results).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.drafts.is_empty()
    }

    /// Gives the drafter of the next draft, and whether that is `token`. If it is not, all drafts are dropped.
    pub fn compare(&mut self, token: u32) -> Option<(usize, bool)> {
        let is_right = self.drafts.front()?.0 == token;
        if !is_right {
            self.drafts.clear();
        }
        Some((self.drafter, is_right))
    }

    /// The result after the draft that was last found right.
    pub fn take_next(&mut self) -> Option<Sampled> {
        self.drafts.pop_front().map(|(_, result)| result)
    }
}
