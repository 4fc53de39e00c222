//! How a matrix's weights are stored, in terms that cover every format that is read.

use half::{bf16, f16};

/// The weights that are read at a time, and the most that must share a scale.
pub(crate) const GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Float(FloatKind),
    Integer(Scheme),
    /// `weight = scale · an 8-bit float`, where this many columns share a scale.
    E4m3 {
        scale_columns: usize,
    },
}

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
    #[inline]
    pub fn write(self, value: f32, out: &mut [u8]) {
        match self {
            Self::Bf16 => out[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Self::F16 => out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::F32 => out[..4].copy_from_slice(&value.to_le_bytes()),
        }
    }
}

impl Encoding {
    /// The same weights, where no more than `columns` neighbours may share a float.
    pub fn within(self, columns: usize) -> Self {
        let narrowed = |factor: Factor| Factor { columns: factor.columns.min(columns), ..factor };
        match self {
            Self::Float(_) => self,
            Self::Integer(scheme) => {
                Self::Integer(Scheme { scale: narrowed(scheme.scale), min: scheme.min.map(narrowed), ..scheme })
            }
            Self::E4m3 { scale_columns } => Self::E4m3 { scale_columns: scale_columns.min(columns) },
        }
    }
}

/// A row's group of quantized weights. A field that their encoding lacks is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CodedGroup {
    pub codes: [u8; GROUP],
    pub scale: f32,
    /// For each half of the group.
    pub multipliers: [i8; 2],
    pub min: f32,
    pub min_multiplier: i8,
    pub zero: u8,
}

impl CodedGroup {
    pub fn weights(&self, encoding: Encoding) -> [f32; GROUP] {
        let Encoding::Integer(scheme) = encoding else {
            return self.codes.map(|code| self.scale * (E4M3_PER_F16 * e4m3_as_f16(code).to_f32()));
        };
        let product = |factor: Factor, float: f32, multiplier: i8| {
            if factor.multiplier_columns.is_some() { float * f32::from(multiplier) } else { float }
        };
        let scales = self.multipliers.map(|multiplier| product(scheme.scale, self.scale, multiplier));
        let min = scheme.min.map_or(0.0, |min| product(min, self.min, self.min_multiplier));
        let level = |code: u8| match scheme.levels {
            Levels::Offset { zero } => f32::from(code) - f32::from(zero),
            Levels::ZeroPoints => f32::from(code << zero_point_shift(scheme.bits)) - f32::from(self.zero),
            Levels::Table(table) => table[usize::from(code)].into(),
        };
        std::array::from_fn(|column| scales[column / (GROUP / 2)] * level(self.codes[column]) - min)
    }
}

/// How far a code is shifted left before a zero point is taken from it.
pub(crate) const fn zero_point_shift(bits: usize) -> usize {
    7 - bits
}

/// The ratio of an E4M3 number to the f16 with the same exponent and fraction.
pub(crate) const E4M3_PER_F16: f32 = 256.0;

#[inline(always)]
pub(crate) fn e4m3_as_f16(code: u8) -> f16 {
    f16::from_bits(((i16::from(code as i8) << 7) as u16) & 0xbfff)
}
