//! Drafting with a smaller model that has the same vocabulary.
//!
//! The draft model has a KV pool of its own, with the page numbers of the large model's. So it shares cached prefixes as
//! that does, and needs no scheduling. It runs whole on the first rank, since its heads seldom divide as the large model's.

use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

use super::{Draft, Drafter, Outputs};
use crate::backend::cpu::runtime::RankHandle;
use crate::backend::{
    Backend, BackendError, MAX_DEPTH, MAX_DRAFTERS, PAGE_TOKENS, Probe, RankSetup, Row, Sample, Sampled, Step,
};

/// A decode step lets it read this many tokens of a sequence that it has fallen behind with.
const CATCH_UP_TOKENS: usize = 2 * (MAX_DEPTH + 1);
/// It gives up on a sequence that it is further behind with, as catching up would cost more than drafts save.
const MAX_BACKLOG: usize = 512;

pub struct DraftModel {
    /// `None` on every rank but the first.
    reader: Option<Reader>,
    collectives: Option<Rc<RankHandle>>,
}

/// The model, and what it has read.
struct Reader {
    backend: Box<dyn Backend>,
    probe: Probe,
    step_tokens: usize,
    /// The size of the large model's vocabulary, which may have less padding.
    vocab: usize,
    /// How many of each page's first positions hold the keys and values of the large model's tokens.
    page_lens: Vec<u8>,
    /// For a hybrid, how many tokens the state in each slot has absorbed. Drafts go into a second slot.
    absorbed: Option<Vec<usize>>,
    /// For each slot, the position after the last that this step's drafting read.
    drafted_until: Vec<usize>,
}

impl DraftModel {
    /// The setup of the draft model's one rank, beside a large model with this `setup` and a pool of `pages`.
    pub fn setup(setup: &RankSetup, pages: usize) -> RankSetup {
        RankSetup {
            rank: 0,
            ranks: 1,
            max_batch: 2 * setup.max_batch,
            step_tokens: setup.step_tokens.max(2 * CATCH_UP_TOKENS),
            kv_tokens: Some(pages * PAGE_TOKENS),
            prefix_cache: false,
            ..setup.clone()
        }
    }

    /// `backend` was built with `setup`, on the first rank alone. `collectives` is set if there are several.
    pub fn new(
        backend: Option<Box<dyn Backend>>,
        setup: &RankSetup,
        vocab: usize,
        collectives: Option<Rc<RankHandle>>,
    ) -> Self {
        let reader = backend.map(|backend| {
            let memory = backend.info().memory;
            Reader {
                backend,
                probe: Probe::detached(setup),
                step_tokens: setup.step_tokens,
                vocab,
                page_lens: vec![0; memory.pages().unwrap_or(0)],
                absorbed: memory.snapshots().map(|_| vec![0; setup.max_batch / 2]),
                drafted_until: vec![0; setup.max_batch / 2],
            }
        });
        Self { reader, collectives }
    }
}

impl Drafter for DraftModel {
    fn draft(&mut self, step: &Step, drafts: &mut [Draft]) -> Result<(), BackendError> {
        self.reader.iter_mut().try_for_each(|reader| reader.draft(step, drafts))?;
        let Some(collectives) = &self.collectives else { return Ok(()) };
        let ended = drafts.iter().flat_map(|draft| draft.tokens.iter().copied().chain([Sampled::NO_TOKEN]));
        collectives.all_gather(&ended.map(f32::from_bits).collect::<Vec<_>>())?;
        collectives.read(0, |words| {
            for (draft, tokens) in
                drafts.iter_mut().zip(bytemuck::cast_slice(words).split(|&id| id == Sampled::NO_TOKEN))
            {
                draft.tokens = tokens.to_vec();
            }
        });
        Ok(())
    }

    fn follow(&mut self, step: &Step, sequences: &[Vec<u32>], _: Outputs) -> Result<(), BackendError> {
        self.reader.iter_mut().try_for_each(|reader| reader.follow(step, sequences))?;
        // The other ranks wait here, or the first would be blamed for their wait in the next collective.
        self.collectives.iter().try_for_each(|collectives| collectives.all_gather(&[]))
    }
}

/// A step of the draft model in the making.
#[derive(Default)]
struct Reading {
    step: Step,
    written_pages: HashSet<u32>,
}

