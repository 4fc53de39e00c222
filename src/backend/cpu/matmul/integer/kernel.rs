//! Multiplying integer weights by inputs that are rounded to 8 bits.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::layout::{CHUNK_GROUPS, Chunk};
use super::unpack::{Form, GroupCodes, Prefetcher, Unpacked, unpack};
use crate::backend::cpu::matmul::format::{InputTile, Strip, Sums};
use crate::backend::cpu::simd::dot::{Dot, SIGNED_ZERO, STEPS};
use crate::backend::cpu::simd::math::{ROUNDER, abs};
use crate::backend::cpu::simd::{Lanes, Vector};
use crate::model::{GROUP, Scheme};

pub const TILE_ROWS: usize = 4;

/// A tile of more rows computes for long enough between its groups to space its prefetches.
const MEMORY_BOUND_ROWS: usize = 2;

thread_local! {
    static UNPACKED: RefCell<Box<Unpacked>> = RefCell::new(Box::new(Unpacked::zeroed()));
}

/// A group of a product's input: `scale · values`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputGroup {
    pub values: [i8; GROUP],
    pub scale: f32,
    /// What a min multiplies: `−scale · Σ values`.
    less_sum: f32,
    /// As [`Dot::start`] takes them, for the whole group and then for each half.
    biases: [i32; 3],
}

impl InputGroup {
    #[inline(always)]
    pub fn new<S: Lanes>(simd: S, vectors: [S::Vector; 2]) -> Self {
        let largest = abs(simd, vectors[0]).max(abs(simd, vectors[1])).largest();
        let factor = simd.splat(127.0 / largest.max(1e-30));
        let rounded = [vectors[0] * factor + simd.splat(ROUNDER), vectors[1] * factor + simd.splat(ROUNDER)];
        let bits: [u32; GROUP] = cast([rounded[0].to_array(), rounded[1].to_array()]);
        let mut values = [0; GROUP];
        for index in 0..GROUP {
            values[index] = bits[index] as i8;
        }
        let first = (rounded[0] - simd.splat(ROUNDER)).sum();
        let second = (rounded[1] - simd.splat(ROUNDER)).sum();
        let sum = first + second;
        // The sum is NaN if any input is, which must reach the logits.
        let scale = largest / 127.0 + 0.0 * sum;
        let [first, second] = [first as i32 * -i32::from(SIGNED_ZERO), second as i32 * -i32::from(SIGNED_ZERO)];
        Self { values, scale, less_sum: -scale * sum, biases: [first + second, first, second] }
    }
}

/// An unpacked chunk.
#[derive(Clone, Copy)]
struct Weights<'a> {
    codes: &'a [GroupCodes],
    scales: &'a [Sums; 2 * CHUNK_GROUPS],
    mins: &'a [Sums; CHUNK_GROUPS],
}

type Kernel<D> = fn(D, Weights, &[InputGroup], Prefetcher, &mut [Sums]);

/// As [`Format::multiply`](crate::backend::cpu::matmul::format::Format::multiply).
pub fn multiply<D: Dot>(dot: D, scheme: &Scheme, strip: Strip, tiles: &[InputTile], inputs: &[u8], sums: &mut [Sums]) {
    let form = Form::of::<D>(scheme);
    let kernels = match form {
        Form { has_halves: true, .. } => by_rows::<D, 8, false, 2>(),
        Form { has_min: false, .. } => by_rows::<D, 8, false, 1>(),
        Form { is_signed: true, .. } => by_rows::<D, 8, true, 1>(),
        _ if scheme.bits == 4 && !D::HAS_FAST_SIGNS => by_rows::<D, 4, true, 1>(),
        _ => by_rows::<D, 6, true, 1>(),
    };
    sums.fill(Sums::zeroed());
    UNPACKED.with_borrow_mut(|unpacked| {
        for (index, (chunk, place)) in Chunk::all(scheme, strip.vectors).enumerate() {
            let bytes = &strip.bytes[place];
            let mut stages = Prefetcher::stages(bytes, chunk.groups, tiles.len() + usize::from(scheme.bits < 8));
            let ahead = if scheme.bits < 8 { stages() } else { Prefetcher::NONE };
            unpack(dot, scheme, form, &chunk, bytes, ahead, unpacked);
            let codes =
                if scheme.bits == 8 { cast_slice(&bytes[chunk.codes..]) } else { &unpacked.codes[..chunk.groups] };
            let weights = Weights { codes, scales: &unpacked.scales, mins: &unpacked.mins };
            for tile in tiles {
                let rows = tile.rows.len();
                let inputs = &cast_slice(&inputs[tile.bytes.clone()])[index * CHUNK_GROUPS * rows..];
                kernels[rows - 1](dot, weights, inputs, stages(), &mut sums[tile.rows.start - tiles[0].rows.start..]);
            }
        }
    });
}

