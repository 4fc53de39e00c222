//! A mixture of experts, routed on the device.

use std::sync::Arc;

use half::bf16;

use super::splits::TILE;
use super::weights::{MatrixArgument, Mixture};
use super::workspace::{LOWER_STEP_TOKENS, Limits, Workspace, padded, stride};
use crate::backend::cuda::driver::{Argument, BLOCK, Buffer, Kernel, Module, Ptr, Result, WARP};
use crate::model::ExpertShape;

const WARPS: usize = BLOCK / WARP;

/// The size is that of `Slot` in `kernels/experts.cu`.
type Slot = [u32; 3];

/// The layout is that of `Mixture` in `kernels/experts.cu`.
#[repr(C)]
struct Layer {
    batch: Ptr<u32>,
    experts: Ptr<MatrixArgument>,
    slots: Ptr<Slot>,
    lists: Ptr<u32>,
    counts: Ptr<u32>,
    list_room: u32,
    routed: u32,
    active: u32,
    per_token: u32,
}

impl Argument for Layer {}

pub struct Experts {
    route: Kernel,
    expand: Kernel,
    contract: Kernel,
    sum: Kernel,
    shape: ExpertShape,
    scores: Buffer<f32>,
    arrivals: Buffer<u32>,
    slots: Buffer<Slot>,
    lists: Buffer<u32>,
    counts: Buffer<u32>,
    mixed: Buffer<bf16>,
    outputs: Buffer<f32>,
}

impl Experts {
    pub fn new(module: &Arc<Module>, shape: &ExpertShape, hidden: usize, limits: &Limits) -> Result<Self> {
        let gpu = &module.gpu;
        let tokens = padded(limits.tokens);
        let slots = tokens * shape.per_token();
        Ok(Self {
            route: module.kernel("route", BLOCK)?,
            expand: module.kernel("expand_experts", BLOCK)?,
            contract: module.kernel("contract_experts", BLOCK)?,
            sum: module.kernel("sum_experts", BLOCK)?,
            shape: shape.clone(),
            scores: Buffer::new(gpu, tokens * shape.total(), LOWER_STEP_TOKENS)?,
            arrivals: Buffer::zeroed(gpu, tokens, LOWER_STEP_TOKENS)?,
            slots: Buffer::new(gpu, slots, LOWER_STEP_TOKENS)?,
            lists: Buffer::new(gpu, tokens * shape.total(), LOWER_STEP_TOKENS)?,
            counts: Buffer::zeroed(gpu, shape.total(), LOWER_STEP_TOKENS)?,
            mixed: Buffer::new(gpu, slots * stride(shape.widest()), LOWER_STEP_TOKENS)?,
            outputs: Buffer::new(gpu, slots * hidden, LOWER_STEP_TOKENS)?,
        })
    }

    /// Routes the tokens in `normed`, and writes the weighted sum of their experts' outputs to `branch`.
    pub fn enqueue(&self, work: &Workspace, tokens: usize, mixture: &Mixture) -> Result {
        let shape = &self.shape;
        let layer = Layer {
            batch: work.batch.ptr(),
            experts: mixture.table.ptr(),
            slots: self.slots.ptr(),
            lists: self.lists.ptr(),
            counts: self.counts.ptr(),
            list_room: (self.lists.len() / shape.total()) as u32,
            routed: shape.count as u32,
            active: shape.active as u32,
            per_token: shape.per_token() as u32,
        };
        let hidden = mixture.router.stride;
        let slots = tokens * shape.per_token();
        let normed = work.normed.span(0, tokens * hidden);
        let mixed = self.mixed.ptr();
        let mixed_stride = stride(shape.widest()) as u32;
        let outputs = self.outputs.span(0, slots * hidden);
        let renormalizes = u32::from(shape.renormalizes);
        let routing: [&dyn Argument; _] =
            [&layer, &mixture.router.argument(), &normed, &self.scores.ptr(), &self.arrivals.ptr(), &renormalizes];
        let channel_blocks = shape.widest().div_ceil(WARPS * TILE / 2);
        // SAFETY: every buffer has room for as many tokens as `outputs`, and a token chooses an expert once.
        unsafe {
            self.route.launch([tokens, shape.total().div_ceil(WARPS), 1], &routing)?;
            self.expand.launch([slots, channel_blocks, 1], &[&layer, &normed, &mixed, &mixed_stride])?;
            self.contract
                .launch([slots, hidden.div_ceil(WARPS * TILE), 1], &[&layer, &mixed, &mixed_stride, &outputs])?;
            self.sum
                .launch([tokens, hidden.div_ceil(BLOCK), 1], &[&layer, &outputs, &(hidden as u32), &work.branch.ptr()])
        }
    }
}
