//! AVX-512, with and without its bf16 dot product.

use std::arch::x86_64::{
    _mm512_add_ps as add, _mm512_div_ps as div, _mm512_fmadd_ps as mul_add, _mm512_max_ps as max, _mm512_min_ps as min,
    _mm512_mul_ps as mul, _mm512_set1_ps as splat, _mm512_sub_ps as sub, *,
};

use bytemuck::cast;
use half::{bf16, f16};

use super::family::{MAX_TILE_ROWS, Operand, PAIRS, Simd, Slab};
use super::palette::{Bytes, Paletted, Unpack};
use super::vector::{LANES, Lanes, lanes};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }
}

lanes!(Avx512, Zmm([__m512; 1]));

impl Simd for Avx512 {
    const TILE_ROWS: usize = MAX_TILE_ROWS;
    const WIDE_TILE_ROWS: usize = MAX_TILE_ROWS;
    type Operand = [f32; LANES];
    type Slab = Slab;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { run(kernel) }
    }
}

/// [`Avx512`], except that matrix products round their inputs to bf16 and take two at a time, and
/// that weights are [`Paletted`].
#[derive(Clone, Copy, Debug)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }
}

impl Lanes for Avx512Bf16 {
    type Vector = Zmm;

    #[inline(always)]
    fn splat(self, value: f32) -> Zmm {
        self.0.splat(value)
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Zmm {
        self.0.load(values)
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Zmm {
        self.0.load_bf16(values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Zmm {
        self.0.load_f16(values)
    }
}

impl Simd for Avx512Bf16 {
    const TILE_ROWS: usize = MAX_TILE_ROWS;
    const WIDE_TILE_ROWS: usize = MAX_TILE_ROWS;
    type Operand = [[bf16; 2]; PAIRS];
    type Slab = Paletted;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { run(kernel) }
    }
}

impl Unpack for Avx512Bf16 {
    #[inline(always)]
    fn unpack<const SHIFT: u32>(self, palette: &[u8; 16], codes: &Bytes, low: &Bytes) -> [[f32; LANES]; 2] {
        // SAFETY: `self` comes from `detect`, which requires AVX-512 BW.
        let [first, second] = unsafe {
            let codes = _mm512_and_si512(_mm512_srli_epi16::<SHIFT>(cast(*codes)), _mm512_set1_epi8(0x0f));
            let low = cast(*low);
            let high = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*palette)), codes);
            [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
        };
        [cast(first), cast(second)]
    }
}

impl Operand<Avx512Bf16> for [[bf16; 2]; PAIRS] {
    #[inline(always)]
    fn new(_: Avx512Bf16, Zmm([values]): Zmm) -> Self {
        // SAFETY: the family comes from `detect`, and both types are sixteen bf16 values.
        unsafe { std::mem::transmute(_mm512_cvtneps_pbh(values)) }
    }

    #[inline(always)]
    fn accumulate<const ROWS: usize, const PANELS: usize>(
        simd: Avx512Bf16,
        sums: &mut [[Zmm; PANELS]; ROWS],
        weights: [Zmm; PANELS],
        inputs: &[Self; ROWS],
        pair: usize,
    ) {
        for row in 0..ROWS {
            let Zmm([input]) = simd.splat(cast(inputs[row][pair]));
            for panel in 0..PANELS {
                let Zmm([sum]) = &mut sums[row][panel];
                // SAFETY: `simd` comes from `detect`, and both register types are 512 bits of any value.
                *sum = unsafe {
                    let pairs = std::mem::transmute::<__m512, __m512bh>;
                    _mm512_dpbf16_ps(*sum, pairs(weights[panel].0[0]), pairs(input))
                };
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen(values: &[bf16; LANES]) -> __m512 {
    low_bf16(_mm512_castsi512_ps(_mm512_cvtepu16_epi32(cast(*values))))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_f16(values: &[f16; LANES]) -> __m512 {
    _mm512_cvtph_ps(cast(*values))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn low_bf16(lanes: __m512) -> __m512 {
    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(lanes)))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn high_bf16(lanes: __m512) -> __m512 {
    _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(lanes), _mm512_set1_epi32(-1 << 16)))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn low_bits_as_exponent(lanes: __m512) -> __m512 {
    _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(lanes)))
}
