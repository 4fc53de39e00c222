//! The latest output items, for clients that send an `item_reference` in place of an earlier item.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

const MAX_BYTES: usize = 64 << 20;
/// The memory of an entry besides its text.
const ENTRY_BYTES: usize = 256;

/// A digest of the caller's credential, and the item's id.
type Key = (Option<String>, String);

#[derive(Default)]
pub struct ItemStore(Mutex<Stored>);

#[derive(Default)]
struct Stored {
    /// Each item's JSON, and whether it has been asked for since it last came to the front of the queue.
    items: HashMap<Key, (Arc<str>, bool)>,
    queue: VecDeque<Key>,
    bytes: usize,
}

/// The part of the store that one credential sees.
#[derive(Clone)]
pub struct OwnItems {
    pub store: Arc<ItemStore>,
    pub owner: Option<String>,
}

impl OwnItems {
    pub fn get(&self, id: &str) -> Option<Arc<str>> {
        let mut stored = lock(&self.store.0);
        let (json, is_in_use) = stored.items.get_mut(&(self.owner.clone(), id.to_owned()))?;
        *is_in_use = true;
        Some(Arc::clone(json))
    }

    /// The oldest items make room, but those of a conversation that goes on are passed over.
    pub fn insert(&self, id: &str, json: String) {
        let Stored { items, queue, bytes } = &mut *lock(&self.store.0);
        let key = (self.owner.clone(), id.to_owned());
        *bytes += json.len() + ENTRY_BYTES;
        items.insert(key.clone(), (json.into(), false));
        queue.push_back(key);
        while *bytes > MAX_BYTES {
            let oldest = queue.pop_front().expect("the bytes are those of the queue's items");
            let (json, is_in_use) = items.get_mut(&oldest).expect("every key in the queue has an item");
            if std::mem::take(is_in_use) {
                queue.push_back(oldest);
            } else {
                *bytes -= json.len() + ENTRY_BYTES;
                items.remove(&oldest);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_is_its_owners_alone_and_stays_for_as_long_as_it_is_used() {
        let own = OwnItems { store: Arc::default(), owner: Some("a".into()) };
        own.insert("used", "1".into());
        own.insert("unused", "2".into());
        assert_eq!(OwnItems { owner: None, ..own.clone() }.get("used"), None);
        for index in 0..200 {
            own.insert(&index.to_string(), "x".repeat(1 << 20));
            assert_eq!(own.get("used").as_deref(), Some("1"), "after {index}");
        }
        assert_eq!(own.get("unused"), None);
        assert!(lock(&own.store.0).bytes <= MAX_BYTES);
    }
}
