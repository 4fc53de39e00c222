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
use crate::backend::cpu::simd::LANES;
use crate::backend::cpu::simd::dot::{Dot, STEPS, Words, in_each_byte};
use crate::model::{CodedGroup, Factor, GROUP, Levels, Scheme};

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

#[inline(always)]
fn write_codes(bits: usize, row: usize, coded: &CodedGroup, stored: &mut [Words]) {
    for (step, codes) in coded.codes.as_chunks().0.iter().enumerate() {
        write_word(bits, 2 * step + row / LANES % 2, row % LANES, u32::from_ne_bytes(*codes), stored);
    }
}

fn read_word(bits: usize, line: usize, lane: usize, stored: &[Words]) -> u32 {
    if bits == 8 {
        return stored[line][lane];
    }
    let (at, shift) = high_place(bits, line);
    let high = if bits > 4 { stored[at][lane] >> shift & in_each_byte((1 << (bits - 4)) - 1) } else { 0 };
    stored[line / 2][lane] >> (line % 2 * 4) & in_each_byte(0x0f) | high << 4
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

impl FactorPlace {
    fn float_at(self, factor: Factor, group: usize, row: usize) -> usize {
        self.floats + (((group * GROUP) >> factor.columns.trailing_zeros()) * STRIP_ROWS + row) * factor.float.bytes()
    }

    /// The multiplier of each half of a group, which may be the same one.
    fn multipliers_at(self, factor: Factor, group: usize, row: usize) -> Option<[usize; 2]> {
        let shift = factor.multiplier_columns?.trailing_zeros();
        Some([0, GROUP / 2].map(|half| self.multipliers + ((group * GROUP + half) >> shift) * STRIP_ROWS + row))
    }

    #[inline(always)]
    fn write(self, factor: Factor, [group, row]: [usize; 2], float: f32, multipliers: [i8; 2], bytes: &mut [u8]) {
        if (group * GROUP) & (factor.columns - 1) == 0 {
            factor.float.write(float, &mut bytes[self.float_at(factor, group, row)..]);
        }
        for (at, multiplier) in self.multipliers_at(factor, group, row).into_iter().flatten().zip(multipliers) {
            bytes[at] = multiplier as u8;
        }
    }

    fn read(self, factor: Factor, [group, row]: [usize; 2], bytes: &[u8]) -> (f32, [i8; 2]) {
        let multipliers = self.multipliers_at(factor, group, row).map(|places| places.map(|at| bytes[at] as i8));
        (factor.float.read(&bytes[self.float_at(factor, group, row)..]), multipliers.unwrap_or_default())
    }
}

impl Chunk {
    /// Writes one row's `group` of a checkpoint, which has no zero points of its own, into `bytes` that start as zero.
    #[inline]
    pub fn write_group(&self, scheme: &Scheme, group: usize, row: usize, coded: &CodedGroup, bytes: &mut [u8]) {
        self.scale.write(scheme.scale, [group, row], coded.scale, coded.multipliers, bytes);
        if let Some(min) = scheme.min {
            self.min.write(min, [group, row], coded.min, [coded.min_multiplier; 2], bytes);
        }
        let stored = self.group_mut(scheme.bits, group, bytes);
        // A constant width lets the compiler unroll the loop.
        match scheme.bits {
            4 => write_codes(4, row, coded, stored),
            8 => write_codes(8, row, coded, stored),
            bits => write_codes(bits, row, coded, stored),
        }
    }

    pub fn read_group(&self, scheme: &Scheme, group: usize, row: usize, bytes: &[u8]) -> CodedGroup {
        let bits = scheme.bits;
        let stored: &[Words] = &bytemuck::cast_slice(&bytes[self.codes..])[group * stored_lines(bits)..];
        let words: [u32; STEPS] =
            std::array::from_fn(|step| read_word(bits, 2 * step + row / LANES, row % LANES, stored));
        let (scale, multipliers) = self.scale.read(scheme.scale, [group, row], bytes);
        let (min, [min_multiplier, _]) =
            scheme.min.map(|min| self.min.read(min, [group, row], bytes)).unwrap_or_default();
        let zero = if scheme.levels == Levels::ZeroPoints { bytes[self.zeros + group * STRIP_ROWS + row] } else { 0 };
        CodedGroup { codes: bytemuck::cast(words), scale, multipliers, min, min_multiplier, zero }
    }
}
