//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks through poison: a panic costs at most one half-counted step, and the metrics matter most
/// just after one.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
