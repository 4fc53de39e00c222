//! Integer dot products of sixteen rows of weights with one row of inputs, four columns at a time.
//!
//! A panel's codes for a *group* of 32 columns lie step by step, each step holding four columns of
//! every row. Codes of 8 bits are signed. Narrower ones are unsigned: a byte holds the low four bits of
//! row `r` and of row `r + 8`, and 6-bit codes keep their two high bits after all those, two steps to a byte.

use super::family::Simd;
use super::vector::{LANES, Lanes};

pub const GROUP: usize = 32;
pub const STEPS: usize = GROUP / 4;

/// The bytes of one panel's codes for a group.
pub const fn panel_bytes(bits: usize) -> usize {
    LANES * GROUP * bits / 8
}

/// Where a narrow code's low four bits are, and where its high two are: a byte and a shift for each.
#[inline(always)]
pub fn narrow_places(row: usize, column: usize) -> [(usize, usize); 2] {
    let step = column / 4;
    let within = row % 8 * 4 + column % 4;
    [(32 * step + within, row / 8 * 4), (panel_bytes(4) + 32 * (step / 2) + within, step % 2 * 4 + row / 8 * 2)]
}

#[inline(always)]
pub fn wide_place(row: usize, column: usize) -> usize {
    64 * (column / 4) + 4 * row + column % 4
}

#[inline(always)]
pub fn read_code(panel: &[u8], bits: usize, row: usize, column: usize) -> i16 {
    let [(low, low_shift), (high, high_shift)] = narrow_places(row, column);
    match bits {
        8 => (panel[wide_place(row, column)] as i8).into(),
        6 => (panel[low] >> low_shift & 15 | (panel[high] >> high_shift & 3) << 4).into(),
        _ => (panel[low] >> low_shift & 15).into(),
    }
}

pub type VectorOf<D> = <<D as Dot>::Simd as Lanes>::Vector;

/// A family's integer products. All of them are exact, so every family gives the same sums.
pub trait Dot: Copy + Send + Sync + 'static {
    /// The kernel family for floating-point work.
    type Simd: Simd;
    /// The codes of four columns of a panel.
    type Codes: Copy;
    type Sums: Copy;
    /// Whether the registers hold a tile's sums for both panels at once.
    const HOLDS_BOTH_PANELS: bool = false;
    /// What [`codes`](Self::codes) adds to an 8-bit code.
    const ZERO_POINT: f32 = 0.0;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`], with the instructions that the products need.
    #[inline(always)]
    fn enable_dot<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.simd().enable(kernel)
    }

    fn zero(self) -> Self::Sums;

    fn codes<const BITS: usize>(self, panel: &[u8], step: usize) -> Self::Codes;

    /// It is called no more than [`STEPS`] times for one sum. Neither a code nor an input is −128.
    fn accumulate<const BITS: usize>(self, sums: Self::Sums, codes: Self::Codes, inputs: [i8; 4]) -> Self::Sums;

    fn total<const BITS: usize>(self, sums: Self::Sums) -> VectorOf<Self>;

    fn load_bytes(self, values: &[u8; LANES]) -> VectorOf<Self>;
}
