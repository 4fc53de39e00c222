//! The rows of a checkpoint that make up one strip.

use std::ops::Range;

use bytemuck::Zeroable;
use half::bf16;

use crate::backend::cpu::simd::{LANES, Slab};
use crate::model::{Encoding, MatrixSource, ModelError};

pub struct StripSource<'a> {
    /// Each panel's matrix, and up to sixteen of its rows.
    panels: [(&'a MatrixSource, Range<usize>); 2],
    /// How the checkpoint holds them.
    pub encoding: Encoding,
}

impl<'a> StripSource<'a> {
    /// The strips of these `rows` of a plain matrix.
    pub fn plain(matrix: &'a MatrixSource, rows: Range<usize>, encoding: Encoding) -> Vec<Self> {
        let panel = |first: usize| (matrix, first.min(rows.end)..rows.end.min(first + LANES));
        rows.clone()
            .step_by(2 * LANES)
            .map(|first| Self { panels: [panel(first), panel(first + LANES)], encoding })
            .collect()
    }

    /// The strips that hold the same rows of both matrices.
    pub fn paired(gate: &'a MatrixSource, up: &'a MatrixSource, encoding: Encoding) -> Vec<Self> {
        let panels = |first: usize| [gate, up].map(|matrix| (matrix, first..gate.rows().min(first + LANES)));
        (0..gate.rows()).step_by(LANES).map(|first| Self { panels: panels(first), encoding }).collect()
    }

    /// Whether it has a row that is sensitive to quantization.
    pub fn is_sensitive(&self) -> bool {
        self.panels.iter().any(|(matrix, rows)| matrix.has_sensitive_row(rows.clone()))
    }

    pub fn bias(&self) -> Option<[[f32; LANES]; 2]> {
        let mut bias = [[0.0; LANES]; 2];
        for (at, matrix, row) in self.rows() {
            bias.as_flattened_mut()[at] = matrix.bias()?[row];
        }
        Some(bias)
    }

    pub fn columns(&self) -> usize {
        self.panels[0].0.columns()
    }

    /// Each row's place in the strip, with its matrix and its place there.
    pub fn rows(&self) -> impl Iterator<Item = (usize, &MatrixSource, usize)> {
        let panels = self.panels.iter().enumerate();
        panels
            .flat_map(|(panel, (matrix, rows))| (panel * LANES..).zip(rows.clone()).map(|(at, row)| (at, *matrix, row)))
    }

    /// The weights in bf16. Padding rows and columns are zero.
    pub fn slabs(&self) -> Result<Vec<Slab>, ModelError> {
        let mut slabs = vec![Slab::zeroed(); self.columns().div_ceil(LANES)];
        let lines = slabs.as_flattened_mut();
        let mut pairs = vec![[bf16::ZERO; 2]; lines.len()];
        for (at, matrix, row) in self.rows() {
            matrix.read_row(row, &mut pairs.as_flattened_mut()[..matrix.columns()])?;
            lines.iter_mut().zip(&pairs).for_each(|(lines, &pair)| lines[at / LANES][at % LANES] = pair);
        }
        Ok(slabs)
    }
}
