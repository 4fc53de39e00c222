//! Paletted weights keep every bit, from one slab up to a whole product.

use std::array::from_fn;
use std::fs;
use std::rc::Rc;

use bytemuck::{Zeroable, bytes_of, cast};
use half::{bf16, f16};
use safetensors::SafeTensors;

use crate::backend::cpu::matmul::{Multiplier, PackedWeights, STRIP_ROWS, formats};
use crate::backend::cpu::runtime::{DisjointRows, ThreadPool};
use crate::backend::cpu::simd::{
    Array, Bytes, LANES, Lanes, PAIRS, Paletted, Portable, Simd, Slab, Stored, Unpack, Vector,
};
use crate::model::{Model, Weights};
use crate::random;
use crate::testing::lone_rank;

/// [`Portable`] with [`Paletted`] weights, so that palettes are tested on processors without AVX-512.
#[derive(Clone, Copy)]
struct EmulatedPalette;

impl Lanes for EmulatedPalette {
    type Vector = Array;

    fn splat(self, value: f32) -> Array {
        Portable.splat(value)
    }

    fn load(self, values: &[f32; LANES]) -> Array {
        Portable.load(values)
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Array {
        Portable.load_bf16(values)
    }

    fn load_f16(self, values: &[f16; LANES]) -> Array {
        Portable.load_f16(values)
    }
}

impl Simd for EmulatedPalette {
    const TILE_ROWS: usize = 2;
    const WIDE_TILE_ROWS: usize = 1;
    type Operand = [f32; LANES];
    type Slab = Paletted;

    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Unpack for EmulatedPalette {
    /// Byte by byte, what `vpshufb` and then `vpunpcklbw` and `vpunpckhbw` do in each 16-byte lane.
    fn unpack<const SHIFT: u32>(self, palette: &[u8; 16], codes: &Bytes, low: &Bytes) -> [[f32; LANES]; 2] {
        let high = codes.map(|code| palette[usize::from((code >> SHIFT) & 0x0f)]);
        [0, 8].map(|half| {
            let weights: [[u8; 2]; 32] = from_fn(|weight| {
                let byte = weight / 8 * 16 + half + weight % 8;
                [low[byte], high[byte]]
            });
            bytemuck::cast(weights)
        })
    }
}

/// A slab with random low bytes and exactly `highs` distinct high bytes.
fn slab(seed: u64, highs: usize) -> Slab {
    let mut every: Vec<u8> = (0..=u8::MAX).collect();
    every.sort_by_key(|&high| random::hash(seed, high.into()));
    let mut bytes: [[u8; 2]; 64 * PAIRS] = from_fn(|at| [random::hash(!seed, at as u64) as u8, every[at % highs]]);
    bytes.sort_by_key(|&weight| random::hash(seed, u16::from_le_bytes(weight).into()));
    cast(bytes)
}

fn assert_slabs_round_trip<S: Simd>(simd: S) {
    let mut spilled = Vec::new();
    for (seed, highs) in (0..).zip([1, 2, 12, 16, 17, 256].repeat(50)) {
        let slab = slab(seed, highs);
        let before = spilled.len();
        let stored = S::Slab::new(&slab, || {
            spilled.push(slab);
            before
        });
        assert_eq!(spilled.len() > before, highs > 16, "seed {seed}");

        let mut together = Slab::zeroed();
        stored.read::<2>(simd, &spilled, 0, |pair, weights| together[pair] = cast(weights.map(Vector::to_array)));
        assert_eq!(bytes_of(&together), bytes_of(&slab), "seed {seed}");

        let mut apart = Slab::zeroed();
        for panel in 0..2 {
            stored.read(simd, &spilled, panel, |pair, [weights]| apart[pair][panel] = cast(weights.to_array()));
        }
        assert_eq!(bytes_of(&apart), bytes_of(&slab), "seed {seed}");
    }
}

#[test]
fn every_bit_comes_back_and_only_a_seventeenth_high_byte_spills() {
    assert_slabs_round_trip(EmulatedPalette);
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs a processor with AVX-512 BF16"]
fn avx512_bf16_unpacks_every_bit() {
    assert_slabs_round_trip(crate::backend::cpu::simd::Avx512Bf16::detect().expect("the processor has AVX-512 BF16"));
}

/// The llama fixture, with too many exponents for a palette in the first half of its embedding.
fn model_that_spills() -> Model {
    let mut file = fs::read("tests/fixtures/llama/model.safetensors").unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&file).unwrap();
    let (start, end) = header.info("model.embed_tokens.weight").unwrap().data_offsets;
    let half = &mut file[8 + header_len + start..][..(end - start) / 2];
    for (index, weight) in half.chunks_exact_mut(2).step_by(4).enumerate() {
        weight[1] = 35 + (index % 29) as u8;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::copy("tests/fixtures/llama/config.json", folder.path().join("config.json")).unwrap();
    Model::open(folder.path()).unwrap()
}

/// A model's embedding as one kernel family stores and multiplies it.
struct Embedding {
    rows: Vec<f32>,
    products: Vec<f32>,
    spilled_bytes: usize,
}

fn embedding<S: Simd>(simd: S, model: &Model) -> Embedding {
    // Two tiles, one of which takes a panel at a time.
    const INPUTS: usize = 3;
    let config = model.config();
    let mut store = PackedWeights::new(formats(simd, Portable), None, Rc::new(ThreadPool::new(2).unwrap()));
    let matrix = Weights::load(model, &config.shard(0, 1).unwrap(), &mut store, &lone_rank()).unwrap().embedding;

    let mut rows = vec![0.0; config.vocab * config.hidden];
    for (row, out) in rows.chunks_exact_mut(config.hidden).enumerate() {
        store.stored.read_row(&matrix, row, out);
    }

    let advice = crate::config_error::Advice::new("inputs", &[]);
    let mut multiplier = Multiplier::new(Portable, &store.stored.formats, INPUTS, config.hidden, advice).unwrap();
    let inputs: Vec<f32> = (0..INPUTS * config.hidden).map(|index| random::uniform(0, index as u64)).collect();
    let width = config.vocab.next_multiple_of(STRIP_ROWS);
    let mut products = vec![0.0; INPUTS * width];
    multiplier.multiply(
        &store,
        &[(&matrix, INPUTS)],
        &|row| &inputs[row * config.hidden..],
        DisjointRows::new(&mut products, width),
    );
    Embedding { rows, products, spilled_bytes: size_of_val(store.stored.strip(&matrix, &matrix.runs[0], 0).spilled) }
}

#[test]
fn a_matrix_that_partly_spills_gives_the_rows_and_products_of_a_plain_one() {
    let model = model_that_spills();
    let plain = embedding(Portable, &model);
    let paletted = embedding(EmulatedPalette, &model);
    assert!(paletted.rows == plain.rows);
    assert!(paletted.products == plain.products && plain.products.iter().any(|&product| product != 0.0));

    let half = plain.rows.len() / 2 * size_of::<bf16>();
    assert_eq!(plain.spilled_bytes, 0);
    assert!((half..2 * half).contains(&paletted.spilled_bytes), "{} bytes spilled", paletted.spilled_bytes);
}
