//! What a step is compared with. The log, the record, the page and every cause use this one baseline.
//!
//! Each cell of shapes settles on its first few steps, and is then the mean of its normal ones. It never follows a slow
//! step, so an incident stays an incident however long it lasts. Only a settled cell can call a step slow. For any other
//! shape there is just a bound on the time that its work could account for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::explain::cost_model::{
    CellKey, Cost, Fit, MAX_CELLS, ROUGH_TOLERANCE, SETTLED_TOLERANCE, Work, cell_key, is_decode_only,
};
use crate::measure::{StepKind, StepShape};
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// A cell settles on the second slowest of this many steps. One step may be a cold start and three may be cut short,
/// and a baseline that is too high corrects itself while one that is too low would accuse healthy steps.
const SETTLING_STEPS: usize = 5;
/// A cell settles again once this many steps in a row are quicker by [`SPEEDUP`], or as many as it has had if fewer.
const RESETTLING_STEPS: usize = 32;
const SPEEDUP: f64 = 1.6;
/// A cell's mean is over at most this many steps, so that a gradual slowdown cannot drag it along.
const MAX_MEAN_STEPS: u32 = 1024;
/// A step is slow only beyond this many times its cell's mean deviation, up to [`MAX_TOLERANCE`] times its time.
const DEVIATIONS: f64 = 4.0;
const MAX_TOLERANCE: f64 = 2.0;
/// A shape with no cell may take this many times the fit, which can be far off between cells.
const FIT_TOLERANCE: f64 = 3.0;
/// A prefill of a new size may take this many times its bound, since kernels change with the size of a batch, and its
/// memory is touched for the first time.
const NEW_PREFILL_TOLERANCE: f64 = 2.5;
/// A step under this share of what is known of its cell did not do its work in that time. An engine that overlaps its
/// steps reports one of no length after every pause.
const MIN_PLAUSIBLE_SHARE: f64 = 0.25;

/// After this many slow steps in a row, shapes with no settled cell are presumed to be slowed too.
const INCIDENT_STEPS: u32 = 3;
/// That lasts this many times as long as the slow steps did, and no longer than [`MAX_PRESUMPTION`].
const PRESUMPTION_RATIO: f64 = 10.0;
const MAX_PRESUMPTION: Nanos = Nanos(600e9);

/// How many of the busiest cells the record keeps.
const STORED_CELLS: usize = 256;

/// What a step of some shape should take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Expected {
    pub time: Nanos,
    /// A step is slow only beyond this.
    pub limit: Nanos,
    /// False if it comes from steps that were all held up, as on a machine that is busy from the start.
    pub is_clean: bool,
}

/// A settled cell as the record keeps it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct StoredCell {
    #[serde(flatten)]
    pub shape: StepShape,
    pub ns: u64,
    pub steps: u32,
    /// False if its steps were all held up. `ns` is then their time less what that was measured to cost.
    pub is_clean: bool,
}

#[derive(Debug)]
struct Reference {
    step: Arc<StepRecord>,
    /// How poor it is. Lower is better: no lag first, and then |ln(its time / the expected time)|.
    fault: (bool, f64),
}

#[derive(Debug, Default)]
struct Cell {
    /// The mean of its normal steps, or until it settles its latest plausible step.
    cost: Option<Cost>,
    /// How many normal steps it has had. It is 0 until it settles.
    steps: u32,
    is_clean: bool,
    /// The mean share of its steps' time that contention was charged with.
    contended_share: f64,
    /// The mean of |ln(a step's time / the expected time)|.
    deviation: f64,
    /// The steps on which it may settle, each with whether it was clean.
    candidates: Vec<(Cost, bool)>,
    /// A step that shows how the time divides among the parts of the critical path.
    reference: Option<Reference>,
}

impl Cell {
    fn settled(&self) -> Option<Cost> {
        self.cost.filter(|_| self.steps > 0)
    }

    /// It starts as wide as for a rough estimate, and narrows as steps confirm the cell.
    fn tolerance(&self) -> f64 {
        let doubt = (ROUGH_TOLERANCE - SETTLED_TOLERANCE) * SETTLING_STEPS as f64 / f64::from(self.steps);
        (SETTLED_TOLERANCE + doubt).max(1.0 + DEVIATIONS * self.deviation).min(MAX_TOLERANCE)
    }

