//! The KV cache, and putting a step's tokens into it.
//!
//! The pool is `[page][layer][keys, values][head]`, so that it touches memory a page at a time.
//! A head's keys are `[dimension][token]`, which makes one vector of scores a page; its values are
//! `[token][dimension]`.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;

use crate::backend::cpu::matmul::PackedWeights;
use crate::backend::cpu::options::Precision;
use crate::backend::cpu::runtime::{Buffer, DisjointRows, ThreadPool, nth, range_at};
use crate::backend::cpu::simd::math::{rms_norm, scale};
use crate::backend::cpu::simd::{LANES, Lanes, Simd};
use crate::backend::{BackendError, PAGE_TOKENS, Step};
use crate::config_error::Advice;
use crate::model::{Attention, AttentionShape, Config};

const _: () = assert!(PAGE_TOKENS == LANES);

/// Padding entries after each page. A page is often a multiple of 64 KiB, so without padding the same head of every
/// page would map to the same few cache sets.
const PAGE_SKEW: usize = 17 * 32;

/// The element type of the KV cache.
pub trait KvElement: Pod + Send + Sync {
    fn round(value: f32) -> Self;
    fn load<S: Lanes>(simd: S, entries: &[Self; LANES]) -> S::Vector;
}

impl KvElement for f32 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn load<S: Lanes>(simd: S, entries: &[Self; LANES]) -> S::Vector {
        simd.load(entries)
    }
}

impl KvElement for bf16 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        bf16::from_f32(value)
    }

    #[inline(always)]
    fn load<S: Lanes>(simd: S, entries: &[Self; LANES]) -> S::Vector {
        simd.load_bf16(entries)
    }
}

/// The KV cache in either precision. It is an enum and not a type parameter, so that only attention is compiled twice.
pub enum KvCache {
    Bf16(KvPool<bf16>),
    F32(KvPool<f32>),
}

impl KvCache {
    pub fn new(config: &Config, pages: usize, precision: Precision) -> Result<Self, BackendError> {
        match precision {
            Precision::Bf16 => KvPool::new(config, pages).map(Self::Bf16),
            Precision::F32 => KvPool::new(config, pages).map(Self::F32),
        }
    }

    pub fn element_bytes(precision: Precision) -> usize {
        match precision {
            Precision::Bf16 => size_of::<bf16>(),
            Precision::F32 => size_of::<f32>(),
        }
    }
}

/// Evaluates `$body` with `$pool` as the [`KvPool`] inside `$cache`.
macro_rules! with_pool {
    ($cache:expr, |$pool:ident| $body:expr) => {
        match $cache {
            KvCache::Bf16($pool) => $body,
            KvCache::F32($pool) => $body,
        }
    };
}
pub(crate) use with_pool;

pub struct KvPool<E> {
    entries: Buffer<E>,
    page_len: usize,
    pub shape: AttentionShape,
    eps: f32,
    frequencies: Vec<f32>,
    rope_scale: f32,
    /// For each of the step's tokens, the cosine of each rotation and then the sine of each.
    rotations: Vec<f32>,
    writes: Vec<PageWrite>,
}

/// The tokens of a step that go into one page.
struct PageWrite {
    page: usize,
    first_offset: usize,
    tokens: Range<usize>,
}

/// One KV head of one layer, for one sequence.
#[derive(Clone, Copy)]
pub struct HeadCache<'a, E> {
    entries: &'a [E],
    page_len: usize,
    len: usize,
    starts: [usize; 2],
    pub pages: &'a [u32],
}

impl<'a, E> HeadCache<'a, E> {
    #[inline(always)]
    pub fn head_vectors(&self) -> usize {
        self.len / (PAGE_TOKENS * LANES)
    }

    #[inline(always)]
    pub fn keys(&self, page: usize) -> &'a [[E; LANES]] {
        self.part(page, self.starts[0])
    }

    #[inline(always)]
    pub fn values(&self, page: usize) -> &'a [[E; LANES]] {
        self.part(page, self.starts[1])
    }

    /// An index past the last page gives the last page, so that tiles and prefetches need no special case.
    #[inline(always)]
    fn part(&self, page: usize, start: usize) -> &'a [[E; LANES]] {
        let page = self.pages[page.min(self.pages.len() - 1)] as usize;
        self.entries[range_at(page * self.page_len + start, self.len)].as_chunks().0
    }
}

