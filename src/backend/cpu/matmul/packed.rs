//! Weights, packed at load time into the order in which a product reads them.
//!
//! A *panel* is sixteen rows. A *strip* is two panels: 32 rows of a plain matrix, or the same sixteen rows of a gate and an
//! up matrix. The panels' cache lines alternate, because memory delivers one long stream faster than two short ones.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Mutex, OnceLock};

use half::bf16;

use super::format::{Formats, STRIP_ROWS, Strip};
use super::integer::rounding_scheme;
use super::panels::StripSource;
use crate::backend::BackendError;
use crate::backend::cpu::options::Quantize;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, ThreadPool, nth, range_at};
use crate::backend::cpu::simd::{LANES, Slab};
use crate::config_error::Advice;
use crate::model::{Config, Encoding, FloatKind, MatrixSource, MixtureSource, Store};

/// Matrices share mappings of this size, so that huge pages cover even the small ones. Unused room costs no memory.
const ARENA_BYTES: usize = 512 << 20;
const LINE_BYTES: usize = 64;

/// A matrix's location in a [`PackedWeights`]. Padding rows and columns are zero.
pub struct Matrix {
    pub runs: Vec<StripRun>,
    /// The length of a row, in vectors.
    pub vectors: usize,
}

/// Neighbouring strips of a matrix that are stored alike.
pub struct StripRun {
    pub encoding: Encoding,
    pub strips: usize,
    pub epilogue: Epilogue,
    /// The columns of the product that it writes.
    pub outputs: Range<usize>,
    /// One vector for each panel, or empty if the matrix has no bias.
    pub bias: Vec<[f32; LANES]>,
    arena: usize,
    offset: usize,
    strip_bytes: usize,
}

/// What becomes of a strip's sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Epilogue {
    Store,
    /// `silu(first panel) · second panel` is stored.
    Gated,
    /// The `silu` of each sum is stored. It is for a gate matrix that is stored otherwise than its up matrix.
    Activate,
    /// What the gate has stored is multiplied by each sum.
    Multiply,
}

impl Matrix {
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|run| run.strips * run.strip_bytes).sum()
    }
}

/// A layer's experts. Each kind of matrix lies in the experts' order, as a step reads them.
pub struct Mixture {
    /// Row-major and never quantized, because a small error in the router chooses another expert.
    pub router: Vec<bf16>,
    pub gates_and_ups: Vec<Matrix>,
    pub downs: Vec<Matrix>,
}

/// All of a rank's matrices.
pub struct PackedWeights {
    pub stored: StoredStrips,
    pub threads: Rc<ThreadPool>,
    quantize: Option<Quantize>,
    /// The bytes in use of the last arena, and of all.
    arena_used: usize,
    used: usize,
}

/// What any thread may read of the weights.
pub struct StoredStrips {
    pub formats: Formats,
    arenas: Vec<Buffer<u8>>,
    /// The few slabs that do not fit their format.
    spilled: Vec<Slab>,
}

impl StoredStrips {
    pub fn strip(&self, matrix: &Matrix, run: &StripRun, index: usize) -> Strip<'_> {
        let bytes = &self.arenas[run.arena][run.offset..][nth(index, run.strip_bytes)];
        Strip { bytes, encoding: run.encoding, vectors: matrix.vectors, spilled: &self.spilled }
    }

    /// Unpacks a row of a plain matrix, for as many columns as `out` has.
    pub fn read_row(&self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        let run = matrix.runs.iter().find(|run| run.outputs.contains(&row)).expect("the matrix has this row");
        let row = row - run.outputs.start;
        self.formats.of(run.encoding).read_row(self.strip(matrix, run, row / STRIP_ROWS), row % STRIP_ROWS, out);
    }
}

/// Only floats are rounded. Weights that are quantized already stay as they are.
fn encoding(own: Encoding, quantize: Option<Quantize>, is_sensitive: bool) -> Encoding {
    let rounded = quantize.filter(|_| matches!(own, Encoding::Float(_)));
    rounded.map_or(own, |quantize| Encoding::Integer(rounding_scheme(quantize, is_sensitive)))
}

/// Estimates the stored bytes of `config`'s bf16 matrices, assuming that every row is sensitive.
pub fn max_stored_bytes(formats: &Formats, quantize: Option<Quantize>, config: &Config) -> usize {
    let vectors = config.hidden / LANES;
    let encoding = encoding(Encoding::Float(FloatKind::Bf16), quantize, true);
    config.weight_bytes() / (vectors * size_of::<Slab>()) * formats.of(encoding).strip_bytes(encoding, vectors)
}

impl PackedWeights {
    pub fn new(formats: Formats, quantize: Option<Quantize>, threads: Rc<ThreadPool>) -> Self {
        let stored = StoredStrips { formats, arenas: Vec::new(), spilled: Vec::new() };
        Self { stored, threads, quantize, arena_used: 0, used: 0 }
    }

