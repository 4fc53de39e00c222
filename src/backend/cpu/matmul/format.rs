//! The interface of a weight format. Tiling and threading are the same for every format.

use std::ops::Range;
use std::sync::Mutex;

use super::panels::StripSource;
use crate::backend::cpu::simd::{LANES, Slab};
use crate::model::{Encoding, FloatKind, ModelError};

pub const STRIP_ROWS: usize = 2 * LANES;

/// The prefetch distance for a strip that is read only once.
pub const PREFETCH_BYTES: usize = 8 << 10;

/// One input row's products with a strip, by panel.
pub type Sums = [[f32; LANES]; 2];

/// A format for each kind of [`Encoding`], in one kernel family.
pub struct Formats(pub [Box<dyn Format>; Formats::COUNT]);

impl Formats {
    pub const COUNT: usize = 3;

    pub fn index_of(encoding: Encoding) -> usize {
        match encoding {
            Encoding::Float(FloatKind::Bf16) => 0,
            Encoding::Integer(_) => 1,
            Encoding::Float(_) | Encoding::E4m3 { .. } => 2,
        }
    }

    pub fn of(&self, encoding: Encoding) -> &dyn Format {
        &*self.0[Self::index_of(encoding)]
    }
}

/// A strip of weights in its stored format.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub bytes: &'a [u8],
    pub encoding: Encoding,
    /// The length of a row, in vectors.
    pub vectors: usize,
    /// The slabs of any strip that did not fit the format.
    pub spilled: &'a [Slab],
}

/// As many rows of inputs as the registers hold sums for, and where they are packed.
pub struct InputTile {
    pub rows: Range<usize>,
    pub bytes: Range<usize>,
}

pub trait Format: Sync {
    /// The size of a strip whose rows are `vectors` long.
    fn strip_bytes(&self, encoding: Encoding, vectors: usize) -> usize;

    /// Reads a strip into `out`, which is zero.
    fn pack(
        &self,
        encoding: Encoding,
        source: &StripSource,
        out: &mut [u8],
        spilled: &Mutex<Vec<Slab>>,
    ) -> Result<(), ModelError>;

    /// The most input rows in a tile.
    fn tile_rows(&self) -> usize;

    /// The size of a packed row of inputs.
    fn input_bytes(&self, vectors: usize) -> usize;

    /// Packs one of the `rows` rows of a tile.
    fn pack_input(&self, values: &[[f32; LANES]], row: usize, rows: usize, tile: &mut [u8]);

    /// Multiplies `strip` by neighbouring `tiles` of `inputs`, and writes `sums` for each of their rows. Each sum sees
    /// the same operations whatever the tiles' shapes.
    fn multiply(&self, strip: Strip, tiles: &[InputTile], inputs: &[u8], sums: &mut [Sums]);

    /// Unpacks one of the strip's rows, for as many columns as `out` has.
    fn read_row(&self, strip: Strip, row: usize, out: &mut [f32]);
}
