//! Writing running sequences into a step, and remembering what each row was for.

use std::ops::Range;

use stepwatch_timing::Nanos;

use super::pool::{Allocation, Pool};
use super::sequence::{RequestId, Sequence};
use super::speculation::Unverified;
use crate::backend::{Depths, Row, Speculation, StateSave, Step};

/// An answer that has just begun is expected to have this many more tokens.
const SHORT_ANSWER: usize = 32;

/// A sequence in the batch, with its memory.
#[derive(Debug)]
pub(super) struct Running {
    pub sequence: Sequence,
    pub allocation: Allocation,
    /// Tokens that are cached or in a planned step.
    pub planned: usize,
    /// Where its token is among the results of the last step that sampled it.
    result_index: usize,
    /// The drafts of its latest row that have yet to be compared with its tokens.
    pub unverified: Unverified,
}

impl Running {
    pub fn new(sequence: Sequence, allocation: Allocation) -> Self {
        Self {
            sequence,
            planned: allocation.cached_tokens,
            allocation,
            result_index: 0,
            unverified: Unverified::default(),
        }
    }

    /// Whether its next row feeds back one generated token.
    pub fn is_decoding(&self) -> bool {
        self.sequence.decodes_at(self.planned) && !self.sequence.awaits_mask
    }

    /// Whether its next row prefills its prompt, or what it had generated before a preemption.
    pub fn is_prefilling(&self) -> bool {
        self.unplanned_tokens() > 0 && !self.sequence.decodes_at(self.planned) && !self.sequence.awaits_mask
    }

    /// Its output tokens so far, those still being chosen included, and how many more it may have.
    pub fn progress(&self) -> (usize, usize) {
        let len = (self.planned + 1).max(self.sequence.tokens().len());
        (len - self.sequence.prompt_len, self.sequence.max_len.saturating_sub(len))
    }

    /// Estimates the steps until it ends. An answer that a stop token can end is assumed to be half done, and its drafts
    /// to save the same share of steps as so far.
    pub fn likely_remaining(&self) -> usize {
        let (generated, remaining) = self.progress();
        let can_stop = !self.sequence.stop_tokens.is_empty();
        let tokens = if can_stop { remaining.min(generated.max(SHORT_ANSWER)) } else { remaining };
        tokens - tokens * self.sequence.accepted_tokens / generated.max(1)
    }

    /// Whether it may be preempted so that the first token of `other` is in time.
    pub fn yields_to(&self, other: &Sequence, now: Nanos) -> bool {
        !self.sequence.is_promoted && self.sequence.slo.ttft_target(now) > other.slo.targets.ttft
    }

    /// Whether it is the leader of `other`: it is prefilling their shared prompt, which `other` then finds cached.
    pub fn leads(&self, other: &Sequence) -> bool {
        other.group.is_some()
            && self.sequence.group == other.group
            && self.allocation.has_yet_to_cache(other.group_pages())
    }

    /// Known tokens that are in no step yet: its prompt, and after a preemption its output too.
    pub fn unplanned_tokens(&self) -> usize {
        self.sequence.tokens().len().saturating_sub(self.planned)
    }
}

/// What is needed to apply one row's result. Its sequence may be gone by then.
#[derive(Debug)]
pub(super) struct PendingRow {
    pub id: RequestId,
    /// The number of the [`Allocation`] that it was planned with.
    pub allocation: u64,
    pub positions: Range<usize>,
    /// How many of its results score the prompt. They come first.
    pub scored_tokens: usize,
    /// Whether its last result is an output token.
    pub samples: bool,
    /// Whether the next step cannot be scheduled until that token is known.
    pub blocks_next_step: bool,
    pub saves: Vec<StateSave>,
    resumed_snapshot: Option<u32>,
}

impl PendingRow {
    pub fn pinned_snapshots(&self) -> impl Iterator<Item = u32> {
        self.saves.iter().map(|save| save.slot).chain(self.resumed_snapshot)
    }
}

#[derive(Debug)]
pub(super) struct Batch {
    pub step: Step,
    pub pending: Vec<PendingRow>,
    results: usize,
    /// Whether the backend has drafters, which need every token of a sequence.
    has_drafters: bool,
}

impl Batch {
    /// An empty batch, with capacity for a decode row for each of `running`.
    pub fn new(number: u64, running: &[Running], has_drafters: bool) -> Self {
        let rows = running.len();
        let pages = running.iter().map(|running| running.allocation.pages.len() + 1).sum();
        let step = Step {
            number,
            rows: Vec::with_capacity(rows),
            tokens: Vec::with_capacity(rows),
            pages: Vec::with_capacity(pages),
        };
        Self { step, pending: Vec::with_capacity(rows), results: 0, has_drafters }
    }

    /// Adds a decode row for `running`, whose pages already cover its token and its drafts.
    pub fn decode(&mut self, running: &mut Running, depths: Depths, pool: &mut Pool) {
        let drafts = (running.planned + 2..).take(depths.into_iter().fold(0, usize::max));
        let samples = drafts.map(|position| running.sequence.bare_sample(position)).collect();
        self.add(running, 1, Speculation { depths, samples, ..Speculation::default() }, pool);
    }

    /// Adds a row for the next `count` tokens of `running`, whose pages already cover them.
    pub fn prefill(&mut self, running: &mut Running, count: usize, later_depths: Depths, pool: &mut Pool) {
        self.add(running, count, Speculation { depths: later_depths, ..Speculation::default() }, pool);
    }

    fn add(&mut self, running: &mut Running, count: usize, speculation: Speculation, pool: &mut Pool) {
        let Running { sequence, allocation, planned, result_index, .. } = running;
        let positions = *planned..*planned + count;
        let known = sequence.tokens().get(positions.clone());
        let samples = (sequence.tokens().len()..sequence.max_len).contains(&positions.end);
        let mut earlier_samples = sequence.scoring_samples(&positions);
        let scored_tokens = earlier_samples.len();
        let sample = if positions.end < sequence.prompt_len {
            // The last input of a chunk scores the first token of the next chunk.
            earlier_samples.pop()
        } else {
            samples.then(|| sequence.sample(positions.end))
        };
        let saves = pool.saves(allocation, &positions);
        let resumed_snapshot = allocation.snapshot.take();

        let has_prefix = self.has_drafters && positions.start == allocation.cached_tokens;
        let speculation = Speculation {
            cached_prefix: has_prefix.then(|| sequence.tokens()[..positions.start].to_vec()),
            is_constrained: sequence.constrained.is_some(),
            ..speculation
        };
        let row = Row {
            carried: known.is_none().then_some(*result_index),
            resume_from: resumed_snapshot.or((positions.start > 0).then_some(allocation.slot)),
            saves: saves.clone(),
            sample,
            earlier_samples,
            speculation,
            ..Row::new(positions.start, allocation.slot)
        };
        self.step.push(row, known.unwrap_or(&[0]), &allocation.pages);
        self.results += scored_tokens;
        if samples {
            *result_index = self.results;
            self.results += 1;
        }
        *planned = positions.end;
        self.pending.push(PendingRow {
            id: sequence.id,
            allocation: allocation.number,
            positions,
            samples,
            scored_tokens,
            blocks_next_step: samples && sequence.needs_previous_token(),
            saves,
            resumed_snapshot,
        });
    }
}
