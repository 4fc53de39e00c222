//! Matrix products with floats that are not bf16: FP8, f16 and f32. They stay as they are in memory, and are widened to f32
//! a few columns at a time, once for all the tiles of a block.
//!
//! A strip holds its weights as `[column][row]`. With FP8, each run of columns that share a scale starts with the rows' scales.

use std::cell::RefCell;
use std::sync::Mutex;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::format::{Format, InputTile, PREFETCH_BYTES, STRIP_ROWS, Strip, Sums};
use super::panels::StripSource;
use crate::backend::cpu::simd::{LANES, Lanes, Simd, Slab, Vector, add_scaled, prefetch, with_tile};
use crate::model::{E4M3_PER_F16, Encoding, FloatKind, GROUP, ModelError, e4m3_as_f16};

/// This many vectors of columns are widened at a time, which fills a quarter of the first-level cache.
const WINDOW_VECTORS: usize = 4;

#[derive(Zeroable)]
#[repr(align(64))]
struct Window([[Sums; LANES]; WINDOW_VECTORS]);

thread_local! {
    static WINDOW: RefCell<Box<Window>> = RefCell::new(Box::new(Window::zeroed()));
}

#[derive(Clone, Copy)]
pub struct Widened<S>(pub S);

/// Where things are in a strip.
#[derive(Clone, Copy)]
struct Layout {
    /// `None` for FP8.
    float: Option<FloatKind>,
    column_bytes: usize,
    run_columns: usize,
    scale_bytes: usize,
}

impl Layout {
    fn of(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Float(kind) => {
                Self { float: Some(kind), column_bytes: STRIP_ROWS * kind.bytes(), run_columns: LANES, scale_bytes: 0 }
            }
            Encoding::E4m3 { scale_columns } => Self {
                float: None,
                column_bytes: STRIP_ROWS,
                run_columns: scale_columns,
                scale_bytes: size_of::<Sums>(),
            },
            Encoding::Integer(_) => unreachable!("integers are another format's"),
        }
    }

    fn scales_at(self, column: usize) -> usize {
        column / self.run_columns * (self.scale_bytes + self.run_columns * self.column_bytes)
    }

    fn column_at(self, column: usize) -> usize {
        column * self.column_bytes + (column / self.run_columns + 1) * self.scale_bytes
    }

    /// Widens one vector of columns.
    #[inline(always)]
    fn widen<S: Lanes>(self, simd: S, strip: &[u8], vector: usize, out: &mut [Sums; LANES]) {
        let bytes = &strip[self.column_at(vector * LANES)..][..LANES * self.column_bytes];
        for line in bytes.chunks(64) {
            prefetch(line.as_ptr().wrapping_add(PREFETCH_BYTES));
        }
        let panels = out.as_flattened_mut().iter_mut();
        match self.float {
            Some(FloatKind::F32) => panels
                .zip(bytes.as_chunks::<{ 4 * LANES }>().0)
                .for_each(|(out, floats)| *out = pod_read_unaligned(floats)),
            Some(_) => {
                for (out, floats) in panels.zip(bytes.as_chunks::<{ 2 * LANES }>().0) {
                    *out = simd.load_f16(&pod_read_unaligned(floats)).to_array();
                }
            }
            None => {
                let scales: Sums = pod_read_unaligned(&strip[self.scales_at(vector * LANES)..][..size_of::<Sums>()]);
                for (index, (out, codes)) in panels.zip(bytes.as_chunks::<LANES>().0).enumerate() {
                    let mut halves = [half::f16::ZERO; LANES];
                    for lane in 0..LANES {
                        halves[lane] = e4m3_as_f16(codes[lane]);
                    }
                    *out = (simd.load_f16(&halves) * simd.load(&scales[index % 2])).to_array();
                }
            }
        }
    }
}

impl<S: Simd> Format for Widened<S> {
    fn strip_bytes(&self, encoding: Encoding, vectors: usize) -> usize {
        let layout = Layout::of(encoding);
        layout.column_at(vectors * LANES - 1) + layout.column_bytes
    }

