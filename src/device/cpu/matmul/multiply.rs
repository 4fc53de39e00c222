//! Multiplying packed weights by a batch of inputs.
//!
//! The inputs are cut into *tiles* of as many rows as the registers hold sums for, and a task
//! multiplies one strip of weights by a *block* of tiles. Every output is one chain of
//! multiply-adds in column order, however the work is cut.

use super::packed::{Matrix, PackedWeights, STRIP_ROWS, Slabs};
use crate::backend::BackendError;
use crate::device::cpu::runtime::{Buffer, DisjointRows, nth};
use crate::device::cpu::simd::math::{silu, vectors_mut};
use crate::device::cpu::simd::{LANES, MAX_TILE_ROWS, Operand, PAIRS, Simd, Stored, Vector, prefetch, with_tile};

/// A block's inputs stay in the second-level cache beside two strips.
const BLOCK_BYTES: usize = 384 << 10;

/// With fewer tiles than this in a block, reading the weights again costs more than the cache saves.
const MIN_BLOCK_TILES: usize = 4;

/// How far ahead a lone pass asks for its weights.
pub const PREFETCH_BYTES: usize = 8 << 10;

/// A product's inputs, packed tile by tile as `[vector][row]`.
pub struct PackedInputs<S: Simd> {
    simd: S,
    packed: Buffer<S::Operand>,
    rows: usize,
    vectors: usize,
    tile_rows: usize,
}

/// The weights that a pass over a strip asks for while it works, for itself or for those after it.
struct Prefetcher {
    from: *const u8,
    /// How far it moves, in bytes, for each column pair multiplied.
    stride: usize,
}

impl<S: Simd> PackedInputs<S> {
    pub fn new(simd: S, rows: usize, columns: usize, purpose: &str) -> Result<Self, BackendError> {
        let packed = Buffer::new((rows + S::TILE_ROWS) * columns.div_ceil(LANES), purpose)?;
        Ok(Self { simd, packed, rows: 0, vectors: 0, tile_rows: 1 })
    }

    /// Takes `rows` rows for `matrix`. `fill` is called once for each, in parallel, and gives its
    /// entries to the [`PackedRow`].
    pub fn fill(
        &mut self,
        store: &PackedWeights,
        matrix: &Matrix,
        rows: usize,
        fill: impl Fn(usize, PackedRow<S>) + Sync,
    ) {
        let tiles = rows.div_ceil(S::TILE_ROWS);
        let simd = self.simd;
        let tile_rows = rows.div_ceil(tiles);
        self.rows = rows;
        self.vectors = matrix.vectors;
        self.tile_rows = tile_rows;
        let packed = DisjointRows::new(&mut self.packed, tile_rows * matrix.vectors);
        store.threads.run(rows.div_ceil(tile_rows), |tile| {
            let count = tile_rows.min(rows - tile * tile_rows);
            // SAFETY: each task has its own tile.
            let operands = unsafe { packed.part(tile, 0..count * matrix.vectors) };
            simd.enable(
                #[inline(always)]
                || {
                    for row in 0..count {
                        fill(tile * tile_rows + row, PackedRow { simd, tile: operands, row, rows: count });
                    }
                },
            );
        });
    }

