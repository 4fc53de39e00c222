//! Reading weights row by row, whatever they are stored as.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::files::ModelError;
use super::weight_file::FileReader;
use crate::random;

/// A checkpoint's tensor, seen as rows: the last dimension is their length.
pub(super) struct Tensor {
    name: String,
    len: usize,
    width: usize,
    data: Data,
}

enum Data {
    Stored { file: Arc<FileReader>, dtype: Dtype, offset: usize },
    Random { seed: u64, scale: f32 },
}

const NOISE_STD: f32 = 0.02;

/// Each row of a random tensor is a scaled slice of this noise, whose standard deviation is [`NOISE_STD`].
static NOISE: LazyLock<Vec<bf16>> =
    LazyLock::new(|| (0..1 << 20).map(|index| bf16::from_f32((random::uniform(0, index) - 0.5) * 0.07)).collect());

impl Tensor {
    pub fn stored(file: Arc<FileReader>, name: &str, shape: &[usize], info: &TensorInfo) -> Result<Self, ModelError> {
        let dtype = info.dtype;
        if !matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            let cause = format!(
                "tensor {name} is {dtype:?}; give the model's bf16, f16 or f32 release, which --quantize can round"
            );
            return Err(file.error(cause));
        }
        if info.shape != shape {
            let cause = format!("tensor {name} has shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(file.error(cause));
        }
        Ok(Self::new(name, shape, Data::Stored { file, dtype, offset: info.data_offsets.0 }))
    }

    pub fn random(name: &str, shape: &[usize], weight_std: Option<f32>) -> Self {
        let scale = weight_std.map_or(1.0, |weight_std| weight_std / NOISE_STD);
        Self::new(name, shape, Data::Random { seed: random::stable_hash(name), scale })
    }

    fn new(name: &str, shape: &[usize], data: Data) -> Self {
        Self { name: name.to_owned(), len: shape.iter().product(), width: shape[shape.len() - 1], data }
    }

    pub fn is_random(&self) -> bool {
        matches!(self.data, Data::Random { .. })
    }

    /// Reads the whole tensor without rounding. It is meant for small tensors, such as norms and biases.
    pub fn to_f32(&self) -> Result<Vec<f32>, ModelError> {
        let values: Vec<f32> = match &self.data {
            Data::Stored { file, dtype, offset } => read_widened(file, *dtype, *offset, self.len)?,
            Data::Random { seed, scale } => {
                noise(*seed, 0..self.len).iter().map(|value| value.to_f32() * scale).collect()
            }
        };
        self.check_finite(values.iter().all(|value| value.is_finite()))?;
        Ok(values)
    }

    /// Whether `other`, which has the same shape, holds the same weights in bf16.
    pub fn equals(&self, other: &Self) -> Result<bool, ModelError> {
        let mut own_row = vec![bf16::ZERO; self.width];
        let mut other_row = own_row.clone();
        for row in 0..self.len / self.width {
            self.read(row, 0..self.width, &mut own_row)?;
            other.read(row, 0..self.width, &mut other_row)?;
            if bytemuck::cast_slice::<_, u16>(&own_row) != bytemuck::cast_slice::<_, u16>(&other_row) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Part of a row, rounded to bf16 if it was stored wider.
    fn read(&self, row: usize, columns: Range<usize>, out: &mut [bf16]) -> Result<(), ModelError> {
        match &self.data {
            Data::Stored { file, dtype, offset } => {
                let start = offset + (row * self.width + columns.start) * dtype.bitsize() / 8;
                if *dtype == Dtype::BF16 {
                    file.read(start, bytemuck::cast_slice_mut(out))?;
                } else {
                    let values = read_widened(file, *dtype, start, out.len())?;
                    out.iter_mut().zip(values).for_each(|(to, value)| *to = bf16::from_f32(value));
                }
            }
            Data::Random { seed, scale } => {
                out.copy_from_slice(noise(random::hash(*seed, row as u64), columns));
                if *scale != 1.0 {
                    out.iter_mut().for_each(|value| *value = bf16::from_f32(value.to_f32() * scale));
                }
            }
        }
        // No early exit, so that the compiler vectorises it.
        self.check_finite(out.iter().fold(true, |finite, value| finite & value.is_finite()))
    }

    fn check_finite(&self, finite: bool) -> Result<(), ModelError> {
        match &self.data {
            Data::Stored { file, .. } if !finite => {
                Err(file.error(format!("tensor {} holds NaN or infinite values", self.name)))
            }
            _ => Ok(()),
        }
    }
}

fn noise(seed: u64, range: Range<usize>) -> &'static [bf16] {
    &NOISE[seed as usize % (NOISE.len() / 4)..][range]
}

fn read_widened(file: &FileReader, dtype: Dtype, offset: usize, len: usize) -> Result<Vec<f32>, ModelError> {
    let entry_bytes = dtype.bitsize() / 8;
    let mut bytes = vec![0; len * entry_bytes];
    file.read(offset, &mut bytes)?;
    let widen = |entry| match dtype {
        Dtype::BF16 => bytemuck::pod_read_unaligned::<bf16>(entry).to_f32(),
        Dtype::F16 => bytemuck::pod_read_unaligned::<f16>(entry).to_f32(),
        _ => bytemuck::pod_read_unaligned(entry),
    };
    Ok(bytes.chunks_exact(entry_bytes).map(widen).collect())
}

/// A rank's matrix, `y = W x + bias`, still in the checkpoint: runs of rows from one or more
/// tensors, stacked. A device copies it into whatever layout suits it.
pub(crate) struct MatrixSource {
    pieces: Vec<(Arc<Tensor>, Range<usize>)>,
    columns: Range<usize>,
    bias: Vec<f32>,
    /// The rows that are most sensitive to quantization, for a device that quantizes.
    sensitive: Vec<Range<usize>>,
}

impl MatrixSource {
    pub(super) fn new(columns: Range<usize>) -> Self {
        Self { pieces: Vec::new(), columns, bias: Vec::new(), sensitive: Vec::new() }
    }

    /// Either every piece has a bias or none has.
    pub(super) fn push(&mut self, tensor: Arc<Tensor>, rows: Range<usize>, bias: Option<&[f32]>) {
        self.bias.extend(bias.map_or(&[][..], |bias| &bias[rows.clone()]));
        self.pieces.push((tensor, rows));
    }

    pub(super) fn mark_sensitive(&mut self, rows: Range<usize>) {
        self.sensitive.push(rows);
    }

    pub fn has_sensitive_row(&self, rows: Range<usize>) -> bool {
        self.sensitive.iter().any(|sensitive| sensitive.start < rows.end && rows.start < sensitive.end)
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|(_, rows)| rows.len()).sum()
    }

    pub fn columns(&self) -> usize {
        self.columns.len()
    }

    pub fn bias(&self) -> Option<&[f32]> {
        (!self.bias.is_empty()).then_some(&self.bias)
    }

    /// Fills `out`, which is [`columns`](Self::columns) long.
    pub fn read_row(&self, mut row: usize, out: &mut [bf16]) -> Result<(), ModelError> {
        for (tensor, rows) in &self.pieces {
            if row < rows.len() {
                return tensor.read(rows.start + row, self.columns.clone(), out);
            }
            row -= rows.len();
        }
        panic!("row beyond a matrix of {} rows", self.rows());
    }
}
