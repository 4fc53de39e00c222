//! KV pages: who holds each, and which prefix each full one stands for.
//!
//! Cached pages form a tree, keyed by their parent and their own tokens, so a match is exact
//! and needs no hash to be trusted. Whoever holds a cached page holds all its ancestors, and
//! releases them last to first; so the least recently released page never has children.

use std::collections::{BTreeMap, HashMap};

use super::sequence::RequestId;
use crate::backend::PAGE_TOKENS;

/// What comes before a cached page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Parent {
    /// The root of the tree that all sequences share.
    Root,
    /// The root of a tree that only sequences with this salt see.
    Salted(u128),
    /// The root of a tree that only this group sees.
    Group(RequestId),
    Page(u32),
}

type Key = (Parent, [u32; PAGE_TOKENS]);

#[derive(Clone, Debug, Default)]
struct Page {
    ref_count: u32,
    key: Option<Key>,
    released: u64,
}

#[derive(Debug)]
pub(super) struct Pages {
    pages: Vec<Page>,
    /// A stack, so that a lightly loaded pool keeps to the memory that it has already touched.
    free: Vec<u32>,
    cached: HashMap<Key, u32>,
    /// Cached pages that nobody holds, by when they were released.
    evictable: BTreeMap<u64, u32>,
    releases: u64,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count],
            free: (0..count as u32).rev().collect(),
            cached: HashMap::new(),
            evictable: BTreeMap::new(),
            releases: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len()
    }

    /// The share of the pool that is held.
    pub fn usage(&self) -> f64 {
        (self.pages.len() - self.available()) as f64 / self.pages.len().max(1) as f64
    }

    pub fn ref_count(&self, page: u32) -> u32 {
        self.pages[page as usize].ref_count
    }

    /// The cached pages under `root` that `tokens` start with.
    pub fn matching(&self, root: Parent, tokens: &[u32]) -> Vec<u32> {
        let child = |parent: &mut Parent, tokens: &[u32; PAGE_TOKENS]| {
            let page = *self.cached.get(&(*parent, *tokens))?;
            *parent = Parent::Page(page);
            Some(page)
        };
        tokens.as_chunks().0.iter().scan(root, child).collect()
    }

    /// A page for the caller alone, evicted from the cache if need be.
    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.free.pop().or_else(|| Some(self.evictable.pop_first()?.1))?;
        let old = std::mem::replace(&mut self.pages[page as usize], Page { ref_count: 1, ..Page::default() });
        if let Some(key) = old.key {
            self.cached.remove(&key);
        }
        Some(page)
    }

    /// Holds a cached page.
    pub fn share(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        if entry.ref_count == 0 {
            self.evictable.remove(&entry.released);
        }
        entry.ref_count += 1;
    }

    pub fn release(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        entry.ref_count -= 1;
        match (entry.ref_count, entry.key) {
            (0, None) => self.free.push(page),
            (0, Some(_)) => {
                self.releases += 1;
                entry.released = self.releases;
                self.evictable.insert(entry.released, page);
            }
            _ => {}
        }
    }

    /// Offers a full page to others, and returns the page that the caller holds from now on: an
    /// equal one, if that was cached first.
    pub fn cache(&mut self, page: u32, parent: Parent, tokens: [u32; PAGE_TOKENS]) -> u32 {
        let first = *self.cached.entry((parent, tokens)).or_insert(page);
        if first == page {
            self.pages[page as usize].key = Some((parent, tokens));
        } else {
            self.share(first);
            self.release(page);
        }
        first
    }
}
