//! A family for tests, so that paletted weights are checked on processors without AVX-512.

use std::array::from_fn;

use half::bf16;

use super::family::Simd;
use super::palette::{Bytes, Paletted, Unpack};
use super::portable::{Array, Portable};
use super::vector::{LANES, Lanes};

/// [`Portable`], with [`Paletted`] weights.
#[derive(Clone, Copy)]
pub struct EmulatedPalette;

impl Lanes for EmulatedPalette {
    type Vector = Array;

    fn splat(self, value: f32) -> Array {
        Portable.splat(value)
    }

    fn load(self, values: &[f32; LANES]) -> Array {
        Portable.load(values)
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Array {
        Portable.load_bf16(values)
    }
}

impl Simd for EmulatedPalette {
    const TILE_ROWS: usize = 2;
    const WIDE_TILE_ROWS: usize = 1;
    type Operand = [f32; LANES];
    type Slab = Paletted;

    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Unpack for EmulatedPalette {
    /// Byte by byte, what `vpshufb` and then `vpunpcklbw` and `vpunpckhbw` do in each 16-byte lane.
    fn unpack<const SHIFT: u32>(self, palette: &[u8; 16], codes: &Bytes, low: &Bytes) -> [[f32; LANES]; 2] {
        let high = codes.map(|code| palette[usize::from((code >> SHIFT) & 0x0f)]);
        [0, 8].map(|half| {
            let weights: [[u8; 2]; 32] = from_fn(|weight| {
                let byte = weight / 8 * 16 + half + weight % 8;
                [low[byte], high[byte]]
            });
            bytemuck::cast(weights)
        })
    }
}
