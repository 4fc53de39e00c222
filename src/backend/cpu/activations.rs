//! The buffers between a step's operations.

use super::matmul::STRIP_ROWS;
use super::runtime::{Buffer, DisjointRows, nth};
use crate::backend::BackendError;
use crate::config_error::Advice;

/// What an error says of a buffer that does not fit.
pub const ACTIVATIONS: Advice = Advice::new("activations; lower step_tokens", &["step_tokens"]);

/// A row of numbers for each token, with room for whole strips.
pub struct Activations {
    pub values: Buffer<f32>,
    pub width: usize,
}

impl Activations {
    pub fn new(rows: usize, columns: usize) -> Result<Self, BackendError> {
        let width = columns.next_multiple_of(STRIP_ROWS);
        Ok(Self { values: Buffer::new(rows * width, ACTIVATIONS)?, width })
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[nth(index, self.width)]
    }

    pub fn disjoint_rows(&mut self) -> DisjointRows<'_, f32> {
        DisjointRows::new(&mut self.values, self.width)
    }
}
