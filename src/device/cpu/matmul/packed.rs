//! Weights, packed at load time into the order in which a product reads them.
//!
//! A *panel* is sixteen rows, stored two columns to a cache line. A *strip* is two panels: 32
//! rows of a plain matrix, or the same sixteen of a gate and an up matrix. Their lines alternate,
//! so that a thread reads one unbroken stream, which memory delivers faster than two short ones.
//! Each [`Slab`] of a strip is kept in the form that its kernel family chooses.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use bytemuck::{Zeroable, cast};
use half::bf16;

use crate::backend::BackendError;
use crate::device::cpu::runtime::{Buffer, DisjointRows, ThreadPool, nth};
use crate::device::cpu::simd::{LANES, PAIRS, Simd, Slab, Stored, Vector};
use crate::model::{Config, MatrixSource, Store};

pub const STRIP_ROWS: usize = 2 * LANES;

/// A place in a [`PackedWeights`]. Rows and columns beyond the source's are zero.
pub struct Matrix {
    bytes: Range<usize>,
    /// Vectors in a row.
    pub vectors: usize,
    pub strips: usize,
    pub gated: bool,
    /// One for each panel, or none at all.
    pub bias: Vec<[f32; LANES]>,
}

/// All of a rank's matrices, in one mapping so that huge pages cover even the small ones.
pub struct PackedWeights {
    /// Slabs of the family that it was made for. It is no type parameter, so that code which only
    /// passes the store along is compiled once.
    bytes: Buffer<u8>,
    slab_bytes: usize,
    store_strip: fn(&[Slab], &mut [u8], &Mutex<Vec<Slab>>),
    used: usize,
    /// The few slabs that do not fit the family's form.
    spilled: Vec<Slab>,
    pub threads: ThreadPool,
}

/// A run of slabs, and what it takes to [read](Stored::read) them.
#[derive(Clone, Copy)]
pub struct Slabs<'a, S: Simd> {
    pub stored: &'a [S::Slab],
    pub spilled: &'a [Slab],
}

impl<S: Simd> Slabs<'_, S> {
    pub fn strip(self, index: usize, vectors: usize) -> Self {
        Self { stored: &self.stored[nth(index, vectors)], spilled: self.spilled }
    }
}

impl PackedWeights {
    pub fn new<S: Simd>(config: &Config, threads: ThreadPool) -> Result<Self, BackendError> {
        // A matrix gains under a strip of rows and a vector of columns; what is not used is never touched.
        let widest = config.hidden + config.intermediate + config.attention.mixed_width() + config.delta.mixed_width();
        let padding = (4 * config.layers.len() + 2) * (STRIP_ROWS + 1) * (widest + LANES) * size_of::<bf16>();
        let slabs = (config.weight_bytes() + padding) / size_of::<Slab>();
        let slab_bytes = size_of::<S::Slab>();
        let bytes = Buffer::new(slabs * slab_bytes, "the weights")?.streamed();
        Ok(Self { bytes, slab_bytes, store_strip: store_strip::<S>, used: 0, spilled: Vec::new(), threads })
    }

    /// What `bytes` of bf16 weights take here, if all that spilled is among them.
    pub fn stored_bytes(&self, bytes: usize) -> usize {
        bytes * self.slab_bytes / size_of::<Slab>() + size_of_val(&*self.spilled)
    }

    pub fn slabs<S: Simd>(&self, matrix: &Matrix) -> Slabs<'_, S> {
        Slabs { stored: bytemuck::cast_slice(&self.bytes[matrix.bytes.clone()]), spilled: &self.spilled }
    }

    /// `panel` gives each panel's source and first row.
    fn pack<'a>(
        &mut self,
        strips: usize,
        gated: bool,
        panel: impl Fn(usize) -> (&'a MatrixSource, usize) + Sync,
    ) -> Result<Matrix, BackendError> {
        let vectors = panel(0).0.columns().div_ceil(LANES);
        let bytes = self.used..self.used + strips * vectors * self.slab_bytes;
        self.used = bytes.end;

        let failure = OnceLock::new();
        let spilled = Mutex::new(std::mem::take(&mut self.spilled));
        let parts = DisjointRows::new(&mut self.bytes[bytes.clone()], vectors * self.slab_bytes);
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
            (self.store_strip)(&slabs, unsafe { parts.row(strip) }, &spilled);
        });
        self.spilled = spilled.into_inner().expect("nothing panics while it is held");
        if let Some(error) = failure.into_inner() {
            return Err(error.into());
        }

        let bias = (0..2 * strips).map(panel).map_while(|(source, first)| {
            let bias = source.bias()?;
            Some(std::array::from_fn(|lane| bias.get(first + lane).copied().unwrap_or(0.0)))
        });
        Ok(Matrix { bytes, vectors, strips, gated, bias: bias.collect() })
    }
}

fn store_strip<S: Simd>(slabs: &[Slab], out: &mut [u8], spilled: &Mutex<Vec<Slab>>) {
    for (slab, out) in slabs.iter().zip(bytemuck::cast_slice_mut(out)) {
        *out = S::Slab::new(slab, || {
            let mut spilled = spilled.lock().expect("nothing panics while it is held");
            spilled.push(*slab);
            spilled.len() - 1
        });
    }
}

impl Store for PackedWeights {
    type Matrix = Matrix;
    type Vector = Vec<f32>;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Matrix, BackendError> {
        self.pack(source.rows().div_ceil(STRIP_ROWS), false, |panel| (source, panel * LANES))
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Matrix, BackendError> {
        self.pack(gate.rows().div_ceil(LANES), true, |panel| ([gate, up][panel % 2], panel / 2 * LANES))
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(values)
    }
}

impl Matrix {
    /// Unpacks one row of a plain matrix, so that a tied embedding is stored once.
    pub fn read_row<S: Simd>(&self, simd: S, slabs: Slabs<S>, row: usize, out: &mut [f32]) {
        let Slabs { stored, spilled } = slabs.strip(row / STRIP_ROWS, self.vectors);
        simd.enable(
            #[inline(always)]
            || {
                for (out, slab) in out.as_chunks_mut().0.chunks_mut(PAIRS).zip(stored) {
                    let mut pairs = [[0.0; 2]; PAIRS];
                    slab.read(
                        simd,
                        spilled,
                        row / LANES % 2,
                        #[inline(always)]
                        |pair, [weights]| {
                            pairs[pair] = cast::<_, [bf16; 2]>(weights.to_array()[row % LANES]).map(bf16::to_f32)
                        },
                    );
                    out.copy_from_slice(&pairs[..out.len()]);
                }
            },
        );
    }
}
