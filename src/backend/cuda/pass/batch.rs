//! The layout of a step's inputs and sampled tokens on the device, which matches `kernels/batch.cuh`.

use bytemuck::{Pod, Zeroable};

use super::splits::{Split, Splitter};
use super::workspace::{Limits, Shape, padded};
use crate::backend::cuda::driver::{Ptr, Result};
use crate::backend::{self, BackendError, Logprobs, PAGE_TOKENS, Row, Sampled, Sampling, Step};

const NONE: u32 = u32::MAX;

/// The size of the largest batch, without its adjustments.
pub fn max_batch_words(limits: &Limits, splitter: &Splitter) -> usize {
    let per_token = size_of::<InputToken>() + size_of::<Segment>();
    let page_table = limits.context.div_ceil(PAGE_TOKENS) * size_of::<u32>();
    let per_row = size_of::<Table>() + size_of::<Segment>() + size_of::<Sample>() + page_table;
    let splits = splitter.max_splits(limits.tokens) * size_of::<Split>();
    (size_of::<Header>() + limits.tokens * per_token + limits.rows * per_row + splits) / size_of::<u32>()
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Table {
    offset: u32,
    count: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    adjustments: u64,
    number: u64,
    tokens: Table,
    rows: Table,
    splits: Table,
    samples: Table,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct InputToken {
    id: u32,
    carried: u32,
    position: u32,
    row_start: u32,
    pages: Table,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Segment {
    start: u32,
    end: u32,
    from: u32,
    to: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Sample {
    token: u32,
    logprobs: u32,
    top_k: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    draw: f32,
    biases: Table,
    seen: Table,
    allowed: Table,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct SampledToken {
    id: u32,
    logprob: f32,
    top_ids: [u32; Sampling::MAX_LOGPROBS],
    top_logprobs: [f32; Sampling::MAX_LOGPROBS],
}

impl SampledToken {
    pub fn sampled(&self, options: &Sampling, vocab: usize) -> Sampled {
        let top = |count| self.top_ids.into_iter().zip(self.top_logprobs).take(alternatives(count, vocab)).collect();
        let asked = options.logprobs.filter(|_| self.id != Sampled::NO_TOKEN);
        let logprobs = asked.map(|count| Logprobs { chosen: self.logprob, top: top(count) });
        Sampled { logprobs, ..Sampled::new(self.id) }
    }
}

fn alternatives(asked: usize, vocab: usize) -> usize {
    asked.min(Sampling::MAX_LOGPROBS).min(vocab)
}

#[derive(Default)]
pub struct Packed {
    pub batch: Vec<u32>,
    /// The samples' biases, seen tokens and masks. Room for the worst case would take hundreds of megabytes.
    pub adjustments: Vec<u32>,
}

impl Packed {
    /// Tells the batch where its adjustments will be.
    pub fn point_at(&mut self, adjustments: Ptr<u32>) {
        self.batch[..2].copy_from_slice(bytemuck::cast_slice(&[adjustments.0]));
    }
}

/// Lays steps out, and refuses any that would take a kernel outside the rank's memory.
pub struct BatchPacker {
    limits: Limits,
    splitter: Splitter,
    pages: usize,
    slots: usize,
    tokens: Vec<InputToken>,
    rows: Vec<Table>,
    splits: Vec<Split>,
    samples: Vec<Sample>,
}

impl BatchPacker {
    pub fn new(limits: Limits, splitter: Splitter, pages: usize, slots: usize) -> Self {
        Self {
            limits,
            splitter,
            pages,
            slots,
            tokens: Vec::new(),
            rows: Vec::new(),
            splits: Vec::new(),
            samples: Vec::new(),
        }
    }

    pub fn pack(&mut self, step: &Step, packed: &mut Packed) -> Result<Shape> {
        require(step.tokens().len() <= self.limits.tokens && step.rows().len() <= self.limits.rows, "size")?;
        packed.batch.clear();
        packed.adjustments.clear();
        push(&mut packed.batch, [Header::zeroed()]);
        self.tokens.clear();
        self.rows.clear();
        self.samples.clear();
        step.rows().iter().try_for_each(|row| self.pack_row(step, row, packed))?;
        self.splitter.plan(step.rows(), &mut self.splits);

        let words = &mut packed.batch;
        let header = Header {
            adjustments: 0,
            number: step.number(),
            tokens: push(words, self.tokens.iter().copied()),
            rows: push(words, self.rows.iter().copied()),
            splits: push(words, self.splits.iter().copied()),
            samples: push(words, self.samples.iter().copied()),
        };
        words[..size_of::<Header>() / 4].copy_from_slice(bytemuck::cast_slice(&[header]));
        require(words.len() <= max_batch_words(&self.limits, &self.splitter), "size")?;
        Ok(Shape {
            tokens: padded(self.tokens.len()),
            rows: self.rows.len(),
            splits: self.splits.len(),
            samples: padded(self.samples.len()),
            is_decode: self.tokens.len() == self.rows.len(),
        })
    }

    fn pack_row(&mut self, step: &Step, row: &Row, packed: &mut Packed) -> Result {
        let table = step.pages(row).get(..(row.position + row.tokens.len()).div_ceil(PAGE_TOKENS));
        require(table.is_some_and(|table| table.iter().all(|&page| (page as usize) < self.pages)), "page table")?;
        require(row.carried.is_none_or(|index| index < self.limits.rows), "carried token")?;
        let slots = row.state_segments().flat_map(|segment| segment.from.into_iter().chain([segment.to]));
        require(slots.max().is_some_and(|slot| (slot as usize) < self.slots), "state slot")?;

        let pages = push(&mut packed.batch, table.unwrap_or_default().iter().copied());
        let carried = row.carried.map_or(NONE, |index| index as u32);
        let row_start = row.tokens.start as u32;
        let inputs = step.tokens()[row.tokens.clone()].iter().zip(row.position as u32..);
        self.tokens.extend(inputs.map(|(&id, position)| InputToken { id, carried, position, row_start, pages }));
        let segments = row.state_segments().map(|segment| Segment {
            start: segment.tokens.start as u32,
            end: segment.tokens.end as u32,
            from: segment.from.unwrap_or(NONE),
            to: segment.to,
        });
        self.rows.push(push(&mut packed.batch, segments));
        row.sample.as_ref().map_or(Ok(()), |sample| self.pack_sample(sample, &mut packed.adjustments))
    }

    /// Packs the sampling options for the last token that was packed.
    fn pack_sample(&mut self, sample: &backend::Sample, adjustments: &mut Vec<u32>) -> Result {
        let options = &*sample.options;
        let vocab = self.limits.vocab;
        let mut ids = options.logit_bias.iter().map(|&(id, _)| id).chain(sample.seen.iter().map(|seen| seen.token));
        require(ids.all(|id| (id as usize) < vocab), "token id")?;
        self.samples.push(Sample {
            token: self.tokens.len() as u32 - 1,
            logprobs: options.logprobs.map_or(NONE, |count| alternatives(count, vocab) as u32),
            top_k: if options.top_k < vocab { options.top_k as u32 } else { 0 },
            temperature: if options.is_greedy() { 0.0 } else { options.temperature },
            top_p: options.top_p,
            min_p: options.min_p,
            repetition_penalty: options.repetition_penalty,
            frequency_penalty: options.frequency_penalty,
            presence_penalty: options.presence_penalty,
            draw: sample.draw,
            biases: push(adjustments, options.logit_bias.iter().map(|&(id, amount)| [id, amount.to_bits()])),
            seen: push(adjustments, sample.seen.iter().map(|seen| [seen.token, seen.generated])),
            allowed: push(adjustments, sample.allowed.iter().flat_map(|mask| mask.words()).copied()),
        });
        Ok(())
    }
}

fn push<T: Pod>(words: &mut Vec<u32>, entries: impl IntoIterator<Item = T>) -> Table {
    let mut table = Table { offset: words.len() as u32, count: 0 };
    for entry in entries {
        words.extend_from_slice(bytemuck::cast_slice(&[entry]));
        table.count += 1;
    }
    table
}

fn require(holds: bool, what: &str) -> Result {
    if holds { Ok(()) } else { Err(BackendError::Failed(format!("a step's {what} is beyond what this rank holds"))) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Model;

    fn splitter() -> Splitter {
        Splitter::new(&Model::random("benches/shapes/qwen3.5-0.8b").unwrap().config().attention, 132)
    }

    #[test]
    fn the_batch_buffer_holds_little_but_page_tables() {
        let limits = Limits { tokens: 512, rows: 64, context: 262_144, vocab: 248_320 };
        let page_tables = 64 * 262_144 / PAGE_TOKENS;
        assert!(max_batch_words(&limits, &splitter()) < page_tables + (1 << 14));
    }

    #[test]
    fn a_step_that_reaches_outside_the_pools_is_refused() {
        let pack = |change: fn(&mut Step)| {
            let row = Row { resume_from: Some(0), tokens: 0..2, pages: 0..2, ..Row::new(15, 1) };
            let mut step = Step { number: 0, rows: vec![row], tokens: vec![5, 6], pages: vec![3, 0] };
            change(&mut step);
            let mut packer = BatchPacker::new(Limits { tokens: 2, rows: 1, context: 64, vocab: 8 }, splitter(), 4, 2);
            packer.pack(&step, &mut Packed::default()).err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(pack(|_| ()), "");
        assert!(pack(|step| step.pages[1] = 4).contains("page table"));
        assert!(pack(|step| step.rows[0].position = 31).contains("page table"));
        assert!(pack(|step| step.rows[0].resume_from = Some(2)).contains("state slot"));
        assert!(pack(|step| step.rows[0].carried = Some(1)).contains("carried token"));
        assert!(pack(|step| step.tokens.push(7)).contains("size"));
    }
}
