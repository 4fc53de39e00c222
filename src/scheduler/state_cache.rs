//! State slots that keep a hybrid model's recurrent state as it was at the end of a cached page.

use std::collections::HashMap;

#[derive(Clone, Debug, Default)]
struct Entry {
    page: Option<u32>,
    /// How many planned steps read or write the slot. A pinned slot is never evicted.
    pins: u32,
    used: u64,
}

#[derive(Debug)]
pub(super) struct StateCache {
    first_slot: u32,
    entries: Vec<Entry>,
    by_page: HashMap<u32, u32>,
    uses: u64,
}

impl StateCache {
    pub fn new(first_slot: usize, count: usize) -> Self {
        Self { first_slot: first_slot as u32, entries: vec![Entry::default(); count], by_page: HashMap::new(), uses: 0 }
    }

    /// The slot that holds the state at the end of `page`, if one does.
    pub fn after(&self, page: u32) -> Option<u32> {
        self.by_page.get(&page).copied()
    }

    /// A pinned slot to write: an empty one, or else the least recently used.
    pub fn allocate(&mut self) -> Option<u32> {
        let unpinned = self.entries.iter().zip(self.first_slot..).filter(|(entry, _)| entry.pins == 0);
        let (entry, slot) = unpinned.min_by_key(|(entry, _)| entry.page.map(|_| entry.used))?;
        if let Some(page) = entry.page {
            self.forget(page);
        }
        self.pin(slot);
        Some(slot)
    }

    pub fn pin(&mut self, slot: u32) {
        self.uses += 1;
        self.entry(slot).used = self.uses;
        self.entry(slot).pins += 1;
    }

    pub fn unpin(&mut self, slot: u32) {
        self.entry(slot).pins -= 1;
    }

    /// Says that `slot` has been written with the state after `page`.
    pub fn cache(&mut self, slot: u32, page: u32) {
        self.forget(page);
        self.by_page.insert(page, slot);
        self.entry(slot).page = Some(page);
    }

    pub fn forget(&mut self, page: u32) {
        if let Some(slot) = self.by_page.remove(&page) {
            self.entry(slot).page = None;
        }
    }

    #[cfg(test)]
    pub fn pins(&self) -> u32 {
        self.entries.iter().map(|entry| entry.pins).sum()
    }

    fn entry(&mut self, slot: u32) -> &mut Entry {
        &mut self.entries[(slot - self.first_slot) as usize]
    }
}
