//! Every matrix of the quantized fixtures is stored with no loss, and multiplied as plain arithmetic would.

use std::rc::Rc;

use crate::backend::BackendError;
use crate::backend::cpu::Kernels;
use crate::backend::cpu::factory::formats_of;
use crate::backend::cpu::matmul::{Matrix, Multiplier, PackedWeights, STRIP_ROWS};
use crate::backend::cpu::runtime::{DisjointRows, ThreadPool};
use crate::backend::cpu::simd::Portable;
use crate::config_error::Advice;
use crate::model::{GROUP, MatrixSource, MixtureSource, Model, Store, Weights};
use crate::random;
use crate::testing::lone_rank;

/// Two tiles, of different heights.
const INPUTS: usize = 5;

/// Rounding to 8 bits or to bf16 leaves these as they are.
fn input(row: usize, column: usize) -> f32 {
    let level = if column.is_multiple_of(GROUP) { 127 } else { random::hash(row as u64, column as u64) as i8 % 127 };
    f32::from(level) / 512.0
}

/// A row's product with an input, and the size of its terms.
fn product(source: &MatrixSource, row: usize, input_row: usize) -> (f32, f32) {
    let weights = source.read_floats(row).unwrap();
    let terms = weights.iter().enumerate().map(|(column, weight)| weight * input(input_row, column));
    (terms.clone().sum::<f32>() + source.bias().map_or(0.0, |bias| bias[row]), terms.map(f32::abs).sum())
}

struct CheckingStore {
    store: PackedWeights,
    what: String,
}

impl CheckingStore {
    fn assert_products(&self, matrix: &Matrix, source: &MatrixSource, expected: impl Fn(usize, usize) -> (f32, f32)) {
        let (columns, width) = (source.columns(), source.rows().next_multiple_of(STRIP_ROWS));
        let padded = |row| (0..columns).map(|column| input(row, column)).chain([0.0; STRIP_ROWS]).collect();
        let inputs: [Vec<f32>; INPUTS] = std::array::from_fn(padded);
        let mut products = vec![0.0; INPUTS * width];
        let formats = &self.store.stored.formats;
        let mut multiplier = Multiplier::new(Portable, formats, INPUTS, columns, Advice::new("inputs", &[])).unwrap();
        let out = DisjointRows::new(&mut products, width);
        multiplier.multiply(&self.store, &[(matrix, INPUTS)], &|row| &inputs[row], out);
        for row in 0..source.rows() {
            let (got, (expected, size)) = (products[row % INPUTS * width + row], expected(row, row % INPUTS));
            assert!((got - expected).abs() <= 1e-5 * size, "{}, row {row}: {got} for {expected}", self.what);
        }
    }
}

impl Store for CheckingStore {
    type Matrix = ();
    type Vector = ();
    type Mixture = ();

    fn matrix(&mut self, source: &MatrixSource) -> Result<(), BackendError> {
        let matrix = self.store.matrix(source)?;
        let mut stored = vec![0.0; source.columns()];
        for row in 0..source.rows() {
            self.store.stored.read_row(&matrix, row, &mut stored);
            assert_eq!(stored, source.read_floats(row)?, "{}, row {row}", self.what);
        }
        self.assert_products(&matrix, source, |row, input_row| product(source, row, input_row));
        Ok(())
    }

    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<(), BackendError> {
        let matrix = self.store.gated_matrix(gate, up)?;
        self.assert_products(&matrix, gate, |row, input_row| {
            let [(gate, gate_size), (up, up_size)] = [gate, up].map(|source| product(source, row, input_row));
            (gate / (1.0 + (-gate).exp()) * up, gate_size * up_size)
        });
        Ok(())
    }

    fn vector(&mut self, _: Vec<f32>) -> Result<(), BackendError> {
        Ok(())
    }

    fn mixture(&mut self, MixtureSource { experts, .. }: &MixtureSource) -> Result<(), BackendError> {
        self.gated_matrix(&experts[1].gate, &experts[1].up)?;
        self.matrix(&experts[1].down)
    }
}

#[test]
fn every_type_keeps_its_own_weights_with_every_kernel_and_on_any_rank() {
    let files = [
        ("qwen2-mixed.gguf", 4),
        ("qwen2-w4a16-asym", 4),
        ("qwen2-fp8-block", 4),
        ("granitemoe-fp8", 2),
        ("granitemoe-w8a8", 2),
        ("granitemoe-w4a16", 2),
    ];
    let threads = Rc::new(ThreadPool::new(2).unwrap());
    for (name, most_ranks) in files {
        let model = Model::open(format!("tests/fixtures/quantized/{name}")).unwrap();
        for kernels in Kernels::available() {
            for ranks in [1, most_ranks] {
                let store = PackedWeights::new(formats_of(kernels), None, Rc::clone(&threads));
                let mut store = CheckingStore { store, what: format!("{name}, {kernels}, {ranks} ranks") };
                let shard = model.config().shard(ranks - 1, ranks).unwrap();
                Weights::load(&model, &shard, &mut store, &lone_rank()).unwrap();
            }
        }
    }
}
