//! Kernel families, which differ in their register tile and in how they store inputs and weights.

use bytemuck::Pod;
use half::bf16;

use super::vector::{LANES, Lanes, Vector, add_scaled};

/// The largest [`Simd::TILE_ROWS`].
pub const MAX_TILE_ROWS: usize = 12;

/// A kernel family.
pub trait Simd: Lanes {
    /// How many rows of sums, one vector wide, fit in the registers.
    const TILE_ROWS: usize;
    /// How many rows of sums fit in the registers when each is two vectors wide.
    const WIDE_TILE_ROWS: usize;

    /// How matrix products hold their inputs.
    type Operand: Operand<Self>;
    /// How matrix products store their weights.
    type Slab: Stored<Self>;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this family.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
}

/// Sixteen neighbouring entries of a matrix product's input.
pub trait Operand<S: Lanes>: Pod + Send + Sync {
    fn new(simd: S, values: S::Vector) -> Self;

    /// `sums[row][panel] += weights[panel] · inputs[row][pair]`. Each sum sees the same operations
    /// whatever the tile's shape, which is what makes answers independent of the batch.
    fn accumulate<const ROWS: usize, const PANELS: usize>(
        simd: S,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        weights: [S::Vector; PANELS],
        inputs: &[Self; ROWS],
        pair: usize,
    );
}

impl<S: Lanes> Operand<S> for [f32; LANES] {
    #[inline(always)]
    fn new(_: S, values: S::Vector) -> Self {
        values.to_array()
    }

    #[inline(always)]
    fn accumulate<const ROWS: usize, const PANELS: usize>(
        simd: S,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        weights: [S::Vector; PANELS],
        inputs: &[Self; ROWS],
        pair: usize,
    ) {
        for half in 0..2 {
            let mut widened = weights;
            for weight in &mut widened {
                *weight = if half == 0 { weight.low_bf16() } else { weight.high_bf16() };
            }
            for row in 0..ROWS {
                add_scaled(&mut sums[row], &widened, simd.splat(inputs[row][2 * pair + half]));
            }
        }
    }
}

/// Runs `$body` with the constant `$rows` set to `$count`, and `$wide` to how many vectors wide
/// `$simd` can make a tile of that many rows.
macro_rules! with_tile {
    ($simd:ty, $count:expr, |$rows:ident, $wide:ident| $body:expr) => {
        with_tile!(@arms $simd, $count, $rows, $wide, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@arms $simd:ty, $count:expr, $rows:ident, $wide:ident, $body:expr, $($size:literal)*) => {
        match $count {
            $($size if const { $size <= <$simd>::TILE_ROWS } => {
                const $rows: usize = $size;
                if const { $size <= <$simd>::WIDE_TILE_ROWS } {
                    const $wide: usize = 2;
                    $body
                } else {
                    const $wide: usize = 1;
                    $body
                }
            })*
            count => unreachable!("a tile of {count} rows"),
        }
    };
}
pub(crate) use with_tile;

/// Column pairs in a vector of columns.
pub const PAIRS: usize = LANES / 2;

/// Two neighbouring columns of sixteen rows of a matrix: one cache line.
pub type WeightPairs = [[bf16; 2]; LANES];

/// One vector of columns of a strip, as `[pair][panel]`.
pub type Slab = [[WeightPairs; 2]; PAIRS];

/// The form in which the family `S` stores a slab. Decode is memory-bound, so a family that can unpack weights cheaply
/// compresses them.
pub trait Stored<S: Lanes>: Pod + Send + Sync {
    /// `spill` keeps a slab that does not fit this form, and returns its place among the spilled.
    fn new(slab: &Slab, spill: impl FnOnce() -> usize) -> Self;

    /// Calls `each`, which must be `#[inline(always)]`, with every column pair of `PANELS` panels from `first`, in
    /// order. The weights are bit for bit those that `new` was given.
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
