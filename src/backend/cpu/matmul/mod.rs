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
pub use multiply::{PackedInputs, Share};
pub use packed::{Matrix, Mixture, PackedWeights, most_stored_bytes};
