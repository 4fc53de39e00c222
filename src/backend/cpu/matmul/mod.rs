//! Matrix products, where nearly all of a step goes.

mod float;
mod format;
mod integer;
mod multiply;
mod packed;
mod panels;
#[cfg(test)]
mod tests;
mod widened;

pub use format::{Formats, PREFETCH_BYTES, STRIP_ROWS};
pub use multiply::{Multiplier, RowGroup};
pub use packed::{Matrix, Mixture, PackedWeights, max_stored_bytes};

use super::simd::Simd;
use super::simd::dot::Dot;

/// The formats whose bf16 products are `simd`'s, and whose other products are `dot`'s.
pub fn formats(simd: impl Simd, dot: impl Dot) -> Formats {
    Formats([Box::new(float::Float(simd)), Box::new(integer::Integer(dot)), Box::new(widened::Widened(dot.simd()))])
}
