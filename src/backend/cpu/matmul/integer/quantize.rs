//! Rounding a strip of weights to integers, sixteen rows at a time.

use bytemuck::{bytes_of, cast};
use half::bf16;

use super::layout::{CHUNK_COLUMNS, CHUNK_GROUPS, Chunk, write_word};
use crate::backend::cpu::matmul::format::STRIP_ROWS;
use crate::backend::cpu::options::Quantize;
use crate::backend::cpu::simd::dot::{SIGNED_ZERO, Words};
use crate::backend::cpu::simd::math::{ROUNDER, abs, round_within};
use crate::backend::cpu::simd::{LANES, Lanes, PAIRS, Simd, Slab, Vector};
use crate::model::{Factor, FloatKind, GROUP, Levels, Scheme, zero_point_shift};

/// The largest multiplier of a scale, and the largest zero point.
const MAX_BYTE: f32 = 127.0;

/// What `quantize` rounds a strip to. Rows that are sensitive to rounding get more bits.
pub fn rounding_scheme(quantize: Quantize, is_sensitive: bool) -> Scheme {
    match quantize {
        Quantize::Int8 => Scheme {
            bits: 8,
            levels: Levels::Offset { zero: SIGNED_ZERO },
            scale: Factor { float: FloatKind::Bf16, columns: GROUP, multiplier_columns: None },
            min: None,
        },
        Quantize::Int4 => Scheme {
            bits: if is_sensitive { 6 } else { 4 },
            levels: Levels::ZeroPoints,
            scale: Factor { float: FloatKind::Bf16, columns: CHUNK_COLUMNS, multiplier_columns: Some(GROUP) },
            min: None,
        },
    }
}

/// Each entry is a candidate grid, which divides a group's range into `2^bits − 1 + extra` steps. A positive entry
/// clips the extreme weights in return for finer steps.
const EXTRA_STEPS: [f32; 7] = [0.0, -0.8, -0.4, 0.3, 0.6, 0.9, 1.3];
/// Keeps a group of zeros from dividing by zero.
const TINY: f32 = 1e-18;

type Group<S> = [<S as Lanes>::Vector; GROUP];

/// `weight ≈ scale · code − offset`.
#[derive(Clone, Copy)]
struct Grid<V> {
    scale: V,
    offset: V,
}

/// Rounds a strip into `out`, in a [`rounding_scheme`].
pub fn round_strip<S: Simd>(simd: S, scheme: &Scheme, slabs: &[Slab], out: &mut [u8]) {
    simd.enable(
        #[inline(always)]
        || {
            for ((chunk, place), slabs) in Chunk::all(scheme, slabs.len()).zip(slabs.chunks(2 * CHUNK_GROUPS)) {
                for panel in 0..2 {
                    let mut out =
                        PanelWriter { bits: scheme.bits, chunk: &chunk, panel, bytes: &mut out[place.clone()] };
                    if scheme.bits == 8 {
                        round_wide(simd, slabs, &mut out)
                    } else {
                        round_narrow(simd, slabs, &mut out)
                    }
                }
            }
        },
    );
}

/// One panel's half of a chunk.
struct PanelWriter<'a> {
    bits: usize,
    chunk: &'a Chunk,
    panel: usize,
    bytes: &'a mut [u8],
}

impl PanelWriter<'_> {
    /// Writes a value for each row, as entry `entry` of the table that starts at `start`.
    #[inline(always)]
    fn entries<T: bytemuck::Pod>(&mut self, start: usize, entry: usize, values: [T; LANES]) {
        let at = start + (entry * STRIP_ROWS + self.panel * LANES) * size_of::<T>();
        self.bytes[at..][..size_of_val(&values)].copy_from_slice(bytes_of(&values));
    }

    /// Writes the codes `round(weight · factor + zero)` of a group, within `range`.
    #[inline(always)]
    fn codes<S: Lanes>(
        &mut self,
        simd: S,
        index: usize,
        group: &Group<S>,
        [factor, zero]: [S::Vector; 2],
        range: [f32; 2],
    ) {
        let stored = self.chunk.group_mut(self.bits, index, self.bytes);
        for (step, columns) in group.chunks_exact(4).enumerate() {
            let mut words: Words = [0; LANES];
            for (place, column) in columns.iter().enumerate() {
                let codes = low_bytes(simd, round_within(simd, column.mul_add(factor, zero), range[0], range[1]));
                for lane in 0..LANES {
                    words[lane] |= codes[lane] << (8 * place);
                }
            }
            for lane in 0..LANES {
                write_word(self.bits, 2 * step + self.panel, lane, words[lane].to_le(), stored);
            }
        }
    }
}

/// Widens one panel's group of columns to f32. If the row ends after one slab, the rest are zeros.
#[inline(always)]
fn columns<S: Lanes>(simd: S, slabs: &[Slab], panel: usize) -> Group<S> {
    let mut columns = [simd.splat(0.0); GROUP];
    for (pair, lines) in slabs.as_flattened().iter().enumerate().take(2 * PAIRS) {
        let both = simd.load(&cast(lines[panel]));
        columns[2 * pair] = both.low_bf16();
        columns[2 * pair + 1] = both.high_bf16();
    }
    columns
}

#[inline(always)]
fn rounded_up<V: Vector>(positive: V) -> [bf16; LANES] {
    positive.to_array().map(|value| bf16::from_bits(value.to_bits().div_ceil(1 << 16) as u16))
}

/// The low byte of each lane's integer value, in two's complement if it is negative.
#[inline(always)]
fn low_bytes<S: Lanes>(simd: S, whole: S::Vector) -> [u32; LANES] {
    cast::<_, [u32; LANES]>((whole + simd.splat(ROUNDER)).to_array()).map(|bits| bits & 0xff)
}

