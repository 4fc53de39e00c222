//! What a step of any shape would have cost a recorded engine, including shapes that it never ran.
//!
//! `time(shape) = pace × correction(shape) × roofline(shape)`
//!
//! - The roofline is fitted to all of a run's steps. It carries what prefill showed of large steps over to large batches.
//! - The correction is what the nearest measured shapes took over the roofline.
//! - The pace makes the steps of the period in question add up to the time that they really took.

use std::f64::consts::SQRT_2;
use std::ops::RangeInclusive;

use crate::explain::cost_model::{CellKey, DECODE_CONTEXT_GRAIN, Work, cell_key};
use crate::explain::least_squares::LeastSquares;
use crate::explain::shape_sums::ShapeSums;
use crate::measure::StepShape;
use crate::units::Nanos;

/// A cell weighs as its steps do, up to this many, so that the commonest shapes do not decide for all others.
const MAX_WEIGHT: f64 = 30.0;
/// How many steps' worth of evidence says that rows and contexts cost nothing beyond their tokens. Without it, a context
/// that hardly varied could be charged with the whole step.
const PRIOR_WEIGHT: f64 = 0.5;
/// This only breaks a tie: a second token costs nothing extra unless some shape shows that it does.
const TIE_WEIGHT: f64 = 0.01;
const MAX_SLOWED_SHARE: f64 = 0.25;
const FEATURES: usize = 6;
const REFITS: usize = 2;
/// The knees that are tried are this many half octaves, from one token up.
const KNEES: i32 = 19;
/// Corrections are kept for this many half octaves of rows, and as many of prompt tokens.
const HALF_OCTAVES: usize = 36;
/// A cell under this share of the least that the commonest one implies holds steps that did not do their work in that
/// time. An engine that overlaps its steps reports one of no length after every pause.
const MIN_PLAUSIBLE_SHARE: f64 = 0.25;

#[derive(Clone, Copy)]
struct Cell {
    work: Work,
    /// The mean time of its steps.
    ns: f64,
    steps: f64,
}

impl Cell {
    /// Time in which steps were slowed is left out, so that an incident does not pass for the cost of the shapes that ran
    /// in it. Where that is much of the run's time, it is the engine's usual speed, and what is left would be mostly error.
    fn all(run: &[ShapeSums]) -> Vec<Self> {
        let total = |ns: fn(&ShapeSums) -> u64| run.iter().map(|sums| ns(sums) as f64).sum::<f64>();
        let is_always_slowed = total(|sums| sums.slowed_ns) > MAX_SLOWED_SHARE * total(|sums| sums.ns);
        let cell = |sums: &ShapeSums| {
            let ns = if is_always_slowed { sums.ns } else { sums.ns.saturating_sub(sums.slowed_ns) };
            let steps = sums.steps as f64;
            Self { work: sums.mean_work(), ns: (ns as f64 / steps).max(1.0), steps }
        };
        run.iter().map(cell).collect()
    }

    fn weight(&self) -> f64 {
        self.steps.min(MAX_WEIGHT)
    }
}

/// `c₀ + c₁ [tokens > 1] + c₂ √(knee² + tokens²) + c₃ (rows − 1) + c₄ decode_context + c₅ (both contexts)`, with no c below 0.
///
/// A lone token often has kernels of its own, so the step from one row to two says little of what a third costs.
/// Below `knee` tokens a step waits for its weights, and above it for arithmetic. A decode row costs at least what a
/// prompt token does, since it passes through the same weights and attends in the same way.
#[derive(Clone, Copy, Debug)]
struct Roofline {
    knee: f64,
    coefficients: [f64; FEATURES],
}

impl Roofline {
    fn fit(cells: &[Cell]) -> Self {
        let with_knee = |knee| {
            let first = Self::weighted(knee, cells, |cell| cell.ns);
            // Relative to its own time, a cell that is far too quick would have an error that outweighs all others.
            (0..REFITS).fold(first, |fit, _| Self::weighted(knee, cells, |cell| cell.ns.max(fit.ns(cell.work))))
        };
        let fits = (0..KNEES).map(|half_octaves| with_knee(SQRT_2.powi(half_octaves)));
        fits.min_by(|a, b| a.error(cells).total_cmp(&b.error(cells))).expect("there are knees")
    }

