//! Sixteen `f32` lanes on any processor, so that each kernel is written once.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, and vectors come only
//! from one. Kernels run inside [`Simd::enable`] and are `#[inline(always)]` down to the intrinsics:
//! a function or closure that is not inlined there is still right, but many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx512_dot;
pub mod dot;
mod family;
pub mod math;
#[cfg(any(target_arch = "x86_64", test))]
mod palette;
mod portable;
mod vector;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::{Avx512, Avx512Bf16};
#[cfg(target_arch = "x86_64")]
pub use avx512_dot::Avx512Dot;
pub(super) use family::with_tile;
pub use family::{MAX_TILE_ROWS, Operand, PAIRS, Simd, Slab, Stored};
#[cfg(test)]
pub use palette::{Bytes, Paletted, Unpack};
#[cfg(test)]
pub use portable::Array;
pub use portable::Portable;
pub use vector::{LANES, Lanes, Vector, add_scaled, prefetch};
