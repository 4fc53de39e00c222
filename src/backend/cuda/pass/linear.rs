//! Norms and matrix products: fused for a few tokens, and through cuBLAS for more.
//!
//! Every launch here is within buffers that `span` has checked or that the workspace sized for the step.

use std::sync::Arc;

use half::bf16;

use super::blas::Blas;
use super::weights::Matrix;
use super::workspace::{Workspace, stride};
use crate::backend::cuda::clock::Stamp;
use crate::backend::cuda::driver::{Argument, BLOCK, Buffer, Kernel, Module, Ptr, Result, WARP, WIDE_BLOCK};

/// The padded numbers of tokens that have their own kernels.
const FUSED_TOKENS: [usize; 3] = [1, 2, 4];
/// Shared memory for the normed tokens: the 48 KiB that any GPU gives a block by default, less the kernels' own use.
const SHARED_BYTES: usize = 47 << 10;
/// Every block repeats the norm, so the grid has only enough blocks to fill the GPU.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// The layout is that of `kernels/stream.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Norm {
    pub stream: Ptr<f32>,
    pub branch: Ptr<f32>,
    pub weight: Ptr<f32>,
    pub next_stream: Ptr<f32>,
    pub samples_of: Ptr<u32>,
    pub hidden: u32,
}

impl Argument for Norm {}

/// Rows of a buffer that start at entry `at` and are `stride` apart.
#[derive(Clone, Copy)]
pub struct OutputRows<'a> {
    pub buffer: &'a Buffer<f32>,
    pub at: usize,
    pub stride: usize,
}

impl<'a> OutputRows<'a> {
    pub fn of(matrix: &Matrix, buffer: &'a Buffer<f32>) -> Self {
        Self { buffer, at: 0, stride: matrix.rows }
    }

    fn rows(self, count: usize) -> Ptr<f32> {
        self.buffer.span(self.at, count * self.stride)
    }
}

struct Fused {
    tokens: usize,
    project: Kernel,
    project_gated: Kernel,
    project_back: Kernel,
}

pub struct Linear {
    fused: Vec<Fused>,
    rms_norm: Kernel,
    add_bias: Kernel,
    swiglu: Kernel,
    blas: Blas,
    max_blocks: usize,
}

impl Linear {
    pub fn new(module: &Arc<Module>, hidden: usize) -> Result<Self> {
        let load = |tokens| {
            Ok(Fused {
                tokens,
                project: module.kernel(&format!("project_{tokens}"), WIDE_BLOCK)?,
                project_gated: module.kernel(&format!("project_gated_{tokens}"), WIDE_BLOCK)?,
                project_back: module.kernel(&format!("project_back_{tokens}"), BLOCK)?,
            })
        };
        let fitting = FUSED_TOKENS.into_iter().filter(|tokens| tokens * hidden * size_of::<bf16>() <= SHARED_BYTES);
        Ok(Self {
            fused: fitting.map(load).collect::<Result<_>>()?,
            rms_norm: module.kernel("rms_norm", WIDE_BLOCK)?,
            add_bias: module.kernel("add_bias", WIDE_BLOCK)?,
            swiglu: module.kernel("swiglu", WIDE_BLOCK)?,
            blas: Blas::new(&module.gpu)?,
            max_blocks: BLOCKS_PER_MULTIPROCESSOR * module.gpu.multiprocessors()?,
        })
    }

    /// `out = matrix · norm`.
    pub fn project(
        &self,
        work: &Workspace,
        tokens: usize,
        stamp: Stamp,
        norm: Norm,
        matrix: &Matrix,
        out: OutputRows,
    ) -> Result {
        if let Some(fused) = self.fused(tokens) {
            let grid = self.grid(matrix.rows.div_ceil(2));
            let arguments: [&dyn Argument; _] =
                [&stamp, &norm, &matrix.argument(), &out.rows(tokens), &(out.stride as u32)];
            // SAFETY: see the head of this file.
            return unsafe { fused.project.launch_with_shared(grid, normed_bytes(tokens, matrix), &arguments) };
        }
        self.norm(work, tokens, stamp, norm)?;
        self.multiply(matrix, tokens, &work.normed, out)
    }

