//! Weights, packed at load time into the order in which a product reads them.
//!
//! A *panel* is sixteen rows, stored two columns to a cache line. A *strip* is two panels: 32 rows of a plain matrix,
//! or the same sixteen rows of a gate and an up matrix. The panels' cache lines alternate, because memory delivers one
//! long stream faster than two short ones. A strip is first read into [`Slab`]s, and a [`Packer`] then converts it to
//! the stored format.

use std::sync::{Mutex, OnceLock};

use bytemuck::Zeroable;
use half::bf16;

use super::format::{Packer, STRIP_ROWS, Strip};
use crate::backend::BackendError;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, ThreadPool};
use crate::backend::cpu::simd::{LANES, Slab};
use crate::config_error::Advice;
use crate::model::{Config, ExpertShape, MatrixSource, MixtureSource, Store};

/// A matrix's location in a [`PackedWeights`]. Padding rows and columns are zero.
pub struct Matrix {
    /// Where each strip starts, and where the last ends.
    offsets: Vec<usize>,
    sensitive: Vec<bool>,
    /// The length of a row, in vectors.
    pub vectors: usize,
    pub gated: bool,
    /// One vector for each panel, or empty if the matrix has no bias.
    pub bias: Vec<[f32; LANES]>,
}

impl Matrix {
    pub fn strips(&self) -> usize {
        self.sensitive.len()
    }

    pub fn bytes(&self) -> usize {
        self.offsets[self.strips()] - self.offsets[0]
    }
}

/// A layer's experts. Each kind of matrix lies in the experts' order, as a step reads them.
pub struct Mixture {
    /// Row-major and never quantized, because a small error in the router chooses another expert.
    pub router: Vec<bf16>,
    pub gates_and_ups: Vec<Matrix>,
    pub downs: Vec<Matrix>,
}

/// All of a rank's matrices, in one mapping so that huge pages cover even the small ones.
pub struct PackedWeights {
    bytes: Buffer<u8>,
    /// A trait object and not a type parameter, so that code which only passes the store along is compiled once.
    packer: Box<dyn Packer>,
    used: usize,
    /// The few slabs that do not fit the format.
    spilled: Vec<Slab>,
    pub threads: ThreadPool,
}

/// Estimates the bytes of `config`'s matrices in this format, assuming that every row is sensitive.
pub fn max_stored_bytes(packer: &dyn Packer, config: &Config) -> usize {
    let vectors = config.hidden / LANES;
    config.weight_bytes() / (vectors * size_of::<Slab>()) * packer.strip_bytes(vectors, true)
}

impl PackedWeights {
    pub fn new(packer: Box<dyn Packer>, config: &Config, threads: ThreadPool) -> Result<Self, BackendError> {
        let experts = config.experts.as_ref();
        let expert_widths = experts.map_or([0, 0], |experts| [experts.width, experts.shared_width]);
        let widths = [config.hidden, config.intermediate, config.attention.mixed_width(), config.delta.mixed_width()];
        let widths = widths.into_iter().chain(expert_widths).filter(|&columns| columns > 0);
        // Padding adds less than a strip of rows and a vector of columns to a matrix. Unused room costs no memory.
        let matrices = (4 + 2 * experts.map_or(0, ExpertShape::total)) * config.layers.len() + 2;
        let padding = matrices * (STRIP_ROWS + 1) * (widths.clone().sum::<usize>() + LANES) * size_of::<bf16>();
        let slabs = (config.weight_bytes() + padding) / size_of::<Slab>();
        // The narrower a row, the more its padding and its scales add.
        let slab_bytes = |vectors: usize| packer.strip_bytes(vectors, true).div_ceil(vectors);
        let slab_bytes = widths.map(|columns| slab_bytes(columns.div_ceil(LANES))).max();
        let bytes = Buffer::new(slabs * slab_bytes.unwrap_or(0), Advice::new("the weights", &[]))?.with_huge_pages();
        Ok(Self { bytes, packer, used: 0, spilled: Vec::new(), threads })
    }

    pub fn stored_bytes(&self) -> usize {
        self.used + size_of_val(&*self.spilled)
    }

