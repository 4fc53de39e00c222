//! Reading a tensor row by row, in transformers' order, whatever it is stored as.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use half::bf16;

use super::encoding::{CodedGroup, Encoding, FloatKind, GROUP};
use super::files::ModelError;
use super::weight_file::FileReader;
use crate::random;

/// A checkpoint's tensor, seen as rows: the last dimension is their length. Each entry of a vector is a row.
pub(crate) struct Tensor {
    name: String,
    rows: usize,
    width: usize,
    data: Data,
    pub(super) row_order: Order,
    pub(super) column_order: Order,
    /// What turns a stored entry of a small tensor into transformers'.
    pub(super) restore: fn(f32) -> f32,
}

enum Data {
    /// `kept_as` is bf16 if that holds the weights, or if they are to be rounded to it.
    Floats {
        place: Place,
        kind: FloatKind,
        kept_as: FloatKind,
    },
    Coded(Box<dyn CodedRows>),
    Random {
        seed: u64,
        scale: f32,
    },
}

/// Where a tensor's bytes start.
#[derive(Clone)]
pub(super) struct Place {
    pub file: Arc<FileReader>,
    pub offset: u64,
}

impl Place {
    pub fn read(&self, bytes: Range<usize>) -> Result<Vec<u8>, ModelError> {
        let mut read = vec![0; bytes.len()];
        self.file.read(self.offset + bytes.start as u64, &mut read)?;
        Ok(read)
    }

    pub fn read_floats(&self, kind: FloatKind, entries: Range<usize>) -> Result<Vec<f32>, ModelError> {
        let bytes = self.read(entries.start * kind.bytes()..entries.end * kind.bytes())?;
        Ok(bytes.chunks_exact(kind.bytes()).map(|entry| kind.read(entry)).collect())
    }
}

/// The rows of a quantized tensor.
pub(super) trait CodedRows: Send + Sync {
    fn file(&self) -> &FileReader;

    fn encoding(&self) -> Encoding;

    /// The columns at which a float or a block starts are the multiples of this, or 0 if a row has only one.
    fn period(&self) -> usize;

    /// The groups from `columns.start` on that cover `columns`.
    fn read(&self, row: usize, columns: Range<usize>) -> Result<Vec<CodedGroup>, ModelError>;
}

/// Where a file keeps what transformers has at each index.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Order {
    /// The place of index 0, in a stored tensor that joins several.
    pub first: usize,
    pub transposition: Option<Transposition>,
}

/// From `start` on, every table of `major` by `minor` runs of `run` indices is stored as `minor` by `major`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transposition {
    pub start: usize,
    pub major: usize,
    pub minor: usize,
    pub run: usize,
}

impl Order {
    fn stored(self, index: usize) -> usize {
        let Some(Transposition { start, major, minor, run }) = self.transposition.filter(|moved| index >= moved.start)
        else {
            return self.first + index;
        };
        let within = (index - start) / run % (major * minor);
        self.first + index - within * run + (within % minor * major + within / minor) * run
    }

    /// The stored runs that make up `indices`, which start and end on whole runs.
    fn runs(self, indices: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
        let run = self.transposition.map_or(indices.len(), |moved| moved.run).max(1);
        indices.step_by(run).map(move |index| self.stored(index)..self.stored(index) + run)
    }
}

const NOISE_STD: f32 = 0.02;

/// Each row of a random tensor is a scaled slice of this noise, whose standard deviation is [`NOISE_STD`].
static NOISE: LazyLock<Vec<bf16>> =
    LazyLock::new(|| (0..1 << 20).map(|index| bf16::from_f32((random::uniform(0, index) - 0.5) * 0.07)).collect());

/// How many rows show whether a tensor of wider floats was bf16 once.
const SAMPLED_ROWS: usize = 8;

impl Tensor {
    /// Its matrices are rounded to bf16.
    pub(super) fn floats(name: &str, shape: &[usize], place: Place, kind: FloatKind) -> Self {
        Self::new(name, shape, Data::Floats { place, kind, kept_as: FloatKind::Bf16 })
    }

