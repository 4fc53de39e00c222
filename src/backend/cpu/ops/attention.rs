//! Causal attention over paged keys and values.
//!
//! A context is always cut into the same fixed *partitions*. Each gives a [`Partial`] softmax, and those are merged in
//! order. A decode row therefore gets the same bits, with its partitions on several threads, as a prefill tile that
//! computes them on one.

use std::cell::RefCell;
use std::ops::Range;

use super::kv::{HeadCache, KvElement, KvPool};
use crate::backend::cpu::runtime::{DisjointRows, ThreadPool, nth, range_at};
use crate::backend::cpu::simd::math::{exp, sigmoid_gate, vectors, vectors_mut};
use crate::backend::cpu::simd::{LANES, MAX_TILE_ROWS, Simd, Vector, add_scaled, prefetch, with_tile};
use crate::backend::{PAGE_TOKENS, Step};
use crate::model::{AttentionShape, Config};

const PARTITION_PAGES: usize = 16;
const PARTITION: usize = PARTITION_PAGES * PAGE_TOKENS;

const TILES_PER_THREAD: usize = 4;

const HEAD_VECTORS: usize = Config::MAX_HEAD_DIM / LANES;

/// Queries of one row that share a KV head, few enough for the registers.
struct Tile {
    row: usize,
    kv_head: usize,
    /// Query `i` belongs to token `i / n` and to head `i % n` of the `n` query heads that share `kv_head`.
    queries: Range<usize>,
    /// Its tasks, in the order of their partitions.
    tasks: Range<usize>,
}

struct Task {
    tile: usize,
    partitions: Range<usize>,
}

/// A softmax over part of a context, as a row of vectors: the first holds the largest score and the
/// sum of the weights, the rest the weighted sum of the values.
type Partial = [[f32; LANES]];

/// How one step's attention is cut up. It is the same for every layer.
#[derive(Default)]
pub struct AttentionPlan {
    /// The first position that is attended to.
    pub first_key: usize,
    tiles: Vec<Tile>,
    tasks: Vec<Task>,
    /// The tiles that have several tasks.
    split: Vec<usize>,
    tile_rows: usize,
    /// A [`Partial`] for each query of each task.
    partials: Vec<[f32; LANES]>,
}

/// The inputs of one layer's attention.
pub struct AttentionPass<'a, S> {
    pub simd: S,
    pub threads: &'a ThreadPool,
    pub step: &'a Step,
    /// Its index among the attention layers.
    pub layer: usize,
    pub projected: &'a [f32],
    /// The stride between tokens in `projected`.
    pub width: usize,
}

/// A thread's scratch memory. Clearing it for each task would take longer than attending over a short context.
#[derive(bytemuck::Zeroable)]
#[repr(align(64))]
struct Scratch {
    /// `[vector][query]`.
    queries: [[[f32; LANES]; MAX_TILE_ROWS]; HEAD_VECTORS],
    weights: [[[f32; LANES]; PARTITION_PAGES]; MAX_TILE_ROWS],
    /// Each query's [`Partial`] over one partition.
    latest: [[[f32; LANES]; 1 + HEAD_VECTORS]; MAX_TILE_ROWS],
}

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(Box::new(bytemuck::Zeroable::zeroed()));
}

/// Where a tile's query is in the step.
#[derive(Clone, Copy)]
struct Query {
    token: usize,
    head: usize,
    position: usize,
}

impl Tile {
    #[inline(always)]
    fn query(&self, index: usize, step: &Step, shape: &AttentionShape) -> Query {
        let row = &step.rows()[self.row];
        let group = shape.query_heads / shape.kv_heads;
        let query = self.queries.start + index;
        let head = self.kv_head * group + query % group;
        Query { token: row.tokens.start + query / group, head, position: row.position + query / group }
    }
}