impl Reader {
    fn draft(&mut self, step: &Step, drafts: &mut [Draft]) -> Result<(), BackendError> {
        let mut reading = Reading::default();
        let mut open = Vec::new();
        for draft in drafts {
            let pages = step.pages(draft.row);
            let sample = draft.next_sample();
            if self.catch_up(&mut reading, draft.row, pages, draft.sequence, CATCH_UP_TOKENS, Some(sample)) {
                open.push(draft);
            }
        }
        while !reading.step.rows().is_empty() {
            for (draft, sampled) in open.iter_mut().zip(self.run(&reading.step)?) {
                self.drafted_until[draft.row.slot as usize] = draft.sequence.len() + draft.tokens.len();
                draft.push(&sampled, self.vocab);
            }
            open.retain(|draft| draft.is_open());
            reading = Reading::default();
            for draft in &open {
                let own = draft.row.slot;
                let second = own + self.drafted_until.len() as u32;
                let row = Row {
                    resume_from: Some(if draft.tokens.len() == 1 { own } else { second }),
                    sample: Some(draft.next_sample()),
                    ..Row::new(draft.row.position + draft.tokens.len(), second)
                };
                reading.step.push(row, &draft.tokens[draft.tokens.len() - 1..], step.pages(draft.row));
            }
        }
        Ok(())
    }

    fn follow(&mut self, step: &Step, sequences: &[Vec<u32>]) -> Result<(), BackendError> {
        let mut reading = Reading::default();
        for row in step.rows() {
            let slot = row.slot as usize;
            if let Some(absorbed) = self.absorbed.as_mut().filter(|_| row.speculation.cached_prefix.is_some()) {
                absorbed[slot] = 0;
            }
            // Whatever else it has at these positions is of other tokens.
            let same_until = std::mem::take(&mut self.drafted_until[slot]).max(row.position);
            for (page, start) in pages_of(step.pages(row), row.position..row.position + row.tokens.len()) {
                self.page_lens[page] = usize::from(self.page_lens[page]).min(same_until.saturating_sub(start)) as u8;
            }
            let will_draft = row.speculation.samples.is_empty() && row.speculation.depths[MAX_DRAFTERS - 1] > 0;
            if will_draft {
                self.catch_up(
                    &mut reading,
                    row,
                    step.pages(row),
                    &sequences[slot],
                    row.tokens.len() + CATCH_UP_TOKENS,
                    None,
                );
            }
        }
        if !reading.step.rows().is_empty() {
            self.run(&reading.step)?;
        }
        Ok(())
    }

    /// Adds a row for up to `max_tokens` of what it has yet to read of `sequence`. Says whether that reaches the end, in
    /// which case the row has `sample`.
    fn catch_up(
        &self,
        reading: &mut Reading,
        row: &Row,
        pages: &[u32],
        sequence: &[u32],
        max_tokens: usize,
        sample: Option<Sample>,
    ) -> bool {
        let start = self.first_unread(row, pages);
        let count = max_tokens.min(self.step_tokens - reading.step.tokens().len());
        let positions = start..sequence.len().min(start + count);
        // Sequences that share a prefix would write the same pages, so all but one wait for a later step.
        let mut written = pages_of(pages, positions.clone()).map(|(page, _)| page as u32);
        let is_taken = written.clone().any(|page| reading.written_pages.contains(&page));
        if positions.is_empty() || is_taken || row.position - start > MAX_BACKLOG {
            return false;
        }
        reading.written_pages.extend(&mut written);
        let is_whole = positions.end == sequence.len();
        let sample = sample.filter(|_| is_whole);
        reading.step.push(Row { sample, ..Row::new(start, row.slot) }, &sequence[positions], pages);
        is_whole
    }

    fn first_unread(&self, row: &Row, pages: &[u32]) -> usize {
        let ends = pages_of(pages, 0..row.position).map(|(page, start)| (start, usize::from(self.page_lens[page])));
        let in_pages =
            ends.clone().find(|&(_, len)| len < PAGE_TOKENS).map_or(row.position, |(start, len)| start + len);
        // A hybrid can go on only from its state. A page that was swapped for a cached copy then only spoils its drafts.
        self.absorbed.as_ref().map_or(in_pages, |absorbed| absorbed[row.slot as usize]).min(row.position)
    }

    fn run(&mut self, step: &Step) -> Result<Vec<Sampled>, BackendError> {
        for row in step.rows() {
            let end = row.position + row.tokens.len();
            for (page, start) in pages_of(step.pages(row), row.position..end) {
                self.page_lens[page] = self.page_lens[page].max((end - start).min(PAGE_TOKENS) as u8);
            }
            if let Some(absorbed) = self.absorbed.as_mut().and_then(|absorbed| absorbed.get_mut(row.slot as usize)) {
                *absorbed = end;
            }
        }
        self.probe.timeline().clear();
        self.backend.run(step, &mut self.probe)
    }
}

/// The pages that hold `positions`, each with its first position.
fn pages_of(pages: &[u32], positions: Range<usize>) -> impl Iterator<Item = (usize, usize)> + Clone {
    (positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS))
        .map(|index| (pages[index] as usize, index * PAGE_TOKENS))
}