    pub(super) fn coded(name: &str, shape: &[usize], rows: impl CodedRows + 'static) -> Self {
        Self::new(name, shape, Data::Coded(Box::new(rows)))
    }

    pub(super) fn random(name: &str, shape: &[usize], weight_std: Option<f32>) -> Self {
        let scale = weight_std.map_or(1.0, |weight_std| weight_std / NOISE_STD);
        Self::new(name, shape, Data::Random { seed: random::stable_hash(name), scale })
    }

    fn new(name: &str, shape: &[usize], data: Data) -> Self {
        let width = if let [_, .., last] = shape { *last } else { 1 };
        let rows = shape.iter().product::<usize>() / width;
        let order = Order::default();
        Self { name: name.to_owned(), rows, width, data, row_order: order, column_order: order, restore: |entry| entry }
    }

    /// Has its floats kept as they are stored, unless they were widened from bf16, whose kernels are faster.
    pub(super) fn keep_every_bit(&mut self) -> Result<(), ModelError> {
        let mut is_bf16 = true;
        if matches!(self.data, Data::Floats { kind: FloatKind::F16 | FloatKind::F32, .. }) {
            for row in (0..self.rows).step_by(self.rows.div_ceil(SAMPLED_ROWS)) {
                is_bf16 &=
                    self.read_f32(row, 0..self.width)?.iter().all(|&weight| bf16::from_f32(weight).to_f32() == weight);
            }
        }
        if let Data::Floats { kind, kept_as, .. } = &mut self.data {
            *kept_as = if is_bf16 { FloatKind::Bf16 } else { *kind };
        }
        Ok(())
    }

    pub(super) fn is_random(&self) -> bool {
        matches!(self.data, Data::Random { .. })
    }

    /// How the weights of `columns` can be held with no loss.
    pub(super) fn encoding(&self, columns: &Range<usize>) -> Result<Encoding, ModelError> {
        let rows = match &self.data {
            Data::Floats { kept_as, .. } => return Ok(Encoding::Float(*kept_as)),
            Data::Random { .. } => return Ok(Encoding::Float(FloatKind::Bf16)),
            Data::Coded(rows) => rows,
        };
        let run = self.column_order.transposition.map_or(0, |moved| moved.run);
        let start = if rows.period() == 0 && run == 0 { 0 } else { columns.start };
        let alignment = 1 << (start | run | rows.period() | 1 << 16).trailing_zeros();
        if alignment < GROUP {
            let cause = format!(
                "tensor {} cannot be cut into groups of {GROUP} columns; use fewer ranks, or an unquantized file",
                self.name
            );
            return Err(rows.file().error(cause));
        }
        Ok(rows.encoding().within(alignment))
    }

    /// Reads the whole tensor without rounding. It is meant for small tensors, such as norms and biases.
    pub(super) fn to_f32(&self) -> Result<Vec<f32>, ModelError> {
        let values: Vec<f32> = match &self.data {
            Data::Floats { place, kind, .. } => {
                let stored = place.read_floats(*kind, 0..(self.row_order.first + self.rows) * self.width)?;
                let row = |row| &stored[self.row_order.stored(row) * self.width..][..self.width];
                (0..self.rows).flat_map(row).copied().map(self.restore).collect()
            }
            Data::Coded(rows) => return Err(rows.file().error(format!("tensor {} must not be quantized", self.name))),
            Data::Random { seed, scale } => {
                noise(*seed, 0..self.rows * self.width).iter().map(|value| value.to_f32() * scale).collect()
            }
        };
        self.check_finite(values.iter().all(|value| value.is_finite()))?;
        Ok(values)
    }