impl AttentionPlan {
    pub fn begin<S: Simd>(&mut self, step: &Step, shape: &AttentionShape, threads: usize) {
        self.tiles.clear();
        self.tasks.clear();
        let group = shape.query_heads / shape.kv_heads;
        for (index, row) in step.rows().iter().enumerate() {
            let queries = row.tokens.len() * group;
            // A row with few tiles cannot keep the threads busy with those alone.
            let is_split =
                row.tokens.len() == 1 || shape.kv_heads * queries.div_ceil(S::TILE_ROWS) < TILES_PER_THREAD * threads;
            for (kv_head, first) in
                (0..shape.kv_heads).flat_map(|head| (0..queries).step_by(S::TILE_ROWS).map(move |at| (head, at)))
            {
                let queries = first..queries.min(first + S::TILE_ROWS);
                let partitions = (row.position + (queries.end - 1) / group) / PARTITION + 1;
                let tile = self.tiles.len();
                let first_task = self.tasks.len();
                let per_task = if is_split { 1 } else { partitions };
                self.tasks
                    .extend((0..partitions / per_task).map(|task| Task { tile, partitions: nth(task, per_task) }));
                self.tiles.push(Tile { row: index, kv_head, queries, tasks: first_task..self.tasks.len() });
            }
        }
        self.split.clear();
        self.split.extend((0..self.tiles.len()).filter(|&tile| self.tiles[tile].tasks.len() > 1));
        self.tile_rows = self.tiles.iter().map(|tile| tile.queries.len()).max().unwrap_or(0);
        self.partials.resize(self.tasks.len() * self.tile_rows * partial_len(shape), [0.0; LANES]);
    }

    /// Attends with the pass's queries over `pool`, into `mixed`.
    pub fn attend<S: Simd, E: KvElement>(
        &mut self,
        pass: AttentionPass<S>,
        pool: &KvPool<E>,
        mixed: DisjointRows<f32>,
    ) {
        let AttentionPass { simd, threads, step, layer, projected, width } = pass;
        let shape = &pool.shape;
        let cache = pool.reader(layer);
        let first_key = self.first_key;
        let tiles = &self.tiles;
        let tasks = &self.tasks;
        let dim = shape.head_dim;
        let len = partial_len(shape);
        let head = |query: Query| &projected[query.token * width + query.head * shape.query_stride()..];
        let partials = DisjointRows::new(&mut self.partials, self.tile_rows * len);

        // Called once for each tile, when its tasks are done.
        let reduce = |tile: &Tile| {
            simd.enable(
                #[inline(always)]
                || {
                    for index in 0..tile.queries.len() {
                        // SAFETY: each task belongs to one tile, and its first is not among the rest.
                        let whole = unsafe { partials.part(tile.tasks.start, nth(index, len)) };
                        for task in tile.tasks.clone().skip(1) {
                            // SAFETY: as above.
                            merge(simd, whole, unsafe { partials.read(task, nth(index, len)) });
                        }
                        let query = tile.query(index, step, shape);
                        // SAFETY: each query is in one tile.
                        let out = unsafe { mixed.part(query.token, nth(query.head, dim)) };
                        normalise_output(simd, whole, shape.gated.then(|| &head(query)[range_at(dim, dim)]), out);
                    }
                },
            );
        };

        threads.run(tasks.len(), |task| {
            let tile = &tiles[tasks[task].tile];
            let partitions = tasks[task].partitions.clone();
            // SAFETY: each task has its own partials.
            let partials = unsafe { partials.row(task) };
            let cache = cache(tile.kv_head, step.pages(&step.rows()[tile.row]));
            let queries = (0..tile.queries.len()).map(|index| tile.query(index, step, shape));
            let queries = queries.map(|query| (vectors(&head(query)[..dim]), query.position));
            SCRATCH.with_borrow_mut(|scratch| {
                attend_tile(simd, &cache, queries, first_key, partitions, partials, scratch)
            });
            if tile.tasks.len() == 1 {
                reduce(tile);
            }
        });
        let split = &self.split;
        threads.run(split.len(), |index| reduce(&tiles[split[index]]));
    }
}

fn partial_len(shape: &AttentionShape) -> usize {
    1 + shape.head_dim / LANES
}

