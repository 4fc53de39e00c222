//! Safetensors in FP8 or compressed-tensors. Each layer's own tensors say how it is stored, since the config's lists of
//! skipped layers can be wrong.

use std::ops::Range;

use safetensors::Dtype;
use serde_json::Value;

use super::table::Entry;
use crate::model::encoding::{CodedGroup, Encoding, Factor, FloatKind, GROUP, Levels, Scheme};
use crate::model::files::ModelError;
use crate::model::tensor::{CodedRows, Place, Tensor};
use crate::model::weight_file::FileReader;

const ADVICE: &str = "use the model's bf16, FP8 or GGUF release, or compressed-tensors with 8-bit or 4-bit integers";
const FORMATS: [&str; 6] =
    ["dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"];
const PACKED: &str = "_packed";

/// A device repeats a float at least this often.
const MAX_SHARED_COLUMNS: usize = 256;

pub(super) fn packed_name(name: &str) -> String {
    format!("{name}{PACKED}")
}

pub(super) fn unpacked_name(name: &str) -> &str {
    name.strip_suffix(PACKED).unwrap_or(name)
}

/// What `quantization_config` says that the tensors cannot.
#[derive(Debug)]
pub(in crate::model) struct Quantization {
    pub method: String,
    /// The rows and columns of the blocks that share a scale.
    blocks: Vec<[usize; 2]>,
}

impl Quantization {
    /// Reads it from a whole `config.json`, and refuses what would run wrongly.
    pub fn of(config: &Value) -> Result<Option<Self>, String> {
        let places = [config, &config["text_config"]].map(|keys| &keys["quantization_config"]);
        let Some(config) = places.into_iter().find(|config| !config.is_null()) else { return Ok(None) };
        let method = config["quant_method"].as_str().unwrap_or("an unnamed method");
        if !["fp8", "compressed-tensors"].contains(&method) {
            return Err(format!("the model is quantized with {method:?}, which is not supported; {ADVICE}"));
        }
        let groups: Vec<&Value> =
            config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()).collect();
        if let Some(feature) = unsupported_feature(config, &groups) {
            return Err(format!("compressed-tensors with {feature} is not supported; {ADVICE}"));
        }
        let blocks =
            groups.iter().map(|group| &group["weights"]["block_structure"]).chain([&config["weight_block_size"]]);
        let blocks = blocks.filter_map(|block| serde_json::from_value::<[usize; 2]>(block.clone()).ok());
        Ok(Some(Self { method: method.to_owned(), blocks: blocks.filter(|block| !block.contains(&0)).collect() }))
    }

    /// The weight called `name`, if it is quantized.
    pub(super) fn tensor<'a>(
        &self,
        find: &dyn Fn(&str) -> Option<Entry<'a>>,
        name: &str,
        shape: &[usize],
    ) -> Result<Option<Tensor>, ModelError> {
        let beside = |suffix: &str| find(&format!("{name}{suffix}"));
        let (Some(codes), &[.., rows, columns]) = (beside(PACKED).or_else(|| find(name)), shape) else {
            return Ok(None);
        };
        let element = match codes.dtype {
            Dtype::F8_E4M3 => Element::E4m3,
            Dtype::I8 => Element::Signed,
            Dtype::I32 if codes.shape.last() == Some(&columns.div_ceil(8)) => Element::Packed { bits: 4 },
            Dtype::I32 => Element::Packed { bits: 8 },
            _ => return Ok(None),
        };
        let row_entries = if let Element::Packed { bits } = element { columns.div_ceil(32 / bits) } else { columns };
        codes.check_shape(&[&shape[..shape.len() - 1], &[row_entries]].concat())?;
        if let Some(order) = beside("_g_idx") {
            return Err(
                order.error("reorders the columns, which is not supported; use a release whose actorder is not group")
            );
        }

        let scales = beside("_scale_inv").or_else(|| beside("_scale")).ok_or_else(|| codes.error("has no scales"))?;
        let matrices = shape.iter().product::<usize>() / (rows * columns);
        let grid = self.grid(&scales, matrices, [rows, columns]).ok_or_else(|| {
            scales.error(format!(
                "has shape {:?}, which does not fit weights of {shape:?} in groups of {GROUP} or more",
                scales.shape
            ))
        })?;
        let scale_kind = scales.float_kind()?;
        let zeros = beside("_zero_point").map(|zeros| read_zeros(&zeros, element, matrices * grid.rows, grid.columns));
        let stored = ScaledRows {
            row_bytes: row_entries * codes.dtype.bitsize() / 8,
            scales: scales.place.read_floats(scale_kind, 0..matrices * grid.rows * grid.columns)?,
            zeros: zeros.transpose()?.flatten(),
            codes: codes.place,
            element,
            matrix_rows: rows,
            grid,
            scale_kind,
        };
        Ok(Some(Tensor::coded(name, shape, stored)))
    }

    /// How the `scales` of some `matrices` lie over each.
    fn grid(&self, scales: &Entry, matrices: usize, [rows, columns]: [usize; 2]) -> Option<Grid> {
        let count: usize = scales.shape.iter().product();
        let across = if scales.shape.len() >= 2 + usize::from(matrices > 1) { *scales.shape.last()? } else { 1 };
        let down =
            count.checked_div(matrices * across).filter(|&down| down > 0 && down * matrices * across == count)?;
        let even = [rows.div_ceil(down), columns.div_ceil(across)];
        let is_even = rows.is_multiple_of(down) && columns.is_multiple_of(across);
        let fits = |block: &[usize; 2]| rows.div_ceil(block[0]) == down && columns.div_ceil(block[1]) == across;
        let block = self.blocks.iter().copied().find(fits).or(is_even.then_some(even))?;
        (across == 1 || block[1].is_multiple_of(GROUP)).then_some(Grid { rows: down, columns: across, block })
    }
}

