//! Weights that are small integers, multiplied by inputs rounded to 8 bits.

mod kernel;
mod layout;
mod quantize;
#[cfg(test)]
mod tests;
mod unpack;

use std::sync::Mutex;

use bytemuck::cast_slice_mut;

use self::kernel::{InputGroup, TILE_ROWS};
use self::layout::{CHUNK_COLUMNS, CHUNK_GROUPS, Chunk};
pub use self::quantize::rounding_scheme;
use super::format::{Format, InputTile, Strip, Sums};
use super::panels::StripSource;
use crate::backend::cpu::simd::dot::Dot;
use crate::backend::cpu::simd::{LANES, Lanes, Simd, Slab};
use crate::model::{Encoding, GROUP, ModelError, Scheme};

#[derive(Clone, Copy)]
pub struct Integer<D>(pub D);

fn scheme_of(encoding: Encoding) -> Scheme {
    let Encoding::Integer(scheme) = encoding else { unreachable!("{encoding:?} is another format's") };
    scheme
}

impl<D: Dot> Format for Integer<D> {
    fn strip_bytes(&self, encoding: Encoding, vectors: usize) -> usize {
        Chunk::all(&scheme_of(encoding), vectors).map(|(chunk, _)| chunk.len).sum()
    }

    fn pack(
        &self,
        encoding: Encoding,
        source: &StripSource,
        out: &mut [u8],
        _: &Mutex<Vec<Slab>>,
    ) -> Result<(), ModelError> {
        let scheme = &scheme_of(encoding);
        if source.encoding != encoding {
            quantize::round_strip(self.0.simd(), scheme, &source.slabs()?, out);
            return Ok(());
        }
        for (at, matrix, row) in source.rows() {
            let groups = matrix.read_groups(row)?;
            for ((chunk, place), groups) in
                Chunk::all(scheme, source.columns().div_ceil(LANES)).zip(groups.chunks(CHUNK_GROUPS))
            {
                let bytes = &mut out[place];
                groups.iter().enumerate().for_each(|(group, coded)| chunk.write_group(scheme, group, at, coded, bytes));
            }
        }
        Ok(())
    }

    fn tile_rows(&self) -> usize {
        TILE_ROWS
    }

    fn input_bytes(&self, vectors: usize) -> usize {
        vectors.div_ceil(2) * size_of::<InputGroup>()
    }

    fn pack_input(&self, values: &[[f32; LANES]], row: usize, rows: usize, tile: &mut [u8]) {
        let simd = self.0.simd();
        simd.enable(
            #[inline(always)]
            || {
                for (rows, halves) in cast_slice_mut(tile).chunks_exact_mut(rows).zip(values.chunks(2)) {
                    let second = halves.get(1).unwrap_or(&[0.0; LANES]);
                    rows[row] = InputGroup::new(simd, [simd.load(&halves[0]), simd.load(second)]);
                }
            },
        );
    }

    fn multiply(&self, strip: Strip, tiles: &[InputTile], inputs: &[u8], sums: &mut [Sums]) {
        kernel::multiply(self.0, &scheme_of(strip.encoding), strip, tiles, inputs, sums);
    }

    fn read_row(&self, strip: Strip, row: usize, out: &mut [f32]) {
        let scheme = scheme_of(strip.encoding);
        for ((chunk, place), out) in Chunk::all(&scheme, strip.vectors).zip(out.chunks_mut(CHUNK_COLUMNS)) {
            for (group, out) in out.chunks_mut(GROUP).enumerate() {
                let weights =
                    chunk.read_group(&scheme, group, row, &strip.bytes[place.clone()]).weights(strip.encoding);
                out.copy_from_slice(&weights[..out.len()]);
            }
        }
    }
}
