//! The unit in which a kernel family stores weights. Decode is bound by the bytes that it reads, so
//! a family that can unpack them cheaply keeps them in fewer.

use bytemuck::Pod;
use half::bf16;

use super::vector::{LANES, Lanes};

/// Column pairs in a vector of columns.
pub const PAIRS: usize = LANES / 2;

/// Two neighbouring columns of sixteen rows of a matrix: one cache line.
pub type WeightPairs = [[bf16; 2]; LANES];

/// One vector of columns of a strip, as `[pair][panel]`.
pub type Slab = [[WeightPairs; 2]; PAIRS];

/// A slab at rest, for the family `S`.
pub trait Stored<S: Lanes>: Pod + Send + Sync {
    /// `spill` keeps a slab that does not fit this form, and returns its place among the spilled.
    fn new(slab: &Slab, spill: impl FnOnce() -> usize) -> Self;

    /// Gives `each`, which must be `#[inline(always)]`, every column pair in order: the very bits
    /// that `new` was given, for `PANELS` panels from `first`.
    fn read<const PANELS: usize>(
        &self,
        simd: S,
        spilled: &[Slab],
        first: usize,
        each: impl FnMut(usize, [S::Vector; PANELS]),
    );
}

impl<S: Lanes> Stored<S> for Slab {
    fn new(slab: &Slab, _: impl FnOnce() -> usize) -> Self {
        *slab
    }

    #[inline(always)]
    fn read<const PANELS: usize>(
        &self,
        simd: S,
        _: &[Slab],
        first: usize,
        mut each: impl FnMut(usize, [S::Vector; PANELS]),
    ) {
        for (pair, lines) in self.iter().enumerate() {
            let mut weights = [simd.splat(0.0); PANELS];
            for panel in 0..PANELS {
                weights[panel] = simd.load(&bytemuck::cast(lines[first + panel]));
            }
            each(pair, weights);
        }
    }
}
