//! The backend's memory, allocated to sequences, with the prefix cache in what they leave behind.
//!
//! Steps run in order. So what a sequence frees can be allocated again at once, even while a step
//! that uses it is still running.

use std::collections::HashMap;
use std::ops::Range;

use super::pages::{Pages, Parent};
use super::sequence::Sequence;
use super::state_cache::StateCache;
use crate::backend::{Memory, PAGE_TOKENS, StateSave};

/// A chat template ends a prompt with a few tokens that the next turn's prompt does not repeat.
const TEMPLATE_TAIL: usize = 8;

/// What the configuration and the backend allow a scheduler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_batch: usize,
    /// At least `max_batch`, so that every running request can decode in every step.
    pub step_tokens: usize,
    pub vocab_size: usize,
    pub memory: Memory,
    pub prefix_cache: bool,
    /// How many drafters the backend has.
    pub drafters: usize,
    /// If set, every decode row drafts this many tokens, whatever they cost.
    pub draft_depth: Option<usize>,
}

impl Limits {
    /// Whether a sequence could start from what another computed.
    pub fn can_share(&self) -> bool {
        match self.memory {
            Memory::Unpaged => false,
            Memory::Paged { .. } => true,
            // Backends are promised that only the prefix cache uses snapshots.
            Memory::Hybrid { snapshots, .. } => self.prefix_cache && snapshots > 0,
        }
    }
}

/// What one running sequence holds.
#[derive(Debug)]
pub(super) struct Allocation {
    /// Tells this allocation from earlier ones of the same sequence.
    pub number: u64,
    pub slot: u32,
    pub pages: Vec<u32>,
    /// How many tokens came from the cache.
    pub cached_tokens: usize,
    /// How many had their pages there. A hybrid model can resume only as far as it also has a snapshot.
    pub matched_tokens: usize,
    /// The pinned snapshot of the state after them, until the first row takes it over.
    pub snapshot: Option<u32>,
    /// Where in the cache its pages go, if anywhere.
    cache_root: Option<Parent>,
    /// How many of `pages` are in the cache.
    cached_pages: usize,
    /// The positions at which to take snapshots, in order.
    save_at: Vec<usize>,
}

impl Allocation {
    /// Whether its first `count` pages will be in the cache, and are not all there yet.
    pub fn has_yet_to_cache(&self, count: usize) -> bool {
        self.cache_root.is_some() && self.cached_pages < count
    }
}

#[derive(Debug)]
pub(super) struct Pool {
    pub pages: Pages,
    pub state_cache: StateCache,
    free_slots: Vec<u32>,
    paged: bool,
    hybrid: bool,
    prefix_cache: bool,
    can_share: bool,
    allocations: u64,
}

impl Pool {
    pub fn new(limits: &Limits) -> Self {
        let pages = limits.memory.pages();
        let snapshots = limits.memory.snapshots();
        Self {
            pages: Pages::new(pages.unwrap_or(0)),
            state_cache: StateCache::new(limits.max_batch, snapshots.unwrap_or(0)),
            free_slots: (0..limits.max_batch as u32).rev().collect(),
            paged: pages.is_some(),
            hybrid: snapshots.is_some(),
            prefix_cache: limits.prefix_cache,
            can_share: limits.can_share(),
            allocations: 0,
        }
    }

    /// A slot and the sequence's cached prefix. [`grow`](Self::grow) adds the other pages.
    pub fn allocate(&mut self, sequence: &Sequence) -> Allocation {
        let (pages, matched_tokens) = self.cached_prefix(sequence);
        pages.iter().for_each(|&page| self.pages.share(page));
        let snapshot = pages.last().and_then(|&page| self.state_cache.after(page));
        snapshot.into_iter().for_each(|slot| self.state_cache.pin(slot));
        self.allocations += 1;
        Allocation {
            number: self.allocations,
            slot: self.free_slots.pop().expect("every place in the batch has a slot"),
            cached_tokens: cached_tokens(sequence, pages.len()),
            matched_tokens,
            cached_pages: pages.len(),
            pages,
            snapshot,
            cache_root: self.cache_root(sequence),
            save_at: if self.hybrid && self.can_share { save_points(sequence, matched_tokens) } else { Vec::new() },
        }
    }

    /// How many of its tokens the others of its group can take from the cache, once it has prefilled them.
    pub fn group_tokens(&self, sequence: &Sequence) -> usize {
        if self.can_share { sequence.group_pages() * PAGE_TOKENS } else { 0 }
    }

    /// How many of its tokens are cached now, or will be by the first of its group.
    pub fn reusable_tokens(&self, sequence: &Sequence) -> usize {
        let follows = self.can_share && sequence.group.is_some_and(|first| first != sequence.id);
        let pages = if follows { sequence.group_pages() } else { self.cached_prefix(sequence).0.len() };
        cached_tokens(sequence, pages).min(sequence.max_cached_tokens())
    }

    /// The cached pages that it can start from, and how many of its tokens matched.
    fn cached_prefix(&self, sequence: &Sequence) -> (Vec<u32>, usize) {
        let tokens = &sequence.tokens()[..sequence.max_cached_tokens()];
        let mut pages = self.cache_root(sequence).map_or(Vec::new(), |root| self.pages.matching(root, tokens));
        let matched_tokens = pages.len() * PAGE_TOKENS;
        while self.hybrid && pages.last().is_some_and(|&page| self.state_cache.after(page).is_none()) {
            pages.pop();
        }
        (pages, matched_tokens)
    }

    /// Adds pages until they hold `len` tokens. False if the pool runs out first.
    pub fn grow(&mut self, allocation: &mut Allocation, len: usize) -> bool {
        while self.paged && allocation.pages.len() * PAGE_TOKENS < len {
            let Some(page) = self.pages.allocate() else { return false };
            self.state_cache.forget(page);
            allocation.pages.push(page);
        }
        true
    }