    /// `out[row] = matrix · row`, where rows of `out` have room for whole strips.
    pub fn multiply(&self, store: &PackedWeights, matrix: &Matrix, out: DisjointRows<f32>) {
        assert_eq!(matrix.vectors, self.vectors, "the inputs were filled for another matrix");
        let simd = self.simd;
        let vectors = self.vectors;
        let tile_rows = self.tile_rows;
        let inputs = &self.packed[..self.rows * vectors];
        let slabs = store.slabs::<S>(matrix);
        let tiles = self.rows.div_ceil(tile_rows);
        let blocks =
            tiles.div_ceil((BLOCK_BYTES / (tile_rows * vectors * size_of::<S::Operand>())).max(MIN_BLOCK_TILES));

        store.threads.run(blocks * matrix.strips, |task| {
            let block = task / matrix.strips;
            let strip = task % matrix.strips;
            let block = tiles * block / blocks..tiles * (block + 1) / blocks;
            let weights = slabs.strip(strip, vectors);
            let mut sums = [[[0.0; LANES]; 2]; MAX_TILE_ROWS];
            for (turn, tile) in block.clone().enumerate() {
                let inputs = inputs.chunks(tile_rows * vectors).nth(tile).expect("the tile exists");
                let sums = &mut sums[..inputs.len() / vectors];
                with_tile!(S, sums.len(), |ROWS, PANELS| multiply_tile::<S, ROWS, PANELS>(
                    simd,
                    weights,
                    inputs,
                    (turn, block.len()),
                    sums
                ));
                simd.enable(
                    #[inline(always)]
                    || {
                        for (sums, row) in sums.iter().zip(tile * tile_rows..) {
                            // SAFETY: a row is in one block, and each strip has its own columns.
                            let out =
                                unsafe { out.part(row, nth(strip, if matrix.gated { LANES } else { STRIP_ROWS })) };
                            epilogue(simd, matrix, strip, sums, vectors_mut(out));
                        }
                    },
                );
            }
        });
    }
}

/// One row's place in a tile.
pub struct PackedRow<'a, S: Simd> {
    simd: S,
    tile: &'a mut [S::Operand],
    row: usize,
    rows: usize,
}

impl<S: Simd> PackedRow<'_, S> {
    /// Takes each of the row's vectors from `vector`, which must be `#[inline(always)]`.
    #[inline(always)]
    pub fn set(self, vector: impl Fn(usize) -> S::Vector) {
        for (index, rows) in self.tile.chunks_exact_mut(self.rows).enumerate() {
            rows[self.row] = S::Operand::new(self.simd, vector(index));
        }
    }
}

impl Prefetcher {
    /// A strip that is read in one pass is bound by memory, and runs a little ahead of itself.
    /// Otherwise each pass fetches its share of the next strip, so that memory is never idle.
    fn new<T>(strip: &[T], pass: usize, passes: usize) -> Self {
        let bytes = size_of_val(strip);
        let offset = if passes == 1 { PREFETCH_BYTES } else { bytes + bytes * pass / passes };
        Self { from: strip.as_ptr().cast::<u8>().wrapping_add(offset), stride: size_of::<T>().div_ceil(PAIRS * passes) }
    }
}

/// Multiplies `strip` by one tile, the `turn`th of `tiles`, in a pass for every `PANELS` panels.
#[inline(never)]
fn multiply_tile<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    Slabs { stored: strip, spilled }: Slabs<S>,
    inputs: &[S::Operand],
    (turn, tiles): (usize, usize),
    out: &mut [[[f32; LANES]; 2]],
) {
    simd.enable(
        #[inline(always)]
        || {
            let inputs = inputs.as_chunks::<ROWS>().0;
            let passes = 2 / PANELS;
            for pass in 0..passes {
                let Prefetcher { mut from, stride } = Prefetcher::new(strip, turn * passes + pass, tiles * passes);
                let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
                for (slab, inputs) in strip.iter().zip(inputs) {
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

/// Adds the bias to one row of a strip's sums, and joins a gate with its up.
#[inline(always)]
fn epilogue<S: Simd>(simd: S, matrix: &Matrix, strip: usize, sums: &[[f32; LANES]; 2], out: &mut [[f32; LANES]]) {
    let mut first = simd.load(&sums[0]);
    let mut second = simd.load(&sums[1]);
    if let Some(bias) = matrix.bias.get(nth(strip, 2)) {
        first = first + simd.load(&bias[0]);
        second = second + simd.load(&bias[1]);
    }
    if matrix.gated {
        out[0] = (silu(simd, first) * second).to_array();
    } else {
        out[0] = first.to_array();
        out[1] = second.to_array();
    }
}
