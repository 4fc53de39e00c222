//! Running the same work on every rank, with a deadline.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use crate::backend::BackendError;

/// Far beyond what a working device takes on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `work` on a thread for each rank, and returns the results in rank order. The first failure
/// calls `abort`, to release the other ranks. A thread that hangs is left behind.
pub fn on_ranks<T: Send + 'static>(
    ranks: usize,
    abort: impl FnOnce(),
    work: impl Fn(usize) -> Result<T, BackendError> + Send + Sync + 'static,
) -> Result<Vec<T>, BackendError> {
    let (sender, results) = crossbeam_channel::unbounded();
    let work = Arc::new(work);
    for rank in 0..ranks {
        let sender = sender.clone();
        let work = Arc::clone(&work);
        thread::spawn(move || {
            let result = work(rank);
            // What it holds must be gone when the caller goes on.
            drop(work);
            let _ = sender.send((rank, result));
        });
    }
    drop(sender);

    let deadline = Instant::now() + TIMEOUT;
    let mut done = Vec::new();
    let failure = loop {
        match results.recv_deadline(deadline) {
            Ok((rank, Ok(value))) => done.push((rank, value)),
            // The rank that is to blame has yet to say why.
            Ok((_, Err(BackendError::Aborted))) => {}
            Ok((_, Err(error))) => break error,
            Err(RecvTimeoutError::Timeout) => break BackendError::Fatal(format!("it did not end within {TIMEOUT:?}")),
            Err(RecvTimeoutError::Disconnected) if done.len() < ranks => {
                break BackendError::Fatal("a rank panicked".to_owned());
            }
            Err(RecvTimeoutError::Disconnected) => {
                done.sort_by_key(|&(rank, _)| rank);
                return Ok(done.into_iter().map(|(_, value)| value).collect());
            }
        }
    };
    abort();
    Err(failure)
}