    /// Releases the pages that only drafts beyond `len` tokens needed.
    pub fn shrink(&mut self, allocation: &mut Allocation, len: usize) {
        let kept = len.div_ceil(PAGE_TOKENS).min(allocation.pages.len());
        allocation.pages.drain(kept..).rev().for_each(|page| self.pages.release(page));
    }

    /// The snapshots that a row over `positions` should take, pinned.
    pub fn saves(&mut self, allocation: &Allocation, positions: &Range<usize>) -> Vec<StateSave> {
        let due = allocation.save_at.iter().filter(|&&at| positions.start < at && at <= positions.end);
        // The last are the likeliest to be asked for, so they have the first pick of scarce slots.
        let save = |&at: &usize| Some(StateSave { after: at - positions.start, slot: self.state_cache.allocate()? });
        let mut saves: Vec<StateSave> = due.rev().map_while(save).collect();
        saves.reverse();
        saves
    }

    /// Offers to the cache the full pages of `computed`, and the snapshots that the row from
    /// `position` took.
    pub fn cache(&mut self, allocation: &mut Allocation, computed: &[u32], position: usize, saves: &[StateSave]) {
        let Some(root) = allocation.cache_root else { return };
        for (index, tokens) in computed.as_chunks().0.iter().enumerate().skip(allocation.cached_pages) {
            let parent = allocation.pages[..index].last().map_or(root, |&page| Parent::Page(page));
            allocation.pages[index] = self.pages.cache(allocation.pages[index], parent, *tokens);
            allocation.cached_pages += 1;
        }
        for save in saves {
            self.state_cache.cache(save.slot, allocation.pages[(position + save.after) / PAGE_TOKENS - 1]);
        }
    }

    pub fn free(&mut self, allocation: Allocation) {
        self.free_slots.push(allocation.slot);
        allocation.snapshot.into_iter().for_each(|slot| self.state_cache.unpin(slot));
        allocation.pages.iter().rev().for_each(|&page| self.pages.release(page));
    }

    /// With the prefix cache off, the sequences of a group still share with each other.
    fn cache_root(&self, sequence: &Sequence) -> Option<Parent> {
        let root = if self.prefix_cache {
            Some(sequence.cache_salt.map_or(Parent::Root, Parent::Salted))
        } else {
            sequence.group.map(Parent::Group)
        };
        root.filter(|_| self.can_share)
    }
}

/// Counts the pages that admissions and preemptions would take and free, and leaves the pool as it is.
pub(super) struct PageTally<'a> {
    pool: &'a Pool,
    available: usize,
    /// The reference counts that would differ from the pool's.
    ref_counts: HashMap<u32, u32>,
}

impl<'a> PageTally<'a> {
    pub fn new(pool: &'a Pool) -> Self {
        Self { pool, available: pool.pages.available(), ref_counts: HashMap::new() }
    }

    /// Whether there are pages for all of the sequence's tokens, with `spare_pages` left over.
    pub fn fits(&self, sequence: &Sequence, spare_pages: usize) -> bool {
        self.left_after(sequence, &self.pool.cached_prefix(sequence).0, spare_pages).is_some()
    }

    /// Takes the sequence's pages if it [`fits`](Self::fits), and gives how many of its tokens are cached.
    pub fn allocate(&mut self, sequence: &Sequence, spare_pages: usize) -> Option<usize> {
        let (cached, _) = self.pool.cached_prefix(sequence);
        self.available = self.left_after(sequence, &cached, spare_pages)?;
        for &page in &cached {
            self.ref_counts.insert(page, self.ref_count(page) + 1);
        }
        Some(cached_tokens(sequence, cached.len()))
    }

    pub fn free(&mut self, allocation: &Allocation) {
        for &page in &allocation.pages {
            let ref_count = self.ref_count(page) - 1;
            self.ref_counts.insert(page, ref_count);
            self.available += usize::from(ref_count == 0);
        }
    }

    /// Cached pages that another sequence holds cost nothing.
    fn left_after(&self, sequence: &Sequence, cached: &[u32], spare_pages: usize) -> Option<usize> {
        let shared = cached.iter().filter(|&&page| self.ref_count(page) > 0).count();
        let needed = if self.pool.paged { sequence.tokens().len().div_ceil(PAGE_TOKENS) - shared } else { 0 };
        self.available.checked_sub(needed).filter(|&left| left >= spare_pages || !self.pool.paged)
    }

    fn ref_count(&self, page: u32) -> u32 {
        self.ref_counts.get(&page).copied().unwrap_or_else(|| self.pool.pages.ref_count(page))
    }
}

/// How many of its tokens a sequence need not compute, if this many of its pages are cached.
fn cached_tokens(sequence: &Sequence, pages: usize) -> usize {
    (pages * PAGE_TOKENS).max(sequence.assumed_cached)
}

/// Where a sequence is worth a snapshot: near its end, for a repeat or the next turn of a chat;
/// where it parts from the cached pages, for the next prompt that does so too; where it parts from
/// its group; and at powers of two, so that a prefix shared for the first time is at least half reused.
fn save_points(sequence: &Sequence, matched_tokens: usize) -> Vec<usize> {
    let len = sequence.tokens().len();
    let powers = std::iter::successors(Some(2 * PAGE_TOKENS), |at| Some(at * 2)).take_while(|&at| at < len);
    let chosen = [len - 1, len.saturating_sub(TEMPLATE_TAIL), matched_tokens, sequence.group_pages() * PAGE_TOKENS];
    let mut points: Vec<usize> = powers.chain(chosen.map(|at| at - at % PAGE_TOKENS)).collect();
    points.sort_unstable();
    points.dedup();
    points
}