    /// Settles once there are `needed` candidates, and says whether it did.
    fn offer(&mut self, cost: Cost, is_clean: bool, needed: usize) -> bool {
        self.candidates.push((cost, is_clean));
        if self.candidates.len() < needed {
            return false;
        }
        self.candidates.sort_by(|a, b| b.0.ns.total_cmp(&a.0.ns));
        self.cost = Some(self.candidates[needed / SETTLING_STEPS].0);
        self.is_clean = self.candidates.drain(..).all(|(_, is_clean)| is_clean);
        self.steps = SETTLING_STEPS as u32;
        self.deviation = 0.0;
        self.reference = None;
        true
    }

    /// Takes in a step that is not slow, and whose time is `ratio` times the expected one. It says whether it settled again.
    fn follow(&mut self, mean: Cost, cost: Cost, ratio: f64, is_clean: bool) -> bool {
        match (self.is_clean, is_clean) {
            (true, false) => return false,
            (false, true) => return self.offer(cost, true, SETTLING_STEPS),
            _ if ratio < 1.0 / SPEEDUP => return self.offer(cost, is_clean, RESETTLING_STEPS.min(self.steps as usize)),
            _ => self.candidates.clear(),
        }
        self.steps = self.steps.saturating_add(1);
        if self.steps <= MAX_MEAN_STEPS {
            let rate = 1.0 / f64::from(self.steps);
            self.cost =
                Some(Cost { work: mean.work.towards(cost.work, rate), ns: mean.ns + rate * (cost.ns - mean.ns) });
            self.deviation += rate * (ratio.ln().abs() - self.deviation);
        }
        false
    }
}

#[derive(Debug, Default)]
pub(crate) struct Baseline {
    cells: BTreeMap<CellKey, Cell>,
    fit: Fit,
    steps_until_refit: usize,
    /// The cell that each kind of step was last in, which stands in for one with no reference.
    latest_cells: [Option<CellKey>; StepKind::ALL.len()],
    /// The slow steps in a row among those with a settled cell, and how much longer they are presumed to go on.
    slow_steps: u32,
    presumption: Nanos,
}

impl Baseline {
    pub fn restore(stored: &[StoredCell]) -> Self {
        let cell = |stored: &StoredCell| {
            let cost = Some(Cost { work: Work::of(&stored.shape), ns: stored.ns.max(1) as f64 });
            let steps = stored.steps.max(SETTLING_STEPS as u32);
            (cell_key(&stored.shape), Cell { cost, steps, is_clean: stored.is_clean, ..Cell::default() })
        };
        let mut baseline = Self { cells: stored.iter().take(STORED_CELLS).map(cell).collect(), ..Self::default() };
        baseline.refit();
        baseline
    }

    /// The busiest of the cells that have settled.
    pub fn store(&self) -> Vec<StoredCell> {
        let store = |cell: &Cell| {
            let cost = cell.settled()?;
            let ns = if cell.is_clean { cost.ns } else { cost.ns * (1.0 - cell.contended_share) };
            Some(StoredCell { shape: cost.work.rounded(), ns: ns as u64, steps: cell.steps, is_clean: cell.is_clean })
        };
        let mut stored: Vec<StoredCell> = self.cells.values().filter_map(store).collect();
        stored.sort_by_key(|cell| std::cmp::Reverse(cell.steps));
        stored.truncate(STORED_CELLS);
        stored
    }

    /// `None` where the baseline is not sound enough to call a step slow. During an incident a rough estimate is enough,
    /// since the settled shapes have already shown the slowdown.
    pub fn expected(&self, shape: &StepShape) -> Option<Expected> {
        let work = Work::of(shape);
        let Some((cell, mean)) = self.cells.get(&cell_key(shape)).and_then(|cell| Some((cell, cell.settled()?))) else {
            return self.rough(shape).filter(|_| self.is_in_incident());
        };
        let ns = self.scale(mean, work);
        // The fit may not know yet that more work takes longer, so the limit allows for half of the growth in logarithms.
        let limit_ns = ns.max(mean.ns * work.growth_from(mean.work).sqrt()) * cell.tolerance();
        Some(Expected { time: Nanos(ns), limit: Nanos(limit_ns), is_clean: cell.is_clean })
    }

