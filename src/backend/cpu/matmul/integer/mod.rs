//! Weights rounded to small integers, and multiplied by inputs rounded to 8 bits.

mod quantize;
#[cfg(test)]
mod tests;

use std::sync::Mutex;

use bytemuck::{cast, pod_read_unaligned};

use self::quantize::{InputGroup, SCALE_BYTES, group_bytes, header_bytes, round_strip, weight, zero_unit};
use super::format::{Format, Packer, Strip, Sums, TilePass};
use crate::backend::cpu::options::Quantize;
use crate::backend::cpu::simd::dot::{Dot, GROUP, STEPS, VectorOf, panel_bytes};
use crate::backend::cpu::simd::math::{ROUNDER, abs};
use crate::backend::cpu::simd::{Lanes, Simd, Slab, Vector, prefetch};

#[derive(Clone, Copy)]
pub struct Integer<D> {
    pub dot: D,
    pub quantize: Quantize,
}

impl<D> Integer<D> {
    pub(super) fn bits(&self, is_sensitive: bool) -> usize {
        match self.quantize {
            Quantize::Int8 => 8,
            Quantize::Int4 if is_sensitive => 6,
            Quantize::Int4 => 4,
        }
    }
}

impl<D: Dot> Packer for Integer<D> {
    fn strip_bytes(&self, vectors: usize, is_sensitive: bool) -> usize {
        let bits = self.bits(is_sensitive);
        header_bytes(bits) + vectors.div_ceil(2) * group_bytes(bits)
    }

    fn pack(&self, slabs: &[Slab], is_sensitive: bool, out: &mut [u8], _: &Mutex<Vec<Slab>>) {
        pack(self.dot.simd(), self.bits(is_sensitive), slabs, out);
    }
}

impl<D: Dot> Format for Integer<D> {
    type Simd = D::Simd;
    type Operand = InputGroup;
    const VECTORS: usize = 2;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn simd(self) -> D::Simd {
        self.dot.simd()
    }

    #[inline(always)]
    fn operand(self, vector: impl Fn(usize) -> VectorOf<D>) -> InputGroup {
        round_inputs(self.simd(), [vector(0), vector(1)])
    }

    fn multiply_tile(self, strip: Strip, inputs: &[InputGroup], tile_pass: TilePass, sums: &mut [Sums]) {
        let kernels = match self.bits(strip.is_sensitive) {
            4 => by_rows::<D, 4>(),
            6 => by_rows::<D, 6>(),
            _ => by_rows::<D, 8>(),
        };
        kernels[sums.len() - 1](self.dot, strip.bytes, inputs, tile_pass, sums);
    }

    fn read_row(self, strip: Strip, row: usize, out: &mut [f32]) {
        let bits = self.bits(strip.is_sensitive);
        out.iter_mut().enumerate().for_each(|(column, out)| *out = weight(strip.bytes, bits, row, column));
    }
}

type Kernel<D> = fn(D, &[u8], &[InputGroup], TilePass, &mut [Sums]);

fn by_rows<D: Dot, const BITS: usize>() -> [Kernel<D>; 4] {
    [multiply_tile::<D, BITS, 1>, multiply_tile::<D, BITS, 2>, multiply_tile::<D, BITS, 3>, multiply_tile::<D, BITS, 4>]
}

fn pack<S: Simd>(simd: S, bits: usize, slabs: &[Slab], out: &mut [u8]) {
    simd.enable(
        #[inline(always)]
        || round_strip(simd, bits, slabs, out),
    );
}

const LINE_BYTES: usize = 64;