fn unsupported_feature(config: &Value, groups: &[&Value]) -> Option<String> {
    let mut formats = groups.iter().chain([&config]).filter_map(|keys| keys["format"].as_str());
    let other_format = formats.find(|format| !FORMATS.contains(format)).filter(|_| !groups.is_empty());
    let other_weights =
        groups.iter().map(|group| &group["weights"]).filter(|weights| !weights.is_null()).find_map(|weights| {
            let kind = (weights["num_bits"].as_u64().unwrap_or(8), weights["type"].as_str().unwrap_or("int"));
            (!matches!(kind, (8, "int" | "float") | (4, "int"))).then(|| format!("{}-bit {} weights", kind.0, kind.1))
        });
    let is_sparse = config["sparsity_config"]["format"].as_str().is_some_and(|format| format != "dense");
    let is_transformed =
        config["transform_config"]["config_groups"].as_object().is_some_and(|groups| !groups.is_empty());
    let features = [
        other_format.map(|format| format!("the format {format:?}")),
        other_weights,
        is_sparse.then(|| "a sparsity_config".to_owned()),
        is_transformed.then(|| "a transform_config".to_owned()),
    ];
    features.into_iter().flatten().next()
}

#[derive(Clone, Copy)]
enum Element {
    E4m3,
    Signed,
    /// A level plus half the range, in words that are filled from their lowest bits.
    Packed {
        bits: usize,
    },
}

/// The scales of one matrix.
#[derive(Clone, Copy)]
struct Grid {
    rows: usize,
    columns: usize,
    block: [usize; 2],
}

