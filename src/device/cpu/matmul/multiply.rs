//! Multiplying packed weights by a batch of inputs.
//!
//! The inputs are cut into *tiles* of as many rows as the registers hold sums for, and a task
//! multiplies one strip of weights by a *block* of tiles. Every output is one chain of
//! multiply-adds in column order, however the work is cut.

use super::format::{Format, STRIP_ROWS, Sums, Turn, VectorOf};
use super::packed::{Matrix, PackedWeights};
use crate::backend::BackendError;
use crate::device::cpu::runtime::{Buffer, DisjointRows, nth};
use crate::device::cpu::simd::math::{silu, vectors_mut};
use crate::device::cpu::simd::{LANES, Lanes, MAX_TILE_ROWS, Simd, Vector};

/// A block's inputs stay in the second-level cache beside two strips.
const BLOCK_BYTES: usize = 384 << 10;

/// With fewer tiles than this in a block, reading the weights again costs more than the cache saves.
const MIN_BLOCK_TILES: usize = 4;

/// A product's inputs, packed tile by tile as `[operand][row]`.
pub struct PackedInputs<F: Format> {
    format: F,
    packed: Buffer<F::Operand>,
    rows: usize,
    /// In a row.
    operands: usize,
    tile_rows: usize,
}

impl<F: Format> PackedInputs<F> {
    pub fn new(format: F, rows: usize, columns: usize, purpose: &str) -> Result<Self, BackendError> {
        let packed = Buffer::new((rows + F::TILE_ROWS) * columns.div_ceil(LANES * F::VECTORS), purpose)?;
        Ok(Self { format, packed, rows: 0, operands: 0, tile_rows: 1 })
    }

    /// Takes `rows` rows for `matrix`. `fill` is called once for each, in parallel, and gives its
    /// entries to the [`PackedRow`].
    pub fn fill(
        &mut self,
        store: &PackedWeights,
        matrix: &Matrix,
        rows: usize,
        fill: impl Fn(usize, PackedRow<F>) + Sync,
    ) {
        let format = self.format;
        let vectors = matrix.vectors;
        let operands = vectors.div_ceil(F::VECTORS);
        let tile_rows = rows.div_ceil(rows.div_ceil(F::TILE_ROWS));
        self.rows = rows;
        self.operands = operands;
        self.tile_rows = tile_rows;
        let packed = DisjointRows::new(&mut self.packed, tile_rows * operands);
        store.threads.run(rows.div_ceil(tile_rows), |tile| {
            let count = tile_rows.min(rows - tile * tile_rows);
            // SAFETY: each task has its own tile.
            let operands = unsafe { packed.part(tile, 0..count * operands) };
            format.simd().enable(
                #[inline(always)]
                || {
                    for row in 0..count {
                        fill(tile * tile_rows + row, PackedRow { format, tile: operands, row, rows: count, vectors });
                    }
                },
            );
        });
    }

    /// `out[row] = matrix · row`, where rows of `out` have room for whole strips.
    pub fn multiply(&self, store: &PackedWeights, matrix: &Matrix, out: DisjointRows<f32>) {
        assert_eq!(matrix.vectors.div_ceil(F::VECTORS), self.operands, "the inputs were filled for another matrix");
        let format = self.format;
        let simd = format.simd();
        let operands = self.operands;
        let tile_rows = self.tile_rows;
        let inputs = &self.packed[..self.rows * operands];
        let strips = store.strips(matrix);
        let tiles = self.rows.div_ceil(tile_rows);
        let blocks =
            tiles.div_ceil((BLOCK_BYTES / (tile_rows * operands * size_of::<F::Operand>())).max(MIN_BLOCK_TILES));

        store.threads.run(blocks * matrix.strips(), |task| {
            let block = task / matrix.strips();
            let strip = task % matrix.strips();
            let block = tiles * block / blocks..tiles * (block + 1) / blocks;
            let mut sums = [[[0.0; LANES]; 2]; MAX_TILE_ROWS];
            for (index, tile) in block.clone().enumerate() {
                let inputs = inputs.chunks(tile_rows * operands).nth(tile).expect("the tile exists");
                let sums = &mut sums[..inputs.len() / operands];
                format.multiply_tile(strips(strip), inputs, Turn { index, count: block.len() }, sums);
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
pub struct PackedRow<'a, F: Format> {
    format: F,
    tile: &'a mut [F::Operand],
    row: usize,
    rows: usize,
    vectors: usize,
}

impl<F: Format> PackedRow<'_, F> {
    /// Takes each of the row's vectors from `vector`, which must be `#[inline(always)]`.
    #[inline(always)]
    pub fn set(self, vector: impl Fn(usize) -> VectorOf<F>) {
        let Self { format, tile, row, rows, vectors } = self;
        for (index, rows) in tile.chunks_exact_mut(rows).enumerate() {
            rows[row] = format.operand(
                #[inline(always)]
                |offset| match index * F::VECTORS + offset {
                    at if at < vectors => vector(at),
                    _ => format.simd().splat(0.0),
                },
            );
        }
    }
}

/// Adds the bias to one row of a strip's sums, and joins a gate with its up.
#[inline(always)]
fn epilogue<S: Lanes>(simd: S, matrix: &Matrix, strip: usize, sums: &Sums, out: &mut [[f32; LANES]]) {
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
