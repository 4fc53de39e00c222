//! Staying awake for another thread that is expected soon, because waking costs tens of microseconds.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Between yields: about as long as a yield takes.
const SPINS_PER_YIELD: usize = 16;

/// A yield that takes this long gave the core to other work for a whole time slice.
const MIN_DESCHEDULED_TIME: Duration = Duration::from_millis(1);

/// Losing the core again this soon means a contended machine, and not a passing scrape or request.
const CONTENTION_INTERVAL: Duration = Duration::from_millis(10);

/// For how long a thread then does not yield.
const BACK_OFF: Duration = Duration::from_millis(80);

/// How long it spins instead, before it gives up.
const CONTENDED_WINDOW: Duration = Duration::from_micros(10);

thread_local! {
    static CONTENDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Polls `ready` for up to `window`. If it stays false, the caller should sleep until woken.
///
/// It yields between looks, because the thread that it waits for may need this very core. On a
/// contended machine it gives up early: there a yielding thread waits out another's time slice, while
/// a sleeping one runs as soon as it is woken.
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