fn by_rows<D: Dot, const BITS: usize, const HAS_MIN: bool, const PARTS: usize>() -> [Kernel<D>; TILE_ROWS] {
    [
        multiply_tile::<D, BITS, HAS_MIN, PARTS, 1>,
        multiply_tile::<D, BITS, HAS_MIN, PARTS, 2>,
        multiply_tile::<D, BITS, HAS_MIN, PARTS, 3>,
        multiply_tile::<D, BITS, HAS_MIN, PARTS, 4>,
    ]
}

/// Adds a chunk's products to `sums`. A group has `PARTS` scales.
#[inline(never)]
fn multiply_tile<D: Dot, const BITS: usize, const HAS_MIN: bool, const PARTS: usize, const ROWS: usize>(
    dot: D,
    weights: Weights,
    inputs: &[InputGroup],
    ahead: Prefetcher,
    sums: &mut [Sums],
) {
    let inputs = &inputs.as_chunks::<ROWS>().0[..weights.codes.len()];
    let sums = sums.first_chunk_mut().expect("each row has its sums");
    dot.enable_dot(
        #[inline(always)]
        || {
            if ROWS <= D::BOTH_PANELS_ROWS {
                add_panels::<D, BITS, HAS_MIN, PARTS, ROWS, 2>(dot, weights, 0, inputs, ahead, sums);
            } else {
                let [first, second] = ahead.halves(inputs.len());
                add_panels::<D, BITS, HAS_MIN, PARTS, ROWS, 1>(dot, weights, 0, inputs, first, sums);
                add_panels::<D, BITS, HAS_MIN, PARTS, ROWS, 1>(dot, weights, 1, inputs, second, sums);
            }
        },
    );
}

#[inline(always)]
fn add_panels<
    D: Dot,
    const BITS: usize,
    const HAS_MIN: bool,
    const PARTS: usize,
    const ROWS: usize,
    const PANELS: usize,
>(
    dot: D,
    Weights { codes, scales, mins }: Weights,
    first_panel: usize,
    inputs: &[[InputGroup; ROWS]],
    mut ahead: Prefetcher,
    out: &mut [Sums; ROWS],
) {
    let simd = dot.simd();
    let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
    for row in 0..ROWS {
        for panel in 0..PANELS {
            sums[row][panel] = simd.load(&out[row][first_panel + panel]);
        }
    }
    for (group, (codes, inputs)) in (0..CHUNK_GROUPS).zip(codes.iter().zip(inputs)) {
        if ROWS > MEMORY_BOUND_ROWS {
            ahead.advance();
        }
        for part in 0..PARTS {
            let mut dots = [[dot.start::<BITS>(0); PANELS]; ROWS];
            for row in 0..ROWS {
                dots[row] = [dot.start::<BITS>(inputs[row].biases[PARTS - 1 + part]); PANELS];
            }
            for step in part * STEPS / PARTS..(part + 1) * STEPS / PARTS {
                if ROWS <= MEMORY_BOUND_ROWS {
                    ahead.advance_evenly(step);
                }
                let mut loaded = [dot.codes::<BITS>(&codes[2 * step + first_panel]); PANELS];
                for panel in 1..PANELS {
                    loaded[panel] = dot.codes::<BITS>(&codes[2 * step + panel]);
                }
                for row in 0..ROWS {
                    let values = inputs[row].values.as_chunks().0[step];
                    for panel in 0..PANELS {
                        dots[row][panel] = dot.accumulate::<BITS>(dots[row][panel], loaded[panel], values);
                    }
                }
            }
            for panel in 0..PANELS {
                let scales = simd.load(&scales[PARTS * group + part][first_panel + panel]);
                for row in 0..ROWS {
                    let scale = scales * simd.splat(inputs[row].scale);
                    sums[row][panel] = dot.total::<BITS>(dots[row][panel]).mul_add(scale, sums[row][panel]);
                }
            }
        }
        if HAS_MIN {
            for panel in 0..PANELS {
                let mins = simd.load(&mins[group][first_panel + panel]);
                for row in 0..ROWS {
                    sums[row][panel] = mins.mul_add(simd.splat(inputs[row].less_sum), sums[row][panel]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for panel in 0..PANELS {
            out[row][first_panel + panel] = sums[row][panel].to_array();
        }
    }
}
