//! Matrix products, where nearly all of a step goes.

mod float;
mod format;
mod integer;
mod multiply;
mod packed;
#[cfg(test)]
mod tests;

pub use float::Float;
pub use format::{Format, PREFETCH_BYTES, STRIP_ROWS};
pub use integer::Integer;
pub use multiply::{PackedInputs, RowGroup};
pub use packed::{Matrix, Mixture, PackedWeights, max_stored_bytes};
