//! The vector that kernels compute with, and what a processor must supply for it.

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

pub const LANES: usize = 16;

pub trait Lanes: Copy + Send + Sync + 'static {
    type Vector: Vector;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
}

pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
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

/// `sums += vectors · factor`.
#[inline(always)]
pub fn add_scaled<V: Vector, const N: usize>(sums: &mut [V; N], vectors: &[V; N], factor: V) {
    for index in 0..N {
        sums[index] = vectors[index].mul_add(factor, sums[index]);
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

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
            use super::vector::{LANES, Lanes, Vector};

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

                #[inline(always)]
                fn load_f16(self, values: &[half::f16; LANES]) -> $vector {
                    let mut vector = self.splat(0.0);
                    for index in 0..$count {
                        vector.0[index] = unsafe { widen_f16(&values.as_chunks().0[index]) };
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
pub(super) use lanes;
