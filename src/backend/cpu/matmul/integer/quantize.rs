//! Quantizing a strip of weights, sixteen rows at a time, and the layout of the result.
//!
//! Each row's group of 32 columns has two bytes beside its codes. With 8-bit codes they are a bf16
//! scale, and `weight = scale · code`. With narrower ones they are a scale and a zero point, and
//! `weight = row's scale · scale · (code − zero)`; the rows' scales, in bf16, open the strip.

use bytemuck::{Pod, Zeroable, bytes_of, cast};
use half::bf16;

use crate::backend::cpu::simd::dot::{GROUP, panel_bytes, read_code};
use crate::backend::cpu::simd::math::{ROUNDER, abs, round_within};
use crate::backend::cpu::simd::{LANES, Lanes, PAIRS, Slab, Vector};

/// The bytes of one panel's scales, for its rows or for a group.
pub const SCALE_BYTES: usize = 2 * LANES;

/// A group of a product's input: `scale · values`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputGroup {
    pub values: [i8; GROUP],
    pub scale: f32,
    /// The sum of `values`, which the zero point multiplies.
    pub sum: f32,
}

pub const fn header_bytes(bits: usize) -> usize {
    if bits == 8 { 0 } else { 2 * SCALE_BYTES }
}

/// The size of a group in both panels. Each panel stores its codes and then its scales.
pub const fn group_bytes(bits: usize) -> usize {
    2 * (panel_bytes(bits) + SCALE_BYTES)
}

/// What one unit of a stored zero point is worth, in codes.
pub const fn zero_unit(bits: usize) -> f32 {
    (1 << bits) as f32 / 256.0
}

/// Dequantizes one weight.
pub fn weight(strip: &[u8], bits: usize, row: usize, column: usize) -> f32 {
    let lane = row % LANES;
    let bf16_at = |bytes: &[u8], index: usize| bf16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]).to_f32();
    let panel = &strip[header_bytes(bits) + column / GROUP * group_bytes(bits) + row / LANES * group_bytes(bits) / 2..];
    let code = f32::from(read_code(panel, bits, lane, column % GROUP));
    let scales = &panel[panel_bytes(bits)..];
    match bits {
        8 => bf16_at(scales, lane) * code,
        _ => bf16_at(strip, row) * f32::from(scales[lane]) * (code - f32::from(scales[LANES + lane]) * zero_unit(bits)),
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

/// Quantizes a strip into `out`. It must run inside [`Simd::enable`](crate::backend::cpu::simd::Simd::enable).
#[inline(always)]
pub fn round_strip<S: Lanes>(simd: S, bits: usize, slabs: &[Slab], out: &mut [u8]) {
    let (row_scales, groups) = out.split_at_mut(header_bytes(bits));
    for panel in 0..2 {
        let outs = groups.chunks_exact_mut(group_bytes(bits) / 2).skip(panel).step_by(2);
        if bits == 8 {
            for (slabs, out) in slabs.chunks(2).zip(outs) {
                write_wide(simd, &columns(simd, slabs, panel), out);
            }
            continue;
        }
        let mut grids = Vec::with_capacity(slabs.len());
        let mut largest = simd.splat(TINY);
        for slabs in slabs.chunks(2) {
            let grid = best_grid(simd, &columns(simd, slabs, panel), bits);
            largest = grid.scale.max(largest);
            grids.push(grid);
        }
        let row_scale = rounded_up(largest / simd.splat(255.0));
        row_scales[panel * SCALE_BYTES..][..SCALE_BYTES].copy_from_slice(bytes_of(&row_scale));
        for ((slabs, grid), out) in slabs.chunks(2).zip(grids).zip(outs) {
            write_narrow(simd, &columns(simd, slabs, panel), bits, grid, simd.load_bf16(&row_scale), out);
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

/// The codes of four columns, as each row's four bytes.
#[inline(always)]
fn step_codes<S: Lanes>(
    simd: S,
    columns: &[S::Vector],
    factor: S::Vector,
    zero: S::Vector,
    range: [f32; 2],
) -> [u32; LANES] {
    let mut words = [0; LANES];
    for (index, column) in columns.iter().enumerate() {
        let codes = low_bytes(simd, round_within(simd, column.mul_add(factor, zero), range[0], range[1]));
        for lane in 0..LANES {
            words[lane] |= codes[lane] << (8 * index);
        }
    }
    words.map(u32::to_le)
}

#[inline(always)]
fn write_wide<S: Lanes>(simd: S, group: &Group<S>, out: &mut [u8]) {
    let mut largest = simd.splat(TINY);
    for &column in group {
        largest = abs(simd, column).max(largest);
    }
    let scale = rounded_up(largest / simd.splat(127.0));
    let factor = simd.splat(1.0) / simd.load_bf16(&scale);
    let (codes, scales) = out.split_at_mut(panel_bytes(8));
    for (columns, out) in group.chunks_exact(4).zip(codes.chunks_exact_mut(64)) {
        out.copy_from_slice(bytes_of(&step_codes(simd, columns, factor, simd.splat(0.0), [-127.0, 127.0])));
    }
    scales.copy_from_slice(bytes_of(&scale));
}

#[inline(always)]
fn write_narrow<S: Lanes>(
    simd: S,
    group: &Group<S>,
    bits: usize,
    grid: Grid<S::Vector>,
    row_scale: S::Vector,
    out: &mut [u8],
) {
    let top = ((1 << bits) - 1) as f32;
    let scale = round_within(simd, grid.scale / row_scale, 1.0, 255.0);
    let factor = simd.splat(1.0) / (scale * row_scale);
    // The grid's middle stays where it was, whatever rounding did to its scale.
    let middle = grid.scale * simd.splat(top / 2.0) - grid.offset;
    let zero = round_within(simd, (simd.splat(top / 2.0) - middle * factor) / simd.splat(zero_unit(bits)), 0.0, 255.0);

    let mut words = [[0u32; 8]; panel_bytes(6) / 32];
    for (step, columns) in group.chunks_exact(4).enumerate() {
        let codes = step_codes(simd, columns, factor, zero * simd.splat(zero_unit(bits)), [0.0, top]);
        for row in 0..8 {
            words[step][row] = codes[row] & 0x0f0f_0f0f | (codes[row + 8] & 0x0f0f_0f0f) << 4;
            let high = (codes[row] & 0x3030_3030) >> 4 | (codes[row + 8] & 0x3030_3030) >> 2;
            words[panel_bytes(4) / 32 + step / 2][row] |= high << (step % 2 * 4);
        }
    }
    let (codes, scales) = out.split_at_mut(panel_bytes(bits));
    codes.copy_from_slice(&bytes_of(&words)[..panel_bytes(bits)]);
    scales.copy_from_slice(bytes_of(
        &[low_bytes(simd, scale), low_bytes(simd, zero)].map(|lanes| lanes.map(|byte| byte as u8)),
    ));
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