    /// Each cell's error counts as a share of its `scale`.
    fn weighted(knee: f64, cells: &[Cell], scale: impl Fn(&Cell) -> f64) -> Self {
        let mut equations = LeastSquares::default();
        let mut largest = [0.0; FEATURES];
        for cell in cells {
            let scale = scale(cell);
            let features = Self::features(knee, cell.work).map(|feature| feature / scale);
            equations.add(features, cell.ns / scale, cell.weight());
            largest = std::array::from_fn(|index| features[index].max(largest[index]));
        }
        for (extra, weight) in [(1, TIE_WEIGHT), (3, PRIOR_WEIGHT), (4, PRIOR_WEIGHT), (5, PRIOR_WEIGHT)] {
            let mut alone = [0.0; FEATURES];
            alone[extra] = largest[extra];
            equations.add(alone, 0.0, weight);
        }
        Self { knee, coefficients: equations.solve_non_negative() }
    }

    fn features(knee: f64, Work([rows, prompt_tokens, decode_context, prompt_context]): Work) -> [f64; FEATURES] {
        let tokens = rows + prompt_tokens;
        let further_rows = (rows + prompt_tokens.min(1.0) - 1.0).max(0.0);
        // Contexts this short cost nothing, and would only stand in for the rows.
        let long_context = (decode_context - DECODE_CONTEXT_GRAIN as f64).max(0.0);
        let is_batched = (tokens - 1.0).clamp(0.0, 1.0);
        [
            1.0,
            is_batched,
            (knee * knee + tokens * tokens).sqrt(),
            further_rows,
            long_context,
            decode_context + prompt_context,
        ]
    }

    fn ns(&self, work: Work) -> f64 {
        let terms = Self::features(self.knee, work).into_iter().zip(self.coefficients);
        terms.map(|(feature, coefficient)| feature * coefficient).sum::<f64>().max(1.0)
    }

    fn error(&self, cells: &[Cell]) -> f64 {
        cells.iter().map(|cell| cell.weight() * (self.ns(cell.work) / cell.ns).ln().powi(2)).sum()
    }
}

/// The time of a step by its shape, on one run of one engine.
#[derive(Clone, Debug)]
pub struct StepCosts {
    roofline: Roofline,
    /// By half octave of rows, and then of prompt tokens. They include the pace.
    corrections: Vec<[f64; HALF_OCTAVES]>,
    rows: RangeInclusive<f64>,
    prompt_tokens: RangeInclusive<f64>,
    max_decode_context: f64,
}

impl StepCosts {
    /// It is `None` unless some steps of the `run` decoded and some prefilled.
    pub(crate) fn fit(run: &[ShapeSums], period: &[ShapeSums]) -> Option<Self> {
        let mut cells = Cell::all(run);
        let commonest = *cells.iter().max_by(|a, b| a.steps.total_cmp(&b.steps))?;
        cells.retain(|cell| cell.ns * commonest.work.growth_from(cell.work) >= commonest.ns * MIN_PLAUSIBLE_SHARE);
        let range = |index: usize| {
            let amounts = || cells.iter().map(|cell| cell.work.0[index]).filter(|&amount| amount > 0.0);
            Some(amounts().reduce(f64::min)?..=amounts().reduce(f64::max)?)
        };
        let roofline = Roofline::fit(&cells);
        let mut costs = Self {
            roofline,
            corrections: corrections(&cells, &roofline),
            rows: range(0)?,
            prompt_tokens: range(1)?,
            // These are means, of cells that each span an octave of contexts.
            max_decode_context: range(2).map_or(f64::INFINITY, |contexts| 2.0 * contexts.end()),
        };

        let paced = if period.is_empty() { run } else { period };
        let measured: f64 = paced.iter().map(|sums| sums.ns as f64).sum();
        let modelled: f64 = paced.iter().map(|sums| sums.steps as f64 * costs.ns(sums.mean_work())).sum();
        costs.corrections.iter_mut().flatten().for_each(|correction| *correction *= measured / modelled);
        Some(costs)
    }

    /// The best estimate.
    pub fn time(&self, shape: &StepShape) -> Nanos {
        Nanos(self.ns(Work::of(shape)))
    }

