//! How quantized weights are stored, in terms that cover every format that is read.

use half::{bf16, f16};

/// `weight = scale · level − min`, where a code stands for the level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheme {
    /// The width of a code: 4, 5, 6 or 8.
    pub bits: usize,
    pub levels: Levels,
    pub scale: Factor,
    pub min: Option<Factor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Levels {
    /// `code − zero`. With 8 bits the zero is 128.
    Offset { zero: u8 },
    /// `code · 2^(7 − bits) − zero`, where each group of 32 has a zero of its own, under 128.
    ZeroPoints,
    /// Each code's entry in a table.
    Table(&'static [i8; 16]),
}

/// A number that neighbouring weights of a row share: a float, perhaps times a signed byte that fewer of them share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    pub float: FloatKind,
    /// How many columns share a float: 32, 64, 128 or 256.
    pub columns: usize,
    /// How many share a multiplier: 32, or for a scale 16.
    pub multiplier_columns: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FloatKind {
    Bf16,
    F16,
    F32,
}

impl FloatKind {
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }

    /// Reads the float at the start of `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    /// Writes `value`, which this kind holds exactly, to the start of `out`.
    pub fn write(self, value: f32, out: &mut [u8]) {
        match self {
            Self::Bf16 => out[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Self::F16 => out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::F32 => out[..4].copy_from_slice(&value.to_le_bytes()),
        }
    }
}
