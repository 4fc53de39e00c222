//! Choosing each token's experts, and grouping the tokens by expert.

use crate::model::ExpertShape;

/// The assignment of a token to one expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assignment {
    expert: usize,
    pub weight: f32,
    /// The row of this assignment when all of the step's assignments are sorted by expert.
    pub row: usize,
}

/// The routing of a step's tokens in one layer.
#[derive(Default)]
pub struct Routing {
    /// Sorted by token, and then by expert.
    pub assignments: Vec<Assignment>,
    /// The token of each row.
    pub tokens: Vec<usize>,
    /// Each expert's number of rows.
    pub counts: Vec<usize>,
}

impl Routing {
    /// `scores` gives the router's output for each token.
    pub fn route<'a>(&mut self, shape: &ExpertShape, scores: impl Iterator<Item = &'a [f32]>) {
        self.assignments.clear();
        let mut order = Vec::with_capacity(shape.count);
        for scores in scores {
            order.clear();
            order.extend(0..shape.count);
            order.select_nth_unstable_by(shape.active - 1, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let highest = order[..shape.active].iter().map(|&expert| scores[expert]).fold(f32::MIN, f32::max);
            let odds = |expert: usize| (scores[expert] - highest).exp();
            let chosen = &mut order[..shape.active];
            chosen.sort_unstable();
            let total: f32 = if shape.renormalizes {
                chosen.iter().map(|&expert| odds(expert)).sum()
            } else {
                (0..shape.count).map(odds).sum()
            };
            let routed = chosen.iter().map(|&expert| (expert, odds(expert) / total));
            let shared = (shape.count..shape.total()).map(|expert| (expert, 1.0 / (1.0 + (-scores[expert]).exp())));
            self.assignments.extend(routed.chain(shared).map(|(expert, weight)| Assignment { expert, weight, row: 0 }));
        }
        self.group(shape);
    }

    fn group(&mut self, shape: &ExpertShape) {
        self.counts.clear();
        self.counts.resize(shape.total(), 0);
        self.assignments.iter().for_each(|assignment| self.counts[assignment.expert] += 1);
        let starts = self.counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
        let mut next_rows: Vec<usize> = starts.collect();
        self.tokens.resize(self.assignments.len(), 0);
        for (index, assignment) in self.assignments.iter_mut().enumerate() {
            assignment.row = next_rows[assignment.expert];
            next_rows[assignment.expert] += 1;
            self.tokens[assignment.row] = index / shape.per_token();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_first_expert_and_each_expert_s_tokens_lie_together() {
        let shape =
            ExpertShape { count: 3, active: 2, width: 1, shared_width: 1, renormalizes: true, dense_layers: vec![] };
        let mut routing = Routing::default();
        routing.route(&shape, [&[1.0, 1.0, 1.0, 0.0][..], &[-5.0, 2.0, 2.0, 0.0]].into_iter());
        assert_eq!(routing.counts, [1, 2, 1, 2]);
        assert_eq!(routing.tokens, [0, 0, 1, 1, 0, 1]);
        assert!(routing.assignments.iter().all(|assignment| assignment.weight == 0.5));

        routing.route(&shape, [&[f32::NAN; 4][..]].into_iter());
        assert!(
            routing.assignments.len() == 3 && routing.assignments.iter().all(|assignment| assignment.weight.is_nan())
        );
    }
}
