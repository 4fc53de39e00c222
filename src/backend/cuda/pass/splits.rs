//! Split-KV attention: dividing a step's attention among blocks by the length of each row's context.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use crate::backend::{PAGE_TOKENS, Row};
use crate::model::AttentionShape;

/// The queries that a block attends with at once: the rows of a tensor-core tile.
pub const TILE: usize = 16;
/// The attention kernel's register use allows this many resident blocks.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// A split has at least one page for each of a block's warps.
const MIN_PAGES: usize = 4;
/// One block merges all the splits of a context, so more splits would cost more than they save.
const MAX_SPLITS: usize = 64;

/// Query heads that attend together and so read a key once.
pub fn head_tile(shape: &AttentionShape) -> usize {
    let sharing = shape.query_heads / shape.kv_heads;
    (1..=TILE).rfind(|&tile| sharing.is_multiple_of(tile)).unwrap_or(1)
}

/// The layout is that of `kernels/batch.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Split {
    first_token: u32,
    tokens: u32,
    first_page: u32,
    end_page: u32,
    index: u32,
    count: u32,
    first_partial: u32,
}

/// Neighbouring tokens whose queries share a tile, and the pages of their context.
struct Queries {
    first_token: usize,
    tokens: usize,
    pages: usize,
}

impl Queries {
    fn split_count(&self, split_pages: usize) -> usize {
        self.pages.div_ceil(split_pages).min(MAX_SPLITS)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Splitter {
    /// How many blocks each split takes, for all the heads.
    pub head_groups: usize,
    tokens_per_tile: usize,
    /// How many splits the card runs at once.
    wave: usize,
}

impl Splitter {
    pub fn new(shape: &AttentionShape, multiprocessors: usize) -> Self {
        let head_groups = shape.query_heads / head_tile(shape);
        let wave = (BLOCKS_PER_MULTIPROCESSOR * multiprocessors / head_groups).max(1);
        Self { head_groups, tokens_per_tile: TILE / head_tile(shape), wave }
    }

    /// The maximum number of splits in a step of `tokens`, whatever their contexts.
    pub fn max_splits(&self, tokens: usize) -> usize {
        (tokens + self.wave).min(tokens * MAX_SPLITS)
    }

    /// The maximum number of splits that write a partial result.
    pub fn max_partials(&self) -> usize {
        2 * self.wave
    }

    /// Splits each context that is too long for one block. The longest splits come first, so that the GPU does not end
    /// the step waiting for one long split.
    pub fn plan(&self, rows: &[Row], splits: &mut Vec<Split>) {
        let split_pages = self.split_pages(rows);
        let mut partials = 0;
        splits.clear();
        for queries in self.all_queries(rows) {
            let count = queries.split_count(split_pages);
            let Queries { first_token, tokens, pages } = queries;
            splits.extend((0..count).map(|index| Split {
                first_token: first_token as u32,
                tokens: tokens as u32,
                first_page: (pages * index / count) as u32,
                end_page: (pages * (index + 1) / count) as u32,
                index: index as u32,
                count: count as u32,
                first_partial: partials as u32,
            }));
            partials += if count > 1 { count } else { 0 };
        }
        splits.sort_unstable_by_key(|split| Reverse(split.end_page - split.first_page));
    }

    /// The maximum pages in a split: the smallest number that lets all splits run in one wave. Splits of `even_share =
    /// total pages / wave` take at most two waves, so that size is quicker when one wave would need splits over twice
    /// as long.
    fn split_pages(&self, rows: &[Row]) -> usize {
        let total: usize = self.all_queries(rows).map(|queries| queries.pages).sum();
        let even_share = total.div_ceil(self.wave).max(MIN_PAGES);
        let fits_one_wave = |split_pages| {
            self.all_queries(rows).map(|queries| queries.split_count(split_pages)).sum::<usize>() <= self.wave
        };
        let mut enough = 2 * even_share;
        if !fits_one_wave(enough) {
            return even_share;
        }
        let mut too_few = even_share - 1;
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            if fits_one_wave(middle) {
                enough = middle;
            } else {
                too_few = middle;
            }
        }
        enough
    }

    fn all_queries(&self, rows: &[Row]) -> impl Iterator<Item = Queries> {
        rows.iter().flat_map(|row| self.queries(row))
    }

    /// Cuts a row into tiles that each stay within one page. A masked value is multiplied by 0, so one infinite value
    /// turns the earlier tokens of its tile into NaN, and those must not be in a page that the prefix cache shares.
    fn queries(&self, row: &Row) -> impl Iterator<Item = Queries> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let position = row.position + done;
            let tokens = (row.tokens.len() - done).min(self.tokens_per_tile).min(PAGE_TOKENS - position % PAGE_TOKENS);
            let queries = Queries { first_token: row.tokens.start + done, tokens, pages: position / PAGE_TOKENS + 1 };
            done += tokens;
            (tokens > 0).then_some(queries)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// For Qwen3.5-0.8B's heads on an H100.
    const SPLITTER: Splitter = Splitter { head_groups: 2, tokens_per_tile: 4, wave: 132 };

    fn plan(positions_and_lens: &[(usize, usize)]) -> (Vec<Row>, Vec<Split>) {
        let mut rows: Vec<Row> = Vec::new();
        for &(position, len) in positions_and_lens {
            let start = rows.last().map_or(0, |row| row.tokens.end);
            rows.push(Row { tokens: start..start + len, ..Row::new(position, 0) });
        }
        let mut splits = Vec::new();
        SPLITTER.plan(&rows, &mut splits);
        (rows, splits)
    }

    #[test]
    fn one_long_context_in_a_large_batch_is_spread_and_the_short_ones_are_not() {
        let (_, splits) = plan(&[vec![(500, 1); 127], vec![(100_000, 1)]].concat());
        assert_eq!(splits.len(), 127 + MAX_SPLITS);
        assert!(splits[..MAX_SPLITS].iter().all(|split| split.first_token == 127));
        assert_eq!(splits[0].end_page - splits[0].first_page, 6251u32.div_ceil(64));
    }

    #[test]
    fn equal_contexts_fill_one_wave_and_no_more() {
        for (batch, context, expected) in
            [(4, 8192, 132), (8, 2048, 128), (16, 2048, 128), (32, 1024, 128), (128, 1024, 128)]
        {
            let (_, splits) = plan(&vec![(context - 1, 1); batch]);
            assert!((expected - 4..=expected).contains(&splits.len()), "{} splits at batch {batch}", splits.len());
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn splits_cover_every_context_once_and_fit_their_buffers(
            rows in prop::collection::vec((prop_oneof![0..100usize, 0..20_000usize], prop_oneof![Just(1), 1..40usize]), 1..70),
        ) {
            let (rows, mut splits) = plan(&rows);
            let positions: Vec<usize> = rows.iter().flat_map(|row| row.position..row.position + row.tokens.len()).collect();
            prop_assert!(splits.len() <= SPLITTER.max_splits(positions.len()));

            splits.sort_by_key(|split| (split.first_token, split.index));
            let mut pages_seen = vec![0; positions.len()];
            let mut partials = 0;
            for split in splits {
                prop_assert!(split.first_page < split.end_page);
                for seen in &mut pages_seen[split.first_token as usize..][..split.tokens as usize] {
                    prop_assert_eq!(std::mem::replace(seen, split.end_page), split.first_page);
                }
                if split.count > 1 {
                    prop_assert_eq!(split.first_partial + split.index, partials);
                    partials += 1;
                }
            }
            prop_assert!(partials as usize <= SPLITTER.max_partials());
            prop_assert!(positions.iter().zip(pages_seen).all(|(position, seen)| position / PAGE_TOKENS + 1 == seen as usize));
        }
    }
}
