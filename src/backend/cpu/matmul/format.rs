//! What sets one way of holding weights apart. Tiling and threading are the same for all.

use std::sync::Mutex;

use bytemuck::Pod;

use crate::backend::cpu::simd::{LANES, Lanes, Simd, Slab};

pub const STRIP_ROWS: usize = 2 * LANES;

/// How far ahead a lone pass asks for its weights.
pub const PREFETCH_BYTES: usize = 8 << 10;

/// One input row's products with a strip, by panel.
pub type Sums = [[f32; LANES]; 2];

pub type VectorOf<F> = <<F as Format>::Simd as Lanes>::Vector;

/// A strip of weights at rest.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub bytes: &'a [u8],
    /// Whether it holds rows whose errors matter more than most.
    pub is_sensitive: bool,
    /// The slabs of any strip that did not fit the format.
    pub spilled: &'a [Slab],
}

/// A pass over a strip, of the `count` that its task makes.
#[derive(Clone, Copy)]
pub struct TilePass {
    pub index: usize,
    pub count: usize,
}

impl TilePass {
    /// Where to start asking for weights. A strip that is read in one pass is bound by memory, and
    /// runs a little ahead of itself. Otherwise each pass fetches its share of the next strip, so that
    /// memory is never idle.
    pub fn prefetch_from(self, strip: &[u8]) -> *const u8 {
        let offset = if self.count == 1 { PREFETCH_BYTES } else { strip.len() + strip.len() * self.index / self.count };
        strip.as_ptr().wrapping_add(offset)
    }
}

/// Puts strips into a format as they are loaded.
pub trait Packer: Sync {
    /// For rows of this many vectors. It is a whole number of cache lines.
    fn strip_bytes(&self, vectors: usize, is_sensitive: bool) -> usize;

    fn pack(&self, slabs: &[Slab], is_sensitive: bool, out: &mut [u8], spilled: &Mutex<Vec<Slab>>);
}

pub trait Format: Packer + Copy + Send + 'static {
    /// The family for everything around the products.
    type Simd: Simd;
    /// [`VECTORS`](Self::VECTORS) neighbouring vectors of a product's input.
    type Operand: Pod + Send + Sync;
    const VECTORS: usize;
    /// The most input rows in a tile.
    const TILE_ROWS: usize;

    fn simd(self) -> Self::Simd;

    /// It runs inside the family's `enable`, and so must be `#[inline(always)]`, as must `vector`.
    fn operand(self, vector: impl Fn(usize) -> VectorOf<Self>) -> Self::Operand;

    /// Multiplies `strip` by a tile of as many rows as there are `sums`, packed as `[operand][row]`.
    /// Each sum sees the same operations whatever the tile's shape.
    fn multiply_tile(self, strip: Strip, inputs: &[Self::Operand], tile_pass: TilePass, sums: &mut [Sums]);

    /// Unpacks one of the strip's rows, for as many columns as `out` has.
    fn read_row(self, strip: Strip, row: usize, out: &mut [f32]);
}
