//! Weights rounded to small integers, and multiplied by inputs rounded to 8 bits.

mod format;
mod kernel;
mod layout;
mod rounding;
#[cfg(test)]
mod tests;

pub use format::Integer;
