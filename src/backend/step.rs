//! One ragged batch, as plain data.

use std::ops::Range;

use super::sampling::Sample;
use super::speculation::Speculation;

/// Tokens in a KV page. Position `p` lives in entry `p / PAGE_TOKENS` of its row's page table.
pub const PAGE_TOKENS: usize = 16;

/// The work of one step. Only the engine makes these, and it keeps to what the backend's
/// [`BackendInfo`](super::BackendInfo) allows: every token, page and slot is in range, and nothing
/// that one row writes is read or written by another.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub(crate) number: u64,
    pub(crate) rows: Vec<Row>,
    pub(crate) tokens: Vec<u32>,
    pub(crate) pages: Vec<u32>,
}

impl Step {
    /// The step's number, which rises by one from 0.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// One row for each sequence; never empty.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The rows' input tokens, one row after another.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The page table of `row`, which covers its sequence up to the end of this step.
    pub fn pages(&self, row: &Row) -> &[u32] {
        &self.pages[row.pages.clone()]
    }

    /// Appends `row`, with these inputs and this page table.
    pub(crate) fn push(&mut self, row: Row, tokens: &[u32], pages: &[u32]) {
        let append = |all: &mut Vec<u32>, more: &[u32]| {
            all.extend_from_slice(more);
            all.len() - more.len()..all.len()
        };
        self.rows.push(Row { tokens: append(&mut self.tokens, tokens), pages: append(&mut self.pages, pages), ..row });
    }

    /// Every sample with its row, in the order of the results. A row has at most one, unless the
    /// backend is [multi-position](super::BackendInfo::multi_position).
    pub fn samples(&self) -> impl Iterator<Item = (&Row, &Sample)> + Clone {
        self.rows.iter().flat_map(|row| row.samples().map(move |(_, sample)| (row, sample)))
    }

    /// The same samples, each with the index in [`tokens`](Self::tokens) of the input whose logits it needs.
    /// There can be one for every input, so a backend should compute the logits of a few at a time.
    pub fn samples_by_input(&self) -> impl Iterator<Item = (usize, &Sample)> + Clone {
        self.rows.iter().flat_map(Row::samples)
    }
}

/// One sequence's part of a [`Step`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// Where this row's inputs are in [`Step::tokens`]; never empty.
    pub tokens: Range<usize>,
    /// The position of the first input in its sequence.
    pub position: usize,
    /// If set, the row has one input, and it is not the placeholder in [`Step::tokens`] but the
    /// token of the previous step's result with this index. Only overlapping backends see it.
    pub carried: Option<usize>,
    /// The state slot that holds the sequence after this step.
    pub slot: u32,
    /// The slot that holds it before: `slot` itself, or a snapshot from the prefix cache, which
    /// must stay as it is. `None` means fresh: start from zero, whatever `slot` holds.
    pub resume_from: Option<u32>,
    /// Snapshots to take on the way, in order. Only [hybrid](super::Memory::Hybrid) backends see any.
    pub(crate) saves: Vec<StateSave>,
    /// How to choose the token after the last input. `None` if its logits are not needed.
    pub sample: Option<Sample>,
    /// The same for the inputs just before the last, in order: the final entry is for the last input
    /// but one. Only [multi-position](super::BackendInfo::multi_position) backends see any.
    pub earlier_samples: Vec<Sample>,
    pub(crate) pages: Range<usize>,
    pub(crate) speculation: Speculation,
    /// How many of its last inputs are drafts, which the recurrent state must not absorb yet. The backend adds them.
    pub(crate) drafts: usize,
}

/// A copy of a row's recurrent state, taken in mid-row for the prefix cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StateSave {
    /// How many of the row's inputs the state has absorbed: from 1 to all of them.
    pub after: usize,
    /// The slot to write.
    pub slot: u32,
}

/// A run of tokens that takes recurrent state from one slot to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateSegment {
    /// The inputs, as indices into [`Step::tokens`]. An empty run is a plain copy.
    pub tokens: Range<usize>,
    /// The slot to start from, or `None` for zero.
    pub from: Option<u32>,
    /// The slot to end in.
    pub to: u32,
}

impl Row {
    /// A row in `slot` that continues from it unless `position` is 0, with no sample. [`Step::push`] gives it its inputs.
    pub(crate) fn new(position: usize, slot: u32) -> Self {
        Self {
            tokens: 0..0,
            position,
            carried: None,
            slot,
            resume_from: (position > 0).then_some(slot),
            saves: Vec::new(),
            sample: None,
            earlier_samples: Vec::new(),
            pages: 0..0,
            speculation: Speculation::default(),
            drafts: 0,
        }
    }

    /// Its drafts, as indices into [`Step::tokens`].
    pub(crate) fn draft_inputs(&self) -> Range<usize> {
        self.tokens.end - self.drafts..self.tokens.end
    }

    /// Whether the sequence starts here.
    pub fn is_fresh(&self) -> bool {
        self.resume_from.is_none()
    }

    /// Its samples in order, each with the index of its input in [`Step::tokens`].
    pub fn samples(&self) -> impl Iterator<Item = (usize, &Sample)> + Clone {
        let first_input = self.tokens.end - 1 - self.earlier_samples.len();
        (first_input..).zip(self.earlier_samples.iter().chain(&self.sample))
    }

    /// The row, cut wherever the prefix cache takes a snapshot of its state. Running the segments in order
    /// restores, saves and advances the recurrent state with no other copying.
    pub fn state_segments(&self) -> impl Iterator<Item = StateSegment> {
        let end = StateSave { after: self.tokens.len() - self.drafts, slot: self.slot };
        self.saves.iter().copied().chain([end]).scan((self.tokens.start, self.resume_from), |(start, from), save| {
            let stop = self.tokens.start + save.after;
            let segment = StateSegment { tokens: *start..stop, from: *from, to: save.slot };
            *start = stop;
            *from = Some(save.slot);
            Some(segment)
        })
    }
}
