//! Choosing a token from a row of logits, without sorting the vocabulary.

use crate::backend::cpu::simd::math::exp;
use crate::backend::cpu::simd::{LANES, Lanes, Portable, Vector};
use crate::backend::{Logprobs, Sample, Sampled, Sampling};

/// Weights run from 0 to 1, so these top bits put one into one of about a thousand ordered buckets.
const BUCKET_SHIFT: u32 = 20;
const BUCKETS: usize = (1f32.to_bits() >> BUCKET_SHIFT) as usize + 1;

/// Samples on the host as [`Sampling`] describes. Any backend with logits in host memory can use it.
#[derive(Debug, Default)]
pub struct Sampler {
    /// The logits after bias and penalties, then the weights made from them.
    scores: Vec<f32>,
    candidates: Vec<f32>,
}

impl Sampler {
    /// A sampler with empty buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses from one logit for each token of the vocabulary. Negative infinity rules a token
    /// out; a NaN, or no finite maximum, gives [`Sampled::NO_TOKEN`].
    pub fn sample(&mut self, logits: &[f32], sample: &Sample) -> Sampled {
        let options = &*sample.options;
        let Some(largest) = finite_maximum(logits) else { return Sampled::new(Sampled::NO_TOKEN) };
        let is_plain = options.logit_bias.is_empty() && !options.has_penalties() && sample.allowed.is_none();
        let token = if let Some(target) = sample.target {
            Some(target as usize)
        } else if options.is_greedy() && is_plain {
            Some(first_equal(logits, largest))
        } else {
            self.choose(logits, sample)
        };
        let Some(token) = token else { return Sampled::new(Sampled::NO_TOKEN) };
        Sampled {
            token: token as u32,
            logprobs: options.logprobs.map(|alternatives| self.logprobs(logits, largest, token, alternatives)),
            logits: options.return_logits.then(|| logits.to_vec()),
            rank: sample.target.map(|_| rank(logits, token)),
            verification: None,
        }
    }

    fn choose(&mut self, logits: &[f32], sample: &Sample) -> Option<usize> {
        let options = &*sample.options;
        logits.clone_into(&mut self.scores);
        apply_bias_and_penalties(&mut self.scores, sample);
        sample.allowed.iter().for_each(|mask| mask.apply(&mut self.scores));
        let largest = finite_maximum(&self.scores)?;
        if options.is_greedy() {
            return Some(first_equal(&self.scores, largest));
        }

        if (1..self.scores.len()).contains(&options.top_k) {
            self.keep_top_k(options.top_k);
        }
        exponentiate(&mut self.scores, largest, options.temperature.recip());
        let mut floor = options.min_p.max(f32::MIN_POSITIVE);
        if options.top_p < 1.0 {
            floor = self.top_p_threshold(floor, f64::from(options.top_p) * total(&self.scores, floor));
        }
        Some(inverse_cdf(&self.scores, floor, sample.draw))
    }

    /// It compares scores and not weights, since at a high temperature the weights round to the same number.
    fn keep_top_k(&mut self, count: usize) {
        self.candidates.clone_from(&self.scores);
        let kth_largest = *self.candidates.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1;
        self.scores.iter_mut().for_each(|score| *score = if *score < kth_largest { f32::NEG_INFINITY } else { *score });
    }

    /// The weight at which those from the largest down first add up to `goal`; or `floor`, if those
    /// from there up never do.
    fn top_p_threshold(&mut self, floor: f32, goal: f64) -> f32 {
        let bucket = |weight: f32| ((weight.to_bits() >> BUCKET_SHIFT) as usize).min(BUCKETS - 1);
        let kept = || self.scores.iter().copied().filter(|&weight| weight >= floor);
        let mut buckets = [0.0; BUCKETS];
        kept().for_each(|weight| buckets[bucket(weight)] += f64::from(weight));

        let mut sum = 0.0;
        let mut reaches = |more: f64| {
            let reached = sum + more >= goal;
            sum += if reached { 0.0 } else { more };
            reached
        };
        let Some(border) = buckets.iter().rposition(|&more| reaches(more)) else { return floor };
        self.candidates.clear();
        self.candidates.extend(self.scores.iter().filter(|&&weight| bucket(weight) == border && weight >= floor));
        self.candidates.sort_unstable_by(|a, b| b.total_cmp(a));
        let last = self.candidates.last();
        *self.candidates.iter().find(|&&weight| reaches(f64::from(weight))).or(last).unwrap_or(&floor)
    }

    fn logprobs(&mut self, logits: &[f32], largest: f32, chosen: usize, alternatives: usize) -> Logprobs {
        logits.clone_into(&mut self.scores);
        exponentiate(&mut self.scores, largest, 1.0);
        let log_total = total(&self.scores, 0.0).ln() as f32;
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(alternatives + 1);
        for (&logit, token) in logits.iter().zip(0..) {
            if top.len() < alternatives || top.last().is_some_and(|&(_, worst)| logit > worst) {
                top.insert(top.partition_point(|&(_, better)| better >= logit), (token, logit));
                top.truncate(alternatives);
            }
        }
        top.iter_mut().for_each(|(_, logit)| *logit = *logit - largest - log_total);
        Logprobs { chosen: logits[chosen] - largest - log_total, top }
    }
}

