//! Gated DeltaNet. Prefill uses the same recurrence as decode, so chunking a prompt does not change the result.
//!
//! A slot holds, for each layer, the conv history `[tap][channel]` and then the state
//! `[head][column vector][key dimension]`. Columns are independent, so sixteen of them at a time stay in
//! the first-level cache while all of a row's tokens pass.
//!
//! An update cannot be undone, so drafts pass through a copy of those columns, and the slot keeps only their small
//! inputs. The sequence's next row first replays those that were accepted, with the same arithmetic and so the same bits.

use std::ops::Range;

use crate::backend::cpu::activations::ACTIVATIONS;
use crate::backend::cpu::matmul::PackedWeights;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, ThreadPool, nth, range_at};
use crate::backend::cpu::simd::math::{rms_norm, scale, silu, sum_of_squares, vectors, vectors_mut};
use crate::backend::cpu::simd::{LANES, Simd, Vector, prefetch};
use crate::backend::{BackendError, Row, StateSegment, Step};
use crate::config_error::Advice;
use crate::model::{Config, DeltaNet, DeltaShape, LayerKind};

/// The number of convolution channels in one task.
const CHANNELS: usize = 1024;

/// Fixed by the architecture, unlike the norms' epsilon.
const L2_NORM_EPS: f32 = 1e-6;

pub struct DeltaState {
    shape: DeltaShape,
    slots: Buffer<f32>,
    slot_len: usize,
    /// The conv's output for each token: queries, keys and values.
    convolved: Buffer<f32>,
    layers: usize,
    /// The drafts of each slot's latest row.
    drafts: Vec<DraftLog>,
    /// For each of the step's rows, the drafts of its previous row that were accepted.
    accepted: Vec<DraftLog>,
}

/// What the drafts of one row gave each layer, as `[draft][layer]`. An entry has the conv's input, and then the inputs of
/// the recurrence: the conv's output, each head's β and each head's decay.
#[derive(Default)]
struct DraftLog {
    first_position: usize,
    entries: Vec<f32>,
}

/// One token's inputs to the recurrence.
#[derive(Clone, Copy)]
struct TokenInputs<'a> {
    convolved: &'a [f32],
    gates: &'a [f32],
}

/// What the operations of one layer have in common.
pub struct DeltaPass<'a, S> {
    pub simd: S,
    pub threads: &'a ThreadPool,
    pub step: &'a Step,
    pub layer: &'a DeltaNet<PackedWeights>,
    pub projected: &'a mut [f32],
    /// The stride between tokens in `projected`.
    pub width: usize,
}

impl DeltaState {
    pub fn new(config: &Config, slots: usize, step_tokens: usize) -> Result<Self, BackendError> {
        let slot_len = config.state_entries_per_slot();
        Ok(Self {
            shape: config.delta,
            slots: Buffer::new(slots * slot_len, Advice::new("recurrent state; lower max_batch", &["max_batch"]))?
                .with_huge_pages(),
            slot_len,
            convolved: Buffer::new(step_tokens * config.delta.channels(), ACTIVATIONS)?,
            layers: config.layer_count(LayerKind::DeltaNet),
            drafts: (0..slots).map(|_| DraftLog::default()).collect(),
            accepted: Vec::new(),
        })
    }

    /// Finds from each row's position how many of the drafts before it were accepted.
    pub fn begin(&mut self, step: &Step) {
        self.accepted.clear();
        let draft_len = self.layers * log_entry_len(&self.shape);
        for row in step.rows().iter().filter(|_| self.layers > 0) {
            let next = DraftLog { first_position: row.position + row.tokens.len() - row.drafts, entries: Vec::new() };
            let log = &mut self.drafts[row.slot as usize];
            let mut accepted = std::mem::replace(log, next);
            log.entries = vec![0.0; row.drafts * draft_len];
            let count = if row.resume_from == Some(row.slot) {
                row.position.saturating_sub(accepted.first_position)
            } else {
                0
            };
            accepted.entries.truncate(count * draft_len);
            self.accepted.push(accepted);
        }
    }

