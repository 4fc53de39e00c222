//! Integer dot products of sixteen rows of weights with one row of inputs, four columns at a time.
//!
//! A code takes a byte here, however it is stored. `BITS` says which kind it is: a code of 8 bits is a signed level plus
//! [`SIGNED_ZERO`], and a narrower one is an unsigned level.

use super::family::Simd;
use super::vector::{LANES, Lanes};
use crate::model::GROUP;

pub const STEPS: usize = GROUP / 4;

/// The 8-bit code of zero.
pub const SIGNED_ZERO: u8 = 128;

/// The codes of four columns, for each of sixteen rows.
pub type Words = [u32; LANES];

/// A word with `byte` in each of its four places.
pub const fn in_each_byte(byte: u8) -> u32 {
    byte as u32 * 0x0101_0101
}

pub type VectorOf<D> = <<D as Dot>::Simd as Lanes>::Vector;

/// A family's integer products. All of them are exact.
pub trait Dot: Copy + Send + Sync + 'static {
    /// The kernel family for floating-point work.
    type Simd: Simd;
    type Codes: Copy;
    type Sums: Copy;
    /// The most rows of a tile whose sums the registers hold for both panels at once.
    const BOTH_PANELS_ROWS: usize = 1;
    /// Whether signed levels cost no more than narrow ones.
    const HAS_FAST_SIGNS: bool = false;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`], with the instructions that the products need.
    #[inline(always)]
    fn enable_dot<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.simd().enable(kernel)
    }

    /// `bias` is `−SIGNED_ZERO` times the sum of the inputs to come, for a family that multiplies by codes and not by levels.
    fn start<const BITS: usize>(self, bias: i32) -> Self::Sums;

    fn codes<const BITS: usize>(self, words: &Words) -> Self::Codes;

    /// It is called no more than [`STEPS`] times for one sum. No input is −128.
    fn accumulate<const BITS: usize>(self, sums: Self::Sums, codes: Self::Codes, inputs: [i8; 4]) -> Self::Sums;

    fn total<const BITS: usize>(self, sums: Self::Sums) -> VectorOf<Self>;

    fn load_bytes(self, values: &[i8; LANES]) -> VectorOf<Self>;

    /// Takes the bits of `mask << from` out of each byte, moves them to `mask << to`, and adds them to that byte of `sums`,
    /// which must not overflow.
    fn add_bits(self, sums: Words, words: Words, mask: u8, from: usize, to: usize) -> Words;

    /// Replaces each code, which is under 16, by its entry in `table`.
    fn look_up(self, table: &[u8; 16], codes: Words) -> Words;
}
