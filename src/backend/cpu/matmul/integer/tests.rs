//! Each family's integer kernels against plain arithmetic.

use std::array::from_fn;

use half::bf16;

use super::kernel::InputGroup;
use super::quantize::round_strip;
use super::{Integer, rounding_scheme};
use crate::backend::cpu::matmul::format::{Format, InputTile, STRIP_ROWS, Strip};
use crate::backend::cpu::options::Quantize;
use crate::backend::cpu::simd::dot::Dot;
use crate::backend::cpu::simd::math::vectors;
use crate::backend::cpu::simd::{LANES, Lanes, Portable, Slab};
use crate::model::{Encoding, GROUP};
use crate::random;

/// The last chunk is short, and its last group half empty.
const VECTORS: usize = 25;
const COLUMNS: usize = VECTORS * LANES;

/// Bell-shaped, with a standard deviation of 1.
fn noise(seed: usize, index: usize) -> f32 {
    (0..12).map(|term| random::uniform(seed as u64, (12 * index + term) as u64)).sum::<f32>() - 6.0
}

/// The first rows are awkward: all zero, all the same, tiny, huge, and with one outlier.
fn original(row: usize, column: usize) -> f32 {
    let value = match row {
        0 => 0.0,
        1 => 3.0,
        2 => 1e-9 * noise(row, column),
        3 => 1e9 * noise(row, column),
        4 if column == 40 => -30.0,
        _ => noise(row, column),
    };
    bf16::from_f32(value).to_f32()
}

/// Row 0 quantizes to the largest code in every column, to catch sums that saturate.
fn input(row: usize, column: usize) -> f32 {
    match (row, column) {
        (_, COLUMNS..) => 0.0,
        (0, _) => 2.0,
        _ => noise(100 + row, column),
    }
}

fn check<D: Dot>(dot: D, quantize: Quantize, is_sensitive: bool, max_relative_error: f32) {
    let format = Integer(dot);
    let scheme = rounding_scheme(quantize, is_sensitive);
    let encoding = Encoding::Integer(scheme);
    let simd = dot.simd();
    let weight = |vector, pair, panel, lane, half| {
        bf16::from_f32(original(panel * LANES + lane, vector * LANES + 2 * pair + half))
    };
    let slab = |vector| {
        from_fn(|pair| from_fn(|panel| from_fn(|lane| from_fn(|half| weight(vector, pair, panel, lane, half)))))
    };
    let slabs: Vec<Slab> = (0..VECTORS).map(slab).collect();
    let mut words = vec![0u32; format.strip_bytes(encoding, VECTORS) / size_of::<u32>()];
    round_strip(simd, &scheme, &slabs, bytemuck::cast_slice_mut(&mut words));
    let strip = Strip { bytes: bytemuck::cast_slice(&words), encoding, vectors: VECTORS, spilled: &[] };

    let mut stored = [[0.0; COLUMNS]; STRIP_ROWS];
    for (row, stored) in stored.iter_mut().enumerate() {
        format.read_row(strip, row, stored);
        let norm =
            |of: &dyn Fn(usize) -> f32| (0..COLUMNS).map(|column| f64::from(of(column)).powi(2)).sum::<f64>().sqrt();
        let error = norm(&|column| stored[column] - original(row, column));
        let allowed =
            f64::from(max_relative_error) * if row == 4 { 2.0 } else { 1.0 } * norm(&|column| original(row, column));
        assert!(error <= allowed + 1e-16, "{} bits, row {row}: {error} against {allowed}", scheme.bits);
    }

    let group = |row, group: usize| {
        InputGroup::new(
            simd,
            [0, 1].map(|half| simd.load(&from_fn(|lane| input(row, group * GROUP + half * LANES + lane)))),
        )
    };
    let multiply = |rows: std::ops::Range<usize>| {
        let mut words = vec![0u32; rows.len() * format.input_bytes(VECTORS) / size_of::<u32>()];
        let packed = bytemuck::cast_slice_mut(&mut words);
        for row in rows.clone() {
            let values: [f32; COLUMNS] = from_fn(|column| input(row, column));
            format.pack_input(vectors(&values), row - rows.start, rows.len(), packed);
        }
        let mut sums = vec![[[0.0; LANES]; 2]; rows.len()];
        format.multiply(strip, &[InputTile { rows, bytes: 0..packed.len() }], packed, &mut sums);
        sums
    };
    let together = multiply(0..4);
    for (row, sums) in together.iter().enumerate() {
        assert_eq!(multiply(row..4)[0], *sums, "a tile's shape changed a sum");
        let rounded: [f32; COLUMNS] = from_fn(|column| {
            let InputGroup { values, scale, .. } = group(row, column / GROUP);
            let rounded = scale * f32::from(values[column % GROUP]);
            assert!((rounded - input(row, column)).abs() <= 0.501 * scale);
            rounded
        });
        for (&sum, weights) in sums.as_flattened().iter().zip(&stored) {
            let products = || weights.iter().zip(rounded).map(|(&weight, input)| f64::from(weight) * f64::from(input));
            let size: f64 = products().map(f64::abs).sum();
            assert!((f64::from(sum) - products().sum::<f64>()).abs() <= 1e-6 * size + 1e-20, "{sum} for row {row}");
        }
    }
    let with_nan = simd.load(&from_fn(|lane| if lane == 0 { f32::NAN } else { 1.0 }));
    assert!(InputGroup::new(simd, [with_nan, simd.splat(1.0)]).scale.is_nan());
}

/// Rounding to steps of size `s` has an RMS error of `s / √12`. A group of 32 normal weights spans about 4.1σ, and its
/// largest magnitude is about 2.35σ. So the expected errors are 2.35 / 127 / √12 = 0.0053 in 8 bits, 4.1 / 63 / √12 =
/// 0.019 in 6 bits and 4.1 / 15 / √12 = 0.079 in 4 bits. The limits add room for a row being only a dozen groups.
fn check_every_width<D: Dot>(dot: D) {
    check(dot, Quantize::Int8, false, 0.007);
    check(dot, Quantize::Int4, true, 0.022);
    check(dot, Quantize::Int4, false, 0.09);
}

#[test]
fn weights_are_rounded_closely_and_products_are_those_of_the_rounded_weights_in_any_tile() {
    check_every_width(Portable);
    #[cfg(target_arch = "x86_64")]
    {
        use crate::backend::cpu::simd::{Avx2, Avx512Dot};

        Avx2::detect().into_iter().for_each(check_every_width);
        Avx512Dot::<false>::detect().into_iter().for_each(check_every_width);
        Avx512Dot::<true>::detect().into_iter().for_each(check_every_width);
    }
}