/// The level of each scale's zero, unless all are 0. Packed ones run down the rows.
fn read_zeros(zeros: &Entry, element: Element, rows: usize, columns: usize) -> Result<Option<Vec<i8>>, ModelError> {
    let count: usize = zeros.shape.iter().product();
    let levels: Vec<i8> = match (element, zeros.dtype) {
        (Element::Packed { bits }, Dtype::I32) if count == rows.div_ceil(32 / bits) * columns => {
            let bytes = zeros.place.read(0..count * size_of::<u32>())?;
            let level = |index: usize| {
                let bit = index / columns * bits;
                let word = u32::from_le_bytes(bytes.as_chunks().0[bit / 32 * columns + index % columns]);
                ((word >> (bit % 32) & ((1 << bits) - 1)) as i32 - (1 << (bits - 1))) as i8
            };
            (0..rows * columns).map(level).collect()
        }
        (_, Dtype::I8 | Dtype::F8_E4M3) if count == rows * columns => {
            bytemuck::cast_slice(&zeros.place.read(0..count)?).to_vec()
        }
        _ => {
            return Err(
                zeros.error(format!("is {:?} of shape {:?}, which does not fit its scales", zeros.dtype, zeros.shape))
            );
        }
    };
    let is_asymmetric = levels.iter().any(|&level| level != 0);
    if is_asymmetric && matches!(element, Element::E4m3) {
        return Err(zeros.error("is not zero, as it must be for FP8"));
    }
    Ok(is_asymmetric.then_some(levels))
}

struct ScaledRows {
    codes: Place,
    element: Element,
    row_bytes: usize,
    /// The rows of each of the matrices that are stacked in the tensor.
    matrix_rows: usize,
    grid: Grid,
    scales: Vec<f32>,
    scale_kind: FloatKind,
    zeros: Option<Vec<i8>>,
}

impl ScaledRows {
    fn bits(&self) -> usize {
        if let Element::Packed { bits } = self.element { bits } else { 8 }
    }

    /// The code of level 0. Narrow codes with a min keep it there, as the kernels take them.
    fn zero_code(&self) -> u8 {
        if self.bits() < 8 && self.zeros.is_some() { 0 } else { 1 << (self.bits() - 1) }
    }

    fn read_codes(&self, row: usize, columns: Range<usize>) -> Result<Vec<u8>, ModelError> {
        let start = row * self.row_bytes;
        let bits = self.bits();
        let mut bytes = self.codes.read(start + columns.start * bits / 8..start + (columns.end * bits).div_ceil(8))?;
        match self.element {
            Element::Signed => bytes.iter_mut().for_each(|code| *code ^= 0x80),
            Element::Packed { bits: 4 } => {
                let pairs: Vec<[u8; 2]> = bytes.iter().map(|byte| [byte & 0x0f, byte >> 4]).collect();
                return Ok(pairs.as_flattened()[columns.start % 2..][..columns.len()].to_vec());
            }
            Element::E4m3 | Element::Packed { .. } => {}
        }
        Ok(bytes)
    }
}

impl CodedRows for ScaledRows {
    fn file(&self) -> &FileReader {
        &self.codes.file
    }

    fn encoding(&self) -> Encoding {
        if matches!(self.element, Element::E4m3) {
            return Encoding::E4m3 { scale_columns: MAX_SHARED_COLUMNS };
        }
        let scale = Factor { float: self.scale_kind, columns: MAX_SHARED_COLUMNS, multiplier_columns: None };
        let min = self.zeros.as_ref().map(|_| Factor { multiplier_columns: Some(GROUP), ..scale });
        Encoding::Integer(Scheme { bits: self.bits(), levels: Levels::Offset { zero: self.zero_code() }, scale, min })
    }

    fn period(&self) -> usize {
        if self.grid.columns == 1 { 0 } else { self.grid.block[1] }
    }

    fn read(&self, row: usize, columns: Range<usize>) -> Result<Vec<CodedGroup>, ModelError> {
        let Grid { rows, columns: across, block } = self.grid;
        let scale_row = row / self.matrix_rows * rows + row % self.matrix_rows / block[0];
        let uncounted_zero = (1i32 << (self.bits() - 1)) - i32::from(self.zero_code());
        let group = |(codes, column): (&[u8], usize)| {
            let at = scale_row * across + column / block[1];
            let zero = self.zeros.as_ref().map_or(0, |zeros| i32::from(zeros[at]) + uncounted_zero);
            let mut group = CodedGroup {
                scale: self.scales[at],
                min: self.scales[at],
                min_multiplier: zero as i8,
                ..CodedGroup::default()
            };
            group.codes[..codes.len()].copy_from_slice(codes);
            group
        };
        Ok(self.read_codes(row, columns.clone())?.chunks(GROUP).zip(columns.step_by(GROUP)).map(group).collect())
    }
}
