//! Collectives between GPUs, through NCCL.
//!
//! An abort must not overlap another call on its communicator, so each is behind a lock. They are
//! non-blocking, so that a rank holds its lock only for a moment, however long its peers take.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};

use super::Collectives;
use super::nccl_library::{Communicator, NcclLibrary, UniqueId};
use crate::backend::BackendError;
use crate::backend::cuda::driver::{Buffer, Gpu, Result};
use crate::sync::lock;

/// A rank's communicator. It is `None` before the rank connects, and after an abort.
type Slot = Mutex<Option<Communicator>>;

pub struct Nccl {
    library: &'static NcclLibrary,
    /// Made by the first rank to connect, since it starts a thread that waits for them all.
    id: OnceLock<Result<UniqueId>>,
    slots: Vec<Arc<Slot>>,
    aborted: AtomicBool,
    abort_threads: Mutex<Vec<JoinHandle<()>>>,
    gpus: Vec<Gpu>,
}

impl Nccl {
    pub fn new(gpus: &[Gpu]) -> Result<Self> {
        Ok(Self {
            library: NcclLibrary::get()?,
            id: OnceLock::new(),
            slots: gpus.iter().map(|_| Arc::default()).collect(),
            aborted: AtomicBool::new(false),
            abort_threads: Mutex::default(),
            gpus: gpus.to_vec(),
        })
    }

    fn slot(&self, rank: usize) -> Result<MutexGuard<'_, Option<Communicator>>> {
        let slot = lock(&self.slots[rank]);
        if self.aborted.load(Ordering::SeqCst) { Err(BackendError::Aborted) } else { Ok(slot) }
    }

    fn with<T>(&self, rank: usize, call: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
        call(self.slot(rank)?.as_ref().expect("a rank connects first"))
    }

    fn wait_until_ready(&self, rank: usize) -> Result {
        while !self.with(rank, Communicator::is_ready)? {
            thread::yield_now();
        }
        Ok(())
    }
}

impl Collectives for Nccl {
    fn connect(&self, rank: usize) -> Result {
        let id = self.id.get_or_init(|| self.library.unique_id()).clone()?;
        let mut slot = self.slot(rank)?;
        if slot.is_none() {
            *slot = Some(Communicator::start(self.library, id, rank, self.gpus.len())?);
        }
        drop(slot);
        self.wait_until_ready(rank)
    }

    fn all_reduce(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result {
        let data = data.span(0, count);
        let stream = self.gpus[rank].stream.cu_stream();
        // SAFETY: `span` has checked the size, and buffers wait for the stream when they are dropped.
        self.with(rank, |communicator| unsafe { communicator.all_reduce(data, count, stream) })?;
        self.wait_until_ready(rank)
    }

    fn all_gather(&self, rank: usize, data: &Buffer<f32>, count: usize) -> Result {
        let parts = data.span(0, self.gpus.len() * count);
        let stream = self.gpus[rank].stream.cu_stream();
        // SAFETY: `span` has checked the size, and buffers wait for the stream when they are dropped.
        self.with(rank, |communicator| unsafe {
            communicator.all_gather(parts.skip(rank * count), parts, count, stream)
        })?;
        self.wait_until_ready(rank)
    }

    fn check(&self, rank: usize) -> Result {
        self.with(rank, Communicator::is_ready).map(drop)
    }

    /// Aborts each communicator on its own thread, because one abort can wait for another rank's and for the graphs.
    fn abort(&self) {
        let mut threads = lock(&self.abort_threads);
        if !self.aborted.swap(true, Ordering::SeqCst) {
            threads.extend(self.slots.iter().map(Arc::clone).map(|slot| {
                thread::spawn(move || {
                    let communicator = lock(&slot).take();
                    drop(communicator);
                })
            }));
        }
    }
}

impl Drop for Nccl {
    /// Waits, so that the next group finds the memory that NCCL held.
    fn drop(&mut self) {
        self.abort();
        for thread in lock(&self.abort_threads).drain(..) {
            let _ = thread.join();
        }
    }
}
