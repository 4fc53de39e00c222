//! The one layout of integer weights, whatever their [`Scheme`].
//!
//! A strip is a run of *chunks* of 256 columns, of which the last may be shorter. A chunk holds its factors and zero
//! points, each as `[entry][row]`, and then its codes, *group* by group of 32 columns.
//!
//! A group's codes are [`Words`]: four columns of one panel's sixteen rows. Call those of step `s` and panel `p` line
//! `2s + p`. With 8 bits the sixteen lines are stored in order. Otherwise two lines share eight stored ones, for their low
//! four bits, and the bits above follow in as few lines as hold them.

use std::ops::Range;

use crate::backend::cpu::matmul::format::STRIP_ROWS;
use crate::backend::cpu::simd::dot::{Dot, GROUP, STEPS, Words, in_each_byte};
use crate::backend::cpu::simd::{LANES, Portable};
use crate::model::{Factor, Levels, Scheme};

pub const CHUNK_GROUPS: usize = 8;
pub const CHUNK_COLUMNS: usize = CHUNK_GROUPS * GROUP;

/// The lines of a group whose codes each have a byte.
pub const GROUP_LINES: usize = 2 * STEPS;

/// Where a [`Factor`] is in a chunk.
#[derive(Clone, Copy, Default)]
pub struct FactorPlace {
    pub floats: usize,
    pub multipliers: usize,
}

/// The byte offsets of a chunk's parts.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub groups: usize,
    pub scale: FactorPlace,
    pub min: FactorPlace,
    pub zeros: usize,
    pub codes: usize,
    pub len: usize,
}

impl Chunk {
    fn new(scheme: &Scheme, groups: usize) -> Self {
        let mut end = 0;
        let mut take = |entries: usize, entry_bytes: usize| {
            end += entries * entry_bytes * STRIP_ROWS;
            end - entries * entry_bytes * STRIP_ROWS
        };
        let mut place = |factor: Factor| FactorPlace {
            floats: take((groups * GROUP).div_ceil(factor.columns), factor.float.bytes()),
            multipliers: take(factor.multiplier_columns.map_or(0, |columns| groups * GROUP / columns), 1),
        };
        let scale = place(scheme.scale);
        let min = scheme.min.map(place).unwrap_or_default();
        let zeros = take(if scheme.levels == Levels::ZeroPoints { groups } else { 0 }, 1);
        let codes = end.next_multiple_of(size_of::<Words>());
        Self { groups, scale, min, zeros, codes, len: codes + groups * stored_lines(scheme.bits) * size_of::<Words>() }
    }

    /// The chunks of a strip whose rows are `vectors` long, each with its bytes in the strip.
    pub fn all(scheme: &Scheme, vectors: usize) -> impl Iterator<Item = (Self, Range<usize>)> + use<> {
        let groups = (vectors * LANES).div_ceil(GROUP);
        let whole = Self::new(scheme, CHUNK_GROUPS);
        let last = (!groups.is_multiple_of(CHUNK_GROUPS)).then(|| Self::new(scheme, groups % CHUNK_GROUPS));
        let chunks = std::iter::repeat_n(whole, groups / CHUNK_GROUPS).chain(last).enumerate();
        chunks.map(move |(index, chunk)| (chunk, index * whole.len..index * whole.len + chunk.len))
    }

    /// The stored lines of `group`, in the chunk's `bytes`.
    pub fn group_mut<'a>(&self, bits: usize, group: usize, bytes: &'a mut [u8]) -> &'a mut [Words] {
        &mut bytemuck::cast_slice_mut(&mut bytes[self.codes..])[group * stored_lines(bits)..][..stored_lines(bits)]
    }
}

pub const fn stored_lines(bits: usize) -> usize {
    GROUP_LINES * bits / 8
}

/// The stored line and the shift of the bits of `line` above its low four.
#[inline(always)]
const fn high_place(bits: usize, line: usize) -> (usize, usize) {
    (STEPS + line * (bits - 4) / 8, line * (bits - 4) % 8)
}

/// Adds one row's four codes of `line` to a stored group that starts as zero.
#[inline(always)]
pub fn write_word(bits: usize, line: usize, lane: usize, codes: u32, stored: &mut [Words]) {
    if bits == 8 {
        stored[line][lane] = codes;
        return;
    }
    stored[line / 2][lane] |= (codes & in_each_byte(0x0f)) << (line % 2 * 4);
    if bits > 4 {
        let (at, shift) = high_place(bits, line);
        stored[at][lane] |= (codes >> 4 & in_each_byte(0x0f)) << shift;
    }
}

/// The codes of `line`, which are narrower than a byte, shifted left by `shift` and added to `bias`.
#[inline(always)]
pub fn read_line<D: Dot>(dot: D, bits: usize, line: usize, shift: usize, bias: Words, stored: &[Words]) -> Words {
    let low = dot.add_bits(bias, stored[line / 2], 0x0f, line % 2 * 4, shift);
    if bits == 4 {
        return low;
    }
    let (at, from) = high_place(bits, line);
    dot.add_bits(low, stored[at], (1 << (bits - 4)) - 1, from, 4 + shift)
}

/// How far a code is shifted left before a zero point is taken from it.
pub const fn zero_point_shift(bits: usize) -> usize {
    7 - bits
}

/// One weight, from the `bytes` of its chunk.
pub fn weight(scheme: &Scheme, chunk: &Chunk, bytes: &[u8], row: usize, column: usize) -> f32 {
    let factor = |factor: Factor, place: FactorPlace| {
        let float = factor
            .float
            .read(&bytes[place.floats + (column / factor.columns * STRIP_ROWS + row) * factor.float.bytes()..]);
        let multiplier = |columns| f32::from(bytes[place.multipliers + column / columns * STRIP_ROWS + row] as i8);
        float * factor.multiplier_columns.map_or(1.0, multiplier)
    };
    let stored = &bytemuck::cast_slice(&bytes[chunk.codes..])[column / GROUP * stored_lines(scheme.bits)..];
    let line = column % GROUP / 4 * 2 + row / LANES;
    let words =
        if scheme.bits == 8 { stored[line] } else { read_line(Portable, scheme.bits, line, 0, [0; LANES], stored) };
    let code = words[row % LANES].to_ne_bytes()[column % 4];
    let level = match scheme.levels {
        Levels::Offset { zero } => f32::from(code) - f32::from(zero),
        Levels::ZeroPoints => {
            let zero = bytes[chunk.zeros + column / GROUP * STRIP_ROWS + row];
            f32::from(code << zero_point_shift(scheme.bits)) - f32::from(zero)
        }
        Levels::Table(table) => table[usize::from(code)].into(),
    };
    factor(scheme.scale, chunk.scale) * level - scheme.min.map_or(0.0, |min| factor(min, chunk.min))
}
