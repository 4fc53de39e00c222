//! Integer dot products in AVX-512, with and without VNNI.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx512::{Avx512, Zmm};
use super::dot::{Dot, Words};
use super::family::Simd;
use super::vector::{LANES, Lanes};

/// Both kinds multiply unsigned bytes by signed ones. VNNI sums four such products in one instruction, and takes
/// 8-bit codes as they are. Without it the sums are made as [`Avx2`](super::Avx2) makes them.
#[derive(Clone, Copy, Debug)]
pub struct Avx512Dot<const VNNI: bool>(Avx512);

impl<const VNNI: bool> Avx512Dot<VNNI> {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| !VNNI || is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

// SAFETY, for every block below: `self` comes from `detect`.
#[expect(clippy::undocumented_unsafe_blocks)]
impl<const VNNI: bool> Dot for Avx512Dot<VNNI> {
    type Simd = Avx512;
    type Codes = __m512i;
    type Sums = __m512i;
    const BOTH_PANELS_ROWS: usize = 4;
    const HAS_FAST_SIGNS: bool = VNNI;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enable_dot<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn run_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        if VNNI { unsafe { run_with_vnni(kernel) } } else { self.0.enable(kernel) }
    }

    #[inline(always)]
    fn start<const BITS: usize>(self, bias: i32) -> __m512i {
        unsafe { _mm512_set1_epi32(if VNNI && BITS == 8 { bias } else { 0 }) }
    }

    #[inline(always)]
    fn codes<const BITS: usize>(self, words: &Words) -> __m512i {
        let codes = cast(*words);
        if BITS == 8 && !VNNI { unsafe { _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN)) } } else { codes }
    }

    #[inline(always)]
    fn accumulate<const BITS: usize>(self, sums: __m512i, codes: __m512i, inputs: [i8; 4]) -> __m512i {
        unsafe {
            let inputs = _mm512_set1_epi32(cast(inputs));
            if VNNI {
                return _mm512_dpbusd_epi32(sums, codes, inputs);
            }
            let pairs = if BITS == 8 {
                let signed = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), inputs);
                _mm512_maddubs_epi16(_mm512_abs_epi8(codes), signed)
            } else {
                _mm512_maddubs_epi16(codes, inputs)
            };
            opaque(match BITS {
                4 => _mm512_add_epi16(sums, pairs),
                _ => _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))),
            })
        }
    }

    #[inline(always)]
    fn total<const BITS: usize>(self, sums: __m512i) -> Zmm {
        unsafe {
            let sums = if BITS == 4 && !VNNI { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) } else { sums };
            self.0.load(&cast(_mm512_cvtepi32_ps(sums)))
        }
    }

    #[inline(always)]
    fn load_bytes(self, values: &[i8; LANES]) -> Zmm {
        self.total::<8>(unsafe { _mm512_cvtepi8_epi32(cast(*values)) })
    }

    #[inline(always)]
    fn add_bits(self, sums: Words, words: Words, mask: u8, from: usize, to: usize) -> Words {
        unsafe {
            let moved = _mm512_rolv_epi32(cast(words), _mm512_set1_epi32(to as i32 - from as i32));
            cast(_mm512_add_epi8(cast(sums), _mm512_and_si512(moved, _mm512_set1_epi8((mask << to) as i8))))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], codes: Words) -> Words {
        cast(unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), cast(codes)) })
    }
}

/// Stops the compiler from reassociating an integer sum, which would keep every term live and spill registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