    /// Keeps what the step's drafts give `layer`, once the gates are known.
    fn log_drafts(&mut self, step: &Step, layer: usize, projected: &[f32], width: usize) {
        let shape = self.shape;
        let entry_len = log_entry_len(&shape);
        for row in step.rows() {
            let entries =
                self.drafts[row.slot as usize].entries.chunks_exact_mut(entry_len).skip(layer).step_by(self.layers);
            for (token, entry) in row.draft_inputs().zip(entries) {
                let projected = &projected[nth(token, width)];
                let (conv_input, rest) = entry.split_at_mut(shape.channels());
                let (convolved, gates) = rest.split_at_mut(shape.channels());
                conv_input.copy_from_slice(&projected[..shape.channels()]);
                convolved.copy_from_slice(&self.convolved[nth(token, shape.channels())]);
                gates.copy_from_slice(&projected[shape.b_at()..shape.projected_width()]);
            }
        }
    }

    pub fn convolve<S: Simd>(&mut self, pass: DeltaPass<S>) {
        let DeltaPass { simd, threads, step, layer, projected, width } = pass;
        let taps = self.shape.taps;
        let channels = self.shape.channels();
        let history_at = self.layer_at(layer);
        let slots = DisjointRows::new(&mut self.slots, self.slot_len);
        let out = DisjointRows::new(&mut self.convolved, channels);
        let blocks = channels.div_ceil(CHANNELS);
        let projected = &*projected;
        let Self { shape, layers, ref accepted, .. } = *self;
        threads.run(step.rows().len() * blocks, |task| {
            let row = &step.rows()[task / blocks];
            let first = task % blocks * CHANNELS;
            let block = first..channels.min(first + CHANNELS);
            let kept = |age: usize| range_at(history_at + age * channels + first, block.len());
            for entry in accepted[task / blocks].of_layer(&shape, layers, layer.index) {
                for age in 0..taps - 1 {
                    // SAFETY: this task alone has these channels of the row's slot, and the two entries differ.
                    unsafe {
                        let next = if age + 2 < taps {
                            slots.read(row.slot as usize, kept(age + 1))
                        } else {
                            &entry[block.clone()]
                        };
                        slots.part(row.slot as usize, kept(age)).copy_from_slice(next);
                    }
                }
            }
            for (segment, is_kept) in segments(row) {
                // The inputs in order of time: the history, then the segment's tokens.
                let input = |time: usize| match time.checked_sub(taps - 1) {
                    Some(token) => &projected[(segment.tokens.start + token) * width..][block.clone()],
                    // SAFETY: this task alone has these channels of the row's slots, and writes
                    // only older entries while it reads this one.
                    None => unsafe { slots.read(segment.to as usize, kept(time)) },
                };
                // SAFETY: as above.
                (0..taps - 1).for_each(|age| _ = unsafe { start_segment(&slots, &segment, kept(age)) });
                for (time, token) in segment.tokens.clone().enumerate() {
                    let mut terms = [(&[][..], &[][..]); DeltaShape::MAX_TAPS];
                    for (tap, term) in terms[..taps].iter_mut().enumerate() {
                        *term = (vectors(input(time + tap)), vectors(&layer.conv[tap * channels..][block.clone()]));
                    }
                    // SAFETY: this task alone has these channels of the row's tokens.
                    convolve_token(simd, &terms[..taps], unsafe { out.part(token, block.clone()) });
                }
                for age in (0..taps - 1).filter(|_| is_kept && !segment.tokens.is_empty()) {
                    // SAFETY: as for `input`, whose entry is a later one.
                    unsafe { slots.part(segment.to as usize, kept(age)) }
                        .copy_from_slice(input(age + segment.tokens.len()));
                }
            }
        });
    }

    /// Scales queries and keys, and replaces `b` with the write strength β and `a` with the decay.
    pub fn gate<S: Simd>(&mut self, pass: DeltaPass<S>) {
        let DeltaPass { simd, threads, step, layer, projected, width } = pass;
        let shape = self.shape;
        let convolved = DisjointRows::new(&mut self.convolved, shape.channels());
        let projected = DisjointRows::new(projected, width);
        threads.run(step.tokens().len(), |token| {
            // SAFETY: each task has its own token.
            let (convolved, projected) = unsafe { (convolved.row(token), projected.row(token)) };
            simd.enable(
                #[inline(always)]
                || {
                    for (index, head) in convolved[..shape.values_at()].chunks_exact_mut(shape.key_dim).enumerate() {
                        let length = if index < shape.key_heads { (shape.key_dim as f32).sqrt().recip() } else { 1.0 };
                        scale(head, length / (sum_of_squares(simd, head) + L2_NORM_EPS).sqrt());
                    }
                },
            );
            for head in 0..shape.value_heads {
                let b = projected[shape.b_at() + head];
                let a = projected[shape.a_at() + head] + layer.dt_bias[head];
                let softplus = if a > 20.0 { a } else { a.exp().ln_1p() };
                projected[shape.b_at() + head] = (1.0 + (-b).exp()).recip();
                projected[shape.a_at() + head] = (-layer.decay_rate[head] * softplus).exp();
            }
        });
    }