    /// Whether `other`, which has the same shape, holds the same weights in bf16.
    pub(super) fn equals(&self, other: &Self) -> Result<bool, ModelError> {
        let mut own_row = vec![bf16::ZERO; self.width];
        let mut other_row = own_row.clone();
        for row in 0..self.rows {
            self.read_bf16(row, 0..self.width, &mut own_row)?;
            other.read_bf16(row, 0..self.width, &mut other_row)?;
            if bytemuck::cast_slice::<_, u16>(&own_row) != bytemuck::cast_slice::<_, u16>(&other_row) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Part of a row, rounded to bf16 if it was stored otherwise.
    pub(super) fn read_bf16(&self, row: usize, columns: Range<usize>, out: &mut [bf16]) -> Result<(), ModelError> {
        match &self.data {
            Data::Floats { place, kind: FloatKind::Bf16, .. } if self.column_order.transposition.is_none() => {
                let start = (self.row_order.stored(row) * self.width + columns.start) * size_of::<bf16>();
                place.file.read(place.offset + start as u64, bytemuck::cast_slice_mut(out))?;
            }
            Data::Random { seed, scale } => {
                out.copy_from_slice(noise(random::hash(*seed, row as u64), columns));
                if *scale != 1.0 {
                    out.iter_mut().for_each(|value| *value = bf16::from_f32(value.to_f32() * scale));
                }
            }
            _ => out.iter_mut().zip(self.read_f32(row, columns)?).for_each(|(to, value)| *to = bf16::from_f32(value)),
        }
        // No early exit, so that the compiler vectorises it.
        self.check_finite(out.iter().fold(true, |finite, value| finite & value.is_finite()))
    }

    /// Part of a row of a stored tensor.
    pub(super) fn read_f32(&self, row: usize, columns: Range<usize>) -> Result<Vec<f32>, ModelError> {
        let values: Vec<f32> = match &self.data {
            Data::Floats { place, kind, .. } => {
                let start = self.row_order.stored(row) * self.width;
                self.gather(columns, 1, |stored| place.read_floats(*kind, start + stored.start..start + stored.end))?
            }
            Data::Coded(rows) => {
                let groups = self.read_groups(row, columns.clone())?;
                groups.iter().flat_map(|group| group.weights(rows.encoding())).take(columns.len()).collect()
            }
            Data::Random { .. } => unreachable!("random weights are bf16"),
        };
        self.check_finite(values.iter().fold(true, |finite, value| finite & value.is_finite()))?;
        Ok(values)
    }

    /// Part of a row of a quantized tensor, for `columns` that have an [`encoding`](Self::encoding).
    pub(super) fn read_groups(&self, row: usize, columns: Range<usize>) -> Result<Vec<CodedGroup>, ModelError> {
        let Data::Coded(rows) = &self.data else { unreachable!("tensor {} is not quantized", self.name) };
        let groups = self.gather(columns, GROUP, |stored| rows.read(self.row_order.stored(row), stored))?;
        let is_nan = |code: &u8| code & 0x7f == 0x7f;
        let has_floats = matches!(rows.encoding(), Encoding::E4m3 { .. });
        let is_finite = |group: &CodedGroup| {
            group.scale.is_finite()
                && group.min.is_finite()
                && !(has_floats && group.codes.iter().fold(false, |any, code| any | is_nan(code)))
        };
        self.check_finite(groups.iter().all(is_finite))?;
        Ok(groups)
    }

    /// Puts what `read` gives for stored columns, in items of `item_columns` each, into the order of `columns`.
    fn gather<T: Copy>(
        &self,
        columns: Range<usize>,
        item_columns: usize,
        read: impl FnOnce(Range<usize>) -> Result<Vec<T>, ModelError>,
    ) -> Result<Vec<T>, ModelError> {
        if self.column_order.transposition.is_none() {
            return read(columns);
        }
        let stored = read(0..self.width)?;
        let runs = self.column_order.runs(columns);
        Ok(runs.flat_map(|run| &stored[run.start / item_columns..run.end / item_columns]).copied().collect())
    }

    fn check_finite(&self, finite: bool) -> Result<(), ModelError> {
        let file = match &self.data {
            Data::Floats { place, .. } if !finite => &place.file,
            Data::Coded(rows) if !finite => rows.file(),
            _ => return Ok(()),
        };
        Err(file.error(format!("tensor {} holds NaN or infinite values", self.name)))
    }
}

fn noise(seed: u64, range: Range<usize>) -> &'static [bf16] {
    &NOISE[seed as usize % (NOISE.len() / 4)..][range]
}
