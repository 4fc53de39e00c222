//! Slabs in 77% of their bytes, with every bit kept.
//!
//! A bf16's high byte is its sign and most of its exponent. The weights of a slab use about a dozen
//! of its 256 values, so four bits can name one in a palette, and a byte shuffle looks them up
//! faster than memory would deliver them.

use bytemuck::{Pod, Zeroable, cast_ref};

use super::slab::{PAIRS, Slab, Stored};
use super::vector::{LANES, Lanes};

/// One byte from each weight of a column pair, in the order that unpacking leaves them: eight from
/// the first panel, eight from the second, and so on.
pub type Bytes = [u8; 64];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Paletted {
    /// Zero, or one more than the place of a slab that has too many high bytes for a palette.
    spilled: u32,
    palette: [u8; 16],
    /// Places in the palette: an even pair's in the low four bits, and the next pair's above them.
    codes: [Bytes; PAIRS / 2],
    low: [Bytes; PAIRS],
}

/// A family that can restore paletted weights.
pub trait Unpack: Lanes {
    /// The bits of both panels of a column pair whose codes start at bit `SHIFT`.
    fn unpack<const SHIFT: u32>(self, palette: &[u8; 16], codes: &Bytes, low: &Bytes) -> [[f32; LANES]; 2];
}

impl<S: Unpack> Stored<S> for Paletted {
    fn new(slab: &Slab, spill: impl FnOnce() -> usize) -> Self {
        let mut stored = Self::zeroed();
        let mut present = [false; 256];
        cast_ref::<_, [[u8; 2]; 64 * PAIRS]>(slab).iter().for_each(|&[_, high]| present[usize::from(high)] = true);

        let mut code_of = [0; 256];
        for (code, high) in (0..=u8::MAX).filter(|&high| present[usize::from(high)]).enumerate() {
            let Some(entry) = stored.palette.get_mut(code) else {
                stored.spilled = u32::try_from(spill() + 1).expect("a rank holds under 4 TB of weights");
                return stored;
            };
            *entry = high;
            code_of[usize::from(high)] = code as u8;
        }

        for (pair, panels) in cast_ref::<_, [[[[[u8; 2]; 8]; 4]; 2]; PAIRS]>(slab).iter().enumerate() {
            for run in 0..8 {
                for (at, [low, high]) in (8 * run..).zip(panels[run % 2][run / 2]) {
                    stored.low[pair][at] = low;
                    stored.codes[pair / 2][at] |= code_of[usize::from(high)] << (pair % 2 * 4);
                }
            }
        }
        stored
    }

    #[inline(always)]
    fn read<const PANELS: usize>(
        &self,
        simd: S,
        spilled: &[Slab],
        first: usize,
        mut each: impl FnMut(usize, [S::Vector; PANELS]),
    ) {
        if let Some(place) = self.spilled.checked_sub(1) {
            std::hint::cold_path();
            return spilled[place as usize].read(simd, &[], first, each);
        }
        // Straight from memory to the registers, where the shuffles hide among the multiplications.
        for even in (0..PAIRS).step_by(2) {
            each(even, self.unpack::<S, 0, PANELS>(simd, even, first));
            each(even + 1, self.unpack::<S, 4, PANELS>(simd, even + 1, first));
        }
    }
}

impl Paletted {
    /// `PANELS` panels from `first` of a column pair whose codes start at bit `SHIFT`.
    #[inline(always)]
    fn unpack<S: Unpack, const SHIFT: u32, const PANELS: usize>(
        &self,
        simd: S,
        pair: usize,
        first: usize,
    ) -> [S::Vector; PANELS] {
        let both = simd.unpack::<SHIFT>(&self.palette, &self.codes[pair / 2], &self.low[pair]);
        let mut weights = [simd.splat(0.0); PANELS];
        for panel in 0..PANELS {
            weights[panel] = simd.load(&both[first + panel]);
        }
        weights
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{bytes_of, cast};

    use super::*;
    use crate::device::cpu::simd::{Avx512Bf16, Vector};
    use crate::random;

    /// Random low bytes, under exactly `highs` different high ones.
    fn slab(seed: u64, highs: u64) -> Slab {
        let mut every: Vec<u8> = (0..=u8::MAX).collect();
        every.sort_by_key(|&high| random::hash(seed, high.into()));
        let mut bytes: [[u8; 2]; 64 * PAIRS] =
            std::array::from_fn(|at| [random::hash(!seed, at as u64) as u8, every[at % highs as usize]]);
        bytes.sort_by_key(|&weight| random::hash(seed, u16::from_le_bytes(weight).into()));
        cast(bytes)
    }

    #[test]
    fn every_bit_comes_back_and_only_a_seventeenth_high_byte_spills() {
        let mut spilled = Vec::new();
        for (seed, highs) in (0..).zip([1, 2, 12, 16, 17, 256].repeat(50)) {
            let slab = slab(seed, highs);
            let before = spilled.len();
            let stored = <Paletted as Stored<Avx512Bf16>>::new(&slab, || {
                spilled.push(slab);
                before
            });
            assert_eq!(spilled.len() > before, highs > 16, "seed {seed}");
            if let Some(simd) = Avx512Bf16::detect() {
                let mut read = Slab::zeroed();
                stored.read::<2>(simd, &spilled, 0, |pair, weights| read[pair] = cast(weights.map(Vector::to_array)));
                assert_eq!(bytes_of(&read), bytes_of(&slab), "seed {seed}");
            }
        }
    }
}
