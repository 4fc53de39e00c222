//! The interface of a weight format. Tiling and threading are the same for every format.

use std::sync::Mutex;

use bytemuck::Pod;

use crate::backend::cpu::simd::{LANES, Lanes, Simd, Slab};

pub const STRIP_ROWS: usize = 2 * LANES;

/// The prefetch distance for a strip that is read only once.
pub const PREFETCH_BYTES: usize = 8 << 10;

/// One input row's products with a strip, by panel.
pub type Sums = [[f32; LANES]; 2];

pub type VectorOf<F> = <<F as Format>::Simd as Lanes>::Vector;

/// A strip of weights in its stored format.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub bytes: &'a [u8],
    /// Whether the strip has rows that are sensitive to quantization, and so get more bits.
    pub is_sensitive: bool,
    /// The slabs of any strip that did not fit the format.
    pub spilled: &'a [Slab],
}

/// One of the `count` passes that a task makes over a strip. Each pass multiplies one tile of inputs.
#[derive(Clone, Copy)]
pub struct TilePass {
    pub index: usize,
    pub count: usize,
}

impl TilePass {
    /// The address at which this pass starts to prefetch. A strip that is read in one pass is memory-bound, so it
    /// prefetches its own later bytes. Otherwise each pass prefetches a part of the next strip, so that memory is never
    /// idle.
    pub fn prefetch_from(self, strip: &[u8]) -> *const u8 {
        let offset = if self.count == 1 { PREFETCH_BYTES } else { strip.len() + strip.len() * self.index / self.count };
        strip.as_ptr().wrapping_add(offset)
    }
}

/// Puts strips into a format as they are loaded.
pub trait Packer: Sync {
    /// The size of a strip whose rows are `vectors` long. It is a whole number of cache lines.
    fn strip_bytes(&self, vectors: usize, is_sensitive: bool) -> usize;

    fn pack(&self, slabs: &[Slab], is_sensitive: bool, out: &mut [u8], spilled: &Mutex<Vec<Slab>>);
}

pub trait Format: Packer + Copy + Send + 'static {
    /// The kernel family for the element-wise work around the products.
    type Simd: Simd;
    /// [`VECTORS`](Self::VECTORS) neighbouring vectors of a product's input.
    type Operand: Pod + Send + Sync;
    const VECTORS: usize;
    /// The maximum number of input rows in a tile.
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
