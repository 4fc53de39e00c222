//! A rank's matrix, still in the checkpoint.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;

use super::encoding::{CodedGroup, Encoding};
use super::files::ModelError;
use super::tensor::Tensor;

/// `y = W x + bias`, as runs of rows from one or more tensors, stacked. A device copies it into whatever layout suits it.
pub(crate) struct MatrixSource {
    pieces: Vec<(Arc<Tensor>, Range<usize>)>,
    columns: Range<usize>,
    bias: Vec<f32>,
    /// The rows that are most sensitive to quantization, for a device that quantizes.
    sensitive: Vec<Range<usize>>,
}

impl MatrixSource {
    pub(super) fn new(columns: Range<usize>) -> Self {
        Self { pieces: Vec::new(), columns, bias: Vec::new(), sensitive: Vec::new() }
    }

    /// Either every piece has a bias or none has.
    pub(super) fn push(&mut self, tensor: Arc<Tensor>, rows: Range<usize>, bias: Option<&[f32]>) {
        self.bias.extend(bias.map_or(&[][..], |bias| &bias[rows.clone()]));
        self.pieces.push((tensor, rows));
    }

    pub(super) fn mark_sensitive(&mut self, rows: Range<usize>) {
        self.sensitive.push(rows);
    }

    pub fn has_sensitive_row(&self, rows: Range<usize>) -> bool {
        self.sensitive.iter().any(|sensitive| sensitive.start < rows.end && rows.start < sensitive.end)
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|(_, rows)| rows.len()).sum()
    }

    pub fn columns(&self) -> usize {
        self.columns.len()
    }

    pub fn bias(&self) -> Option<&[f32]> {
        (!self.bias.is_empty()).then_some(&self.bias)
    }

    /// Its rows, cut wherever the encoding that holds their own weights changes.
    pub fn encodings(&self) -> Result<Vec<(Range<usize>, Encoding)>, ModelError> {
        let mut runs: Vec<(Range<usize>, Encoding)> = Vec::new();
        for (tensor, rows) in &self.pieces {
            let encoding = tensor.encoding(&self.columns)?;
            let start = runs.last().map_or(0, |(last, _)| last.end);
            match runs.last_mut() {
                Some((last, own)) if *own == encoding => last.end += rows.len(),
                _ => runs.push((start..start + rows.len(), encoding)),
            }
        }
        Ok(runs)
    }

    /// Fills `out`, which is [`columns`](Self::columns) long. It rounds weights that are not bf16.
    pub fn read_row(&self, row: usize, out: &mut [bf16]) -> Result<(), ModelError> {
        let (tensor, row) = self.locate(row);
        tensor.read_bf16(row, self.columns.clone(), out)
    }

    /// A row that is not bf16.
    pub fn read_floats(&self, row: usize) -> Result<Vec<f32>, ModelError> {
        let (tensor, row) = self.locate(row);
        tensor.read_f32(row, self.columns.clone())
    }

    /// A row that is quantized.
    pub fn read_groups(&self, row: usize) -> Result<Vec<CodedGroup>, ModelError> {
        let (tensor, row) = self.locate(row);
        tensor.read_groups(row, self.columns.clone())
    }

    fn locate(&self, mut row: usize) -> (&Tensor, usize) {
        for (tensor, rows) in &self.pieces {
            if row < rows.len() {
                return (tensor, rows.start + row);
            }
            row -= rows.len();
        }
        panic!("row beyond a matrix of {} rows", self.rows());
    }
}
