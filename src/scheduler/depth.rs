//! Choosing how many tokens each row drafts.
//!
//! A row whose drafts are right at the rate `a` gets `1 + a + … + aᵏ` tokens from a step at depth `k`. Drafts make the
//! step longer for every row, so the depths are those with the least time per token, summed over the rows:
//!
//! ```text
//! (the step's time with the drafts + the drafter's time) × Σ 1 / a row's expected tokens
//! ```

use stepwatch_timing::{Nanos, StepPredictor, StepShape};

use super::acceptance::Acceptance;
use super::batch::Running;
use super::plan::with_decode;
use super::pool::Limits;
use crate::backend::{Depths, MAX_DEPTH, MAX_DRAFTERS, Sampled};

/// The acceptance that is assumed where nothing is known. It is high, since only drafts that are tried can be measured.
const HOPED_ACCEPTANCE: f64 = 0.85;
/// Drafts must promise this much, which is more than the cost model's usual error.
const MIN_GAIN: f64 = 1.04;
/// No draft is taken to cost less than this share of a row without drafts.
const MIN_DRAFT_SHARE: f64 = 0.02;
/// Until a decode step has been timed, drafts are expected to pay for this many sequences or fewer.
const SMALL_BATCH: usize = 4;
/// A drafter's cost is the median of this many steps, so that a stall or a catch-up leaves it alone.
const COST_STEPS: usize = 5;
/// The cost of a drafter that is not in use fades over this many steps, in case it was measured at a bad time.
const COST_MEMORY_STEPS: f64 = 2048.0;

/// What each drafter did in one step.
#[derive(Debug, Default)]
pub(crate) struct DraftWork {
    tokens: [usize; MAX_DRAFTERS],
    time: [Nanos; MAX_DRAFTERS],
    model_tokens: usize,
}

impl DraftWork {
    pub fn of(results: &[Sampled]) -> Self {
        let mut work = Self::default();
        for verification in results.iter().filter_map(|result| result.verification.as_ref()) {
            work.tokens[verification.drafter] += verification.drafts.len();
            work.time[verification.drafter] += verification.drafting.into();
            work.model_tokens += if verification.is_by_model { verification.drafts.len() } else { 0 };
        }
        work
    }

    pub fn tokens(&self) -> usize {
        self.tokens.iter().sum()
    }

    /// How many of the tokens a model drafted.
    pub fn model_tokens(&self) -> usize {
        self.model_tokens
    }

    pub fn time(&self) -> Nanos {
        self.time.into_iter().sum()
    }
}

/// What has been measured of one drafter, over all requests.
#[derive(Debug, Default)]
struct DrafterRecord {
    acceptance: Acceptance,
    /// Its time for each token in its latest steps, the newest last.
    token_times: [Nanos; COST_STEPS],
}

impl DrafterRecord {
    fn token_time(&self) -> Nanos {
        let mut times = self.token_times;
        *times.select_nth_unstable_by(COST_STEPS / 2, Nanos::total_cmp).1
    }

    /// A new request may be unlike the others, so it starts halfway between their acceptance and the hoped one.
    fn prior(&self) -> f64 {
        self.acceptance.rate(HOPED_ACCEPTANCE).midpoint(HOPED_ACCEPTANCE)
    }
}

#[derive(Debug, Default)]
pub(super) struct DepthPlanner {
    /// It predicts steps without their drafters' time.
    steps: StepPredictor,
    drafters: [DrafterRecord; MAX_DRAFTERS],
}

impl DepthPlanner {
    /// The depths of a step that decodes `rows` and may be made longer by `time_limit`.
    pub fn plan(&self, limits: &Limits, rows: &[&Running], time_limit: Nanos) -> Vec<Depths> {
        let mut all = vec![Depths::default(); rows.len()];
        // Each row takes one drafter, so in a batch of several the drafters share the limits.
        let sharers = limits.drafters.min(rows.len()).max(1);
        let time_limit = time_limit.min(self.time_within_itl(rows));
        let max_tokens = (limits.step_tokens - rows.len()) / sharers;
        for drafter in 0..limits.drafters {
            let depths = match limits.draft_depth {
                Some(depth) => rows.iter().map(|row| depth.min(max_depth(row)).min(max_tokens / rows.len())).collect(),
                None => self.best_depths(drafter, rows, max_tokens, time_limit / sharers as f64),
            };
            all.iter_mut().zip(depths).for_each(|(row, depth)| row[drafter] = depth);
        }
        all
    }

    /// The greatest depth that each drafter is likely to get, once all of `running` decode.
    pub fn expected(&self, limits: &Limits, running: &[Running]) -> Depths {
        let rows: Vec<&Running> = running.iter().collect();
        if limits.draft_depth.is_none() && !self.steps.knows(&decode_shape(&rows)) {
            return [usize::from(rows.len() <= SMALL_BATCH); MAX_DRAFTERS];
        }
        let all = self.plan(limits, &rows, Nanos::INFINITY);
        std::array::from_fn(|drafter| all.iter().map(|depths| depths[drafter]).fold(0, usize::max))
    }

