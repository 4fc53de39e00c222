//! Turning a stored chunk into what the one kernel multiplies: a byte for each code, and f32 for each factor.
//!
//! A chunk is unpacked once for all the tiles of a block, and then stays in the first-level cache.

use bytemuck::{Zeroable, cast_slice, pod_read_unaligned};

use super::layout::{CHUNK_GROUPS, Chunk, FactorPlace, GROUP_LINES, read_line, stored_lines};
use crate::backend::cpu::matmul::format::{PREFETCH_BYTES, STRIP_ROWS, Sums};
use crate::backend::cpu::simd::dot::{Dot, SIGNED_ZERO, STEPS, VectorOf, Words, in_each_byte};
use crate::backend::cpu::simd::{LANES, Lanes, Vector, prefetch};
use crate::model::{Factor, FloatKind, GROUP, Levels, Scheme, zero_point_shift};

pub type GroupCodes = [Words; GROUP_LINES];

#[derive(Zeroable)]
#[repr(align(64))]
pub struct Unpacked {
    /// Codes of 8 bits are multiplied where they are stored, and not copied here.
    pub codes: [GroupCodes; CHUNK_GROUPS],
    /// One for each group, or for each half of one.
    pub scales: [Sums; 2 * CHUNK_GROUPS],
    pub mins: [Sums; CHUNK_GROUPS],
}

/// What the kernel is given for a scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// Whether codes are signed levels. Otherwise they are as stored, and their zero is a part of the min.
    pub is_signed: bool,
    pub has_min: bool,
    /// Whether each half of a group has its own scale.
    pub has_halves: bool,
}

impl Form {
    pub fn of<D: Dot>(scheme: &Scheme) -> Self {
        let has_halves = scheme.scale.multiplier_columns == Some(GROUP / 2);
        let must_be_signed = scheme.bits == 8 || has_halves || matches!(scheme.levels, Levels::Table(_));
        // A signed level needs no min, which saves an operation for each group.
        let is_signed = must_be_signed || (D::HAS_FAST_SIGNS && scheme.min.is_none());
        Self { is_signed, has_min: scheme.min.is_some() || !is_signed, has_halves }
    }
}

/// Fetches later chunks a few cache lines at a time, so that memory is never idle.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    from: *const Words,
    lines_per_group: usize,
}

impl Prefetcher {
    pub const NONE: Self = Self { from: std::ptr::null(), lines_per_group: 0 };

    /// Gives in turn the prefetchers of the `count` passes over a chunk, which together fetch as many bytes as it has.
    #[inline(always)]
    pub fn stages(chunk: &[u8], groups: usize, count: usize) -> impl FnMut() -> Self {
        let lines = chunk.len() / size_of::<Words>();
        let lines_per_group = lines.div_ceil(groups * count);
        let start: *const Words = chunk.as_ptr().wrapping_add(chunk.len().max(PREFETCH_BYTES)).cast();
        let mut done = 0;
        move || {
            let stage =
                if done < lines { Self { from: start.wrapping_add(done), lines_per_group } } else { Self::NONE };
            done += lines_per_group * groups;
            stage
        }
    }

    /// Shares its lines between two passes over `groups`, so that memory is not idle during the second.
    #[inline(always)]
    pub fn halves(self, groups: usize) -> [Self; 2] {
        let first = self.lines_per_group.div_ceil(2);
        let second =
            Self { from: self.from.wrapping_add(first * groups), lines_per_group: self.lines_per_group - first };
        [Self { lines_per_group: first, ..self }, second]
    }

    /// It is called once for each group.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.fetch(self.lines_per_group);
    }

    /// It is called before each of a group's steps, in place of [`Self::advance`]. A kernel that does little but wait
    /// for memory reads a tenth faster when its requests are evenly spaced.
    #[inline(always)]
    pub fn advance_evenly(&mut self, step: usize) {
        let (each, rest) = (self.lines_per_group / STEPS, self.lines_per_group % STEPS);
        if step == 0 {
            self.fetch(rest);
        }
        self.fetch(each.min(2));
    }

    #[inline(always)]
    fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            prefetch(self.from);
            self.from = self.from.wrapping_add(1);
        }
    }
}

#[inline(never)]
pub fn unpack<D: Dot>(
    dot: D,
    scheme: &Scheme,
    form: Form,
    chunk: &Chunk,
    bytes: &[u8],
    ahead: Prefetcher,
    out: &mut Unpacked,
) {
    dot.enable_dot(
        #[inline(always)]
        || {
            let scales = &mut out.scales[..chunk.groups << u8::from(form.has_halves)];
            widen_factor(dot, scheme.scale, chunk.scale, bytes, scales);
            let mins = &mut out.mins[..chunk.groups];
            match scheme.min {
                Some(min) => widen_factor(dot, min, chunk.min, bytes, mins),
                None if form.has_min => mins_of_zeros(dot, scheme, &bytes[chunk.zeros..], scales, mins),
                None => {}
            }
            let codes = &mut out.codes[..chunk.groups];
            match scheme.bits {
                4 => unpack_codes::<D, 4>(dot, scheme.levels, form, chunk, bytes, ahead, codes),
                5 => unpack_codes::<D, 5>(dot, scheme.levels, form, chunk, bytes, ahead, codes),
                6 => unpack_codes::<D, 6>(dot, scheme.levels, form, chunk, bytes, ahead, codes),
                _ => {}
            }
        },
    );
}

