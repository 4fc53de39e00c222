//! Element-wise functions and norms. Slices here are a whole number of vectors long.

use super::vector::{LANES, Lanes, Vector};

#[inline(always)]
pub fn vectors<T>(values: &[T]) -> &[[T; LANES]] {
    values.as_chunks().0
}

#[inline(always)]
pub fn vectors_mut<T>(values: &mut [T]) -> &mut [[T; LANES]] {
    values.as_chunks_mut().0
}

/// `e^x`, within three units in the last place. It is exactly 1 at 0 and exactly 0 from −88 down,
/// and NaN stays NaN.
#[inline(always)]
pub fn exp<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    // This leaves the power plus the exponent bias in the low bits.
    const BIASED: f32 = ROUNDER + 127.0;
    // ln 2 in two parts; the first is short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

    let x = simd.splat(88.0).min(simd.splat(-88.0).max(x));
    let rounded = x.mul_add(simd.splat(std::f32::consts::LOG2_E), simd.splat(BIASED));
    let power = rounded - simd.splat(BIASED);
    let rest = power.mul_add(simd.splat(-LN_2[1]), power.mul_add(simd.splat(-LN_2[0]), x));
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, simd.splat(coefficient));
    }
    series * rounded.low_bits_as_exponent()
}

/// Adding this rounds a small number to a whole one, which is left in the low bits in two's complement.
pub const ROUNDER: f32 = 12_582_912.0;

/// To the nearest whole number from `min` to `max`. NaN gives `min`.
#[inline(always)]
pub fn round_within<S: Lanes>(simd: S, x: S::Vector, min: f32, max: f32) -> S::Vector {
    x.max(simd.splat(min)).min(simd.splat(max)) + simd.splat(ROUNDER) - simd.splat(ROUNDER)
}

#[inline(always)]
pub fn abs<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    x.max(simd.splat(0.0) - x)
}

/// `value · σ(gate)`.
#[inline(always)]
pub fn sigmoid_gate<S: Lanes>(simd: S, value: S::Vector, gate: S::Vector) -> S::Vector {
    value / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - gate))
}

#[inline(always)]
pub fn silu<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    sigmoid_gate(simd, x, x)
}

#[inline(always)]
pub fn sum_of_squares<S: Lanes>(simd: S, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for values in vectors(values) {
        sum = simd.load(values).mul_add(simd.load(values), sum);
    }
    sum.sum()
}

/// What to multiply `values` by to bring their root mean square to 1.
#[inline(always)]
pub fn inverse_rms<S: Lanes>(simd: S, values: &[f32], eps: f32) -> f32 {
    (sum_of_squares(simd, values) / values.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
pub fn rms_norm<S: Lanes>(simd: S, values: &mut [f32], weights: &[f32], eps: f32) {
    let factor = inverse_rms(simd, values, eps);
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = *value * factor * weight;
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::simd::Portable;

    fn exp_of(x: f32) -> f32 {
        exp(Portable, Portable.splat(x)).to_array()[0]
    }

    #[test]
    fn exp_is_accurate_and_exact_at_its_ends() {
        for x in (-8000..8000).map(|hundredths| hundredths as f32 / 100.0) {
            let error = f64::from(exp_of(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!([0.0, -88.0, f32::NEG_INFINITY].map(exp_of), [1.0, 0.0, 0.0]);
        assert!(exp_of(f32::NAN).is_nan() && exp_of(f32::INFINITY).is_finite());
    }
}
