//! Multiplying packed weights by a batch of inputs.
//!
//! The inputs are cut into *tiles* of as many rows as the registers hold sums for, and a task
//! multiplies one strip of weights by a *block* of tiles. Every output is one chain of
//! multiply-adds in column order, however the work is cut.

use std::ops::Range;

use super::format::{Format, STRIP_ROWS, Sums, TilePass, VectorOf};
use super::packed::{Matrix, PackedWeights};
use crate::backend::BackendError;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, nth, range_at};
use crate::backend::cpu::simd::math::{silu, vectors_mut};
use crate::backend::cpu::simd::{LANES, Lanes, MAX_TILE_ROWS, Simd, Vector};
use crate::config_error::Advice;

/// A block's inputs stay in the second-level cache beside two strips.
const BLOCK_BYTES: usize = 384 << 10;

/// With fewer tiles than this in a block, reading the weights again costs more than the cache saves.
const MIN_BLOCK_TILES: usize = 4;

/// A matrix, and the number of consecutive input rows that it multiplies. Each group's rows follow the previous
/// group's.
pub type RowGroup<'a> = (&'a Matrix, usize);

/// The inputs of some products, packed tile by tile as `[operand][row]`.
pub struct PackedInputs<F: Format> {
    format: F,
    packed: Buffer<F::Operand>,
    tiles: Vec<Tile>,
    blocks: Vec<Block>,
    /// The row length, in vectors, that each group's matrix must have.
    vectors: Vec<usize>,
}

struct Tile {
    rows: Range<usize>,
    operands: Range<usize>,
    /// The length of a row, in vectors.
    vectors: usize,
}

/// Tiles that fit in the L2 cache together. A block has one task for each strip of its matrix.
struct Block {
    group: usize,
    tiles: Range<usize>,
    tasks: Range<usize>,
}

impl<F: Format> PackedInputs<F> {
    pub fn new(format: F, rows: usize, columns: usize, purpose: Advice) -> Result<Self, BackendError> {
        let packed = Buffer::new(rows * columns.div_ceil(LANES * F::VECTORS), purpose)?;
        Ok(Self { format, packed, tiles: Vec::new(), blocks: Vec::new(), vectors: Vec::new() })
    }

    pub fn simd(&self) -> F::Simd {
        self.format.simd()
    }

    /// Packs the input rows of `groups`. `fill` is called in parallel, once for each row, and writes that row.
    pub fn fill(&mut self, store: &PackedWeights, groups: &[RowGroup], fill: impl Fn(usize, PackedRow<F>) + Sync) {
        self.cut(groups);
        let format = self.format;
        let tiles = &self.tiles;
        let room = self.packed.len();
        let packed = DisjointRows::new(&mut self.packed, room);
        store.threads.run(tiles.len(), |tile| {
            let Tile { rows, operands, vectors } = &tiles[tile];
            // SAFETY: each task has its own tile.
            let tile = unsafe { packed.part(0, operands.clone()) };
            format.simd().enable(
                #[inline(always)]
                || {
                    for row in 0..rows.len() {
                        fill(rows.start + row, PackedRow { format, tile, row, rows: rows.len(), vectors: *vectors });
                    }
                },
            );
        });
    }

    fn cut(&mut self, groups: &[RowGroup]) {
        self.tiles.clear();
        self.blocks.clear();
        self.vectors.clear();
        let even_parts = |len: usize, max_len: usize| {
            let count = len.div_ceil(max_len);
            (0..count).map(move |part| len * part / count..len * (part + 1) / count)
        };
        for (group, &(matrix, rows)) in groups.iter().enumerate() {
            let vectors = matrix.vectors;
            let operands = vectors.div_ceil(F::VECTORS);
            let first_tile = self.tiles.len();
            for part in even_parts(rows, F::TILE_ROWS) {
                let (row, operand) = self.tiles.last().map_or((0, 0), |last| (last.rows.end, last.operands.end));
                let rows = range_at(row, part.len());
                self.tiles.push(Tile { rows, operands: range_at(operand, part.len() * operands), vectors });
            }
            let fitting = BLOCK_BYTES / (F::TILE_ROWS * operands * size_of::<F::Operand>());
            for part in even_parts(self.tiles.len() - first_tile, fitting.max(MIN_BLOCK_TILES)) {
                let tasks = range_at(self.blocks.last().map_or(0, |last| last.tasks.end), matrix.strips());
                self.blocks.push(Block { group, tiles: range_at(first_tile + part.start, part.len()), tasks });
            }
            self.vectors.push(vectors);
        }
    }

    /// `out[row] = matrix · row`, for the `groups` that were filled. Rows of `out` have room for whole strips.
    pub fn multiply(&self, store: &PackedWeights, groups: &[RowGroup], out: DisjointRows<f32>) {
        let is_as_filled = groups.iter().map(|(matrix, _)| &matrix.vectors).eq(&self.vectors);
        assert!(is_as_filled, "the inputs were filled for other matrices");
        let Self { format, tiles, blocks, .. } = self;
        let simd = format.simd();
        let packed = &self.packed[..];
        let strips = store.strips();

        store.threads.run(blocks.last().map_or(0, |last| last.tasks.end), |task| {
            let block = &blocks[blocks.partition_point(|block| block.tasks.end <= task)];
            let (matrix, _) = groups[block.group];
            let strip = task - block.tasks.start;
            let mut sums = [[[0.0; LANES]; 2]; MAX_TILE_ROWS];
            for (index, tile) in tiles[block.tiles.clone()].iter().enumerate() {
                let sums = &mut sums[..tile.rows.len()];
                let tile_pass = TilePass { index, count: block.tiles.len() };
                format.multiply_tile(strips(matrix, strip), &packed[tile.operands.clone()], tile_pass, sums);
                simd.enable(
                    #[inline(always)]
                    || {
                        for (sums, row) in sums.iter().zip(tile.rows.clone()) {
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

/// Adds the bias to one row of a strip's sums, and computes `silu(gate) · up` if the matrix is gated.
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
