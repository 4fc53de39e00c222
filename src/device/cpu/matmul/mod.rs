//! Matrix products, where nearly all of a step goes.

mod multiply;
mod packed;

pub use multiply::{Inputs, LEAD_BYTES};
pub use packed::{Matrix, Packed, STRIP_ROWS};
