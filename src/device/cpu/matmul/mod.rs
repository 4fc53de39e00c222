//! Matrix products, where nearly all of a step goes.

mod multiply;
mod packed;
#[cfg(test)]
mod tests;

pub use multiply::{PREFETCH_BYTES, PackedInputs};
pub use packed::{Matrix, PackedWeights, STRIP_ROWS};