    fn pack(
        &self,
        encoding: Encoding,
        source: &StripSource,
        out: &mut [u8],
        _: &Mutex<Vec<Slab>>,
    ) -> Result<(), ModelError> {
        let layout = Layout::of(encoding);
        for (at, matrix, row) in source.rows() {
            if let Some(kind) = layout.float {
                for (out, weight) in out.chunks_exact_mut(layout.column_bytes).zip(matrix.read_floats(row)?) {
                    kind.write(weight, &mut out[at * kind.bytes()..]);
                }
                continue;
            }
            for (group, first) in matrix.read_groups(row)?.iter().zip((0..).step_by(GROUP)) {
                FloatKind::F32
                    .write(group.scale * E4M3_PER_F16, &mut out[layout.scales_at(first) + at * size_of::<f32>()..]);
                let columns = out[layout.column_at(first)..].as_chunks_mut::<STRIP_ROWS>().0;
                columns.iter_mut().zip(group.codes).for_each(|(column, code)| column[at] = code);
            }
        }
        Ok(())
    }

    fn tile_rows(&self) -> usize {
        S::TILE_ROWS
    }

    fn input_bytes(&self, vectors: usize) -> usize {
        vectors * size_of::<[f32; LANES]>()
    }

    fn pack_input(&self, values: &[[f32; LANES]], row: usize, rows: usize, tile: &mut [u8]) {
        cast_slice_mut(tile).chunks_exact_mut(rows).zip(values).for_each(|(rows, values)| rows[row] = *values);
    }

    fn multiply(&self, strip: Strip, tiles: &[InputTile], inputs: &[u8], sums: &mut [Sums]) {
        let simd = self.0;
        let layout = Layout::of(strip.encoding);
        sums.fill(Sums::zeroed());
        WINDOW.with_borrow_mut(|window| {
            for first in (0..strip.vectors).step_by(WINDOW_VECTORS) {
                let weights = &mut window.0[..WINDOW_VECTORS.min(strip.vectors - first)];
                simd.enable(
                    #[inline(always)]
                    || {
                        for (out, vector) in weights.iter_mut().zip(first..) {
                            layout.widen(simd, strip.bytes, vector, out);
                        }
                    },
                );
                for tile in tiles {
                    let inputs = &cast_slice(&inputs[tile.bytes.clone()])[first * tile.rows.len()..];
                    let sums = &mut sums[tile.rows.start - tiles[0].rows.start..];
                    with_tile!(S, tile.rows.len(), |ROWS, PANELS| add_tile::<S, ROWS, PANELS>(
                        simd, weights, inputs, sums
                    ));
                }
            }
        });
    }

    fn read_row(&self, strip: Strip, row: usize, out: &mut [f32]) {
        let layout = Layout::of(strip.encoding);
        for (column, out) in out.iter_mut().enumerate() {
            let weights = &strip.bytes[layout.column_at(column)..];
            *out = layout.float.map_or_else(
                || {
                    e4m3_as_f16(weights[row]).to_f32()
                        * FloatKind::F32.read(&strip.bytes[layout.scales_at(column) + row * size_of::<f32>()..])
                },
                |kind| kind.read(&weights[row * kind.bytes()..]),
            );
        }
    }
}

/// Adds the products of some widened columns to a tile's sums, `PANELS` of the two panels at a time.
#[inline(never)]
fn add_tile<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    weights: &[[Sums; LANES]],
    inputs: &[[f32; LANES]],
    out: &mut [Sums],
) {
    let out: &mut [Sums; ROWS] = out.first_chunk_mut().expect("each row has its sums");
    simd.enable(
        #[inline(always)]
        || {
            for first in (0..2).step_by(PANELS) {
                let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        sums[row][panel] = simd.load(&out[row][first + panel]);
                    }
                }
                for (columns, inputs) in weights.iter().zip(inputs.as_chunks::<ROWS>().0) {
                    for lane in 0..LANES {
                        let mut loaded = [simd.splat(0.0); PANELS];
                        for panel in 0..PANELS {
                            loaded[panel] = simd.load(&columns[lane][first + panel]);
                        }
                        for row in 0..ROWS {
                            add_scaled(&mut sums[row], &loaded, simd.splat(inputs[row][lane]));
                        }
                    }
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        out[row][first + panel] = sums[row][panel].to_array();
                    }
                }
            }
        },
    );
}
