//! GGUF's types of tensors, and the codes and scales in each kind of block.

use std::array::from_fn;
use std::ops::Range;

use crate::model::encoding::{CodedGroup, Encoding, Factor, FloatKind, GROUP, Levels, Scheme};
use crate::model::files::ModelError;
use crate::model::tensor::{CodedRows, Place};
use crate::model::weight_file::FileReader;

/// The weights in a block of the K types.
const SUPER: usize = 256;

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The types that are known and not read, by their ids.
const REFUSED: [(u32, &str); 22] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (43, "F8_E4M3"),
];

#[derive(Clone, Copy, Debug)]
pub(super) enum TensorType {
    Floats(FloatKind),
    Blocks(&'static BlockType),
}

#[derive(Debug)]
pub(super) struct BlockType {
    pub name: &'static str,
    id: u32,
    bytes: usize,
    /// A block has the weights that share a float of its scale.
    scheme: Scheme,
    /// Reads a block's group of this index.
    group: fn(&[u8], usize) -> CodedGroup,
}

const PER_GROUP: Factor = Factor { float: FloatKind::F16, columns: GROUP, multiplier_columns: None };
const TWO_LEVELS: Factor = Factor { float: FloatKind::F16, columns: SUPER, multiplier_columns: Some(GROUP) };
const BY_HALVES: Factor = Factor { multiplier_columns: Some(GROUP / 2), ..TWO_LEVELS };

const fn centred(bits: usize, scale: Factor) -> Scheme {
    Scheme { bits, levels: Levels::Offset { zero: 1 << (bits - 1) }, scale, min: None }
}

const fn with_min(bits: usize, scale: Factor) -> Scheme {
    Scheme { bits, levels: Levels::Offset { zero: 0 }, scale, min: Some(scale) }
}

const fn by_table(scale: Factor) -> Scheme {
    Scheme { bits: 4, levels: Levels::Table(&IQ4_LEVELS), scale, min: None }
}

static BLOCK_TYPES: [BlockType; 10] = [
    BlockType { name: "Q4_0", id: 2, bytes: 18, scheme: centred(4, PER_GROUP), group: q4_0 },
    BlockType { name: "Q4_1", id: 3, bytes: 20, scheme: with_min(4, PER_GROUP), group: q4_1 },
    BlockType { name: "Q5_0", id: 6, bytes: 22, scheme: centred(5, PER_GROUP), group: q5_0 },
    BlockType { name: "Q5_1", id: 7, bytes: 24, scheme: with_min(5, PER_GROUP), group: q5_1 },
    BlockType { name: "Q8_0", id: 8, bytes: 34, scheme: centred(8, PER_GROUP), group: q8_0 },
    BlockType { name: "Q4_K", id: 12, bytes: 144, scheme: with_min(4, TWO_LEVELS), group: q4_k },
    BlockType { name: "Q5_K", id: 13, bytes: 176, scheme: with_min(5, TWO_LEVELS), group: q5_k },
    BlockType { name: "Q6_K", id: 14, bytes: 210, scheme: centred(6, BY_HALVES), group: q6_k },
    BlockType { name: "IQ4_NL", id: 20, bytes: 18, scheme: by_table(PER_GROUP), group: q4_0 },
    BlockType { name: "IQ4_XS", id: 23, bytes: 136, scheme: by_table(TWO_LEVELS), group: iq4_xs },
];

impl TensorType {
    /// The error completes "the tensor is".
    pub fn of(id: u32) -> Result<Self, String> {
        match id {
            0 => Ok(Self::Floats(FloatKind::F32)),
            1 => Ok(Self::Floats(FloatKind::F16)),
            30 => Ok(Self::Floats(FloatKind::Bf16)),
            _ => BLOCK_TYPES.iter().find(|kind| kind.id == id).map(Self::Blocks).ok_or_else(|| {
                let name = REFUSED
                    .iter()
                    .find(|(known, _)| *known == id)
                    .map_or(format!("of type {id}"), |(_, name)| (*name).into());
                let read: Vec<&str> = BLOCK_TYPES.iter().map(|kind| kind.name).collect();
                format!(
                    "{name}, which is not supported; use a file such as Q4_K_M or Q8_0, with only floats and {}",
                    read.join(", ")
                )
            }),
        }
    }

    /// The size of a tensor, if it can have this shape.
    pub fn bytes(self, shape: &[usize]) -> Option<u64> {
        let (weights, bytes) = match self {
            Self::Floats(kind) => (1, kind.bytes()),
            Self::Blocks(kind) => (kind.weights(), kind.bytes),
        };
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
        shape.last()?.is_multiple_of(weights).then_some((len / weights).checked_mul(bytes)? as u64)
    }
}

impl BlockType {
    fn weights(&self) -> usize {
        self.scheme.scale.columns
    }
}

pub(super) struct BlockRows {
    pub place: Place,
    pub kind: &'static BlockType,
    pub width: usize,
}

impl CodedRows for BlockRows {
    fn file(&self) -> &FileReader {
        &self.place.file
    }

    fn encoding(&self) -> Encoding {
        Encoding::Integer(self.kind.scheme)
    }

    fn period(&self) -> usize {
        self.kind.weights()
    }

