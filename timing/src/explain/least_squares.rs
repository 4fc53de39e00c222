//! A small linear fit whose coefficients cannot be negative.

/// Keeps the equations solvable when two features have only ever moved together.
const RIDGE: f64 = 1e-6;

/// The normal equations of a weighted fit on `N` features.
#[derive(Debug)]
pub(crate) struct LeastSquares<const N: usize> {
    gram: [[f64; N]; N],
    moments: [f64; N],
}

impl<const N: usize> Default for LeastSquares<N> {
    fn default() -> Self {
        Self { gram: [[0.0; N]; N], moments: [0.0; N] }
    }
}

impl<const N: usize> LeastSquares<N> {
    pub fn add(&mut self, features: [f64; N], target: f64, weight: f64) {
        for ((row, moment), feature) in self.gram.iter_mut().zip(&mut self.moments).zip(features) {
            row.iter_mut().zip(features).for_each(|(sum, other)| *sum += weight * feature * other);
            *moment += weight * feature * target;
        }
    }

    /// Drops the feature with the most negative effect until none is left.
    pub fn solve_non_negative(&self) -> [f64; N] {
        let mut used: [bool; N] = std::array::from_fn(|index| self.gram[index][index] > 0.0);
        loop {
            let coefficients = self.solve(&used);
            let effect = |index: usize| coefficients[index] * self.gram[index][index].sqrt();
            let negative = (0..N).filter(|&index| coefficients[index] < 0.0);
            match negative.min_by(|&a, &b| effect(a).total_cmp(&effect(b))) {
                Some(worst) => used[worst] = false,
                None => return coefficients,
            }
        }
    }

    /// Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting.
    fn solve(&self, used: &[bool; N]) -> [f64; N] {
        let mut matrix = self.gram;
        let mut values = self.moments;
        let indices = || (0..N).filter(|&index| used[index]);
        indices().for_each(|index| matrix[index][index] *= 1.0 + RIDGE);
        for pivot in indices() {
            let pivot_row = matrix[pivot];
            for row in indices().filter(|&row| row != pivot) {
                let factor = matrix[row][pivot] / pivot_row[pivot];
                matrix[row].iter_mut().zip(pivot_row).for_each(|(entry, above)| *entry -= factor * above);
                values[row] -= factor * values[pivot];
            }
        }
        std::array::from_fn(|index| if used[index] { values[index] / matrix[index][index] } else { 0.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(target: impl Fn(f64, f64) -> f64) -> [f64; 4] {
        let mut fit = LeastSquares::default();
        for (x, y) in [(0.0, 0.0), (0.0, 2.0), (4.0, 0.0), (4.0, 2.0)] {
            fit.add([1.0, x, y, 0.0], target(x, y), 2.0);
        }
        fit.solve_non_negative().map(|coefficient| (coefficient * 1e3).round() / 1e3)
    }

    #[test]
    fn it_finds_a_plane_and_leaves_out_a_feature_that_would_be_negative() {
        assert_eq!(fit(|x, y| 5.0 + 2.0 * x + 3.0 * y), [5.0, 2.0, 3.0, 0.0]);
        assert_eq!(fit(|x, y| 5.0 + 2.0 * x - y), [4.0, 2.0, 0.0, 0.0]);
    }
}
