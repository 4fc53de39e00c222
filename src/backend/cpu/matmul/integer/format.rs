//! Integer weights as a [`Format`].

use std::sync::Mutex;

use super::kernel::{multiply_tile, round_inputs};
use super::layout::{InputGroup, group_bytes, header_bytes, weight};
use super::rounding::round_strip;
use crate::backend::cpu::matmul::format::{Format, Packer, Strip, Sums, Turn};
use crate::backend::cpu::options::Quantize;
use crate::backend::cpu::simd::dot::{Dot, VectorOf};
use crate::backend::cpu::simd::{Simd, Slab};

#[derive(Clone, Copy)]
pub struct Integer<D> {
    pub dot: D,
    pub quantize: Quantize,
}

impl<D> Integer<D> {
    pub(super) fn bits(&self, is_sensitive: bool) -> usize {
        match self.quantize {
            Quantize::Int8 => 8,
            Quantize::Int4 if is_sensitive => 6,
            Quantize::Int4 => 4,
        }
    }
}

impl<D: Dot> Packer for Integer<D> {
    fn strip_bytes(&self, vectors: usize, is_sensitive: bool) -> usize {
        let bits = self.bits(is_sensitive);
        header_bytes(bits) + vectors.div_ceil(2) * group_bytes(bits)
    }

    fn pack(&self, slabs: &[Slab], is_sensitive: bool, out: &mut [u8], _: &Mutex<Vec<Slab>>) {
        pack(self.dot.simd(), self.bits(is_sensitive), slabs, out);
    }
}

impl<D: Dot> Format for Integer<D> {
    type Simd = D::Simd;
    type Operand = InputGroup;
    const VECTORS: usize = 2;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn simd(self) -> D::Simd {
        self.dot.simd()
    }

    #[inline(always)]
    fn operand(self, vector: impl Fn(usize) -> VectorOf<D>) -> InputGroup {
        round_inputs(self.simd(), [vector(0), vector(1)])
    }

    fn multiply_tile(self, strip: Strip, inputs: &[InputGroup], turn: Turn, sums: &mut [Sums]) {
        let kernels = match self.bits(strip.is_sensitive) {
            4 => by_rows::<D, 4>(),
            6 => by_rows::<D, 6>(),
            _ => by_rows::<D, 8>(),
        };
        kernels[sums.len() - 1](self.dot, strip.bytes, inputs, turn, sums);
    }

    fn read_row(self, strip: Strip, row: usize, out: &mut [f32]) {
        let bits = self.bits(strip.is_sensitive);
        out.iter_mut().enumerate().for_each(|(column, out)| *out = weight(strip.bytes, bits, row, column));
    }
}

type Kernel<D> = fn(D, &[u8], &[InputGroup], Turn, &mut [Sums]);

fn by_rows<D: Dot, const BITS: usize>() -> [Kernel<D>; 4] {
    [multiply_tile::<D, BITS, 1>, multiply_tile::<D, BITS, 2>, multiply_tile::<D, BITS, 3>, multiply_tile::<D, BITS, 4>]
}

fn pack<S: Simd>(simd: S, bits: usize, slabs: &[Slab], out: &mut [u8]) {
    simd.enable(
        #[inline(always)]
        || round_strip(simd, bits, slabs, out),
    );
}