    /// The least and the most that a step can take. They are equal among the shapes that were measured.
    ///
    /// More work never takes less time, and work that is k times as large takes at most as long as k steps.
    pub fn bounds(&self, shape: &StepShape) -> RangeInclusive<Nanos> {
        let work = Work::of(shape);
        let Work([rows, prompt_tokens, decode_context, prompt_context]) = work;
        let estimate = self.ns(work);
        let context_growth = decode_context / self.max_decode_context;
        let row_growth = growth(rows, &self.rows);
        let decode_growth = if context_growth > 1.0 { row_growth.max(context_growth) } else { row_growth };
        let prompt_growth = growth(prompt_tokens, &self.prompt_tokens);
        if decode_growth == 1.0 && prompt_growth == 1.0 {
            return Nanos(estimate)..=Nanos(estimate);
        }

        let [rows, decode_context] = [rows, decode_context].map(|amount| amount / decode_growth);
        let [prompt_tokens, prompt_context] = [prompt_tokens, prompt_context].map(|amount| amount / prompt_growth);
        let nearest = self.ns(Work([rows, prompt_tokens, decode_context, prompt_context]));
        let least = nearest * decode_growth.min(prompt_growth).min(1.0);
        let most = nearest
            + (decode_growth - 1.0).max(0.0) * self.ns(Work([rows, 0.0, decode_context, 0.0]))
            + (prompt_growth - 1.0).max(0.0) * self.ns(Work([0.0, prompt_tokens, 0.0, prompt_context]));
        Nanos(least.min(estimate))..=Nanos(most.max(estimate))
    }

    /// About the fewest and the most decode rows that a step had.
    pub fn measured_rows(&self) -> RangeInclusive<usize> {
        rounded(&self.rows)
    }

    /// The same for the prompt tokens of the steps that had any.
    pub fn measured_prompt_tokens(&self) -> RangeInclusive<usize> {
        rounded(&self.prompt_tokens)
    }

    fn ns(&self, work: Work) -> f64 {
        let [row, column] = place(cell_key(&work.rounded()));
        self.corrections[row][column] * self.roofline.ns(work)
    }
}

fn rounded(range: &RangeInclusive<f64>) -> RangeInclusive<usize> {
    range.start().round() as usize..=range.end().round() as usize
}

/// An amount over the nearest one that was measured, or 1 for none.
fn growth(amount: f64, measured: &RangeInclusive<f64>) -> f64 {
    if amount == 0.0 { 1.0 } else { amount / amount.clamp(*measured.start(), *measured.end()) }
}

fn place([rows, prompt_tokens, ..]: CellKey) -> [usize; 2] {
    [rows, prompt_tokens].map(|half_octave| (half_octave as usize).min(HALF_OCTAVES - 1))
}

