//! Weights on the device.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::workspace::stride;
use crate::backend::cuda::driver::{Argument, Buffer, Gpu, Ptr, Result, gib};
use crate::config_error::Advice;
use crate::model::{Config, MatrixSource, MixtureSource, Store};

/// The number of weights that are staged in host memory at a time.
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
#[derive(Clone, Copy)]
pub struct MatrixArgument {
    entries: Ptr<bf16>,
    bias: Ptr<f32>,
    rows: u32,
    stride: u32,
}

impl Argument for MatrixArgument {}

// SAFETY: it is two addresses and two words, with no padding, and the host never follows the addresses.
unsafe impl Zeroable for MatrixArgument {}
// SAFETY: as above.
unsafe impl Pod for MatrixArgument {}

impl Matrix {
    pub fn argument(&self) -> MatrixArgument {
        let bias = self.bias.as_ref().map_or(Ptr::NULL, Buffer::ptr);
        MatrixArgument { entries: self.entries.ptr(), bias, rows: self.rows as u32, stride: self.stride as u32 }
    }

    /// One of `count` unbiased matrices that are stacked in this one.
    fn part(&self, index: usize, count: usize) -> MatrixArgument {
        let rows = self.rows / count;
        let entries = self.entries.span(index * rows * self.stride, rows * self.stride);
        MatrixArgument { entries, bias: Ptr::NULL, rows: rows as u32, stride: self.stride as u32 }
    }
}

/// A layer's experts.
pub struct Mixture {
    pub router: Matrix,
    /// For each expert, a [`MatrixArgument`] for its gate and up, and one for its down.
    pub table: Buffer<MatrixArgument>,
    /// The matrices that `table` points into. Experts are stacked because the driver rounds each allocation up.
    _stacks: Vec<Matrix>,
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

    /// Uploads matrices of the same width as one matrix, stacked by rows.
    fn stack(&mut self, sources: &[&MatrixSource]) -> Result<Matrix> {
        let columns = sources[0].columns();
        let stride = stride(sources[0].columns());
        let rows: Vec<_> = sources.iter().flat_map(|source| (0..source.rows()).map(move |row| (source, row))).collect();
        let entries = Buffer::new(&self.gpu, rows.len() * stride, Advice::new(&self.advice, &[]))?;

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
    type Mixture = Mixture;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Matrix> {
        self.stack(&[source])
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Matrix> {
        self.stack(&[gate, up])
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Buffer<f32>> {
        Buffer::holding(&self.gpu, &values, Advice::new(&self.advice, &[]))
    }

    fn mixture(&mut self, MixtureSource { router, experts }: &MixtureSource) -> Result<Mixture> {
        let mut table = Vec::new();
        let mut stacks = Vec::new();
        for alike in experts.chunk_by(|a, b| a.gate.rows() == b.gate.rows()) {
            let inward = self.stack(&alike.iter().flat_map(|expert| [&expert.gate, &expert.up]).collect::<Vec<_>>())?;
            let outward = self.stack(&alike.iter().map(|expert| &expert.down).collect::<Vec<_>>())?;
            table.extend(
                (0..alike.len()).flat_map(|index| [&inward, &outward].map(|stack| stack.part(index, alike.len()))),
            );
            stacks.extend([inward, outward]);
        }
        let table = Buffer::holding(&self.gpu, &table, Advice::new(&self.advice, &[]))?;
        Ok(Mixture { router: self.matrix(router)?, table, _stacks: stacks })
    }
}
