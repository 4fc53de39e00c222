//! Speculation at the seam: how many tokens a row may draft.
//!
//! A backend drafts at the start of a step, and then reads each row's drafts after its input. It never learns which
//! were accepted: the position of the sequence's next row says where to go on from.

use super::sampling::Sample;

/// The most tokens that one row drafts in a step.
pub(crate) const MAX_DEPTH: usize = 15;

/// A backend has lookup, and perhaps one model beside it.
pub(crate) const MAX_DRAFTERS: usize = 2;

/// How many tokens each drafter may propose for a row. The first drafter that proposes any is the one verified.
pub(crate) type Depths = [usize; MAX_DRAFTERS];

/// A row's part in speculation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Speculation {
    /// A row that prefills never drafts. There a depth says that later rows will, so that the drafter should keep up.
    pub depths: Depths,
    /// How to choose the token after each draft. Their [`seen`](Sample::seen) is left for [`Sample::following`] to fill.
    pub samples: Vec<Sample>,
    /// In a sequence's first row, the tokens before it, which came from the prefix cache.
    pub cached_prefix: Option<Vec<u32>>,
    /// Whether the tokens after drafts need masks, which exist only once the token before is known. The results then
    /// carry logits, for the engine to choose from.
    pub is_constrained: bool,
}