/// The token's rank by logit. It counts from 1, and puts the lower id first among equal logits.
fn rank(logits: &[f32], token: usize) -> u32 {
    let own = logits[token];
    let ahead_with_lower_id = logits[..token].iter().filter(|&&logit| logit >= own).count();
    let ahead_with_higher_id = logits[token..].iter().filter(|&&logit| logit > own).count();
    (1 + ahead_with_lower_id + ahead_with_higher_id) as u32
}

/// Applies the bias and the penalties, keeping finite logits finite.
fn apply_bias_and_penalties(logits: &mut [f32], sample: &Sample) {
    let Sampling { logit_bias, repetition_penalty, frequency_penalty, presence_penalty, .. } = &*sample.options;
    let mut change = |token: u32, new: &dyn Fn(f32) -> f32| {
        if let Some(logit) = logits.get_mut(token as usize).filter(|logit| logit.is_finite()) {
            *logit = new(*logit).clamp(f32::MIN, f32::MAX);
        }
    };
    logit_bias.iter().for_each(|&(token, bias)| change(token, &|logit| logit + bias));
    for seen in &sample.seen {
        let penalty =
            frequency_penalty * seen.generated as f32 + if seen.generated > 0 { *presence_penalty } else { 0.0 };
        change(
            seen.token,
            &|logit| if logit > 0.0 { logit / repetition_penalty } else { logit * repetition_penalty } - penalty,
        );
    }
}

fn finite_maximum(values: &[f32]) -> Option<f32> {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    let mut unordered = [0u32; LANES];
    let mut take = |values: &[f32]| {
        for ((lane, unordered), &value) in lanes.iter_mut().zip(&mut unordered).zip(values) {
            *lane = if value > *lane { value } else { *lane };
            *unordered |= u32::from(value.is_nan());
        }
    };
    let (vectors, rest) = values.as_chunks::<LANES>();
    vectors.iter().for_each(|vector| take(vector));
    take(rest);
    Some(Portable.load(&lanes).largest()).filter(|largest| largest.is_finite() && unordered == [0; LANES])
}

fn first_equal(values: &[f32], wanted: f32) -> usize {
    // Whole chunks are compared without a branch, which the compiler vectorises.
    let passed = values.chunks_exact(64).take_while(|chunk| !chunk.iter().fold(false, |any, &x| any | (x == wanted)));
    let start = passed.count() * 64;
    start + values[start..].iter().position(|&value| value == wanted).expect("it is their maximum")
}

/// Turns scores into weights, the largest of which is 1.
fn exponentiate(scores: &mut Vec<f32>, largest: f32, inverse_temperature: f32) {
    scores.resize(scores.len().next_multiple_of(LANES), f32::NEG_INFINITY);
    for scores in scores.as_chunks_mut().0 {
        *scores =
            exp(Portable, (Portable.load(scores) - Portable.splat(largest)) * Portable.splat(inverse_temperature))
                .to_array();
    }
}

/// The sum of the weights from `floor` up.
fn total(weights: &[f32], floor: f32) -> f64 {
    weights.as_chunks().0.iter().map(|weights| vector_total(weights, floor)).sum()
}

#[inline(always)]
fn vector_total(weights: &[f32; LANES], floor: f32) -> f64 {
    Portable.load(&weights.map(|weight| if weight >= floor { weight } else { 0.0 })).sum().into()
}

