//! Multiplying packed weights by a batch of inputs.
//!
//! The inputs are cut into *tiles* of as many rows as the registers hold sums for, and a task
//! multiplies one strip of weights by a *block* of tiles. Every output is one chain of
//! multiply-adds in column order, however the work is cut.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Zeroable;

use super::format::{Formats, InputTile, STRIP_ROWS, Sums};
use super::packed::{Epilogue, Matrix, PackedWeights, StripRun};
use crate::backend::BackendError;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, nth, range_at};
use crate::backend::cpu::simd::math::{silu, vectors};
use crate::backend::cpu::simd::{LANES, Lanes, Simd, Vector};
use crate::config_error::Advice;

/// A block's inputs stay in the second-level cache beside two strips.
const BLOCK_BYTES: usize = 384 << 10;

/// A block's sums stay in the first-level cache beside a part of a strip.
const MAX_BLOCK_ROWS: usize = 128;

/// With fewer rows than this in a block, reading the weights again costs more than the cache saves.
const MIN_BLOCK_ROWS: usize = 48;

/// Each tile starts a cache line.
const TILE_ALIGNMENT: usize = 64;

#[derive(Zeroable)]
#[repr(align(64))]
struct BlockSums([Sums; MAX_BLOCK_ROWS]);

thread_local! {
    static SUMS: RefCell<Box<BlockSums>> = RefCell::new(Box::new(BlockSums::zeroed()));
}

/// A matrix, and the number of consecutive input rows that it multiplies. Each group's rows follow the previous
/// group's.
pub type RowGroup<'a> = (&'a Matrix, usize);

/// The memory and the plan of some products. Inputs are packed once for each format that their matrix has.
pub struct Multiplier<S> {
    simd: S,
    packed: Buffer<u8>,
    tiles: Vec<InputTile>,
    /// For each tile, the index of its format and its length in vectors.
    tile_forms: Vec<(usize, usize)>,
    blocks: Vec<Block>,
}

/// Tiles that fit in the caches together. A block has one task for each strip of its run.
struct Block {
    group: usize,
    run: usize,
    tiles: Range<usize>,
    tasks: Range<usize>,
}

impl<S: Simd> Multiplier<S> {
    pub fn new(simd: S, formats: &Formats, rows: usize, columns: usize, purpose: Advice) -> Result<Self, BackendError> {
        let row_bytes = formats.0.iter().map(|format| format.input_bytes(columns.div_ceil(LANES)) + TILE_ALIGNMENT);
        let packed = Buffer::new(rows * row_bytes.sum::<usize>(), purpose)?;
        Ok(Self { simd, packed, tiles: Vec::new(), tile_forms: Vec::new(), blocks: Vec::new() })
    }

    /// `out[row] = matrix · input(row)`, for the rows of `groups`. Inputs and outputs have room for whole strips.
    pub fn multiply<'a>(
        &mut self,
        store: &PackedWeights,
        groups: &[RowGroup],
        input: &(dyn Fn(usize) -> &'a [f32] + Sync),
        out: DisjointRows<f32>,
    ) {
        self.cut(&store.stored.formats, groups);
        self.pack(store, input);
        self.run_blocks(store, groups, &out, false);
        if groups.iter().flat_map(|(matrix, _)| &matrix.runs).any(|run| run.epilogue == Epilogue::Multiply) {
            self.run_blocks(store, groups, &out, true);
        }
    }

    /// Runs the blocks that multiply what others have stored, or else all the others.
    fn run_blocks(&self, store: &PackedWeights, groups: &[RowGroup], out: &DisjointRows<f32>, are_second: bool) {
        let Self { simd, tiles, blocks, .. } = self;
        let packed = &self.packed[..];
        let stored = &store.stored;
        store.threads.run(blocks.last().map_or(0, |last| last.tasks.end), |task| {
            let block = &blocks[blocks.partition_point(|block| block.tasks.end <= task)];
            let (matrix, _) = groups[block.group];
            let run = &matrix.runs[block.run];
            if (run.epilogue == Epilogue::Multiply) != are_second {
                return;
            }
            let strip = task - block.tasks.start;
            let tiles = &tiles[block.tiles.clone()];
            let rows = tiles[0].rows.start..tiles[tiles.len() - 1].rows.end;
            SUMS.with_borrow_mut(|sums| {
                let sums = &mut sums.0[..rows.len()];
                stored.formats.of(run.encoding).multiply(stored.strip(matrix, run, strip), tiles, packed, sums);
                let width = if run.epilogue == Epilogue::Gated { LANES } else { STRIP_ROWS };
                let first = run.outputs.start + strip * width;
                let columns = first..run.outputs.end.min(first + width);
                simd.enable(
                    #[inline(always)]
                    || {
                        for (sums, row) in sums.iter().zip(rows) {
                            // SAFETY: a row is in one block of the run, and each strip has its own columns.
                            epilogue(*simd, run, strip, sums, unsafe { out.part(row, columns.clone()) });
                        }
                    },
                );
            });
        });
    }