    pub fn recur<S: Simd>(&mut self, pass: DeltaPass<S>, mixed: DisjointRows<f32>) {
        let DeltaPass { simd, threads, step, layer, projected, width } = pass;
        self.log_drafts(step, layer.index, projected, width);
        let state_at = self.layer_at(layer) + self.shape.history_len();
        let slots = DisjointRows::new(&mut self.slots, self.slot_len);
        let Self { shape, layers, ref accepted, .. } = *self;
        let convolved = &*self.convolved;
        let projected = &*projected;
        threads.run(step.rows().len() * shape.value_heads, |task| {
            let row = &step.rows()[task / shape.value_heads];
            let accepted = &accepted[task / shape.value_heads];
            let head = task % shape.value_heads;
            let mut copy = vec![0.0; if row.drafts > 0 { LANES * shape.key_dim } else { 0 }];
            simd.enable(
                #[inline(always)]
                || {
                    for column in nth(head, shape.value_dim).step_by(LANES) {
                        let place = range_at(state_at + column * shape.key_dim, LANES * shape.key_dim);
                        for entry in accepted.of_layer(&shape, layers, layer.index) {
                            let (convolved, gates) = entry[shape.channels()..].split_at(shape.channels());
                            // SAFETY: this task alone has this head of the row's slots.
                            let state = unsafe { slots.part(row.slot as usize, place.clone()) };
                            StateUpdate::new(&shape, TokenInputs { convolved, gates }, head, column).apply(simd, state);
                        }
                        for (segment, is_kept) in segments(row) {
                            // SAFETY: as above.
                            let mut state = unsafe { start_segment(&slots, &segment, place.clone()) };
                            if !is_kept {
                                copy.copy_from_slice(state);
                                state = &mut copy;
                            }
                            for token in segment.tokens {
                                let convolved = &convolved[nth(token, shape.channels())];
                                let inputs =
                                    TokenInputs { convolved, gates: &projected[token * width + shape.b_at()..] };
                                let output = StateUpdate::new(&shape, inputs, head, column).apply(simd, state);
                                // SAFETY: this task alone has this head of the row's tokens.
                                unsafe { mixed.part(token, range_at(column, LANES)) }
                                    .copy_from_slice(&output.to_array());
                            }
                        }
                    }
                },
            );
        });
    }

    pub fn gated_norm<S: Simd>(&self, pass: DeltaPass<S>, eps: f32, mixed: DisjointRows<f32>) {
        let DeltaPass { simd, threads, step, layer, projected, width } = pass;
        let shape = self.shape;
        let projected = &*projected;
        threads.run(step.tokens().len(), |token| {
            // SAFETY: each task has its own token.
            let mixed = unsafe { mixed.part(token, 0..shape.mixed_width()) };
            simd.enable(
                #[inline(always)]
                || {
                    for head in mixed.chunks_exact_mut(shape.value_dim) {
                        rms_norm(simd, head, &layer.norm, eps);
                    }
                    for (out, z) in
                        vectors_mut(mixed).iter_mut().zip(vectors(&projected[token * width + shape.channels()..]))
                    {
                        *out = (simd.load(out) * silu(simd, simd.load(z))).to_array();
                    }
                },
            );
        });
    }

    fn layer_at(&self, layer: &DeltaNet<PackedWeights>) -> usize {
        layer.index * (self.shape.history_len() + self.shape.state_len())
    }
}

/// The row's segments and then its drafts, each with whether the slot is to keep its effect.
#[inline(always)]
fn segments(row: &Row) -> impl Iterator<Item = (StateSegment, bool)> {
    let drafts = StateSegment { tokens: row.draft_inputs(), from: Some(row.slot), to: row.slot };
    row.state_segments().map(|segment| (segment, true)).chain((row.drafts > 0).then_some((drafts, false)))
}