/// The first token at which the weights from `floor` up add up to more than `draw` of their total.
fn inverse_cdf(weights: &[f32], floor: f32, draw: f32) -> usize {
    let goal = f64::from(draw) * total(weights, floor);
    let mut sum = 0.0;
    let passed = weights.as_chunks().0.iter().map(|weights| vector_total(weights, floor)).take_while(|more| {
        let short = sum + more <= goal;
        sum += if short { *more } else { 0.0 };
        short
    });
    let start = passed.count() * LANES;
    let mut chosen = start;
    for token in (start..start + LANES).filter(|&token| weights[token] >= floor) {
        chosen = token;
        sum += f64::from(weights[token]);
        if sum > goal {
            break;
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::backend::SeenToken;

    fn sample(logits: &[f32], options: Sampling, draw: f32, seen: &[(u32, u32)]) -> Sampled {
        let mut sample = Sample::new(Arc::new(options), draw);
        sample.seen = seen.iter().map(|&(token, generated)| SeenToken { token, generated }).collect();
        Sampler::new().sample(logits, &sample)
    }

    /// Each token's probability, by sorting.
    fn by_sorting(logits: &[f32], options: &Sampling) -> Vec<f64> {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights: Vec<f64> =
            logits.iter().map(|logit| f64::from((logit - largest) / options.temperature).exp()).collect();
        let mut sorted: Vec<f64> = weights.iter().copied().filter(|&weight| weight >= options.min_p.into()).collect();
        sorted.sort_by(|a, b| b.total_cmp(a));
        if let Some(&kth) = sorted.get(options.top_k.wrapping_sub(1)) {
            sorted.retain(|&weight| weight >= kth);
        }
        let goal = f64::from(options.top_p) * sorted.iter().sum::<f64>();
        let last = (0..sorted.len()).find(|&last| sorted[..=last].iter().sum::<f64>() >= goal).unwrap();
        let kept: Vec<f64> = weights.iter().map(|&weight| if weight >= sorted[last] { weight } else { 0.0 }).collect();
        kept.iter().map(|weight| weight / kept.iter().sum::<f64>()).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn the_draw_lands_where_a_full_sort_puts_it(
            quarters in prop::collection::vec(-20..20i8, 1..200),
            temperature in 0.2..3f32,
            top_k in prop_oneof![Just(0), 1..50usize],
            top_p in prop_oneof![Just(1f32), Just(0f32), 0.0..1f32],
            min_p in prop_oneof![Just(0f32), 0.0..1f32],
            draw in 0.0..1f32,
        ) {
            let logits: Vec<f32> = quarters.iter().map(|&quarter| f32::from(quarter) / 4.0).collect();
            let options = Sampling { temperature, top_k, top_p, min_p, ..Sampling::default() };
            let shares = by_sorting(&logits, &options);
            let token = sample(&logits, options, draw, &[]).token as usize;
            let before: f64 = shares[..token].iter().sum();
            prop_assert!(shares[token] > 0.0 && (before - 1e-5..before + shares[token] + 1e-5).contains(&draw.into()));
        }
    }

    #[test]
    fn top_k_holds_at_any_temperature() {
        let options = Sampling { temperature: 1e30, top_k: 1, ..Sampling::default() };
        assert_eq!(sample(&[1.0, 3.0, 2.0], options, 0.0, &[]).token, 1);
    }

    #[test]
    fn bias_and_each_penalty_change_the_greedy_choice() {
        let choice = |change: fn(&mut Sampling)| {
            let mut options = Sampling::default();
            change(&mut options);
            sample(&[4.0, 3.5, 3.0, 2.9], options, 0.0, &[(0, 2), (1, 1), (2, 0)]).token
        };
        assert_eq!(choice(|_| ()), 0);
        assert_eq!(choice(|options| options.frequency_penalty = 0.6), 2);
        assert_eq!(choice(|options| options.presence_penalty = 0.6), 0);
        assert_eq!(choice(|options| options.presence_penalty = 1.1), 2);
        assert_eq!(choice(|options| options.repetition_penalty = 1.5), 3);
        assert_eq!(choice(|options| options.repetition_penalty = f32::MIN_POSITIVE), 0);
        assert_eq!(choice(|options| options.logit_bias = vec![(1, 0.6)]), 1);
    }

    #[test]
    fn logprobs_are_the_models_own_with_the_lower_id_first_among_equals() {
        let options = Sampling { logprobs: Some(3), logit_bias: vec![(3, 100.0)], ..Sampling::default() };
        let Logprobs { chosen, top } = sample(&[2f32, 4.0, 2.0, 2.0].map(f32::ln), options, 0.0, &[]).logprobs.unwrap();
        assert_eq!(top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 0, 2]);
        assert!((chosen.exp() - 0.2).abs() < 1e-6 && (top[0].1.exp() - 0.4).abs() < 1e-6);
    }

    #[test]
    fn a_target_is_scored_and_ranked_in_the_order_of_the_alternatives() {
        let options = Arc::new(Sampling { logprobs: Some(0), ..Sampling::default() });
        let scored = [0, 1, 2, 3].map(|target| {
            let sample = Sample { target: Some(target), ..Sample::new(Arc::clone(&options), 0.0) };
            Sampler::new().sample(&[2f32, 5.0, 2.0, 1.0].map(f32::ln), &sample).into_scored().unwrap()
        });
        let percent = scored.map(|token| (token.id, token.rank, (token.logprobs.chosen.exp() * 100.0).round()));
        assert_eq!(percent, [(0, 2, 20.0), (1, 1, 50.0), (2, 3, 20.0), (3, 4, 10.0)]);
    }

    #[test]
    fn only_logits_with_a_finite_maximum_and_no_nan_give_a_token() {
        let hot = || Sampling { temperature: f32::MAX, ..Sampling::default() };
        assert_eq!(sample(&[f32::NEG_INFINITY, 1.0], hot(), 0.0, &[]).token, 1);
        for logits in [[1.0, f32::NAN], [f32::INFINITY, 1.0], [f32::NEG_INFINITY; 2]] {
            assert_eq!(sample(&logits, hot(), 0.0, &[]).token, Sampled::NO_TOKEN);
        }
    }
}
