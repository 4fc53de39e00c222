//! Plain arrays, which the compiler vectorises for the target's baseline: NEON on aarch64.

use std::array::from_fn;
use std::convert::identity as splat;

use half::{bf16, f16};

use super::dot::{Dot, SIGNED_ZERO, Words, in_each_byte};
use super::family::{Simd, Slab};
use super::vector::{LANES, lanes};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

lanes!(Portable, Array([f32; 16]));

impl Simd for Portable {
    const TILE_ROWS: usize = if cfg!(target_arch = "aarch64") { 5 } else { 2 };
    const WIDE_TILE_ROWS: usize = 0;
    type Operand = [f32; LANES];
    type Slab = Slab;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Dot for Portable {
    type Simd = Self;
    type Codes = [[i16; 4]; LANES];
    type Sums = [i32; LANES];

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn start<const BITS: usize>(self, _: i32) -> Self::Sums {
        [0; LANES]
    }

    #[inline(always)]
    fn codes<const BITS: usize>(self, words: &Words) -> Self::Codes {
        let zero = i16::from(if BITS == 8 { SIGNED_ZERO } else { 0 });
        words.map(|word| word.to_ne_bytes().map(|code| i16::from(code) - zero))
    }

    #[inline(always)]
    fn accumulate<const BITS: usize>(self, sums: Self::Sums, codes: Self::Codes, inputs: [i8; 4]) -> Self::Sums {
        from_fn(|row| {
            (0..4).fold(sums[row], |sum, column| sum + i32::from(codes[row][column] * i16::from(inputs[column])))
        })
    }

    #[inline(always)]
    fn total<const BITS: usize>(self, sums: Self::Sums) -> Array {
        Array(sums.map(|sum| sum as f32))
    }

    #[inline(always)]
    fn load_bytes(self, values: &[i8; LANES]) -> Array {
        Array(values.map(f32::from))
    }

    #[inline(always)]
    fn add_bits(self, sums: Words, words: Words, mask: u8, from: usize, to: usize) -> Words {
        from_fn(|lane| sums[lane] + ((words[lane] >> from & in_each_byte(mask)) << to))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], codes: Words) -> Words {
        codes.map(|word| u32::from_ne_bytes(word.to_ne_bytes().map(|code| table[usize::from(code % 16)])))
    }
}

macro_rules! scalar {
    ($($name:ident($($argument:ident),*) = $body:expr;)*) => {
        $(#[inline(always)]
        fn $name($($argument: f32),*) -> f32 {
            $body
        })*
    };
}

scalar! {
    add(a, b) = a + b;
    sub(a, b) = a - b;
    mul(a, b) = a * b;
    div(a, b) = a / b;
    // Without the instruction, a fused multiply-add is a slow library call.
    mul_add(a, b, c) = if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c };
    max(a, b) = if a > b { a } else { b };
    min(a, b) = if a < b { a } else { b };
    low_bf16(a) = f32::from_bits(a.to_bits() << 16);
    high_bf16(a) = f32::from_bits(a.to_bits() & 0xffff_0000);
    low_bits_as_exponent(a) = f32::from_bits(a.to_bits() << 23);
}

#[inline(always)]
fn widen([value]: &[bf16; 1]) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn widen_f16([value]: &[f16; 1]) -> f32 {
    value.to_f32()
}
