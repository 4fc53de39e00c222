//! Writing on a thread apart, so that a slow or full disk holds up nothing.

use std::io;
use std::iter;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};

/// How long a flush waits for a destination that has stopped answering.
pub(crate) const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

enum Job<T> {
    Write(T),
    Flush(Sender<io::Result<()>>),
}

/// A bounded queue to a thread that writes. The thread ends after the last clone is dropped.
#[derive(Debug)]
pub struct Writer<T> {
    jobs: Sender<Job<T>>,
    what: &'static str,
}

impl<T> Clone for Writer<T> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), what: self.what }
    }
}

impl<T: Send + 'static> Writer<T> {
    /// A run of failures is logged once, as "cannot write `what`".
    pub fn spawn(
        what: &'static str,
        capacity: usize,
        mut write: impl FnMut(T) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn_batched(what, capacity, 1, move |items| items.into_iter().try_for_each(&mut write))
    }

    /// As [`spawn`](Self::spawn), with up to `batch` of the waiting items in each write.
    pub fn spawn_batched(
        what: &'static str,
        capacity: usize,
        batch: usize,
        mut write: impl FnMut(Vec<T>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, queue) = bounded(capacity);
        let work = move || {
            let mut failing = false;
            let mut unreported = Ok(());
            for first in &queue {
                let mut items = Vec::new();
                let mut flushes = Vec::new();
                for job in iter::once(first).chain(queue.try_iter()).take(batch) {
                    match job {
                        Job::Write(item) => items.push(item),
                        Job::Flush(done) => flushes.push(done),
                    }
                }
                if !items.is_empty() {
                    unreported = write(items);
                    if let (Err(cause), false) = (&unreported, failing) {
                        tracing::error!("cannot write {what}: {cause}");
                    }
                    failing = unreported.is_err();
                }
                for done in flushes {
                    drop(done.send(std::mem::replace(&mut unreported, Ok(()))));
                }
            }
        };
        std::thread::Builder::new().name("stepwatch-write".into()).spawn(work)?;
        Ok(Self { jobs, what })
    }

    /// Queues `item`, or returns false if the queue is full.
    #[must_use]
    pub fn offer(&self, item: T) -> bool {
        self.jobs.try_send(Job::Write(item)).is_ok()
    }

    /// How many items wait to be written.
    pub fn backlog(&self) -> usize {
        self.jobs.len()
    }

    /// Waits for what is queued, and gives the result of the last write, as "cannot write `what`".
    pub fn flush(&self) -> io::Result<()> {
        self.flush_within(FLUSH_TIMEOUT)
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot write {}: {cause}", self.what)))
    }

    /// Waits up to `timeout` for what is queued, and gives the result of the last write.
    pub fn flush_within(&self, timeout: Duration) -> io::Result<()> {
        let deadline = Instant::now() + timeout;
        let (done, result) = bounded(1);
        self.jobs.send_deadline(Job::Flush(done), deadline).map_err(|_| io::ErrorKind::TimedOut)?;
        result.recv_deadline(deadline).map_err(|_| io::ErrorKind::TimedOut)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_destination_refuses_more_and_a_flush_reports_the_last_failure_once() {
        let (release, held) = bounded::<()>(0);
        let (entered, is_writing) = bounded(8);
        let write = move |item: u32| {
            entered.send(item).unwrap();
            held.recv().map_err(io::Error::other)
        };
        let writer = Writer::spawn("the test's file", 2, write).unwrap();
        assert!(writer.offer(0));
        assert_eq!(is_writing.recv(), Ok(0));
        assert_eq!([1, 2, 3].map(|item| writer.offer(item)), [true, true, false]);

        drop(release);
        assert!(writer.flush().is_err());
        assert!(writer.flush().is_ok());
        assert_eq!(is_writing.try_iter().collect::<Vec<_>>(), [1, 2]);
    }
}