#[inline(always)]
fn round_wide<S: Lanes>(simd: S, slabs: &[Slab], out: &mut PanelWriter) {
    for (index, slabs) in slabs.chunks(2).enumerate() {
        let group = columns(simd, slabs, out.panel);
        let mut largest = simd.splat(TINY);
        for &column in &group {
            largest = abs(simd, column).max(largest);
        }
        let scale = rounded_up(largest / simd.splat(127.0));
        out.entries(out.chunk.scale.floats, index, scale);
        let factor = simd.splat(1.0) / simd.load_bf16(&scale);
        out.codes(simd, index, &group, [factor, simd.splat(SIGNED_ZERO.into())], [1.0, 255.0]);
    }
}

#[inline(always)]
fn round_narrow<S: Lanes>(simd: S, slabs: &[Slab], out: &mut PanelWriter) {
    let top = ((1 << out.bits) - 1) as f32;
    let levels_per_code = simd.splat((1 << zero_point_shift(out.bits)) as f32);
    let mut grids = [Grid { scale: simd.splat(0.0), offset: simd.splat(0.0) }; CHUNK_GROUPS];
    let mut largest = simd.splat(TINY);
    for (grid, slabs) in grids.iter_mut().zip(slabs.chunks(2)) {
        *grid = best_grid(simd, &columns(simd, slabs, out.panel), out.bits);
        largest = grid.scale.max(largest);
    }
    let float = rounded_up(largest / simd.splat(MAX_BYTE) / levels_per_code);
    out.entries(out.chunk.scale.floats, 0, float);
    let unit = simd.load_bf16(&float) * levels_per_code;

    for (index, (grid, slabs)) in grids.iter().zip(slabs.chunks(2)).enumerate() {
        let multiplier = round_within(simd, grid.scale / unit, 1.0, MAX_BYTE);
        let factor = simd.splat(1.0) / (multiplier * unit);
        // The grid's middle stays where it was, whatever rounding did to its scale.
        let middle = grid.scale * simd.splat(top / 2.0) - grid.offset;
        let zero = round_within(simd, (simd.splat(top / 2.0) - middle * factor) * levels_per_code, 0.0, MAX_BYTE);
        out.entries(out.chunk.scale.multipliers, index, low_bytes(simd, multiplier).map(|byte| byte as u8));
        out.entries(out.chunk.zeros, index, low_bytes(simd, zero).map(|byte| byte as u8));
        out.codes(simd, index, &columns(simd, slabs, out.panel), [factor, zero / levels_per_code], [0.0, top]);
    }
}

/// Refits each candidate grid by least squares to the codes that it gives, and returns the grid with the smallest
/// error. Errors in large weights count for more, because those weights tend to multiply large inputs.
#[inline(always)]
fn best_grid<S: Lanes>(simd: S, group: &Group<S>, bits: usize) -> Grid<S::Vector> {
    let top = ((1 << bits) - 1) as f32;
    let zero = simd.splat(0.0);
    let mut min = zero;
    let mut max = zero;
    let mut mean_size = simd.splat(TINY);
    for &column in group {
        min = column.min(min);
        max = column.max(max);
        mean_size = abs(simd, column).mul_add(simd.splat(1.0 / GROUP as f32), mean_size);
    }
    // Weights are normalised to `(weight − min) / range`, so that sums of squares cannot overflow.
    let range = (max - min).max(simd.splat(TINY));
    let mut points = [[zero; 2]; GROUP];
    let mut total = zero;
    let mut mean = zero;
    for (&column, point) in group.iter().zip(&mut points) {
        let importance = abs(simd, column) / mean_size + simd.splat(1.25);
        *point = [(column - min) / range, importance];
        total = total + importance;
        mean = point[0].mul_add(importance, mean);
    }
    let mean = mean / total;

    let mut best = [[0.0; LANES], [1.0 / top; LANES], [0.0; LANES]];
    for extra in EXTRA_STEPS {
        let fit = refit(simd, &points, total, mean, top, extra);
        for lane in 0..LANES {
            let is_better = fit[0][lane] > best[0][lane];
            for field in 0..3 {
                best[field][lane] = if is_better { fit[field][lane] } else { best[field][lane] };
            }
        }
    }
    Grid { scale: simd.load(&best[1]) * range, offset: zero - simd.load(&best[2]).mul_add(range, min) }
}

/// Fits the weights to their codes, and returns the explained variance, the slope and the intercept.
#[inline(always)]
fn refit<S: Lanes>(
    simd: S,
    points: &[[S::Vector; 2]; GROUP],
    total: S::Vector,
    mean: S::Vector,
    top: f32,
    extra: f32,
) -> [[f32; LANES]; 3] {
    // Codes are centred on zero, which avoids cancellation in the sums.
    let middle = (top + 1.0) / 2.0;
    let mut codes = simd.splat(0.0);
    let mut squares = simd.splat(0.0);
    let mut covariance = simd.splat(0.0);
    for &[value, importance] in points {
        let unrounded = value.mul_add(simd.splat(top + extra), simd.splat(-extra / 2.0 - middle));
        let code = round_within(simd, unrounded, -middle, top - middle);
        let weighted = code * importance;
        codes = codes + weighted;
        squares = weighted.mul_add(code, squares);
        covariance = weighted.mul_add(value - mean, covariance);
    }
    let mean_code = codes / total;
    let slope = covariance / (squares - codes * mean_code).max(simd.splat(1e-2));
    [(slope * covariance).to_array(), slope.to_array(), (mean - slope * (mean_code + simd.splat(middle))).to_array()]
}