/// Writes each query's [`Partial`] over `partitions`. Queries come with their positions, in rising order.
fn attend_tile<'a, S: Simd, E: KvElement>(
    simd: S,
    cache: &HeadCache<E>,
    queries: impl ExactSizeIterator<Item = (&'a [[f32; LANES]], usize)>,
    first_key: usize,
    partitions: Range<usize>,
    partials: &mut [[f32; LANES]],
    Scratch { queries: packed, weights, latest }: &mut Scratch,
) {
    let rows = queries.len();
    let head_vectors = cache.head_vectors();
    let packed = packed.as_flattened_mut();
    let mut positions = [0; MAX_TILE_ROWS];
    for (row, (query, position)) in queries.enumerate() {
        packed.chunks_exact_mut(rows).zip(query).for_each(|(packed, vector)| packed[row] = *vector);
        positions[row] = position;
    }
    let packed = &packed[..rows * head_vectors];
    for partition in partitions.clone() {
        let visible = |row: usize| (positions[row] + 1).saturating_sub(partition * PARTITION).min(PARTITION);
        let pages = range_at(partition * PARTITION_PAGES, visible(rows - 1).div_ceil(PAGE_TOKENS));
        if partition == 0 {
            // Later partitions are prefetched while the one before is weighed.
            pages
                .clone()
                .flat_map(|page| cache.keys(page).iter().step_by(vectors_per_line::<E>()))
                .for_each(|line| prefetch(line));
        }
        with_tile!(S, rows, |ROWS, WIDE| score_keys::<S, E, ROWS, WIDE>(simd, cache, packed, pages.clone(), weights));
        simd.enable(
            #[inline(always)]
            || {
                for row in 0..rows {
                    weights[row][0][..first_key.saturating_sub(partition * PARTITION)].fill(f32::NEG_INFINITY);
                    [latest[row][0][0], latest[row][0][1]] =
                        softmax(simd, &mut weights[row][..pages.len()], visible(row));
                }
            },
        );
        with_tile!(S, rows, |ROWS, WIDE| weigh_values::<S, E, ROWS, WIDE>(
            simd,
            cache,
            weights,
            pages.start,
            visible(rows - 1),
            latest
        ));
        for row in (0..rows).filter(|&row| visible(row) > 0) {
            let whole = &mut partials[nth(row, 1 + head_vectors)];
            let latest = &latest[row][..1 + head_vectors];
            if partition == partitions.start { whole.copy_from_slice(latest) } else { merge(simd, whole, latest) }
        }
    }
}

/// Computes each query's dot product with each key in `pages`, while prefetching their values.
fn score_keys<S: Simd, E: KvElement, const ROWS: usize, const WIDE: usize>(
    simd: S,
    cache: &HeadCache<E>,
    queries: &[[f32; LANES]],
    pages: Range<usize>,
    scores: &mut [[[f32; LANES]; PARTITION_PAGES]; MAX_TILE_ROWS],
) {
    simd.enable(
        #[inline(always)]
        || {
            for page in pages.clone().step_by(WIDE) {
                let keys: [_; WIDE] = std::array::from_fn(|next| cache.keys(page + next).as_chunks::<LANES>().0);
                let values: [_; WIDE] = std::array::from_fn(|next| cache.values(page + next).as_ptr());
                let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
                for (vector, queries) in queries.as_chunks::<ROWS>().0.iter().enumerate() {
                    let keys: [_; WIDE] = std::array::from_fn(|next| &keys[next][vector]);
                    for lane in 0..LANES {
                        let mut loaded = [simd.splat(0.0); WIDE];
                        for next in 0..WIDE {
                            if lane.is_multiple_of(vectors_per_line::<E>()) {
                                prefetch(values[next].wrapping_add(vector * LANES + lane));
                            }
                            loaded[next] = E::load(simd, &keys[next][lane]);
                        }
                        for row in 0..ROWS {
                            add_scaled(&mut sums[row], &loaded, simd.splat(queries[row][lane]));
                        }
                    }
                }
                for row in 0..ROWS {
                    for next in 0..WIDE {
                        scores[row][page - pages.start + next] = sums[row][next].to_array();
                    }
                }
            }
        },
    );
}

