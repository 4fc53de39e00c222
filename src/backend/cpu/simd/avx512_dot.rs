//! Integer dot products in AVX-512, with and without VNNI.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::avx512::{Avx512, Zmm};
use super::dot::{Dot, panel_bytes};
use super::vector::{LANES, Lanes};

/// Both kinds multiply unsigned bytes by signed ones. VNNI sums four such products in one instruction, and takes
/// 8-bit codes raised by 128. Without it the sums are made as [`Avx2`](super::Avx2) makes them.
#[derive(Clone, Copy, Debug)]
pub struct Avx512Dot<const VNNI: bool>(Avx512);

impl<const VNNI: bool> Avx512Dot<VNNI> {
    pub fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx512bw") && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        Avx512::detect().filter(|_| is_present).map(Self)
    }
}

// SAFETY, for every block below: `self` comes from `detect`.
#[expect(clippy::undocumented_unsafe_blocks)]
impl<const VNNI: bool> Dot for Avx512Dot<VNNI> {
    type Simd = Avx512;
    type Codes = __m512i;
    type Sums = __m512i;
    const HOLDS_BOTH_PANELS: bool = true;
    const ZERO_POINT: f32 = if VNNI { 128.0 } else { 0.0 };

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enable_dot<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn run_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { if VNNI { run_with_vnni(kernel) } else { run(kernel) } }
    }

    #[inline(always)]
    fn zero(self) -> __m512i {
        bytemuck::Zeroable::zeroed()
    }

    #[inline(always)]
    fn codes<const BITS: usize>(self, panel: &[u8], step: usize) -> __m512i {
        unsafe {
            if BITS == 8 {
                let codes = pod_read_unaligned(&panel[64 * step..][..64]);
                return if VNNI { _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN)) } else { codes };
            }
            let low = rotated_halves(&panel[32 * step..], [0, 4]);
            let low = _mm512_and_si512(low, _mm512_set1_epi8(0x0f));
            if BITS == 4 {
                return low;
            }
            let turns = if step.is_multiple_of(2) { [-4, -2] } else { [0, 2] };
            let high = rotated_halves(&panel[panel_bytes(4) + 32 * (step / 2)..], turns);
            _mm512_or_si512(low, _mm512_and_si512(high, _mm512_set1_epi8(0x30)))
        }
    }

    #[inline(always)]
    fn accumulate<const BITS: usize>(self, sums: __m512i, codes: __m512i, inputs: [i8; 4]) -> __m512i {
        unsafe {
            let inputs = _mm512_set1_epi32(cast(inputs));
            if VNNI {
                return _mm512_dpbusd_epi32(sums, codes, inputs);
            }
            let pairs = if BITS == 8 {
                let signed = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(codes), self.zero(), inputs);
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
    fn load_bytes(self, values: &[u8; LANES]) -> Zmm {
        self.total::<8>(unsafe { _mm512_cvtepu8_epi32(cast(*values)) })
    }
}

/// The first 32 bytes twice, with the words of each copy rotated right by its number of bits.
#[inline]
#[target_feature(enable = "avx512f")]
fn rotated_halves(bytes: &[u8], [first, second]: [i32; 2]) -> __m512i {
    let both = _mm512_broadcast_i64x4(pod_read_unaligned(&bytes[..32]));
    _mm512_rorv_epi32(both, cast([[first; 8], [second; 8]]))
}

/// Stops the compiler from reassociating an integer sum, which would keep every term live and spill registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
