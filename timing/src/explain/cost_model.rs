//! How a step's time depends on its shape. The baseline and the scheduler's predictor both build on this.
//!
//! Similar shapes share a cell. A linear fit through the cells, each with one vote however often it runs, gives the
//! slope inside a cell and the time of a shape that has none:
//!
//! - `fit(shape) = c₀ + c₁ decode_rows + c₂ prompt_tokens + c₃ decode_context + c₄ prompt_context`, with no c below 0.
//! - `time(shape) = cell.time × fit(shape) / fit(cell.shape)`, or `fit(shape)` where there is no cell.
//!
//! A draft token counts as one more decode row, or as two if a model made it.

use crate::explain::least_squares::LeastSquares;
use crate::measure::StepShape;

pub(super) const MAX_CELLS: usize = 4096;
/// A step is slow beyond this many times the time of a cell that has settled, or this many times a rougher estimate.
pub(super) const SETTLED_TOLERANCE: f64 = 1.3;
pub(super) const ROUGH_TOLERANCE: f64 = 1.75;

/// The fit is trusted up to this many times the most of each kind of work that it has seen.
const REACH: f64 = 2.0;

/// Contexts below these cost too little to tell shapes apart.
pub(super) const DECODE_CONTEXT_GRAIN: u64 = 256;
const PROMPT_CONTEXT_GRAIN: u64 = 4096;
const GRAINS: [f64; 4] = [0.0, 0.0, DECODE_CONTEXT_GRAIN as f64, PROMPT_CONTEXT_GRAIN as f64];

pub(super) type CellKey = [u32; 4];

/// Half octaves of rows and prompt tokens, and octaves of context.
pub(super) fn cell_key(shape: &StepShape) -> CellKey {
    let octave = |value: u64| value.checked_ilog2().map_or(0, |log| log + 1);
    [
        octave((shape.decode_tokens() as u64).saturating_pow(2)),
        octave((shape.prompt_tokens as u64).saturating_pow(2)),
        octave(shape.decode_context / DECODE_CONTEXT_GRAIN),
        octave(shape.prompt_context / PROMPT_CONTEXT_GRAIN),
    ]
}

pub(super) fn is_decode_only(&[_, prompt_tokens, ..]: &CellKey) -> bool {
    prompt_tokens == 0
}

/// A shape's four numbers, as fractions so that shapes can be averaged.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work(pub [f64; 4]);

impl Work {
    pub fn of(shape: &StepShape) -> Self {
        let StepShape { prompt_tokens, decode_context, prompt_context, .. } = *shape;
        Self([shape.decode_tokens() as f64, prompt_tokens as f64, decode_context as f64, prompt_context as f64])
    }

    pub fn rounded(self) -> StepShape {
        let [decode_rows, prompt_tokens, decode_context, prompt_context] = self.0.map(|amount| amount.round() as u64);
        let [decode_rows, prompt_tokens] = [decode_rows, prompt_tokens].map(|count| count as usize);
        StepShape { decode_rows, prompt_tokens, decode_context, prompt_context, ..StepShape::default() }
    }

    /// The most that this can take as a multiple of `other`'s time, at the same speed: work that is at most k times
    /// another in every respect takes at most k times as long.
    pub fn growth_from(self, other: Self) -> f64 {
        let ratio = |index: usize| self.0[index] / other.0[index].max(GRAINS[index]).max(1.0);
        (0..GRAINS.len()).map(ratio).fold(1.0, f64::max)
    }

    /// Moves `rate` of the way to `other`.
    pub fn towards(self, other: Self, rate: f64) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + rate * (other.0[index] - self.0[index])))
    }

    /// Context within its grain counts as none, or a fit that has seen only short ones would put all the time down to it.
    fn features(self) -> [f64; 5] {
        let [rows, tokens, decode_context, prompt_context] = std::array::from_fn(|i| (self.0[i] - GRAINS[i]).max(0.0));
        [1.0, rows, tokens, decode_context, prompt_context]
    }
}

/// Some work, and the nanoseconds that it takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    pub work: Work,
    pub ns: f64,
}

#[derive(Debug, Default)]
pub(super) struct Fit {
    coefficients: [f64; 5],
    /// The most of each feature in any cell, or zeros before the first.
    largest: [f64; 5],
}

impl Fit {
    /// Fits the cells' costs, each with its weight.
    pub fn new(cells: impl Iterator<Item = (Cost, u32)>) -> Self {
        let mut equations = LeastSquares::default();
        let mut largest = [0.0; 5];
        for (cost, weight) in cells {
            let features = cost.work.features();
            // Dividing by the time makes the errors relative.
            equations.add(features.map(|feature| feature / cost.ns), 1.0, weight.into());
            largest = std::array::from_fn(|index| features[index].max(largest[index]));
        }
        Self { coefficients: equations.solve_non_negative(), largest }
    }

    pub fn ns(&self, work: Work) -> f64 {
        let terms = work.features().into_iter().zip(self.coefficients);
        terms.map(|(feature, coefficient)| feature * coefficient).sum::<f64>().max(1.0)
    }

    /// The time of `work`, from the known cost of work that is like it.
    pub fn scale(&self, known: Cost, work: Work) -> f64 {
        known.ns * (self.ns(work) / self.ns(known.work))
    }

    /// What one more prompt token costs, and what each token that it attends to adds.
    pub fn prompt_rates(&self) -> (f64, f64) {
        let [_, _, token_ns, _, context_ns] = self.coefficients;
        (token_ns, context_ns)
    }

    /// A fit that has seen only prompts says nothing of decoding, and the reverse.
    pub fn reaches(&self, work: Work) -> bool {
        let grains = [0.0].into_iter().chain(GRAINS);
        let limits = self.largest.into_iter().zip(grains).map(|(largest, grain)| REACH * largest + grain);
        work.features().into_iter().zip(limits).all(|(feature, limit)| feature <= limit)
    }
}

/// Made-up traffic for the tests of both models.
#[cfg(test)]
pub(super) mod testing {
    use super::*;

    pub const MS: f64 = 1e6;

    pub fn shape(decode_rows: usize, prompt_tokens: usize, context: u64) -> StepShape {
        let decode_context = decode_rows as u64 * context;
        let prompt_context = prompt_tokens as u64 * context;
        StepShape { decode_rows, prompt_tokens, decode_context, prompt_context, ..StepShape::default() }
    }

    /// Bound by memory up to a few tokens and by arithmetic beyond, as a processor is.
    pub fn true_ns(shape: &StepShape) -> f64 {
        let tokens = (shape.decode_rows + shape.prompt_tokens) as f64;
        (10.0 * MS).max(1.5 * MS * tokens) + 900.0 * shape.decode_context as f64 + 200.0 * shape.prompt_context as f64
    }

    pub fn traffic(steps: u64) -> impl Iterator<Item = StepShape> {
        (0..steps).map(|step| {
            let scatter = |range: u64, salt: u64| {
                (step * 0x9e37_79b9 + salt).wrapping_mul(0x2545_f491_4f6c_dd1d) % 1_000_003 % range
            };
            let prompt_tokens = if step % 7 == 0 { scatter(500, 1) + 1 } else { 0 };
            shape(scatter(32, 2) as usize + 1, prompt_tokens as usize, scatter(2_000, 3) + 10)
        })
    }
}
