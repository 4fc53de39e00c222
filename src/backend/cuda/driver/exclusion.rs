//! Keeps graph captures and waits for the whole device apart, across every engine in the process.
//!
//! Such a wait invalidates any capture that is open on the device, whichever thread began it.
//! Freeing memory, loading or unloading kernels, and cuBLAS's set-up and tear-down may all make one.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Capture,
    Synchronise,
}

/// For each device that is in use: how, and by how many.
type Holders = BTreeMap<usize, (Access, usize)>;

static HOLDERS: Mutex<Holders> = Mutex::new(BTreeMap::new());
static RELEASED: Condvar = Condvar::new();

/// Any number of threads may have the same kind of access. Unlike with a `RwLock`, none queues
/// behind a thread that is itself waiting, which could close a circle through a collective.
#[must_use]
pub struct Turn {
    device: usize,
}

impl Turn {
    pub fn wait(device: usize, access: Access) -> Self {
        let is_taken = |holders: &mut Holders| holders.get(&device).is_some_and(|&(held, _)| held != access);
        let mut holders = RELEASED.wait_while(lock(), is_taken).unwrap_or_else(PoisonError::into_inner);
        holders.entry(device).or_insert((access, 0)).1 += 1;
        Self { device }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut holders = lock();
        holders.entry(self.device).and_modify(|(_, count)| *count -= 1);
        holders.retain(|_, (_, count)| *count > 0);
        RELEASED.notify_all();
    }
}

fn lock() -> MutexGuard<'static, Holders> {
    HOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}
