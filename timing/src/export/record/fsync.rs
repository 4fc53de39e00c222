//! Syncing the record to the disk, so that it outlives a crash of the machine.
//!
//! A sync can take seconds. It has a thread of its own, so that lines still reach the kernel meanwhile.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};

use crate::export::writer::FLUSH_TIMEOUT;
use crate::sync::lock;

const SYNC_INTERVAL: Duration = Duration::from_secs(2);

/// The thread syncs once more and ends after the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Syncer {
    changed: Arc<Mutex<BTreeSet<PathBuf>>>,
    flushes: Sender<Sender<io::Result<()>>>,
}

impl Syncer {
    /// `sync` is [`sync_to_disk`], except in tests.
    pub fn spawn(sync: impl Fn(&Path) -> io::Result<()> + Send + 'static) -> io::Result<Self> {
        let (flushes, flush_requests) = bounded(1);
        let syncer = Self { changed: Arc::default(), flushes };
        let changed = Arc::clone(&syncer.changed);
        let work = move || {
            let mut is_failing = false;
            loop {
                let request = flush_requests.recv_timeout(SYNC_INTERVAL);
                let paths = std::mem::take(&mut *lock(&changed));
                // One path that fails must not keep the others from the disk.
                let failure = paths.iter().filter_map(|path| sync(path).err()).reduce(|first, _| first);
                if let (Some(cause), false) = (&failure, is_failing) {
                    tracing::error!("cannot sync the record: {cause}");
                }
                if !paths.is_empty() {
                    is_failing = failure.is_some();
                }
                match request {
                    Ok(done) => drop(done.send(failure.map_or(Ok(()), Err))),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        std::thread::Builder::new().name("stepwatch-sync".into()).spawn(work)?;
        Ok(syncer)
    }

    /// Adds a file or a folder to the next sync.
    pub fn mark_changed(&self, path: &Path) {
        lock(&self.changed).insert(path.to_owned());
    }

    /// Syncs now, and waits for it.
    pub fn flush(&self) -> io::Result<()> {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let (done, result) = bounded(1);
        let answer = self.flushes.send_deadline(done, deadline).ok().and_then(|()| result.recv_deadline(deadline).ok());
        let synced = answer.unwrap_or_else(|| Err(ErrorKind::TimedOut.into()));
        synced.map_err(|cause| io::Error::new(cause.kind(), format!("cannot sync the record: {cause}")))
    }
}

pub(crate) fn sync_to_disk(path: &Path) -> io::Result<()> {
    File::open(path).and_then(|file| file.sync_all()).or_else(|error| match error.kind() {
        // The file has been deleted to make room.
        ErrorKind::NotFound => Ok(()),
        // Some file systems cannot sync a folder, and the record's parent may be closed to us.
        _ if path.is_dir() => Ok(()),
        _ => Err(error),
    })
}