/// Each is a mean over the cells. A cell in the same place counts with all its steps, and one that is d half octaves
/// away with `weight / (1 + d²)²`.
fn corrections(cells: &[Cell], roofline: &Roofline) -> Vec<[f64; HALF_OCTAVES]> {
    let measured = |cell: &Cell| (place(cell_key(&cell.work.rounded())), cell.ns / roofline.ns(cell.work), *cell);
    let measured: Vec<_> = cells.iter().map(measured).collect();
    let correction = |row: usize, column: usize| {
        let mut sum = 0.0;
        let mut weights = 0.0;
        for &([its_row, its_column], ratio, cell) in &measured {
            let squared = (row.abs_diff(its_row).pow(2) + column.abs_diff(its_column).pow(2)) as f64;
            let weight = if squared == 0.0 { cell.steps } else { cell.weight() / (1.0 + squared).powi(2) };
            sum += weight * ratio;
            weights += weight;
        }
        sum / weights
    };
    (0..HALF_OCTAVES).map(|row| std::array::from_fn(|column| correction(row, column))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::explain::cost_model::testing::{shape, true_ns};

    /// An engine whose batch was limited to four, and whose prompts were short.
    fn small_steps() -> Vec<ShapeSums> {
        let decodes = (1..=4).flat_map(|rows| [100, 300].map(|context| (200, shape(rows, 0, context))));
        let prefills = [30, 60, 120, 200].map(|tokens| (4, shape(3, tokens, 100)));
        decodes.chain(prefills).map(|(steps, shape)| ShapeSums::of_steps(steps, &shape, true_ns(&shape))).collect()
    }

    #[test]
    fn a_measured_shape_has_its_time_and_any_other_lies_within_wide_bounds() {
        let costs = StepCosts::fit(&small_steps(), &[]).unwrap();
        for measured in [shape(1, 0, 200), shape(4, 0, 200), shape(2, 90, 100)] {
            assert!((costs.time(&measured).0 / true_ns(&measured) - 1.0).abs() < 0.05, "{measured:?}");
            assert_eq!(costs.bounds(&measured), costs.time(&measured)..=costs.time(&measured));
        }
        for unmeasured in [shape(16, 0, 200), shape(64, 0, 200), shape(2, 800, 100), shape(1, 10, 100)] {
            let bounds = costs.bounds(&unmeasured);
            // A long prefill lies on the bound itself, which is only as exact as the measured shape that it comes from.
            assert!((bounds.start().0..=1.05 * bounds.end().0).contains(&true_ns(&unmeasured)), "{unmeasured:?}");
            assert!(bounds.end().0 > 2.0 * bounds.start().0, "{unmeasured:?}: {bounds:?}");
            // Steps of one to four rows all took the same time, so only the prefills can show what more rows cost.
            let ratio = costs.time(&unmeasured).0 / true_ns(&unmeasured);
            assert!((ratio - 1.0).abs() < 0.2, "{unmeasured:?}: {ratio}");
        }
    }

    #[test]
    fn the_period_sets_the_pace_and_a_step_of_no_length_changes_nothing() {
        let lone = shape(1, 0, 100);
        let mut run = small_steps();
        run.push(ShapeSums::of_steps(1, &shape(2, 500, 100), 10.0));
        let costs = StepCosts::fit(&run, &[ShapeSums::of_steps(50, &lone, 2.0 * true_ns(&lone))]).unwrap();
        let prefill = shape(3, 120, 100);
        assert!((costs.time(&prefill).0 / true_ns(&prefill) - 2.0).abs() < 0.1);
        assert_eq!(costs.measured_prompt_tokens(), 30..=200);
    }

    #[test]
    fn slowed_time_is_no_cost_of_a_shape_unless_all_steps_had_it() {
        let (lone, full) = (shape(1, 0, 100), shape(4, 0, 100));
        let error = |run: &[ShapeSums]| {
            let costs = StepCosts::fit(run, &[]).unwrap();
            (costs.time(&full).share_of(costs.time(&lone)) / (true_ns(&full) / true_ns(&lone)) - 1.0).abs()
        };
        let mut run = small_steps();
        run[6].slowed_ns = run[6].ns;
        run[6].ns *= 2;
        assert!(error(&run) < 0.05, "{}", error(&run));
        // On a busy machine, the share that is put down to contention differs from shape to shape.
        let mut run = small_steps();
        run.iter_mut().zip(1..).for_each(|(sums, twentieths)| sums.slowed_ns = sums.ns / 20 * (6 + twentieths));
        assert!(error(&run) < 0.05, "{}", error(&run));
    }

    #[test]
    fn the_step_from_one_row_to_two_is_not_taken_for_the_cost_of_every_row() {
        let ns =
            |shape: &StepShape| true_ns(shape) + if shape.decode_rows + shape.prompt_tokens > 1 { 5e6 } else { 0.0 };
        let shapes = [shape(1, 0, 30), shape(2, 0, 30), shape(1, 12, 30), shape(1, 24, 30), shape(1, 48, 30)];
        let costs = StepCosts::fit(&shapes.map(|shape| ShapeSums::of_steps(30, &shape, ns(&shape))), &[]).unwrap();
        let ratio = costs.time(&shape(16, 0, 30)).0 / ns(&shape(16, 0, 30));
        assert!((ratio - 1.0).abs() < 0.25, "{ratio}");
    }

    #[test]
    fn a_run_that_only_decoded_has_no_costs() {
        assert!(StepCosts::fit(&small_steps()[..8], &[]).is_none());
    }
}
