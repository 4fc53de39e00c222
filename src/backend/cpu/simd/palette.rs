//! Lossless compression of bf16 weights to 77% of their size.
//!
//! A bf16's high byte is its sign and most of its exponent. The weights of a slab use about a dozen
//! of its 256 values, so four bits can name one in a palette, and a byte shuffle looks them up
//! faster than memory would deliver them.

use bytemuck::{Pod, Zeroable, cast_ref};

use super::family::{PAIRS, Slab, Stored};
use super::vector::{LANES, Lanes};

/// One byte from each weight of a column pair, in the order that unpacking leaves them: eight from
/// the first panel, eight from the second, and so on.
pub type Bytes = [u8; 64];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Paletted {
    /// Zero, or one plus the slab's index among the spilled slabs if it has too many high bytes for a palette.
    spilled: u32,
    palette: [u8; 16],
    /// Palette indices. An even column pair's are in the low four bits, and the next pair's in the high four.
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
        // Weights are unpacked straight into registers, so that the shuffles overlap with the multiplications.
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
