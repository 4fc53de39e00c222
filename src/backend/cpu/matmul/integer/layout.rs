//! How a strip of integer weights lies in memory.
//!
//! Each row's group of 32 columns has two bytes beside its codes. With 8-bit codes they are a bf16
//! scale, and `weight = scale · code`. With narrower ones they are a scale and a zero point, and
//! `weight = row's scale · scale · (code − zero)`; the rows' scales, in bf16, open the strip.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use crate::backend::cpu::simd::LANES;
use crate::backend::cpu::simd::dot::{GROUP, panel_bytes, read_code};

/// The bytes of one panel's scales, for its rows or for a group.
pub const SCALE_BYTES: usize = 2 * LANES;

/// A group of a product's input: `scale · values`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputGroup {
    pub values: [i8; GROUP],
    pub scale: f32,
    /// Of the `values`.
    pub sum: f32,
}

pub const fn header_bytes(bits: usize) -> usize {
    if bits == 8 { 0 } else { 2 * SCALE_BYTES }
}

/// A group of both panels, each its codes and then its scales.
pub const fn group_bytes(bits: usize) -> usize {
    2 * (panel_bytes(bits) + SCALE_BYTES)
}

/// What one unit of a stored zero point is worth, in codes.
pub const fn zero_unit(bits: usize) -> f32 {
    (1 << bits) as f32 / 256.0
}

/// The weight as the products see it.
pub fn weight(strip: &[u8], bits: usize, row: usize, column: usize) -> f32 {
    let lane = row % LANES;
    let bf16_at = |bytes: &[u8], index: usize| bf16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]).to_f32();
    let panel = &strip[header_bytes(bits) + column / GROUP * group_bytes(bits) + row / LANES * group_bytes(bits) / 2..];
    let code = f32::from(read_code(panel, bits, lane, column % GROUP));
    let scales = &panel[panel_bytes(bits)..];
    match bits {
        8 => bf16_at(scales, lane) * code,
        _ => bf16_at(strip, row) * f32::from(scales[lane]) * (code - f32::from(scales[LANES + lane]) * zero_unit(bits)),
    }
}