    /// How many normal steps this shape's cell has had, or 0 until it settles.
    pub fn steps_of(&self, shape: &StepShape) -> u32 {
        self.cells.get(&cell_key(shape)).map_or(0, |cell| cell.steps)
    }

    /// The best guess, or `None` for a shape too unlike any that has run.
    pub fn rough(&self, shape: &StepShape) -> Option<Expected> {
        let work = Work::of(shape);
        let of_cell = self.cells.get(&cell_key(shape)).and_then(|cell| cell.cost).map(|cost| self.scale(cost, work));
        let time = Nanos(of_cell.or_else(|| self.fit.reaches(work).then(|| self.fit.ns(work)))?);
        Some(Expected { time, limit: time * ROUGH_TOLERANCE, is_clean: true })
    }

    /// The longest time that may be put down to the work in a shape. It limits only shapes that have no expected time,
    /// and it is zero for an engine's first step, which may compile kernels or touch its weights for the first time.
    pub fn plausible_time(&self, shape: &StepShape) -> Nanos {
        if self.expected(shape).is_some() {
            return Nanos::INFINITY;
        }
        if self.is_in_incident() {
            return Nanos::ZERO;
        }
        let work = Work::of(shape);
        let bounds = self.cells.values().filter_map(|cell| cell.cost).map(|cost| cost.ns * work.growth_from(cost.work));
        let bound = Nanos(bounds.reduce(f64::min).unwrap_or(0.0)) * MAX_TOLERANCE;
        let bound = self.rough(shape).map_or(bound, |rough| bound.min(rough.time * FIT_TOLERANCE));
        if shape.prompt_tokens > 0 { bound * NEW_PREFILL_TOLERANCE } else { bound }
    }

    /// The most that a shape can take when nothing holds it up, going by the cells that settled on clean steps.
    pub fn clean_bound(&self, shape: &StepShape) -> Nanos {
        let work = Work::of(shape);
        let clean = self.cells.values().filter(|cell| cell.is_clean).filter_map(Cell::settled);
        Nanos(clean.map(|cost| cost.ns * work.growth_from(cost.work)).fold(f64::INFINITY, f64::min))
    }

    /// The time of the lightest decode step that has run.
    pub fn lightest_decode(&self) -> Option<Nanos> {
        let mut decodes = self.cells.iter().filter(|(key, _)| is_decode_only(key));
        decodes.find_map(|(_, cell)| Some(Nanos(cell.cost?.ns)))
    }

    /// The least that a decode step takes, once one shape of them has settled: that shape's time, or a lone row's if less.
    pub fn min_decode(&self) -> Option<Nanos> {
        let lightest = self.cells.iter().filter(|(key, _)| is_decode_only(key)).find_map(|(_, cell)| cell.settled())?;
        let lone = self.rough(&StepShape { decode_rows: 1, ..StepShape::default() });
        Some(lone.map_or(Nanos::INFINITY, |lone| lone.time).min(Nanos(lightest.ns)))
    }

    /// A step of this kind and shape as it should be: a reference step, scaled to the estimated time.
    pub fn typical_step(&self, kind: StepKind, shape: &StepShape) -> Option<StepRecord> {
        let time = self.rough(shape)?.time;
        let reference_of = |key: CellKey| self.cells.get(&key)?.reference.as_ref();
        let reference = reference_of(cell_key(shape)).or_else(|| reference_of(self.latest_cells[kind as usize]?))?;
        Some(reference.step.scaled_to(time.0.round() as u64))
    }