    /// `normed = norm`.
    pub fn norm(&self, work: &Workspace, tokens: usize, stamp: Stamp, norm: Norm) -> Result {
        // SAFETY: see the head of this file.
        unsafe { self.rms_norm.launch([tokens, 1, 1], &[&stamp, &norm, &work.normed.ptr()]) }
    }

    /// `mixed = silu(gate · norm) ⊙ (up · norm)`.
    pub fn project_gated(&self, work: &Workspace, tokens: usize, stamp: Stamp, norm: Norm, matrix: &Matrix) -> Result {
        let intermediate = matrix.rows / 2;
        let width = stride(intermediate);
        let mixed = work.mixed.span(0, tokens * width);
        if let Some(fused) = self.fused(tokens) {
            let arguments: [&dyn Argument; _] = [&stamp, &norm, &matrix.argument(), &mixed, &(width as u32)];
            let shared = normed_bytes(tokens, matrix);
            // SAFETY: see the head of this file.
            return unsafe { fused.project_gated.launch_with_shared(self.grid(width), shared, &arguments) };
        }
        self.project(work, tokens, stamp, norm, matrix, OutputRows::of(matrix, &work.projected))?;
        let arguments: [&dyn Argument; _] = [&work.projected.ptr(), &(intermediate as u32), &mixed, &(width as u32)];
        // SAFETY: see the head of this file.
        unsafe { self.swiglu.launch([tokens, width.div_ceil(WIDE_BLOCK), 1], &arguments) }
    }

    /// `branch = matrix · mixed`.
    pub fn project_back(&self, work: &Workspace, tokens: usize, matrix: &Matrix) -> Result {
        let out = OutputRows::of(matrix, &work.branch);
        let Some(fused) = self.fused(tokens) else { return self.multiply(matrix, tokens, &work.mixed, out) };
        let mixed = work.mixed.span(0, tokens * matrix.stride);
        let grid = [matrix.rows.div_ceil(BLOCK / WARP), 1, 1];
        // SAFETY: see the head of this file.
        unsafe { fused.project_back.launch(grid, &[&matrix.argument(), &mixed, &out.rows(tokens)]) }
    }

    pub fn uses_blas(&self, tokens: usize) -> bool {
        self.fused(tokens).is_none()
    }

    /// `out = matrix · input`, through cuBLAS.
    pub fn multiply(&self, matrix: &Matrix, tokens: usize, input: &Buffer<bf16>, out: OutputRows) -> Result {
        let input = input.span(0, tokens * matrix.stride);
        // SAFETY: see the head of this file.
        unsafe { self.blas.multiply(matrix, tokens, input, out.rows(tokens), out.stride) }?;
        if matrix.bias.is_none() {
            return Ok(());
        }
        let grid = [tokens, matrix.rows.div_ceil(WIDE_BLOCK), 1];
        // SAFETY: see the head of this file. Only the head's rows are padded, and it has no bias.
        unsafe { self.add_bias.launch(grid, &[&matrix.argument(), &out.rows(tokens)]) }
    }

    fn fused(&self, tokens: usize) -> Option<&Fused> {
        self.fused.iter().find(|fused| fused.tokens == tokens)
    }

    /// The grid for a kernel whose warps loop over `pairs` pairs of rows.
    fn grid(&self, pairs: usize) -> [usize; 3] {
        [pairs.div_ceil(WIDE_BLOCK / WARP).min(self.max_blocks), 1, 1]
    }
}

fn normed_bytes(tokens: usize, matrix: &Matrix) -> usize {
    tokens * matrix.stride * size_of::<bf16>()
}
