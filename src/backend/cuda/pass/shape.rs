//! The sizes of a step's grids and of a rank's buffers.

use crate::model::Shard;

/// The size of a step's grids and matrix products, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub rows: usize,
    pub splits: usize,
    pub samples: usize,
    /// Whether every row has one token.
    pub is_decode: bool,
}

/// What a rank's buffers have room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tokens: usize,
    pub rows: usize,
    pub context: usize,
    pub vocab: usize,
}

/// Sizes are rounded up to a few, so that each can be tried at start-up and have a graph. From 64
/// up, that adds at most an eighth.
pub fn padded(size: usize) -> usize {
    match size {
        0 => 0,
        1..=8 => size.next_power_of_two(),
        _ => size.next_multiple_of((size.next_power_of_two() / 16).max(8)),
    }
}

/// Every size that 1 to `most` are padded to.
pub fn padded_sizes(most: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(1), move |&size| (size < most).then(|| padded(size + 1)))
}

/// The length of a row of `len` entries, padded so that rows of bf16 start on 16 bytes.
pub fn stride(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// The length of any rank's row of logits, padded.
pub fn part_stride(shard: &Shard) -> usize {
    stride(shard.total_vocab.div_ceil(shard.ranks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_is_padded_to_one_that_was_tried_at_start_up() {
        for most in [1, 3, 8, 9, 100, 512, 5000] {
            let mut used: Vec<usize> = (1..=most).map(padded).collect();
            used.dedup();
            assert_eq!(padded_sizes(most).collect::<Vec<_>>(), used);
        }
        assert!((64..5000).all(|size| (size..=size + size / 8).contains(&padded(size))));
    }
}