/// Turns the first `visible` scores into weights and the rest, which may be anything, into zero.
/// Returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [[f32; LANES]], visible: usize) -> [f32; 2] {
    scores.as_flattened_mut()[visible..].fill(f32::NEG_INFINITY);
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for scores in &*scores {
        largest = largest.max(simd.load(scores));
    }
    let largest = largest.largest();
    let mut sum = simd.splat(0.0);
    for scores in scores {
        let weights = exp(simd, simd.load(scores) - simd.splat(largest));
        *scores = weights.to_array();
        sum = sum + weights;
    }
    [largest, sum.sum()]
}

const fn vectors_per_line<E>() -> usize {
    64 / size_of::<[E; LANES]>()
}

/// The weighted sums of `tokens` values from `first_page` on. Offsets beyond them are never read:
/// they hold another sequence's leftovers, and zero times a NaN there would not be zero.
///
/// It takes a page at a time, which then stays in the first-level cache, and prefetches the next partition's keys.
fn weigh_values<S: Simd, E: KvElement, const ROWS: usize, const WIDE: usize>(
    simd: S,
    cache: &HeadCache<E>,
    weights: &[[[f32; LANES]; PARTITION_PAGES]; MAX_TILE_ROWS],
    first_page: usize,
    tokens: usize,
    partials: &mut [[[f32; LANES]; 1 + HEAD_VECTORS]; MAX_TILE_ROWS],
) {
    simd.enable(
        #[inline(always)]
        || {
            let head_vectors = cache.head_vectors();
            partials[..ROWS].iter_mut().for_each(|partial| partial[1..=head_vectors].fill([0.0; LANES]));
            for page in 0..tokens.div_ceil(PAGE_TOKENS).min(PARTITION_PAGES) {
                let filled = (tokens - page * PAGE_TOKENS).min(PAGE_TOKENS);
                let values = &cache.values(first_page + page)[..filled * head_vectors];
                let mut ahead = cache.keys(first_page + PARTITION_PAGES + page).as_ptr();
                for first in (0..head_vectors).step_by(WIDE) {
                    let columns: [_; WIDE] = std::array::from_fn(|next| (first + next).min(head_vectors - 1));
                    let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
                    for row in 0..ROWS {
                        for next in 0..WIDE {
                            sums[row][next] = simd.load(&partials[row][1 + columns[next]]);
                        }
                    }
                    for (offset, value) in (0..PAGE_TOKENS).zip(values.chunks_exact(head_vectors)) {
                        let mut loaded = [simd.splat(0.0); WIDE];
                        for next in 0..WIDE {
                            if next.is_multiple_of(vectors_per_line::<E>()) {
                                prefetch(ahead.wrapping_add(next));
                            }
                            loaded[next] = E::load(simd, &value[columns[next]]);
                        }
                        ahead = ahead.wrapping_add(WIDE);
                        for row in 0..ROWS {
                            add_scaled(&mut sums[row], &loaded, simd.splat(weights[row][page][offset]));
                        }
                    }
                    for row in 0..ROWS {
                        for next in 0..WIDE {
                            partials[row][1 + columns[next]] = sums[row][next].to_array();
                        }
                    }
                }
            }
        },
    );
}

fn merge<S: Simd>(simd: S, whole: &mut Partial, next: &Partial) {
    simd.enable(
        #[inline(always)]
        || {
            let largest = simd.splat(whole[0][0].max(next[0][0]));
            let kept = exp(simd, simd.splat(whole[0][0]) - largest);
            let added = exp(simd, simd.splat(next[0][0]) - largest);
            for (whole, next) in whole.iter_mut().zip(next) {
                *whole = simd.load(next).mul_add(added, simd.load(whole) * kept).to_array();
            }
            whole[0][0] = largest.to_array()[0];
        },
    );
}

#[inline(always)]
fn normalise_output<S: Simd>(simd: S, whole: &Partial, gate: Option<&[f32]>, out: &mut [f32]) {
    let share = simd.splat(whole[0][1].recip());
    for (index, (out, sum)) in vectors_mut(out).iter_mut().zip(&whole[1..]).enumerate() {
        let mean = simd.load(sum) * share;
        *out = match gate {
            Some(gate) => sigmoid_gate(simd, mean, simd.load(&vectors(gate)[index])).to_array(),
            None => mean.to_array(),
        };
    }
}
