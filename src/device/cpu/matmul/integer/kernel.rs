//! A strip of integer weights times a tile of inputs.

use bytemuck::{cast, pod_read_unaligned};

use super::layout::{InputGroup, SCALE_BYTES, group_bytes, header_bytes, zero_unit};
use crate::device::cpu::matmul::format::{Sums, Turn};
use crate::device::cpu::simd::dot::{Dot, GROUP, STEPS, panel_bytes};
use crate::device::cpu::simd::math::{ROUNDER, abs};
use crate::device::cpu::simd::{LANES, Lanes, Vector, prefetch};

const LINE_BYTES: usize = 64;

#[inline(always)]
pub fn round_inputs<S: Lanes>(simd: S, vectors: [S::Vector; 2]) -> InputGroup {
    let largest = abs(simd, vectors[0]).max(abs(simd, vectors[1])).largest();
    let factor = simd.splat(127.0 / largest.max(1e-30));
    let rounded = [vectors[0] * factor + simd.splat(ROUNDER), vectors[1] * factor + simd.splat(ROUNDER)];
    let bits: [u32; GROUP] = cast([rounded[0].to_array(), rounded[1].to_array()]);
    let mut values = [0; GROUP];
    for index in 0..GROUP {
        values[index] = bits[index] as i8;
    }
    let sum = (rounded[0] - simd.splat(ROUNDER) + (rounded[1] - simd.splat(ROUNDER))).sum();
    // The sum is NaN if any input is, which must reach the logits.
    InputGroup { values, scale: largest / 127.0 + 0.0 * sum, sum }
}

#[inline(never)]
pub fn multiply_tile<S: Dot, const BITS: usize, const ROWS: usize>(
    simd: S,
    strip: &[u8],
    inputs: &[InputGroup],
    turn: Turn,
    out: &mut [Sums],
) {
    let (row_scales, groups) = strip.split_at(header_bytes(BITS));
    simd.enable(
        #[inline(always)]
        || {
            let mut from = turn.prefetch_from(strip);
            // A fixed number of prefetches costs less than a loop over only those that are needed.
            let lines = group_bytes(BITS).div_ceil(2 * LINE_BYTES);
            let stride = group_bytes(BITS).div_ceil(2 * lines * turn.count);
            let mut sums = [[simd.splat(0.0); ROWS]; 2];
            for (group, inputs) in groups.chunks_exact(group_bytes(BITS)).zip(inputs.as_chunks::<ROWS>().0) {
                for (panel, sums) in group.chunks_exact(group_bytes(BITS) / 2).zip(&mut sums) {
                    for _ in 0..lines {
                        prefetch(from);
                        from = from.wrapping_add(stride);
                    }
                    add_group::<S, BITS, ROWS>(simd, panel, inputs, sums);
                }
            }
            for panel in 0..2 {
                let scales = row_scales.get(panel * SCALE_BYTES..(panel + 1) * SCALE_BYTES);
                let scales = if let Some(scales) = scales {
                    simd.load_bf16(&pod_read_unaligned(scales))
                } else {
                    simd.splat(1.0)
                };
                for row in 0..ROWS {
                    out[row][panel] = (sums[panel][row] * scales).to_array();
                }
            }
        },
    );
}

#[inline(always)]
fn add_group<S: Dot, const BITS: usize, const ROWS: usize>(
    simd: S,
    panel: &[u8],
    inputs: &[InputGroup; ROWS],
    sums: &mut [S::Vector; ROWS],
) {
    let (codes, scales) = panel.split_at(panel_bytes(BITS));
    let mut dots = [simd.zero(); ROWS];
    for step in 0..STEPS {
        let codes = simd.codes::<BITS>(codes, step);
        for row in 0..ROWS {
            dots[row] = simd.accumulate::<BITS>(dots[row], codes, inputs[row].values.as_chunks().0[step]);
        }
    }
    let [scale_bytes, zero_bytes]: [[u8; LANES]; 2] = pod_read_unaligned(scales);
    let scale = if BITS == 8 { simd.load_bf16(&pod_read_unaligned(scales)) } else { simd.load_bytes(&scale_bytes) };
    let less_zero = simd.load_bytes(&zero_bytes) * simd.splat(-zero_unit(BITS));
    for row in 0..ROWS {
        let mut dot = simd.total::<BITS>(dots[row]);
        if BITS != 8 {
            dot = less_zero.mul_add(simd.splat(inputs[row].sum), dot);
        }
        sums[row] = dot.mul_add(scale * simd.splat(inputs[row].scale), sums[row]);
    }
}
