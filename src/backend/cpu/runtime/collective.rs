//! Collectives between ranks that share memory.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::thread::Thread;
use std::time::Duration;

use crate::backend::BackendError;
use crate::backend::cpu::simd::math;
use crate::sync::poll;

/// After polling this long, a waiting rank sleeps.
const SPIN_WINDOW: Duration = Duration::from_millis(5);

/// The shared memory through which a group's ranks run collectives.
pub struct Communicator {
    /// Each rank alternates between two buffers. A rank can be at most one round ahead of another, so it never writes a
    /// buffer that is still being read.
    send_buffers: Vec<[RwLock<Vec<f32>>; 2]>,
    arrivals: AtomicUsize,
    aborted: AtomicBool,
    threads: Vec<OnceLock<Thread>>,
}

impl Communicator {
    pub fn new(ranks: usize) -> Self {
        let send_buffers = (0..ranks).map(|_| Default::default()).collect();
        Self {
            send_buffers,
            arrivals: AtomicUsize::new(0),
            aborted: AtomicBool::new(false),
            threads: vec![OnceLock::new(); ranks],
        }
    }

    pub fn abort(&self) {
        self.aborted.store(true, Ordering::Relaxed);
        // This orders the abort among the arrivals, so a rank either is woken below or sees the flag.
        self.arrivals.fetch_add(0, Ordering::AcqRel);
        self.wake_all();
    }

    fn wake_all(&self) {
        self.threads.iter().filter_map(OnceLock::get).for_each(Thread::unpark);
    }
}

/// One rank's handle on a [`Communicator`].
pub struct RankHandle {
    communicator: Arc<Communicator>,
    rank: usize,
    rounds: Cell<usize>,
}

impl RankHandle {
    pub fn new(communicator: Arc<Communicator>, rank: usize) -> Self {
        Self { communicator, rank, rounds: Cell::new(0) }
    }

    /// Sums `values` over the ranks, in rank order, so that every rank gets the same bits.
    pub fn all_reduce(&self, values: &mut [f32]) -> Result<(), BackendError> {
        self.all_gather(values)?;
        self.read(0, |first| values.copy_from_slice(first));
        (1..self.communicator.send_buffers.len()).for_each(|rank| self.read(rank, |part| math::add(values, part)));
        Ok(())
    }

    /// Publishes `values`, and waits until every rank's can be [read](Self::read).
    pub fn all_gather(&self, values: &[f32]) -> Result<(), BackendError> {
        let Communicator { send_buffers, arrivals, aborted, threads } = &*self.communicator;
        threads[self.rank].get_or_init(std::thread::current);
        let rounds = self.rounds.get() + 1;
        self.rounds.set(rounds);
        values.clone_into(&mut send_buffers[self.rank][rounds % 2].write().unwrap_or_else(PoisonError::into_inner));
        if arrivals.fetch_add(1, Ordering::AcqRel) + 1 == rounds * send_buffers.len() {
            self.communicator.wake_all();
        }

        let is_aborted = || aborted.load(Ordering::Relaxed);
        let is_over = || arrivals.load(Ordering::Acquire) >= rounds * send_buffers.len() || is_aborted();
        while !poll(SPIN_WINDOW, is_over) {
            std::thread::park();
        }
        if is_aborted() { Err(BackendError::Aborted) } else { Ok(()) }
    }

    /// Looks at `rank`'s part of the last all-gather.
    pub fn read(&self, rank: usize, look: impl FnOnce(&[f32])) {
        look(
            &self.communicator.send_buffers[rank][self.rounds.get() % 2].read().unwrap_or_else(PoisonError::into_inner),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_the_sum_in_rank_order_until_the_group_is_aborted() {
        let communicator = Arc::new(Communicator::new(3));
        let finished = std::sync::Barrier::new(3);
        std::thread::scope(|scope| {
            for (rank, part) in [1e8, -1e8, 1.0].into_iter().enumerate() {
                let handle = RankHandle::new(Arc::clone(&communicator), rank);
                let finished = &finished;
                scope.spawn(move || {
                    for round in (0..100).map(|round| round as f32) {
                        let mut values = [part, round];
                        handle.all_reduce(&mut values).unwrap();
                        assert_eq!(values, [1.0, 3.0 * round]);
                    }
                    finished.wait();
                    match rank {
                        0 => handle.communicator.abort(),
                        _ => assert!(matches!(handle.all_reduce(&mut [0.0]), Err(BackendError::Aborted))),
                    }
                });
            }
        });
    }
}