#[inline(always)]
fn round_inputs<S: Lanes>(simd: S, vectors: [S::Vector; 2]) -> InputGroup {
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
fn multiply_tile<D: Dot, const BITS: usize, const ROWS: usize>(
    dot: D,
    strip: &[u8],
    inputs: &[InputGroup],
    tile_pass: TilePass,
    out: &mut [Sums],
) {
    let (row_scales, groups) = strip.split_at(header_bytes(BITS));
    let simd = dot.simd();
    dot.enable_dot(
        #[inline(always)]
        || {
            let mut ahead = Prefetcher::new(strip, group_bytes(BITS) / 2, tile_pass);
            let mut sums = [[simd.splat(0.0); ROWS]; 2];
            for (group, inputs) in groups.chunks_exact(group_bytes(BITS)).zip(inputs.as_chunks::<ROWS>().0) {
                // A tile of few rows is memory-bound, so it reads the panels one after the other, in address order.
                if D::HOLDS_BOTH_PANELS && ROWS > 2 {
                    add_group::<D, BITS, ROWS, 2>(dot, group, inputs, &mut ahead, &mut sums);
                    continue;
                }
                for (panel, sums) in group.chunks_exact(group_bytes(BITS) / 2).zip(&mut sums) {
                    add_group::<D, BITS, ROWS, 1>(dot, panel, inputs, &mut ahead, std::array::from_mut(sums));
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

/// Prefetches a fixed number of cache lines per panel, which costs less than working out which lines are needed.
struct Prefetcher {
    from: *const u8,
    lines: usize,
    stride: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn new(strip: &[u8], panel_bytes: usize, tile_pass: TilePass) -> Self {
        let lines = panel_bytes.div_ceil(LINE_BYTES);
        Self { from: tile_pass.prefetch_from(strip), lines, stride: panel_bytes.div_ceil(lines * tile_pass.count) }
    }

    #[inline(always)]
    fn advance(&mut self) {
        for _ in 0..self.lines {
            prefetch(self.from);
            self.from = self.from.wrapping_add(self.stride);
        }
    }
}

#[inline(always)]
fn add_group<D: Dot, const BITS: usize, const ROWS: usize, const PANELS: usize>(
    dot: D,
    panels: &[u8],
    inputs: &[InputGroup; ROWS],
    ahead: &mut Prefetcher,
    sums: &mut [[VectorOf<D>; ROWS]; PANELS],
) {
    let panel_at = |panel: usize| &panels[panel * group_bytes(BITS) / 2..][..group_bytes(BITS) / 2];
    for _ in 0..PANELS {
        ahead.advance();
    }
    let mut dots = [[dot.zero(); ROWS]; PANELS];
    for step in 0..STEPS {
        let mut codes = [dot.codes::<BITS>(panel_at(0), step); PANELS];
        for (panel, codes) in codes.iter_mut().enumerate().skip(1) {
            *codes = dot.codes::<BITS>(panel_at(panel), step);
        }
        for row in 0..ROWS {
            let inputs = inputs[row].values.as_chunks().0[step];
            for panel in 0..PANELS {
                dots[panel][row] = dot.accumulate::<BITS>(dots[panel][row], codes[panel], inputs);
            }
        }
    }
    for panel in 0..PANELS {
        let scales = &panel_at(panel)[panel_bytes(BITS)..];
        add_scaled_dots::<D, BITS, ROWS>(dot, scales, inputs, dots[panel], &mut sums[panel]);
    }
}

#[inline(always)]
fn add_scaled_dots<D: Dot, const BITS: usize, const ROWS: usize>(
    dot: D,
    scales: &[u8],
    inputs: &[InputGroup; ROWS],
    dots: [D::Sums; ROWS],
    sums: &mut [VectorOf<D>; ROWS],
) {
    let simd = dot.simd();
    let (scale, less_zero) = if BITS == 8 {
        (simd.load_bf16(&pod_read_unaligned(scales)), simd.splat(-D::ZERO_POINT))
    } else {
        let bytes = scales.as_chunks().0;
        (dot.load_bytes(&bytes[0]), dot.load_bytes(&bytes[1]) * simd.splat(-zero_unit(BITS)))
    };
    for row in 0..ROWS {
        let mut total = dot.total::<BITS>(dots[row]);
        if BITS != 8 || D::ZERO_POINT != 0.0 {
            total = less_zero.mul_add(simd.splat(inputs[row].sum), total);
        }
        sums[row] = total.mul_add(scale * simd.splat(inputs[row].scale), sums[row]);
    }
}
