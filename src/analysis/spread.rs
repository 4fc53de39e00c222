//! How much a figure varies within one run.

/// A run is cut into this many blocks, and up to twice as many.
const BLOCKS: usize = 8;

/// Returns `None` for fewer than three values.
pub fn interquartile_range(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let quarter = sorted.len() / 4;
    (sorted.len() >= 3).then(|| sorted[sorted.len() - 1 - quarter] - sorted[quarter])
}

/// The lowest of `values` that `share` of them do not exceed.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get(((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied()
}

/// A weighted mean over a run of any length. Its spread is the interquartile range of the means of the run's blocks.
#[derive(Default)]
pub struct Mean {
    /// The sum and the weight of each block of consecutive samples.
    blocks: Vec<(f64, f64)>,
    samples: usize,
    /// A block holds two to the power of this many samples.
    merges: u32,
}

impl Mean {
    pub fn add(&mut self, sum: f64, weight: f64) {
        if self.samples >> self.merges == 2 * BLOCKS {
            self.blocks = self.blocks.chunks(2).map(total).collect();
            self.merges += 1;
        }
        self.blocks.resize((self.samples >> self.merges) + 1, (0.0, 0.0));
        let block = &mut self.blocks[self.samples >> self.merges];
        *block = total(&[*block, (sum, weight)]);
        self.samples += 1;
    }

    pub fn value(&self) -> f64 {
        let (sum, weight) = total(&self.blocks);
        sum / weight
    }

    pub fn spread(&self) -> Option<f64> {
        interquartile_range(self.blocks.iter().map(|(sum, weight)| sum / weight))
    }
}

impl FromIterator<f64> for Mean {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut mean = Self::default();
        values.into_iter().for_each(|value| mean.add(value, 1.0));
        mean
    }
}

fn total(blocks: &[(f64, f64)]) -> (f64, f64) {
    (blocks.iter().map(|block| block.0).sum(), blocks.iter().map(|block| block.1).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scatter_between_samples_averages_out_and_a_drift_does_not() {
        let scattered: Mean = (0..1_024).map(|index| f64::from(index % 2) * 10.0).collect();
        assert_eq!((scattered.value(), scattered.spread(), scattered.blocks.len()), (5.0, Some(0.0), 16));
        let drifting: Mean = (0..1_024).map(|index| f64::from(index / 512) * 10.0).collect();
        assert_eq!((drifting.value(), drifting.spread()), (5.0, Some(10.0)));
    }
}
