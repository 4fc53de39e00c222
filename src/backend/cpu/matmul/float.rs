//! Matrix products with unquantized bf16 weights, in the layout that their kernel family chooses.

use std::sync::Mutex;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::bf16;

use super::format::{Format, InputTile, PREFETCH_BYTES, Strip, Sums};
use super::panels::StripSource;
use crate::backend::cpu::simd::{LANES, Operand, PAIRS, Simd, Slab, Stored, Vector, prefetch, with_tile};
use crate::model::{Encoding, ModelError};
use crate::sync::lock;

#[derive(Clone, Copy)]
pub struct Float<S>(pub S);

impl<S: Simd> Format for Float<S> {
    fn strip_bytes(&self, _: Encoding, vectors: usize) -> usize {
        vectors * size_of::<S::Slab>()
    }

    fn pack(
        &self,
        _: Encoding,
        source: &StripSource,
        out: &mut [u8],
        spilled: &Mutex<Vec<Slab>>,
    ) -> Result<(), ModelError> {
        for (slab, out) in source.slabs()?.iter().zip(cast_slice_mut(out)) {
            *out = S::Slab::new(slab, || {
                let mut spilled = lock(spilled);
                spilled.push(*slab);
                spilled.len() - 1
            });
        }
        Ok(())
    }

    fn tile_rows(&self) -> usize {
        S::TILE_ROWS
    }

    fn input_bytes(&self, vectors: usize) -> usize {
        vectors * size_of::<S::Operand>()
    }

    fn pack_input(&self, values: &[[f32; LANES]], row: usize, rows: usize, tile: &mut [u8]) {
        let simd = self.0;
        simd.enable(
            #[inline(always)]
            || {
                for (rows, values) in cast_slice_mut(tile).chunks_exact_mut(rows).zip(values) {
                    rows[row] = S::Operand::new(simd, simd.load(values));
                }
            },
        );
    }

    fn multiply(&self, strip: Strip, tiles: &[InputTile], inputs: &[u8], sums: &mut [Sums]) {
        for (index, tile) in tiles.iter().enumerate() {
            let tile_pass = TilePass { index, count: tiles.len() };
            let inputs = cast_slice(&inputs[tile.bytes.clone()]);
            let sums = &mut sums[tile.rows.start - tiles[0].rows.start..];
            with_tile!(S, tile.rows.len(), |ROWS, PANELS| multiply_tile::<S, ROWS, PANELS>(
                self.0, strip, inputs, tile_pass, sums
            ));
        }
    }

    fn read_row(&self, strip: Strip, row: usize, out: &mut [f32]) {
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

/// One of the `count` passes that a task makes over a strip. Each pass multiplies one tile of inputs.
#[derive(Clone, Copy)]
struct TilePass {
    index: usize,
    count: usize,
}

impl TilePass {
    /// The address at which this pass starts to prefetch. A strip that is read in one pass is memory-bound, so it
    /// prefetches its own later bytes. Otherwise each pass prefetches a part of the next strip, so that memory is never
    /// idle.
    fn prefetch_from(self, strip: &[u8]) -> *const u8 {
        let offset = if self.count == 1 { PREFETCH_BYTES } else { strip.len() + strip.len() * self.index / self.count };
        strip.as_ptr().wrapping_add(offset)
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