impl<E: KvElement> KvPool<E> {
    pub fn new(config: &Config, pages: usize) -> Result<Self, BackendError> {
        let page_len = PAGE_TOKENS * config.kv_entries_per_token() + PAGE_SKEW;
        Ok(Self {
            entries: Buffer::new(pages * page_len, Advice::new("the KV cache; lower kv_tokens", &["kv_tokens"]))?
                .with_huge_pages(),
            page_len,
            shape: config.attention,
            eps: config.eps,
            frequencies: config.rope_frequencies.clone(),
            rope_scale: config.rope_scale,
            rotations: Vec::new(),
            writes: Vec::new(),
        })
    }

    /// Computes the RoPE rotations and the page writes, which are the same for every layer of `step`.
    pub fn begin(&mut self, step: &Step) {
        self.rotations.clear();
        self.writes.clear();
        for row in step.rows() {
            for (token, position) in row.tokens.clone().zip(row.position..) {
                let angles = self.frequencies.iter().map(|&frequency| position as f64 * f64::from(frequency));
                let rotation = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
                self.rotations.extend(rotation.map(|entry| entry as f32 * self.rope_scale));
                let page = step.pages(row)[position / PAGE_TOKENS] as usize;
                let first_offset = position % PAGE_TOKENS;
                match self.writes.last_mut() {
                    Some(write) if write.page == page => write.tokens.end += 1,
                    _ => self.writes.push(PageWrite { page, first_offset, tokens: range_at(token, 1) }),
                }
            }
        }
    }

    /// Norms and rotates the queries and keys in `projected`, scales the queries, and caches the
    /// keys and values.
    pub fn store<S: Simd>(
        &mut self,
        simd: S,
        threads: &ThreadPool,
        layer: &Attention<PackedWeights>,
        projected: DisjointRows<f32>,
    ) {
        let Self { shape, eps, ref rotations, ref writes, .. } = *self;
        let dim = shape.head_dim;
        let half = self.frequencies.len();
        let head_len = PAGE_TOKENS * dim;
        let layer_len = 2 * shape.kv_heads * PAGE_TOKENS * dim;
        let pool = DisjointRows::new(&mut self.entries, self.page_len);
        threads.run(writes.len(), |task| {
            let write = &writes[task];
            // SAFETY: a step writes a page through one row only, so each task has its own.
            let (keys, values) =
                unsafe { pool.part(write.page, nth(layer.index, layer_len)) }.split_at_mut(layer_len / 2);
            simd.enable(
                #[inline(always)]
                || {
                    for (token, offset) in write.tokens.clone().zip(write.first_offset..) {
                        // SAFETY: each token is in one write.
                        let projected = unsafe { projected.row(token) };
                        let rotation = &rotations[nth(token, 2 * half)];
                        for head in 0..shape.query_heads {
                            let query = &mut projected[range_at(head * shape.query_stride(), dim)];
                            norm_and_rope(simd, query, &layer.query_norm, eps, rotation);
                            scale(query, shape.score_scale);
                        }
                        for head in 0..shape.kv_heads {
                            let key = &mut projected[shape.keys_at()..][nth(head, dim)];
                            norm_and_rope(simd, key, &layer.key_norm, eps, rotation);
                            for (tokens, &entry) in keys[nth(head, head_len)].chunks_exact_mut(PAGE_TOKENS).zip(&*key) {
                                tokens[offset] = E::round(entry);
                            }
                            let value = &projected[shape.values_at()..][nth(head, dim)];
                            for (cached, &entry) in values[head * head_len..][nth(offset, dim)].iter_mut().zip(value) {
                                *cached = E::round(entry);
                            }
                        }
                    }
                },
            );
        });
    }

    /// A reader of `layer`'s heads, given a head and a page table.
    pub fn reader<'a>(&'a self, layer: usize) -> impl Fn(usize, &'a [u32]) -> HeadCache<'a, E> + Sync {
        let entries = &*self.entries;
        let page_len = self.page_len;
        let heads = self.shape.kv_heads;
        let len = PAGE_TOKENS * self.shape.head_dim;
        move |head, pages| {
            let starts = [0, 1].map(|half| ((2 * layer + half) * heads + head) * len);
            HeadCache { entries, page_len, len, starts, pages }
        }
    }
}

/// The QK norm, if the model has one, and then RoPE.
#[inline(always)]
fn norm_and_rope<S: Simd>(simd: S, head: &mut [f32], norm: &Option<Vec<f32>>, eps: f32, rotation: &[f32]) {
    if let Some(weights) = norm {
        rms_norm(simd, head, weights, eps);
    }
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
