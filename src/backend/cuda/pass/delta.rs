//! Gated DeltaNet between its two projections.
//!
//! The kernels access only what the batch names, and `BatchPacker` has checked the batch's bounds.

use std::sync::Arc;

use super::weights::DeviceStore;
use super::workspace::{LOWER_STEP_TOKENS, Limits, Shape, Workspace};
use crate::backend::cuda::clock::Stamp;
use crate::backend::cuda::driver::{Argument, BLOCK, Buffer, Kernel, Module, Ptr, Result, WARP};
use crate::model::{DeltaNet, DeltaShape};

/// Lanes that share a column of the recurrent state.
const COLUMN_LANES: usize = 4;
/// The state columns that one block computes during prefill. Every value head has a multiple of this many.
const STATE_COLUMNS: usize = 16;
/// The number of tokens that one thread convolves.
const CONV_RUN: usize = 8;

pub fn constants(shape: &DeltaShape) -> [(&'static str, usize); 8] {
    [
        ("KEY_DIM", shape.key_dim),
        ("VALUE_DIM", shape.value_dim),
        ("TAPS", shape.taps),
        ("COLUMN_LANES", COLUMN_LANES),
        ("HEAD_BLOCK", COLUMN_LANES * shape.value_dim),
        ("STATE_BLOCK", COLUMN_LANES * STATE_COLUMNS),
        ("CONV_RUN", CONV_RUN),
        ("HEAD_INPUT_FLOATS", head_input_floats(shape)),
    ]
}

/// A value head's query, key and value.
fn head_channels(shape: &DeltaShape) -> usize {
    2 * shape.key_dim + shape.value_dim
}

fn head_input_floats(shape: &DeltaShape) -> usize {
    head_channels(shape) + 4
}

/// Entries of one layer's conv history for one sequence. Each value head has its own.
pub fn history_len(shape: &DeltaShape) -> usize {
    shape.value_heads * shape.taps.saturating_sub(1) * head_channels(shape)
}

/// The layout is that of `DeltaNet` in `kernels/delta.cu`.
#[repr(C)]
pub struct Layer {
    batch: Ptr<u32>,
    projected: Ptr<f32>,
    conv_weights: Ptr<f32>,
    decay_rate: Ptr<f32>,
    dt_bias: Ptr<f32>,
    norm_weight: Ptr<f32>,
    histories: Ptr<f32>,
    states: Ptr<f32>,
    key_heads: u32,
    value_heads: u32,
}

impl Argument for Layer {}

pub struct DeltaKernels {
    decode: Kernel,
    conv: Kernel,
    gate: Kernel,
    recur: Kernel,
    norm: Kernel,
    inputs: Buffer<f32>,
    outputs: Buffer<f32>,
    heads: DeltaShape,
}

impl DeltaKernels {
    pub fn new(module: &Arc<Module>, heads: DeltaShape, limits: &Limits) -> Result<Self> {
        Ok(Self {
            decode: module.kernel("delta_decode", COLUMN_LANES * heads.value_dim)?,
            conv: module.kernel("delta_conv", BLOCK)?,
            gate: module.kernel("delta_gate", WARP)?,
            recur: module.kernel("delta_recur", COLUMN_LANES * STATE_COLUMNS)?,
            norm: module.kernel("delta_norm", WARP)?,
            // The recurrence copies each head's input whole, with its padding.
            inputs: Buffer::zeroed(
                &module.gpu,
                limits.tokens * heads.value_heads * head_input_floats(&heads),
                LOWER_STEP_TOKENS,
            )?,
            outputs: Buffer::new(&module.gpu, limits.tokens * heads.mixed_width(), LOWER_STEP_TOKENS)?,
            heads,
        })
    }

    pub fn layer(
        &self,
        work: &Workspace,
        weights: &DeltaNet<DeviceStore>,
        histories: Ptr<f32>,
        states: Ptr<f32>,
    ) -> Layer {
        Layer {
            batch: work.batch.ptr(),
            projected: work.projected.ptr(),
            conv_weights: weights.conv.ptr(),
            decay_rate: weights.decay_rate.ptr(),
            dt_bias: weights.dt_bias.ptr(),
            norm_weight: weights.norm.ptr(),
            histories,
            states,
            key_heads: self.heads.key_heads as u32,
            value_heads: self.heads.value_heads as u32,
        }
    }

    /// Runs `conv`, `gate`, `recur` and `norm` as one fused kernel, for a decode step. It takes the stamp of each.
    pub fn decode(
        &self,
        work: &Workspace,
        shape: Shape,
        [conv, gate, recurrent, out]: [Stamp; 4],
        layer: &Layer,
    ) -> Result {
        let grid = [shape.rows, self.heads.value_heads, 1];
        // SAFETY: see the head of this file.
        unsafe { self.decode.launch(grid, &[&conv, &gate, &recurrent, &out, layer, &work.mixed.ptr()]) }
    }

    pub fn conv(&self, shape: Shape, stamp: Stamp, layer: &Layer) -> Result {
        let channels = self.heads.value_heads * head_channels(&self.heads);
        let grid = [shape.rows + shape.tokens.div_ceil(CONV_RUN), channels.div_ceil(BLOCK), 1];
        // SAFETY: see the head of this file.
        unsafe { self.conv.launch(grid, &[&stamp, layer, &self.inputs.ptr()]) }
    }

    pub fn gate(&self, shape: Shape, stamp: Stamp, layer: &Layer) -> Result {
        // SAFETY: see the head of this file.
        unsafe { self.gate.launch([shape.tokens, self.heads.value_heads, 1], &[&stamp, layer, &self.inputs.ptr()]) }
    }

    pub fn recur(&self, shape: Shape, stamp: Stamp, layer: &Layer) -> Result {
        let grid = [shape.rows, self.heads.mixed_width() / STATE_COLUMNS, 1];
        // SAFETY: see the head of this file.
        unsafe { self.recur.launch(grid, &[&stamp, layer, &self.inputs.ptr(), &self.outputs.ptr()]) }
    }

    pub fn norm(&self, work: &Workspace, shape: Shape, stamp: Stamp, layer: &Layer) -> Result {
        let grid = [shape.tokens, self.heads.value_heads, 1];
        // SAFETY: see the head of this file.
        unsafe { self.norm.launch(grid, &[&stamp, layer, &self.outputs.ptr(), &work.mixed.ptr()]) }
    }
}