    pub fn stored_bytes(&self) -> usize {
        self.used + size_of_val(&*self.stored.spilled)
    }

    /// Gives the offset of `bytes` in the last arena.
    fn reserve(&mut self, bytes: usize) -> Result<usize, BackendError> {
        let arenas = &mut self.stored.arenas;
        if arenas.last().is_none_or(|arena| self.arena_used + bytes > arena.len()) {
            arenas.push(Buffer::new(bytes.max(ARENA_BYTES), Advice::new("the weights", &[]))?.with_huge_pages());
            self.arena_used = 0;
        }
        let offset = self.arena_used;
        self.arena_used += bytes.next_multiple_of(LINE_BYTES);
        self.used += bytes;
        Ok(offset)
    }

    /// Packs `strips`, whose outputs start at column `first_output`, as one run for each encoding among them.
    fn pack(
        &mut self,
        strips: &[StripSource],
        epilogue: Epilogue,
        first_output: usize,
    ) -> Result<Vec<StripRun>, BackendError> {
        let quantize = self.quantize;
        let encoding_of = |strip: &StripSource| encoding(strip.encoding, quantize, strip.is_sensitive());
        let strip_outputs = if epilogue == Epilogue::Gated { LANES } else { STRIP_ROWS };
        let mut runs: Vec<StripRun> = Vec::new();
        for alike in strips.chunk_by(|a, b| encoding_of(a) == encoding_of(b)) {
            let start = runs.last().map_or(first_output, |last| last.outputs.end);
            runs.push(self.pack_run(
                alike,
                encoding_of(&alike[0]),
                epilogue,
                range_at(start, alike.len() * strip_outputs),
            )?);
        }
        Ok(runs)
    }

    /// Packs the rows of `source` in their order.
    fn pack_plain(&mut self, source: &MatrixSource, epilogue: Epilogue) -> Result<Vec<StripRun>, BackendError> {
        let mut runs: Vec<StripRun> = Vec::new();
        for (rows, encoding) in source.encodings()? {
            // Only the last strip of all may write its padding.
            runs.last_mut().into_iter().for_each(|last| last.outputs.end = rows.start);
            runs.extend(self.pack(&StripSource::plain(source, rows.clone(), encoding), epilogue, rows.start)?);
        }
        let padded_rows = source.rows().next_multiple_of(STRIP_ROWS);
        runs.last_mut().into_iter().for_each(|last| last.outputs.end = last.outputs.end.min(padded_rows));
        Ok(runs)
    }

    fn pack_run(
        &mut self,
        strips: &[StripSource],
        encoding: Encoding,
        epilogue: Epilogue,
        outputs: Range<usize>,
    ) -> Result<StripRun, BackendError> {
        let strip_bytes = self.stored.formats.of(encoding).strip_bytes(encoding, strips[0].columns().div_ceil(LANES));
        let offset = self.reserve(strips.len() * strip_bytes)?;
        let StoredStrips { formats, arenas, spilled } = &mut self.stored;
        let arena = arenas.len() - 1;
        let failure = OnceLock::new();
        let all_spilled = Mutex::new(std::mem::take(spilled));
        let out = DisjointRows::new(&mut arenas[arena][offset..], strip_bytes);
        self.threads.run(strips.len(), |index| {
            // SAFETY: each task has its own strip.
            let out = unsafe { out.row(index) };
            if let Err(error) = formats.of(encoding).pack(encoding, &strips[index], out, &all_spilled) {
                failure.get_or_init(|| error);
            }
        });
        *spilled = all_spilled.into_inner().expect("nothing panics while it is held");
        if let Some(error) = failure.into_inner() {
            return Err(error.into());
        }
        let bias = strips.iter().filter_map(StripSource::bias).flatten().collect();
        Ok(StripRun { encoding, strips: strips.len(), epilogue, outputs, bias, arena, offset, strip_bytes })
    }
}

impl Store for PackedWeights {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Mixture = Mixture;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Matrix, BackendError> {
        let runs = self.pack_plain(source, Epilogue::Store)?;
        Ok(Matrix { runs, vectors: source.columns().div_ceil(LANES) })
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Matrix, BackendError> {
        let runs = match (&gate.encodings()?[..], &up.encodings()?[..]) {
            ([(_, own)], [(_, other)]) if own == other => {
                self.pack(&StripSource::paired(gate, up, *own), Epilogue::Gated, 0)?
            }
            _ => [self.pack_plain(gate, Epilogue::Activate)?, self.pack_plain(up, Epilogue::Multiply)?]
                .into_iter()
                .flatten()
                .collect(),
        };
        Ok(Matrix { runs, vectors: gate.columns().div_ceil(LANES) })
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
