//! A mixture of experts. Tokens are grouped by expert, so a step reads each chosen expert once.

use half::bf16;

use super::activations::{ACTIVATIONS, Activations};
use super::matmul::{Formats, Matrix, Mixture, Multiplier, PackedWeights, RowGroup};
use super::ops::Routing;
use super::runtime::{ThreadPool, nth};
use super::simd::math::{vectors, vectors_mut};
use super::simd::{Simd, Vector};
use crate::backend::BackendError;
use crate::model::ExpertShape;

/// The number of router rows that one task scores.
const ROUTER_ROWS: usize = 16;

pub struct Experts<S> {
    simd: S,
    shape: ExpertShape,
    hidden: usize,
    scores: Activations,
    routing: Routing,
    /// `multiplier`, `mixed` and `outputs` have a row for each assignment of a token to an expert.
    multiplier: Multiplier<S>,
    mixed: Activations,
    outputs: Activations,
}

impl<S: Simd> Experts<S> {
    pub fn new(
        simd: S,
        formats: &Formats,
        shape: &ExpertShape,
        hidden: usize,
        tokens: usize,
    ) -> Result<Self, BackendError> {
        let rows = tokens * shape.per_token();
        Ok(Self {
            simd,
            shape: shape.clone(),
            hidden,
            scores: Activations::new(tokens, shape.total())?,
            routing: Routing::default(),
            multiplier: Multiplier::new(simd, formats, rows, hidden.max(shape.widest()), ACTIVATIONS)?,
            mixed: Activations::new(rows, shape.widest())?,
            outputs: Activations::new(rows, hidden)?,
        })
    }

    /// Routes the tokens in `normed`, and writes the weighted sum of their experts' outputs to `branch`.
    pub fn mix(
        &mut self,
        store: &PackedWeights,
        mixture: &Mixture,
        tokens: usize,
        normed: &Activations,
        branch: &mut Activations,
    ) {
        let Self { simd, shape, hidden, scores, routing, multiplier, mixed, outputs } = self;
        score(*simd, &store.threads, &mixture.router, *hidden, tokens, normed, scores);
        routing.route(shape, (0..tokens).map(|token| scores.row(token)));

        let gate_up_groups = row_groups(&mixture.gates_and_ups, routing);
        multiplier.multiply(store, &gate_up_groups, &|row| normed.row(routing.tokens[row]), mixed.disjoint_rows());
        multiplier.multiply(
            store,
            &row_groups(&mixture.downs, routing),
            &|row| mixed.row(row),
            outputs.disjoint_rows(),
        );

        sum_outputs(*simd, &store.threads, routing, tokens, outputs, branch);
    }
}

fn row_groups<'a>(matrices: &'a [Matrix], routing: &Routing) -> Vec<RowGroup<'a>> {
    matrices.iter().zip(routing.counts.iter().copied()).filter(|&(_, rows)| rows > 0).collect()
}

/// `scores[token] = router · normed[token]`.
fn score<S: Simd>(
    simd: S,
    threads: &ThreadPool,
    router: &[bf16],
    hidden: usize,
    tokens: usize,
    normed: &Activations,
    scores: &mut Activations,
) {
    let parts = router.len().div_ceil(ROUTER_ROWS * hidden);
    let scores = scores.disjoint_rows();
    threads.run(parts * tokens, |task| {
        let part = task / tokens;
        let token = task % tokens;
        let input = vectors(normed.row(token));
        // SAFETY: each task has its own part of a token's row.
        let scores = unsafe { scores.part(token, nth(part, ROUTER_ROWS)) };
        simd.enable(
            #[inline(always)]
            || {
                for (score, row) in scores.iter_mut().zip(router[part * ROUTER_ROWS * hidden..].chunks_exact(hidden)) {
                    let mut sum = simd.splat(0.0);
                    for (weights, input) in vectors(row).iter().zip(input) {
                        sum = simd.load_bf16(weights).mul_add(simd.load(input), sum);
                    }
                    *score = sum.sum();
                }
            },
        );
    });
}

/// A token's outputs are added in expert order, so the sum does not depend on the rest of the batch.
fn sum_outputs<S: Simd>(
    simd: S,
    threads: &ThreadPool,
    routing: &Routing,
    tokens: usize,
    outputs: &Activations,
    branch: &mut Activations,
) {
    let branch = branch.disjoint_rows();
    threads.run(tokens, |token| {
        // SAFETY: each task has its own token.
        let sums = unsafe { branch.row(token) };
        sums.fill(0.0);
        simd.enable(
            #[inline(always)]
            || {
                for assignment in &routing.assignments[nth(token, routing.assignments.len() / tokens)] {
                    let weight = simd.splat(assignment.weight);
                    for (sum, output) in vectors_mut(sums).iter_mut().zip(vectors(outputs.row(assignment.row))) {
                        *sum = simd.load(output).mul_add(weight, simd.load(sum)).to_array();
                    }
                }
            },
        );
    });
}
