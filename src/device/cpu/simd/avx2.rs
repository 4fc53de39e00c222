//! AVX2 with FMA: two registers to a vector.

use std::arch::x86_64::{
    _mm256_add_ps as add, _mm256_div_ps as div, _mm256_fmadd_ps as mul_add, _mm256_max_ps as max, _mm256_min_ps as min,
    _mm256_mul_ps as mul, _mm256_set1_ps as splat, _mm256_sub_ps as sub, *,
};

use half::bf16;

use super::family::Simd;
use super::slab::Slab;
use super::vector::{LANES, lanes};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

lanes!(Avx2, Ymm([__m256; 2]));

impl Simd for Avx2 {
    const TILE_ROWS: usize = 5;
    const WIDE_TILE_ROWS: usize = 2;
    type Operand = [f32; LANES];
    type Slab = Slab;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { run(kernel) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen(values: &[bf16; 8]) -> __m256 {
    low_bf16(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(bytemuck::cast(*values))))
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_bf16(lanes: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(lanes)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn high_bf16(lanes: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_and_si256(_mm256_castps_si256(lanes), _mm256_set1_epi32(-1 << 16)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_bits_as_exponent(lanes: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(lanes)))
}
