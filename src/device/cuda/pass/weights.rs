//! Weights on the device.

use half::bf16;

use super::shape::stride;
use crate::device::cuda::driver::{Argument, Buffer, Gpu, Ptr, Result, gib};
use crate::model::{Config, MatrixSource, Store};

/// Entries that pass through the host at a time.
const UPLOAD_ENTRIES: usize = 8 << 20;

/// Row-major bf16, with rows padded with zeros to `stride`.
pub struct Matrix {
    pub entries: Buffer<bf16>,
    pub bias: Option<Buffer<f32>>,
    pub rows: usize,
    pub stride: usize,
}

/// The layout is that of `Matrix` in `kernels/common.cuh`.
#[repr(C)]
pub struct MatrixArgument {
    entries: Ptr<bf16>,
    bias: Ptr<f32>,
    rows: u32,
    stride: u32,
}

impl Argument for MatrixArgument {}

impl Matrix {
    pub fn argument(&self) -> MatrixArgument {
        let bias = self.bias.as_ref().map_or(Ptr::NULL, Buffer::ptr);
        MatrixArgument { entries: self.entries.ptr(), bias, rows: self.rows as u32, stride: self.stride as u32 }
    }
}

pub struct DeviceStore {
    gpu: Gpu,
    advice: String,
}

impl DeviceStore {
    pub fn new(gpu: &Gpu, config: &Config) -> Self {
        let size = gib(config.weight_bytes());
        let advice = format!("this rank's weights take {size}; free the card, or split the model over more GPUs");
        Self { gpu: gpu.clone(), advice }
    }

    /// Matrices of one width, one under another.
    fn stack(&mut self, sources: &[&MatrixSource]) -> Result<Matrix> {
        let columns = sources[0].columns();
        let stride = stride(sources[0].columns());
        let rows: Vec<_> = sources.iter().flat_map(|source| (0..source.rows()).map(move |row| (source, row))).collect();
        let entries = Buffer::new(&self.gpu, rows.len() * stride, &self.advice)?;

        let rows_at_a_time = UPLOAD_ENTRIES.div_ceil(stride).min(rows.len());
        let mut staged = vec![bf16::ZERO; rows_at_a_time * stride];
        for (index, run) in rows.chunks(rows_at_a_time).enumerate() {
            for (&(source, row), out) in run.iter().zip(staged.chunks_mut(stride)) {
                source.read_row(row, &mut out[..columns])?;
            }
            entries.write(index * staged.len(), &staged[..run.len() * stride])?;
        }

        let bias: Vec<f32> = sources.iter().filter_map(|source| source.bias()).flatten().copied().collect();
        let bias = (!bias.is_empty()).then(|| self.vector(bias)).transpose()?;
        Ok(Matrix { entries, bias, rows: rows.len(), stride })
    }
}

impl Store for DeviceStore {
    type Matrix = Matrix;
    type Vector = Buffer<f32>;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Matrix> {
        self.stack(&[source])
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Matrix> {
        self.stack(&[gate, up])
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Buffer<f32>> {
        Buffer::holding(&self.gpu, &values, &self.advice)
    }
}
