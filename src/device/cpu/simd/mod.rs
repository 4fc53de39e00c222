//! Sixteen `f32` lanes on any processor, so that each kernel is written once.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, and vectors come only
//! from one. Kernels run inside [`Simd::enable`] and are `#[inline(always)]` down to the intrinsics:
//! a function or closure that is not inlined there is still right, but many times slower.

/// Implements [`Lanes`] and [`Vector`] over an array of registers, from the per-register functions
/// of these names that are in scope.
macro_rules! lanes {
    ($simd:ty, $vector:ident([$register:ty; $count:literal])) => {
        #[derive(Clone, Copy)]
        pub struct $vector([$register; $count]);

        // SAFETY, for every block below: `self` exists, so the processor has the instructions; and
        // a vector is sixteen 32-bit lanes, for which any bits are valid.
        #[allow(unused_unsafe, clippy::undocumented_unsafe_blocks)]
        const _: () = {
            use super::{LANES, Lanes, Vector};

            impl Lanes for $simd {
                type Vector = $vector;

                #[inline(always)]
                fn splat(self, value: f32) -> $vector {
                    $vector([unsafe { splat(value) }; $count])
                }

                #[inline(always)]
                fn load(self, values: &[f32; LANES]) -> $vector {
                    unsafe { std::mem::transmute(*values) }
                }

                #[inline(always)]
                fn load_bf16(self, values: &[half::bf16; LANES]) -> $vector {
                    let mut vector = self.splat(0.0);
                    for index in 0..$count {
                        vector.0[index] = unsafe { widen(&values.as_chunks().0[index]) };
                    }
                    vector
                }
            }

            impl Vector for $vector {
                #[inline(always)]
                fn to_array(self) -> [f32; LANES] {
                    unsafe { std::mem::transmute(self) }
                }

                lanes!(@each $count, mul_add(factor, addend));
                lanes!(@each $count, max(other));
                lanes!(@each $count, min(other));
                lanes!(@each $count, low_bf16());
                lanes!(@each $count, high_bf16());
                lanes!(@each $count, low_bits_as_exponent());
            }

            lanes!(@operators $vector, $count, Add add, Sub sub, Mul mul, Div div);
        };
    };
    (@operators $vector:ident, $count:literal, $($trait:ident $name:ident),*) => {
        $(impl std::ops::$trait for $vector {
            type Output = Self;
            lanes!(@each $count, $name(other));
        })*
    };
    (@each $count:literal, $name:ident($($argument:ident),*)) => {
        #[inline(always)]
        fn $name(mut self, $($argument: Self),*) -> Self {
            for index in 0..$count {
                self.0[index] = unsafe { $name(self.0[index], $($argument.0[index]),*) };
            }
            self
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod palette;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(super) use avx512::{Avx512, Avx512Bf16};
use bytemuck::Pod;
use half::bf16;
pub(super) use portable::Portable;

use super::slab::Stored;

pub(super) const LANES: usize = 16;

/// Column pairs in an [`Operand`].
pub(super) const PAIRS: usize = LANES / 2;

/// The largest [`Simd::TILE_ROWS`].
pub(super) const MAX_TILE_ROWS: usize = 12;

/// Two neighbouring columns of sixteen rows of a matrix: one cache line.
pub(super) type WeightPairs = [[bf16; 2]; LANES];

pub(super) trait Lanes: Copy + Send + Sync + 'static {
    type Vector: Vector;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
}

/// A kernel family.
pub(super) trait Simd: Lanes {
    /// How many rows of sums, one vector wide, fit in the registers.
    const TILE_ROWS: usize;
    /// How many fit when they are two vectors wide.
    const WIDE_TILE_ROWS: usize;

    /// How matrix products hold their inputs.
    type Operand: Operand<Self>;
    /// How they hold their weights.
    type Slab: Stored<Self>;

    /// The family for everything but matrix products, so that those kernels are compiled once.
    fn plain(self) -> impl Simd {
        self
    }

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this family.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
}

pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn to_array(self) -> [f32; LANES];
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Gives `other` if either is NaN, as does `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// The low half of each lane's bits, read as a bf16.
    fn low_bf16(self) -> Self;
    fn high_bf16(self) -> Self;
    /// The power of two whose biased exponent is each lane's lowest bits.
    fn low_bits_as_exponent(self) -> Self;

    #[inline(always)]
    fn sum(self) -> f32 {
        fold(self.to_array(), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        fold(self.to_array(), |a, b| if a > b { a } else { b })
    }
}

#[inline(always)]
fn fold(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

/// Sixteen neighbouring entries of a matrix product's input.
pub(super) trait Operand<S: Lanes>: Pod + Send + Sync {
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

/// `sums += vectors · factor`.
#[inline(always)]
pub(super) fn add_scaled<V: Vector, const N: usize>(sums: &mut [V; N], vectors: &[V; N], factor: V) {
    for index in 0..N {
        sums[index] = vectors[index].mul_add(factor, sums[index]);
    }
}

/// Asks for the cache line at `address` to be brought near. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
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
pub(super) use with_tile;