    /// Takes in a step whose time was `time` without its stalls and its ranks' lag, and of which contention cost
    /// `contended`. It `is_clean` if nothing is known to have held it up.
    pub fn learn(&mut self, step: &Arc<StepRecord>, time: Nanos, contended: Nanos, is_clean: bool) {
        let key = cell_key(&step.shape);
        let cost = Cost { work: Work::of(&step.shape), ns: time.0.max(1.0) };
        let settled = self.cells.get(&key).and_then(Cell::settled);
        let expected = self.expected(&step.shape);
        let is_slow = expected.is_some_and(|expected| time > expected.limit);
        let was_in_incident = self.is_in_incident();
        self.follow_incident(time, settled.is_some(), expected.filter(|_| is_clean));
        if is_slow || (settled.is_none() && was_in_incident) {
            return;
        }
        if self.cells.len() >= MAX_CELLS && !self.cells.contains_key(&key) {
            return;
        }

        let is_plausible = settled.is_some() || self.is_plausible(&step.shape, time);
        let cell = self.cells.entry(key).or_default();
        let weight = 1.0 / f64::from(cell.steps.min(MAX_MEAN_STEPS) + cell.candidates.len() as u32 + 1);
        cell.contended_share += weight * (contended.share_of(time).min(1.0) - cell.contended_share);
        let has_changed = if let Some((mean, expected)) = settled.zip(expected) {
            cell.follow(mean, cost, Nanos(cost.ns).share_of(expected.time), is_clean)
        } else {
            cell.cost = if is_plausible { Some(cost) } else { cell.cost };
            cell.offer(cost, is_clean, SETTLING_STEPS) || is_plausible
        };
        if let Some(own) = cell.cost.filter(|_| is_plausible) {
            let fault = (time.whole() < step.wall_ns, (step.wall_ns.max(1) as f64 / own.ns).ln().abs());
            if cell.reference.as_ref().is_none_or(|current| fault <= current.fault) {
                cell.reference = Some(Reference { step: Arc::clone(step), fault });
            }
            self.latest_cells[step.kind as usize] = Some(key);
        }
        // A refit for every so many steps as there are cells keeps the cost for each step constant.
        match self.steps_until_refit.checked_sub(1).filter(|_| !has_changed) {
            Some(steps) => self.steps_until_refit = steps,
            None => self.refit(),
        }
    }

    fn is_in_incident(&self) -> bool {
        self.slow_steps >= INCIDENT_STEPS && self.presumption > Nanos::ZERO
    }

    /// `expected` is `None` if the step's time says nothing of the engine's speed.
    fn follow_incident(&mut self, time: Nanos, is_settled: bool, expected: Option<Expected>) {
        match (is_settled, expected.map(|expected| time > expected.limit)) {
            (true, Some(true)) => {
                self.slow_steps = self.slow_steps.saturating_add(1);
                self.presumption = (self.presumption + time * PRESUMPTION_RATIO).min(MAX_PRESUMPTION);
            }
            (true, Some(false)) => {
                self.slow_steps = 0;
                self.presumption = Nanos::ZERO;
            }
            (false, Some(false)) => self.presumption = (self.presumption / 2.0 - time).max(Nanos::ZERO),
            _ => self.presumption = (self.presumption - time).max(Nanos::ZERO),
        }
    }

    /// Whether a step of a shape with no settled cell may stand as the estimate for it.
    fn is_plausible(&self, shape: &StepShape, time: Nanos) -> bool {
        let Some(quickest_ns) = self.cells.values().filter_map(|cell| Some(cell.cost?.ns)).reduce(f64::min) else {
            return true;
        };
        time >= Nanos(quickest_ns) * MIN_PLAUSIBLE_SHARE && time <= self.plausible_time(shape)
    }

    /// However poor the fit, the result stays within what the difference in work allows.
    fn scale(&self, known: Cost, work: Work) -> f64 {
        let fitted = self.fit.scale(known, work);
        fitted.clamp(known.ns / known.work.growth_from(work), known.ns * work.growth_from(known.work))
    }

