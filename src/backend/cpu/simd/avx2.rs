//! AVX2 with FMA: two registers to a vector.

use std::arch::x86_64::{
    _mm256_add_ps as add, _mm256_div_ps as div, _mm256_fmadd_ps as mul_add, _mm256_max_ps as max, _mm256_min_ps as min,
    _mm256_mul_ps as mul, _mm256_set1_ps as splat, _mm256_sub_ps as sub, *,
};

use bytemuck::cast;
use half::{bf16, f16};

use super::dot::{Dot, Words};
use super::family::{Simd, Slab};
use super::vector::{LANES, lanes};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let is_present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        is_present.then_some(Self(()))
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
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            align_spills();
            kernel()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { run(kernel) }
    }
}

/// `maddubs` multiplies unsigned bytes by signed ones and adds neighbours, in 16 bits. A whole group
/// of 4-bit codes fits in those; wider codes are summed in 32.
// SAFETY, for every block below: `self` comes from `detect`.
#[expect(clippy::undocumented_unsafe_blocks)]
impl Dot for Avx2 {
    type Simd = Self;
    type Codes = [__m256i; 2];
    type Sums = [__m256i; 2];

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn start<const BITS: usize>(self, _: i32) -> Self::Sums {
        bytemuck::Zeroable::zeroed()
    }

    #[inline(always)]
    fn codes<const BITS: usize>(self, words: &Words) -> Self::Codes {
        let [first, second] = cast(*words);
        unsafe {
            let zero = _mm256_set1_epi8(if BITS == 8 { i8::MIN } else { 0 });
            [_mm256_xor_si256(first, zero), _mm256_xor_si256(second, zero)]
        }
    }

    #[inline(always)]
    fn accumulate<const BITS: usize>(self, mut sums: Self::Sums, codes: Self::Codes, inputs: [i8; 4]) -> Self::Sums {
        unsafe {
            let inputs = _mm256_set1_epi32(cast(inputs));
            for half in 0..2 {
                let pairs = match BITS {
                    8 => _mm256_maddubs_epi16(_mm256_abs_epi8(codes[half]), _mm256_sign_epi8(inputs, codes[half])),
                    _ => _mm256_maddubs_epi16(codes[half], inputs),
                };
                sums[half] = opaque(match BITS {
                    4 => _mm256_add_epi16(sums[half], pairs),
                    _ => _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))),
                });
            }
        }
        sums
    }

    #[inline(always)]
    fn total<const BITS: usize>(self, mut sums: Self::Sums) -> Ymm {
        unsafe {
            if BITS == 4 {
                sums = [
                    _mm256_madd_epi16(sums[0], _mm256_set1_epi16(1)),
                    _mm256_madd_epi16(sums[1], _mm256_set1_epi16(1)),
                ];
            }
            Ymm([_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])])
        }
    }

    #[inline(always)]
    fn load_bytes(self, values: &[i8; LANES]) -> Ymm {
        let [first, second]: [i64; 2] = cast(*values);
        unsafe {
            self.total::<8>([
                _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(first)),
                _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(second)),
            ])
        }
    }

    #[inline(always)]
    fn add_bits(self, sums: Words, words: Words, mask: u8, from: usize, to: usize) -> Words {
        let mut sums: [__m256i; 2] = cast(sums);
        let words: [__m256i; 2] = cast(words);
        for half in 0..2 {
            unsafe {
                let distance = _mm256_set1_epi32(to.abs_diff(from) as i32);
                let moved = if to > from {
                    _mm256_sllv_epi32(words[half], distance)
                } else {
                    _mm256_srlv_epi32(words[half], distance)
                };
                sums[half] = _mm256_add_epi8(sums[half], _mm256_and_si256(moved, _mm256_set1_epi8((mask << to) as i8)));
            }
        }
        cast(sums)
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], codes: Words) -> Words {
        let [first, second] = cast(codes);
        unsafe {
            let table = _mm256_broadcastsi128_si256(cast(*table));
            cast([_mm256_shuffle_epi8(table, first), _mm256_shuffle_epi8(table, second)])
        }
    }
}

/// The compiler aligns the registers that it spills only in a frame that has an aligned local. Otherwise a spill may cross a
/// page, as the stack happens to lie, and that one store slows a matmul by a tenth.
#[inline(always)]
fn align_spills() {
    std::hint::black_box(&mut std::mem::MaybeUninit::<__m256>::uninit());
}

/// Stops the compiler from reassociating an integer sum, which would keep every term live and spill registers.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen(values: &[bf16; 8]) -> __m256 {
    low_bf16(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(cast(*values))))
}

#[inline]
#[target_feature(enable = "f16c")]
fn widen_f16(values: &[f16; 8]) -> __m256 {
    _mm256_cvtph_ps(cast(*values))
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