    fn read(&self, row: usize, columns: Range<usize>) -> Result<Vec<CodedGroup>, ModelError> {
        let BlockType { bytes, group, .. } = *self.kind;
        let weights = self.kind.weights();
        let row_start = row * self.width;
        let blocks = (row_start + columns.start) / weights..(row_start + columns.end).div_ceil(weights);
        let stored = self.place.read(blocks.start * bytes..blocks.end * bytes)?;
        let mut groups = Vec::with_capacity(blocks.len() * weights / GROUP);
        for block in stored.chunks_exact(bytes) {
            groups.extend((0..weights / GROUP).map(|index| group(block, index)));
        }
        groups.drain(..columns.start % weights / GROUP);
        groups.truncate(columns.len().div_ceil(GROUP));
        Ok(groups)
    }
}

fn half(bytes: &[u8]) -> f32 {
    FloatKind::F16.read(bytes)
}

/// The low halves of sixteen bytes, and then their high halves.
fn nibbles(bytes: &[u8]) -> [u8; GROUP] {
    let bytes: [u8; GROUP / 2] = *bytes.first_chunk().expect("the block has them");
    bytemuck::cast([bytes.map(|byte| byte & 0x0f), bytes.map(|byte| byte >> 4)])
}

/// The same bits of each of 32 bytes.
fn bits_of(bytes: &[u8], shift: usize, mask: u8) -> [u8; GROUP] {
    bytes.first_chunk().expect("the block has them").map(|byte: u8| byte >> shift & mask)
}

fn join(low: [u8; GROUP], high: [u8; GROUP]) -> [u8; GROUP] {
    from_fn(|index| low[index] | high[index] << 4)
}

/// A word of fifth bits, and then the nibbles.
fn five_bits(bytes: &[u8]) -> [u8; GROUP] {
    let high = u32::from_le_bytes(*bytes.first_chunk().expect("the block has them"));
    join(nibbles(&bytes[4..]), from_fn(|index| u8::from(high & 1 << index != 0)))
}

fn q8_0(block: &[u8], _: usize) -> CodedGroup {
    CodedGroup {
        codes: bits_of(&block[2..], 0, 0xff).map(|level| level ^ 0x80),
        scale: half(block),
        ..CodedGroup::default()
    }
}

fn q4_0(block: &[u8], _: usize) -> CodedGroup {
    CodedGroup { codes: nibbles(&block[2..]), scale: half(block), ..CodedGroup::default() }
}

fn q4_1(block: &[u8], _: usize) -> CodedGroup {
    CodedGroup { codes: nibbles(&block[4..]), scale: half(block), min: -half(&block[2..]), ..CodedGroup::default() }
}

fn q5_0(block: &[u8], _: usize) -> CodedGroup {
    CodedGroup { codes: five_bits(&block[2..]), scale: half(block), ..CodedGroup::default() }
}

fn q5_1(block: &[u8], _: usize) -> CodedGroup {
    CodedGroup { codes: five_bits(&block[4..]), scale: half(block), min: -half(&block[2..]), ..CodedGroup::default() }
}

/// Q4_K and Q5_K start alike: two floats, and twelve bytes that hold sixteen multipliers of six bits.
fn with_k_factors(block: &[u8], group: usize, codes: [u8; GROUP]) -> CodedGroup {
    let packed = &block[4..16];
    let [multiplier, min_multiplier] = match group {
        0..4 => [packed[group] & 0x3f, packed[group + 4] & 0x3f],
        _ => [packed[group + 4] & 0x0f | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4],
    }
    .map(|multiplier| multiplier as i8);
    CodedGroup {
        codes,
        scale: half(block),
        multipliers: [multiplier; 2],
        min: half(&block[2..]),
        min_multiplier,
        zero: 0,
    }
}

fn q4_k(block: &[u8], group: usize) -> CodedGroup {
    with_k_factors(block, group, bits_of(&block[16 + group / 2 * GROUP..], group % 2 * 4, 0x0f))
}

fn q5_k(block: &[u8], group: usize) -> CodedGroup {
    let low = bits_of(&block[48 + group / 2 * GROUP..], group % 2 * 4, 0x0f);
    with_k_factors(block, group, join(low, bits_of(&block[16..], group, 1)))
}

/// Each half of a block has 64 bytes of nibbles and 32 of bit pairs.
fn q6_k(block: &[u8], group: usize) -> CodedGroup {
    let low = bits_of(&block[group / 4 * 64 + group % 2 * GROUP..], group % 4 / 2 * 4, 0x0f);
    let high = bits_of(&block[128 + group / 4 * GROUP..], group % 4 * 2, 3);
    let multipliers = from_fn(|side| block[192 + 2 * group + side] as i8);
    CodedGroup { codes: join(low, high), scale: half(&block[208..]), multipliers, ..CodedGroup::default() }
}

fn iq4_xs(block: &[u8], group: usize) -> CodedGroup {
    let low = block[4 + group / 2] >> (group % 2 * 4) & 0x0f;
    let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
    let multipliers = [(low | high << 4) as i8 - 32; 2];
    CodedGroup {
        codes: nibbles(&block[8 + group * GROUP / 2..]),
        scale: half(block),
        multipliers,
        ..CodedGroup::default()
    }
}
