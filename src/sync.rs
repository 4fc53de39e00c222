//! Waiting for other threads: by a lock, or by spinning briefly, because waking a thread costs tens of microseconds.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// This many spins take about as long as a yield.
const SPINS_PER_YIELD: usize = 16;

/// A yield that takes this long gave the core to other work for a whole time slice.
const MIN_DESCHEDULED_TIME: Duration = Duration::from_millis(1);

/// Being descheduled twice within this time means that the cores are contended, and not just briefly busy.
const CONTENTION_INTERVAL: Duration = Duration::from_millis(10);

/// How long a thread stops yielding once it finds the cores contended.
const BACK_OFF: Duration = Duration::from_millis(80);

/// How long a thread spins in that time before `poll` gives up.
const CONTENDED_WINDOW: Duration = Duration::from_micros(10);

thread_local! {
    static CONTENDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Locks `mutex` even if a thread panicked while holding it. Panics are caught and reported where they happen, and must
/// not spread to the threads that clean up after them.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Polls `ready` for up to `window`. If it stays false, the caller should sleep until woken.
///
/// It yields between checks, because the thread that it waits for may need the same core. When the cores are contended
/// it gives up early: a yielding thread would wait out another's time slice, while a sleeping one runs as soon as it is
/// woken.
pub(crate) fn poll(window: Duration, ready: impl Fn() -> bool) -> bool {
    let spin = || {
        (0..SPINS_PER_YIELD).any(|_| {
            std::hint::spin_loop();
            ready()
        })
    };
    if ready() {
        return true;
    }
    let started = Instant::now();
    while !spin() {
        let now = Instant::now();
        let contended = CONTENDED_UNTIL.get().is_some_and(|until| now < until);
        if now - started >= if contended { window.min(CONTENDED_WINDOW) } else { window } {
            return false;
        }
        if !contended {
            std::thread::yield_now();
            let back = Instant::now();
            if back - now > MIN_DESCHEDULED_TIME {
                let again = CONTENDED_UNTIL.get().is_some_and(|until| now < until + CONTENTION_INTERVAL);
                CONTENDED_UNTIL.set(Some(if again { back + BACK_OFF } else { back }));
            }
        }
    }
    true
}