#[inline(always)]
fn widen_factor<D: Dot>(dot: D, factor: Factor, place: FactorPlace, bytes: &[u8], out: &mut [Sums]) {
    let simd = dot.simd();
    let floats = bytes[place.floats..].chunks_exact(STRIP_ROWS * factor.float.bytes());
    let mut multipliers = cast_slice::<_, i8>(&bytes[place.multipliers..]).as_chunks::<LANES>().0.iter();
    let sharers = factor.columns >> factor.multiplier_columns.unwrap_or(GROUP).trailing_zeros();
    for (outs, floats) in out.chunks_mut(sharers).zip(floats) {
        let floats = [load_panel(simd, factor.float, floats, 0), load_panel(simd, factor.float, floats, 1)];
        for out in outs {
            for panel in 0..2 {
                out[panel] = match factor.multiplier_columns.and_then(|_| multipliers.next()) {
                    Some(multipliers) => (floats[panel] * dot.load_bytes(multipliers)).to_array(),
                    None => floats[panel].to_array(),
                };
            }
        }
    }
}

#[inline(always)]
fn load_panel<S: Lanes>(simd: S, kind: FloatKind, floats: &[u8], panel: usize) -> S::Vector {
    match kind {
        FloatKind::Bf16 => simd.load_bf16(&pod_read_unaligned(&floats[panel * 2 * LANES..][..2 * LANES])),
        FloatKind::F16 => simd.load_f16(&pod_read_unaligned(&floats[panel * 2 * LANES..][..2 * LANES])),
        FloatKind::F32 => simd.load(&pod_read_unaligned(&floats[panel * 4 * LANES..][..4 * LANES])),
    }
}

/// `scale · (code · unit − zero) = (scale · unit) · code − scale · zero`.
#[inline(always)]
fn mins_of_zeros<D: Dot>(dot: D, scheme: &Scheme, zeros: &[u8], scales: &mut [Sums], mins: &mut [Sums]) {
    let simd = dot.simd();
    let zeros = cast_slice::<_, i8>(zeros).as_chunks::<LANES>().0;
    for (index, (scale, min)) in scales.as_flattened_mut().iter_mut().zip(mins.as_flattened_mut()).enumerate() {
        let (zero, unit): (VectorOf<D>, u8) = match scheme.levels {
            Levels::Offset { zero } => (simd.splat(zero.into()), 1),
            _ => (dot.load_bytes(&zeros[index]), 1 << zero_point_shift(scheme.bits)),
        };
        *min = (simd.load(scale) * zero).to_array();
        *scale = (simd.load(scale) * simd.splat(unit.into())).to_array();
    }
}

#[inline(always)]
fn unpack_codes<D: Dot, const BITS: usize>(
    dot: D,
    levels: Levels,
    form: Form,
    chunk: &Chunk,
    bytes: &[u8],
    mut ahead: Prefetcher,
    out: &mut [GroupCodes],
) {
    let groups = cast_slice::<_, Words>(&bytes[chunk.codes..]).chunks_exact(stored_lines(BITS));
    let groups = groups.inspect(|_| ahead.advance()).zip(out);
    match levels {
        Levels::Table(table) if BITS == 4 => {
            let table = table.map(|level| SIGNED_ZERO.wrapping_add_signed(level));
            for (stored, out) in groups {
                for line in 0..GROUP_LINES {
                    out[line] = dot.look_up(&table, read_line(dot, BITS, line, 0, [0; LANES], stored));
                }
            }
        }
        Levels::ZeroPoints if form.is_signed => {
            for ((stored, out), zeros) in groups.zip(bytes[chunk.zeros..].as_chunks::<STRIP_ROWS>().0) {
                let mut biases = [[0; LANES]; 2];
                for (bias, zero) in biases.as_flattened_mut().iter_mut().zip(zeros) {
                    *bias = in_each_byte(SIGNED_ZERO.wrapping_sub(*zero));
                }
                unpack_group::<D, BITS>(dot, stored, zero_point_shift(BITS), biases, out);
            }
        }
        _ => {
            let bias = match levels {
                Levels::Offset { zero } if form.is_signed => SIGNED_ZERO - zero,
                _ => 0,
            };
            for (stored, out) in groups {
                unpack_group::<D, BITS>(dot, stored, 0, [[in_each_byte(bias); LANES]; 2], out);
            }
        }
    }
}

#[inline(always)]
fn unpack_group<D: Dot, const BITS: usize>(
    dot: D,
    stored: &[Words],
    shift: usize,
    biases: [Words; 2],
    out: &mut GroupCodes,
) {
    // The inner loop is short enough to be unrolled, which makes its shifts constants.
    for first in (0..GROUP_LINES).step_by(4) {
        for line in 0..4 {
            out[first + line] = read_line(dot, BITS, first + line, shift, biases[line % 2], stored);
        }
    }
}