    /// Returns a function that any thread can use to look up a matrix's strip by index.
    pub fn strips<'a>(&'a self) -> impl Fn(&Matrix, usize) -> Strip<'a> + Sync {
        let bytes = &self.bytes[..];
        let spilled = &self.spilled[..];
        move |matrix, index| Strip {
            bytes: &bytes[matrix.offsets[index]..matrix.offsets[index + 1]],
            is_sensitive: matrix.sensitive[index],
            spilled,
        }
    }

    /// `panel` gives each panel's source and first row.
    fn pack<'a>(
        &mut self,
        strips: usize,
        gated: bool,
        panel: impl Fn(usize) -> (&'a MatrixSource, usize) + Sync,
    ) -> Result<Matrix, BackendError> {
        let vectors = panel(0).0.columns().div_ceil(LANES);
        let is_sensitive = |(source, first): (&MatrixSource, usize)| source.has_sensitive_row(first..first + LANES);
        let sensitive: Vec<bool> =
            (0..strips).map(|strip| [0, 1].iter().any(|side| is_sensitive(panel(2 * strip + side)))).collect();
        let mut offsets = vec![self.used];
        for &is_sensitive in &sensitive {
            self.used += self.packer.strip_bytes(vectors, is_sensitive);
            offsets.push(self.used);
        }

        let failure = OnceLock::new();
        let spilled = Mutex::new(std::mem::take(&mut self.spilled));
        let packer = &*self.packer;
        let all = DisjointRows::new(&mut self.bytes[..self.used], self.used);
        self.threads.run(strips, |strip| {
            let mut slabs = vec![Slab::zeroed(); vectors];
            let lines = slabs.as_flattened_mut();
            let mut row = vec![[bf16::ZERO; 2]; lines.len()];
            for side in 0..2 {
                let (source, first) = panel(2 * strip + side);
                for (lane, at) in (first..source.rows()).take(LANES).enumerate() {
                    if let Err(error) = source.read_row(at, &mut row.as_flattened_mut()[..source.columns()]) {
                        failure.get_or_init(|| error);
                    }
                    lines.iter_mut().zip(&row).for_each(|(lines, &pair)| lines[side][lane] = pair);
                }
            }
            // SAFETY: each task has its own strip.
            let out = unsafe { all.part(0, offsets[strip]..offsets[strip + 1]) };
            packer.pack(&slabs, sensitive[strip], out, &spilled);
        });
        self.spilled = spilled.into_inner().expect("nothing panics while it is held");
        if let Some(error) = failure.into_inner() {
            return Err(error.into());
        }

        let bias = (0..2 * strips).map(panel).map_while(|(source, first)| {
            let bias = source.bias()?;
            Some(std::array::from_fn(|lane| bias.get(first + lane).copied().unwrap_or(0.0)))
        });
        Ok(Matrix { offsets, sensitive, vectors, gated, bias: bias.collect() })
    }
}

impl Store for PackedWeights {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Mixture = Mixture;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Matrix, BackendError> {
        self.pack(source.rows().div_ceil(STRIP_ROWS), false, |panel| (source, panel * LANES))
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Matrix, BackendError> {
        self.pack(gate.rows().div_ceil(LANES), true, |panel| ([gate, up][panel % 2], panel / 2 * LANES))
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(values)
    }

    fn mixture(&mut self, MixtureSource { router, experts }: &MixtureSource) -> Result<Mixture, BackendError> {
        let mut rows = vec![bf16::ZERO; router.rows() * router.columns()];
        rows.chunks_mut(router.columns()).enumerate().try_for_each(|(row, out)| router.read_row(row, out))?;
        let gates_and_ups = experts.iter().map(|expert| self.gated_matrix(&expert.gate, &expert.up));
        let gates_and_ups = gates_and_ups.collect::<Result<_, _>>()?;
        let downs = experts.iter().map(|expert| self.matrix(&expert.down)).collect::<Result<_, _>>()?;
        Ok(Mixture { router: rows, gates_and_ups, downs })
    }
}