fn log_entry_len(shape: &DeltaShape) -> usize {
    2 * (shape.channels() + shape.value_heads)
}

impl DraftLog {
    #[inline(always)]
    fn of_layer(&self, shape: &DeltaShape, layers: usize, layer: usize) -> impl Iterator<Item = &[f32]> {
        self.entries.chunks_exact(log_entry_len(shape)).skip(layer).step_by(layers)
    }
}

/// Copies `place` from the slot that `segment` starts in to the slot that it ends in, and returns the copy.
///
/// # Safety
/// The caller alone may use this part of that slot, and nobody may write it in the slot started from.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
unsafe fn start_segment<'a>(
    slots: &'a DisjointRows<f32>,
    segment: &StateSegment,
    place: Range<usize>,
) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    let state = unsafe { slots.part(segment.to as usize, place.clone()) };
    match segment.from {
        None => state.fill(0.0),
        // SAFETY: the caller's promise; it is another slot.
        Some(from) if from != segment.to => state.copy_from_slice(unsafe { slots.read(from as usize, place) }),
        Some(_) => {}
    }
    state
}

/// One tap's inputs and weights.
type Term<'a> = (&'a [[f32; LANES]], &'a [[f32; LANES]]);

fn convolve_token<S: Simd>(simd: S, terms: &[Term], out: &mut [f32]) {
    simd.enable(
        #[inline(always)]
        || {
            for (index, out) in vectors_mut(out).iter_mut().enumerate() {
                let mut sum = simd.splat(0.0);
                for (inputs, weights) in terms {
                    sum = simd.load(&inputs[index]).mul_add(simd.load(&weights[index]), sum);
                }
                *out = silu(simd, sum).to_array();
            }
        },
    );
}

/// One token's effect on sixteen columns of a head's state.
struct StateUpdate<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32; LANES],
    beta: f32,
    decay: f32,
}

impl<'a> StateUpdate<'a> {
    /// Separate sums, so that a multiply-add does not wait for the one before.
    const CHAINS: usize = 4;

    #[inline(always)]
    fn new(shape: &DeltaShape, TokenInputs { convolved, gates }: TokenInputs<'a>, head: usize, column: usize) -> Self {
        let key_head = nth(head / (shape.value_heads / shape.key_heads), shape.key_dim);
        Self {
            query: &convolved[key_head.clone()],
            key: &convolved[shape.keys_at()..][key_head],
            value: &vectors(&convolved[shape.values_at() + column..])[0],
            beta: gates[head],
            decay: gates[shape.value_heads + head],
        }
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, state: &mut [f32]) -> S::Vector {
        let state = vectors_mut(state);
        let next_columns = state.len();
        let state = state.as_chunks_mut::<{ StateUpdate::CHAINS }>().0;
        let queries = self.query.as_chunks::<{ StateUpdate::CHAINS }>().0;
        let keys = self.key.as_chunks::<{ StateUpdate::CHAINS }>().0;
        let total = |[a, b, c, d]: [S::Vector; StateUpdate::CHAINS]| (a + b) + (c + d);

        let mut recalled = [simd.splat(0.0); StateUpdate::CHAINS];
        for (state, keys) in state.iter().zip(keys) {
            for chain in 0..StateUpdate::CHAINS {
                recalled[chain] = simd.load(&state[chain]).mul_add(simd.splat(keys[chain]), recalled[chain]);
            }
        }
        let decay = simd.splat(self.decay);
        let change = simd.splat(self.beta) * (simd.load(self.value) - decay * total(recalled));

        let mut output = [simd.splat(0.0); StateUpdate::CHAINS];
        for ((state, keys), queries) in state.iter_mut().zip(keys).zip(queries) {
            for chain in 0..StateUpdate::CHAINS {
                prefetch(std::ptr::from_ref(&state[chain]).wrapping_add(next_columns));
                let updated = simd.splat(keys[chain]).mul_add(change, simd.load(&state[chain]) * decay);
                state[chain] = updated.to_array();
                output[chain] = updated.mul_add(simd.splat(queries[chain]), output[chain]);
            }
        }
        total(output)
    }
}