    fn pack<'a>(&mut self, store: &PackedWeights, input: &(dyn Fn(usize) -> &'a [f32] + Sync)) {
        let Self { tiles, tile_forms, packed, .. } = self;
        let formats = &store.stored.formats;
        let room = packed.len();
        let packed = DisjointRows::new(packed, room);
        store.threads.run(tiles.len(), |index| {
            let InputTile { rows, bytes } = &tiles[index];
            let (format, len) = tile_forms[index];
            // SAFETY: each task has its own tile.
            let tile = unsafe { packed.part(0, bytes.clone()) };
            for row in rows.clone() {
                formats.0[format].pack_input(&vectors(input(row))[..len], row - rows.start, rows.len(), tile);
            }
        });
    }

    fn cut(&mut self, formats: &Formats, groups: &[RowGroup]) {
        self.tiles.clear();
        self.tile_forms.clear();
        self.blocks.clear();
        let mut first_row = 0;
        for (group, &(matrix, rows)) in groups.iter().enumerate() {
            let mut tiles_by_format = [const { None }; Formats::COUNT];
            for (index, run) in matrix.runs.iter().enumerate() {
                let format = Formats::index_of(run.encoding);
                let tiles: &Range<usize> = tiles_by_format[format]
                    .get_or_insert_with(|| self.add_tiles(formats, format, range_at(first_row, rows), matrix.vectors));
                let format = &formats.0[format];
                let block_rows =
                    (BLOCK_BYTES / format.input_bytes(matrix.vectors)).clamp(MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
                for tiles in even_parts(tiles.clone(), block_rows / format.tile_rows()) {
                    let tasks = range_at(self.blocks.last().map_or(0, |last| last.tasks.end), run.strips);
                    self.blocks.push(Block { group, run: index, tiles, tasks });
                }
            }
            first_row += rows;
        }
    }

    fn add_tiles(&mut self, formats: &Formats, format: usize, rows: Range<usize>, vectors: usize) -> Range<usize> {
        let first = self.tiles.len();
        let row_bytes = formats.0[format].input_bytes(vectors);
        for rows in even_parts(rows, formats.0[format].tile_rows()) {
            let start = self.tiles.last().map_or(0, |last| last.bytes.end.next_multiple_of(TILE_ALIGNMENT));
            self.tiles.push(InputTile { bytes: range_at(start, rows.len() * row_bytes), rows });
            self.tile_forms.push((format, vectors));
        }
        first..self.tiles.len()
    }
}

fn even_parts(whole: Range<usize>, max_len: usize) -> impl Iterator<Item = Range<usize>> {
    let count = whole.len().div_ceil(max_len);
    (0..count).map(move |part| whole.start + whole.len() * part / count..whole.start + whole.len() * (part + 1) / count)
}

/// Adds the bias to one row of a strip's sums, and writes what the run makes of them.
#[inline(always)]
fn epilogue<S: Lanes>(simd: S, run: &StripRun, strip: usize, sums: &Sums, out: &mut [f32]) {
    let mut first = simd.load(&sums[0]);
    let mut second = simd.load(&sums[1]);
    if let Some(bias) = run.bias.get(nth(strip, 2)) {
        first = first + simd.load(&bias[0]);
        second = second + simd.load(&bias[1]);
    }
    let results = match run.epilogue {
        Epilogue::Gated => return out.copy_from_slice(&(silu(simd, first) * second).to_array()),
        Epilogue::Activate => [silu(simd, first).to_array(), silu(simd, second).to_array()],
        Epilogue::Store | Epilogue::Multiply => [first.to_array(), second.to_array()],
    };
    if run.epilogue == Epilogue::Multiply {
        out.iter_mut().zip(results.as_flattened()).for_each(|(out, result)| *out *= result);
    } else if let Some(whole) = out.first_chunk_mut::<STRIP_ROWS>() {
        *whole = bytemuck::cast(results);
    } else {
        out.copy_from_slice(&results.as_flattened()[..out.len()]);
    }
}
