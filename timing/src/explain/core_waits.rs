//! How long the engine's threads were runnable and not running.
//!
//! Linux counts that for each thread, whether a neighbour or a CPU quota kept it waiting. The
//! aggregator reads the counts, so the threads themselves pay nothing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};

use crossbeam_channel::{Receiver, Sender, unbounded};

/// A rank, or `None` for the step loop and whatever else serves all ranks.
pub(crate) type Owner = Option<usize>;

/// For each owner, the nanoseconds that its most delayed thread waited for a core.
pub(crate) type CoreWaits = BTreeMap<Owner, u64>;

thread_local! {
    static CURRENT: RefCell<Option<ThreadWatch>> = const { RefCell::new(None) };
}

/// Lets a thread have its waits for a core counted, so that `cpu_starved` can be told from a slow rank.
#[derive(Clone, Debug)]
pub struct ThreadWatch {
    owner: Owner,
    threads: Sender<WatchedThread>,
}

impl ThreadWatch {
    /// Watches the calling thread until it exits. It does nothing where the kernel keeps no such count.
    pub fn watch_this_thread(&self) {
        CURRENT.set(Some(self.clone()));
        let Ok(mut statistics) = File::open("/proc/thread-self/schedstat") else { return };
        if let Some(waited_ns) = run_delay_ns(&mut statistics) {
            // Nobody is listening once the monitor is gone.
            let _ = self.threads.send(WatchedThread { owner: self.owner, statistics, waited_ns });
        }
    }

    /// The watch that the calling thread is under, for the workers that it starts.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    pub(crate) fn of(&self, owner: Owner) -> Self {
        Self { owner, threads: self.threads.clone() }
    }
}

#[derive(Debug)]
struct WatchedThread {
    owner: Owner,
    statistics: File,
    waited_ns: u64,
}

#[derive(Debug)]
pub(crate) struct WatchedThreads {
    arrivals: Receiver<WatchedThread>,
    threads: Vec<WatchedThread>,
}

impl WatchedThreads {
    pub fn new() -> (Self, ThreadWatch) {
        let (threads, arrivals) = unbounded();
        (Self { arrivals, threads: Vec::new() }, ThreadWatch { owner: None, threads })
    }

    /// The waits since the last call. Threads that have exited are forgotten.
    pub fn sample(&mut self) -> CoreWaits {
        self.threads.extend(self.arrivals.try_iter());
        let mut waits = CoreWaits::new();
        self.threads.retain_mut(|thread| {
            let Some(waited_ns) = run_delay_ns(&mut thread.statistics) else { return false };
            let longest = waits.entry(thread.owner).or_default();
            *longest = waited_ns.saturating_sub(thread.waited_ns).max(*longest);
            thread.waited_ns = waited_ns;
            true
        });
        waits
    }
}

/// The second of the file's three numbers: time on a core, time on a run queue, and time slices.
fn run_delay_ns(statistics: &mut File) -> Option<u64> {
    let mut line = [0; 64];
    statistics.rewind().ok()?;
    let length = statistics.read(&mut line).ok()?;
    std::str::from_utf8(&line[..length]).ok()?.split(' ').nth(1)?.parse().ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn threads_that_outnumber_the_cores_wait_and_are_forgotten_when_they_exit() {
        let (mut watched, watch) = WatchedThreads::new();
        let deadline = Instant::now() + Duration::from_secs(60);
        let done = AtomicBool::new(false);
        let mut waited_ns = 0;
        thread::scope(|scope| {
            for _ in 0..=thread::available_parallelism().unwrap().get() {
                scope.spawn(|| {
                    watch.of(Some(3)).watch_this_thread();
                    while !done.load(Ordering::Relaxed) {
                        std::hint::spin_loop();
                    }
                });
            }
            while waited_ns < 5_000_000 && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
                waited_ns += watched.sample().get(&Some(3)).unwrap_or(&0);
            }
            done.store(true, Ordering::Relaxed);
        });
        assert!(waited_ns >= 5_000_000);
        while !watched.sample().is_empty() {
            assert!(Instant::now() < deadline);
        }
    }
}
