//! Writing running sequences into a step, and remembering what each row was for.

use std::ops::Range;

use stepwatch_timing::Nanos;

use super::pool::{Allocation, Pool};
use super::sequence::{RequestId, Sequence};
use crate::backend::{Row, StateSave, Step};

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
}

impl Running {
    pub fn new(sequence: Sequence, allocation: Allocation) -> Self {
        Self { sequence, planned: allocation.cached_tokens, allocation, result_index: 0 }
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

    /// Estimates its remaining output tokens. An answer that a stop token can end is assumed to be half done.
    pub fn likely_remaining(&self) -> usize {
        let (generated, remaining) = self.progress();
        if self.sequence.stop_tokens.is_empty() { remaining } else { remaining.min(generated.max(SHORT_ANSWER)) }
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
}

impl Batch {
    /// An empty batch, with capacity for a decode row for each of `running`.
    pub fn new(number: u64, running: &[Running]) -> Self {
        let rows = running.len();
        let pages = running.iter().map(|running| running.allocation.pages.len() + 1).sum();
        let step = Step {
            number,
            rows: Vec::with_capacity(rows),
            tokens: Vec::with_capacity(rows),
            pages: Vec::with_capacity(pages),
        };
        Self { step, pending: Vec::with_capacity(rows), results: 0 }
    }

    /// Adds a row for the next `count` tokens of `running`, whose pages already cover them.
    pub fn add(&mut self, running: &mut Running, count: usize, pool: &mut Pool) {
        let Running { sequence, allocation, planned, result_index } = running;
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

        self.step.rows.push(Row {
            tokens: append(&mut self.step.tokens, known.unwrap_or(&[0])),
            position: positions.start,
            carried: known.is_none().then_some(*result_index),
            slot: allocation.slot,
            resume_from: resumed_snapshot.or((positions.start > 0).then_some(allocation.slot)),
            saves: saves.clone(),
            sample,
            earlier_samples,
            pages: append(&mut self.step.pages, &allocation.pages),
        });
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

fn append(all: &mut Vec<u32>, more: &[u32]) -> Range<usize> {
    all.extend_from_slice(more);
    all.len() - more.len()..all.len()
}
