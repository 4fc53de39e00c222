//! The buffers between a step's operations.

use super::matmul::{Format, PackedInputs, PackedWeights, RowGroup, STRIP_ROWS};
use super::runtime::{Buffer, DisjointRows, nth};
use super::simd::Lanes;
use super::simd::math::vectors;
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

    /// Packs these rows as the `inputs` of the products in `groups`. Input `i` comes from row `row_of(i)`.
    pub fn pack<F: Format>(
        &self,
        inputs: &mut PackedInputs<F>,
        store: &PackedWeights,
        groups: &[RowGroup],
        row_of: &(dyn Fn(usize) -> usize + Sync),
    ) {
        let simd = inputs.simd();
        inputs.fill(
            store,
            groups,
            #[inline(always)]
            |input, packed_row| {
                let row = vectors(self.row(row_of(input)));
                packed_row.set(
                    #[inline(always)]
                    |at| simd.load(&row[at]),
                );
            },
        );
    }
}