    pub fn note(&mut self, drafter: usize, is_right: bool) {
        self.drafters[drafter].acceptance.note(is_right);
    }

    /// Learns from a step, and gives how much its drafts were expected to add to it.
    pub fn observe(&mut self, shape: &StepShape, drafts: &DraftWork, wall: Nanos) -> Nanos {
        let mut plain = *shape;
        plain.draft_tokens = 0;
        let mut expected = self.time_to_verify(&plain, shape.draft_tokens);
        self.steps.observe(shape, (wall - drafts.time()).whole());
        for (record, (&tokens, &time)) in self.drafters.iter_mut().zip(drafts.tokens.iter().zip(&drafts.time)) {
            expected += record.token_time() * tokens as f64;
            if tokens > 0 {
                record.token_times.rotate_left(1);
                record.token_times[COST_STEPS - 1] = time / tokens as f64;
            } else {
                record.token_times = record.token_times.map(|time| time - time / COST_MEMORY_STEPS);
            }
        }
        expected
    }

    /// Drafts make a gap longer, so they get only what the tightest `itl` leaves, even if the policy does not hold it.
    fn time_within_itl(&self, rows: &[&Running]) -> Nanos {
        let itl = rows.iter().map(|row| row.sequence.slo.targets.itl).fold(Nanos::INFINITY, Nanos::min);
        itl / self.steps.headroom() - Nanos(self.steps.predict_ns(&decode_shape(rows)))
    }

    /// Adds drafts in the order of what they save, and keeps the best of the steps on the way.
    fn best_depths(&self, drafter: usize, rows: &[&Running], max_tokens: usize, time_limit: Nanos) -> Vec<usize> {
        let mut depths = vec![0; rows.len()];
        let shape = decode_shape(rows);
        if !self.steps.knows(&shape) {
            return depths;
        }
        let record = &self.drafters[drafter];
        let mut savings: Vec<(f64, usize)> = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            let rate = row.sequence.acceptance[drafter].rate(record.prior());
            savings.extend(steps_saved(rate).take(max_depth(row)).map(|saving| (saving, index)));
        }
        savings.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));

        let plain = Nanos(self.steps.predict_ns(&shape));
        let token_time = record.token_time();
        let mut steps_per_token = rows.len() as f64;
        let mut best_count = 0;
        let mut best_time = plain * steps_per_token / MIN_GAIN;
        for (count, (saving, _)) in (1..=max_tokens).zip(&savings) {
            steps_per_token -= saving;
            let added = self.time_to_verify(&shape, count) + token_time * count as f64;
            let time = (plain + added) * steps_per_token;
            if time < best_time && added <= time_limit {
                best_count = count;
                best_time = time;
            }
        }
        savings[..best_count].iter().for_each(|&(_, row)| depths[row] += 1);
        depths
    }

    /// How much `drafts` add to a step of the shape `plain`.
    fn time_to_verify(&self, plain: &StepShape, drafts: usize) -> Nanos {
        if drafts == 0 {
            return Nanos::ZERO;
        }
        let mut shape = *plain;
        shape.draft_tokens = drafts;
        let plain_ns = self.steps.predict_ns(plain);
        let row_ns = plain_ns / plain.decode_rows as f64;
        let added_ns = if self.steps.has_measured(&shape) {
            self.steps.predict_ns(&shape) - plain_ns
        } else {
            self.untried_draft_ns(plain, plain_ns) * drafts as f64
        };
        Nanos(added_ns.max(MIN_DRAFT_SHARE * row_ns * drafts as f64))
    }

    /// A draft is guessed to cost as much as a prompt's token, but a few short or cold prompts misjudge that. So in a small
    /// batch it is cheap enough to be tried, and in a large one it is no cheaper than the rows that filled the batch.
    fn untried_draft_ns(&self, plain: &StepShape, plain_ns: f64) -> f64 {
        let rows = plain.decode_rows;
        let position = plain.decode_context as usize / rows;
        let token_ns = self.steps.prompt_ns(position..position + 1);
        if rows <= SMALL_BATCH {
            return token_ns.min(plain_ns / (rows + 1) as f64);
        }
        let mut lone = *plain;
        lone.decode_rows = 1;
        token_ns.max((plain_ns - self.steps.predict_ns(&lone)) / (rows - 1) as f64)
    }
}

fn decode_shape(rows: &[&Running]) -> StepShape {
    rows.iter().map(|row| row.sequence.tokens().len() - 1).fold(StepShape::default(), with_decode)
}

/// A step gives one token more than its drafts, and no more than the request may still have.
fn max_depth(row: &Running) -> usize {
    MAX_DEPTH.min(row.sequence.max_len.saturating_sub(row.sequence.tokens().len() + 1))
}

/// By how much each further draft lowers a row's steps per token, which start at 1.
fn steps_saved(rate: f64) -> impl Iterator<Item = f64> {
    let chances = std::iter::successors(Some(rate), move |chance| Some(chance * rate));
    chances.scan(1.0, |tokens: &mut f64, chance| {
        let before = tokens.recip();
        *tokens += chance;
        Some(before - tokens.recip())
    })
}
