//! Matrix products with unquantized bf16 weights, in the layout that their kernel family chooses.

use std::sync::Mutex;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::bf16;

use super::format::{Format, Packer, Strip, Sums, TilePass};
use crate::backend::cpu::simd::{LANES, Operand, PAIRS, Simd, Slab, Stored, Vector, prefetch, with_tile};
use crate::sync::lock;

#[derive(Clone, Copy)]
pub struct Float<S>(pub S);

impl<S: Simd> Packer for Float<S> {
    fn strip_bytes(&self, vectors: usize, _: bool) -> usize {
        vectors * size_of::<S::Slab>()
    }

    fn pack(&self, slabs: &[Slab], _: bool, out: &mut [u8], spilled: &Mutex<Vec<Slab>>) {
        for (slab, out) in slabs.iter().zip(cast_slice_mut(out)) {
            *out = S::Slab::new(slab, || {
                let mut spilled = lock(spilled);
                spilled.push(*slab);
                spilled.len() - 1
            });
        }
    }
}

impl<S: Simd> Format for Float<S> {
    type Simd = S;
    type Operand = S::Operand;
    const VECTORS: usize = 1;
    const TILE_ROWS: usize = S::TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn operand(self, vector: impl Fn(usize) -> S::Vector) -> S::Operand {
        S::Operand::new(self.0, vector(0))
    }

    fn multiply_tile(self, strip: Strip, inputs: &[S::Operand], tile_pass: TilePass, sums: &mut [Sums]) {
        with_tile!(S, sums.len(), |ROWS, PANELS| multiply_tile::<S, ROWS, PANELS>(
            self.0, strip, inputs, tile_pass, sums
        ));
    }

    fn read_row(self, strip: Strip, row: usize, out: &mut [f32]) {
        let simd = self.0;
        simd.enable(
            #[inline(always)]
            || {
                for (out, slab) in out.as_chunks_mut().0.chunks_mut(PAIRS).zip(cast_slice::<_, S::Slab>(strip.bytes)) {
                    let mut pairs = [[0.0; 2]; PAIRS];
                    slab.read(
                        simd,
                        strip.spilled,
                        row / LANES,
                        #[inline(always)]
                        |pair, [weights]| {
                            pairs[pair] = cast::<_, [bf16; 2]>(weights.to_array()[row % LANES]).map(bf16::to_f32)
                        },
                    );
                    out.copy_from_slice(&pairs[..out.len()]);
                }
            },
        );
    }
}

/// Multiplies a strip by a tile of inputs, `PANELS` of the strip's two panels at a time.
#[inline(never)]
fn multiply_tile<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    strip: Strip,
    inputs: &[S::Operand],
    tile_pass: TilePass,
    out: &mut [Sums],
) {
    let slabs: &[S::Slab] = cast_slice(strip.bytes);
    let spilled = strip.spilled;
    simd.enable(
        #[inline(always)]
        || {
            let inputs = inputs.as_chunks::<ROWS>().0;
            let passes = 2 / PANELS;
            for pass in 0..passes {
                let tile_pass = TilePass { index: tile_pass.index * passes + pass, count: tile_pass.count * passes };
                let mut from = tile_pass.prefetch_from(strip.bytes);
                // How far the prefetches move for each column pair multiplied.
                let stride = size_of::<S::Slab>().div_ceil(PAIRS * tile_pass.count);
                let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
                for (slab, inputs) in slabs.iter().zip(inputs) {
                    slab.read(
                        simd,
                        spilled,
                        pass,
                        #[inline(always)]
                        |pair, weights| {
                            for panel in 0..PANELS {
                                prefetch(from.wrapping_add(panel * stride / 2));
                            }
                            from = from.wrapping_add(stride);
                            S::Operand::accumulate(simd, &mut sums, weights, inputs, pair);
                        },
                    );
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        out[row][pass + panel] = sums[row][panel].to_array();
                    }
                }
            }
        },
    );
}