    fn refit(&mut self) {
        let weight = |cell: &Cell| cell.steps.clamp(1, SETTLING_STEPS as u32);
        self.fit = Fit::new(self.cells.values().filter_map(|cell| Some((cell.cost?, weight(cell)))));
        self.steps_until_refit = self.cells.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::explain::cost_model::testing::{MS, shape, traffic, true_ns};
    use crate::measure::{DecodeStepTiming, StepReport};

    impl Baseline {
        fn run(&mut self, steps: usize, shape: StepShape, ms: f64) {
            let report = StepReport { wall_ns: (ms * MS) as u64, ..StepReport::new(0, StepKind::Decode, 1, 1) };
            let mut step = StepRecord::premerged(0, &report, DecodeStepTiming::new());
            step.shape = shape;
            let step = Arc::new(step);
            (0..steps).for_each(|_| self.learn(&step, Nanos(ms * MS), Nanos::ZERO, true));
        }

        fn expected_ms(&self, shape: StepShape) -> Option<f64> {
            self.expected(&shape).map(|expected| (expected.time.0 / MS).round())
        }
    }

    #[test]
    fn varied_traffic_with_stalls_is_predicted_within_a_tenth_and_only_the_stalls_are_slow() {
        let mut baseline = Baseline::default();
        let mut errors = Vec::new();
        for (step, shape) in traffic(3_000).enumerate() {
            let stalls = step % 50 == 49;
            let ns = true_ns(&shape) * if stalls { 20.0 } else { 1.0 };
            if let Some(expected) = baseline.expected(&shape) {
                assert_eq!(ns > expected.limit.0, stalls, "step {step}: {shape:?}");
                errors.push((expected.time.0 / true_ns(&shape) - 1.0).abs());
            }
            baseline.run(1, shape, ns / MS);
        }
        errors.sort_by(f64::total_cmp);
        assert!(errors.len() > 2_000 && errors[errors.len() * 9 / 10] < 0.1, "{errors:?}");
    }

    #[test]
    fn a_shape_that_has_not_settled_is_never_slow_and_is_learnt_however_poor_the_fit() {
        let mut baseline = Baseline::default();
        baseline.run(50, shape(4, 0, 10), 10.0);
        baseline.run(4, shape(6, 0, 10), 90.0);
        assert_eq!(baseline.expected_ms(shape(6, 0, 10)), None);
        assert!(baseline.plausible_time(&shape(6, 0, 10)) < Nanos(90.0 * MS));
        baseline.run(1, shape(6, 0, 10), 90.0);
        assert_eq!(baseline.expected_ms(shape(6, 0, 10)), Some(90.0));
    }

    #[test]
    fn a_long_prefill_may_cost_more_for_each_token_than_a_short_one_but_not_any_time() {
        let mut baseline = Baseline::default();
        baseline.run(3, shape(0, 8, 8), 2.0);
        let plausible_ms = baseline.plausible_time(&shape(0, 400, 8)).0 / MS;
        assert!((300.0..1_000.0).contains(&plausible_ms), "{plausible_ms}");
    }

    #[test]
    fn one_step_of_no_length_changes_nothing_whenever_it_comes() {
        for steps_before in [1, 2, 3, 4, 200] {
            let mut baseline = Baseline::default();
            baseline.run(steps_before, shape(1, 0, 100), 20.0);
            for shape in [shape(1, 0, 100), shape(2, 0, 100)] {
                baseline.run(1, shape, 0.2);
                assert!(baseline.rough(&shape).unwrap().time.0 > 19.9 * MS, "{steps_before} steps, then {shape:?}");
            }
        }
    }

    #[test]
    fn a_slow_start_is_forgotten_and_a_slowdown_never_becomes_the_baseline_however_it_comes() {
        let lone = shape(1, 0, 100);
        let mut baseline = Baseline::default();
        baseline.run(7, lone, 300.0);
        baseline.run(7, lone, 10.0);
        assert_eq!(baseline.expected_ms(lone), Some(10.0));
        baseline.run(2_000, lone, 10.0);
        (100..300).for_each(|tenths| baseline.run(200, lone, f64::from(tenths) / 10.0));
        assert_eq!(baseline.expected_ms(lone), Some(10.0));
    }

    #[test]
    fn a_shape_that_first_runs_during_an_incident_does_not_settle_on_it() {
        let mut baseline = Baseline::default();
        baseline.run(50, shape(4, 0, 10), 10.0);
        baseline.run(20, shape(4, 0, 10), 60.0);
        baseline.run(100, shape(6, 0, 10), 70.0);
        assert!(baseline.expected(&shape(6, 0, 10)).unwrap().limit < Nanos(70.0 * MS));
        baseline.run(20, shape(6, 0, 10), 12.0);
        assert_eq!(baseline.expected_ms(shape(6, 0, 10)), Some(12.0));
    }

    #[test]
    fn a_shape_whose_steps_vary_gets_a_wider_limit() {
        let limit_ms = |times: [f64; 4]| {
            let mut baseline = Baseline::default();
            times.into_iter().cycle().take(400).for_each(|ms| baseline.run(1, shape(1, 0, 10), ms));
            (baseline.expected(&shape(1, 0, 10)).unwrap().limit.0 / MS).round()
        };
        assert_eq!([limit_ms([10.0; 4]), limit_ms([8.0, 12.0, 8.0, 12.0])], [13.0, 18.0]);
    }
}
