//! The stalls of this process's own threads: their waits for a core, and pauses of them all.
//!
//! Linux counts how long each thread was runnable and not running, whether a neighbour or a CPU quota kept it waiting.
//! The aggregator reads the counts, so the threads themselves pay nothing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::events::stall::{Process, Stall, StallKind};
use crate::units::nanos;

/// A thread that neither ran nor wanted to for this much longer than it meant to sleep was paused, with its process.
const MIN_PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    static CURRENT: RefCell<Option<ThreadWatch>> = const { RefCell::new(None) };
}

/// Lets a thread have its waits for a core counted, so that `cpu_starved` can be told from a slow rank.
#[derive(Clone, Debug)]
pub struct ThreadWatch {
    owner: Process,
    threads: Sender<WatchedThread>,
}

impl ThreadWatch {
    /// Watches the calling thread until it exits. It does nothing where the kernel keeps no such count.
    pub fn watch_this_thread(&self) {
        CURRENT.set(Some(self.clone()));
        if let Some(statistics) = Schedstat::of_this_thread() {
            // Nobody is listening once the monitor is gone.
            let _ = self.threads.send(WatchedThread { owner: self.owner, statistics });
        }
    }

    /// The watch that the calling thread is under, for the workers that it starts.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    pub(crate) fn of(&self, rank: Option<usize>) -> Self {
        Self { owner: rank.map_or(Process::Scheduler, Process::Rank), threads: self.threads.clone() }
    }
}

#[derive(Debug)]
struct WatchedThread {
    owner: Process,
    statistics: Schedstat,
}

#[derive(Debug)]
pub(crate) struct WatchedThreads {
    arrivals: Receiver<WatchedThread>,
    threads: Vec<WatchedThread>,
    sampled: Instant,
}

impl WatchedThreads {
    pub fn new() -> (Self, ThreadWatch) {
        let (threads, arrivals) = unbounded();
        let watched = Self { arrivals, threads: Vec::new(), sampled: Instant::now() };
        (watched, ThreadWatch { owner: Process::Scheduler, threads })
    }

    /// For each rank and the step loop, the wait of its most delayed thread since the last call. The threads had nothing
    /// to do before `busy_since`. Those that have exited are forgotten.
    pub fn sample(&mut self, busy_since: Instant) -> Vec<Stall> {
        self.threads.extend(self.arrivals.try_iter());
        let mut waits: BTreeMap<Process, Duration> = BTreeMap::new();
        self.threads.retain_mut(|thread| {
            let Some(CoreTime { waited, .. }) = thread.statistics.since_last_read() else { return false };
            let longest = waits.entry(thread.owner).or_default();
            *longest = waited.max(*longest);
            true
        });
        let now = Instant::now();
        let previous = std::mem::replace(&mut self.sampled, now);
        let stall = |(process, waited): (Process, Duration)| {
            // The kernel counts a wait when it ends, so it may have begun before the previous sample.
            let start = previous.checked_sub(waited).unwrap_or(previous).max(busy_since);
            let stall = Stall::new(StallKind::CoreWait, start, waited.min(now - start));
            Stall { process, window_ns: Some(nanos(now - start)), ..stall }
        };
        waits.into_iter().map(stall).filter(|stall| stall.ns > 0).collect()
    }
}

/// Finds pauses of this process from a thread that wakes at a steady period.
#[derive(Debug)]
pub(crate) struct PauseDetector {
    period: Duration,
    checked: Instant,
    thread: ThreadId,
    statistics: Option<Schedstat>,
}

impl PauseDetector {
    pub fn new(period: Duration) -> Self {
        Self {
            period,
            checked: Instant::now(),
            thread: thread::current().id(),
            statistics: Schedstat::of_this_thread(),
        }
    }

    /// The pause since the last call, if the thread's own work and its waits for a core do not explain the time.
    pub fn check(&mut self) -> Option<Stall> {
        let since = std::mem::replace(&mut self.checked, Instant::now());
        if self.thread != thread::current().id() {
            *self = Self::new(self.period);
        }
        let CoreTime { ran, waited } =
            self.statistics.as_mut().and_then(Schedstat::since_last_read).unwrap_or_default();
        let elapsed = self.checked - since;
        (elapsed >= self.period + ran + waited + MIN_PAUSE).then(|| Stall::new(StallKind::Paused, since, elapsed))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct CoreTime {
    ran: Duration,
    waited: Duration,
}

#[derive(Debug)]
struct Schedstat {
    file: File,
    last: CoreTime,
}

impl Schedstat {
    fn of_this_thread() -> Option<Self> {
        let mut statistics = Self { file: File::open("/proc/thread-self/schedstat").ok()?, last: CoreTime::default() };
        statistics.since_last_read().map(|_| statistics)
    }

    /// The file has three numbers: nanoseconds on a core, nanoseconds on a run queue, and time slices.
    fn since_last_read(&mut self) -> Option<CoreTime> {
        let mut line = [0; 64];
        self.file.rewind().ok()?;
        let length = self.file.read(&mut line).ok()?;
        let mut times = str::from_utf8(&line[..length]).ok()?.split(' ').flat_map(str::parse).map(Duration::from_nanos);
        let now = CoreTime { ran: times.next()?, waited: times.next()? };
        let last = std::mem::replace(&mut self.last, now);
        Some(CoreTime { ran: now.ran.saturating_sub(last.ran), waited: now.waited.saturating_sub(last.waited) })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn threads_that_outnumber_the_cores_wait_and_are_forgotten_when_they_exit() {
        let (mut watched, watch) = WatchedThreads::new();
        let start = Instant::now();
        let deadline = start + Duration::from_secs(60);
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
                waited_ns += watched
                    .sample(start)
                    .iter()
                    .find(|stall| stall.process == Process::Rank(3))
                    .map_or(0, |stall| stall.ns);
            }
            done.store(true, Ordering::Relaxed);
        });
        assert!(waited_ns >= 5_000_000);
        while !watched.threads.is_empty() {
            watched.sample(start);
            assert!(Instant::now() < deadline);
        }
    }

    #[test]
    fn a_thread_that_is_late_from_its_own_work_was_not_paused() {
        let mut pauses = PauseDetector::new(Duration::from_millis(20));
        let started = Instant::now();
        while started.elapsed() < 2 * MIN_PAUSE {
            std::hint::spin_loop();
        }
        assert_eq!(pauses.check(), None);
        thread::sleep(2 * MIN_PAUSE);
        assert_eq!(pauses.check().map(|stall| stall.kind), Some(StallKind::Paused));
    }
}
