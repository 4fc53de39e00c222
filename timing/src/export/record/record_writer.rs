//! The queue to the record's folder, and the count of what did not get there.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus::IntCounter;

use crate::config::{MIN_RECORD_BYTES, MonitorConfig, MonitorError};
use crate::export::record::folder::Folder;
use crate::export::record::fsync::{Syncer, sync_to_disk};
use crate::export::record::line::{Header, Line};
use crate::export::writer::Writer;
use crate::lifecycle::Event;
use crate::sync::lock;

/// About 10 MB of requests can wait for the disk.
const QUEUED_LINES: usize = 16_384;
/// So that a disk that is slow to answer each write still keeps up.
const LINES_PER_WRITE: usize = 1_024;
const WARN_EVERY: Duration = Duration::from_secs(60);

struct Losses {
    counter: IntCounter,
    /// Those that the record does not yet tell of.
    untold: AtomicU64,
}

impl Losses {
    fn add(&self, lines: u64) {
        self.counter.inc_by(lines);
        self.untold.fetch_add(lines, Ordering::Relaxed);
    }
}

/// Takes lines from any thread, and never waits for the disk.
pub(crate) struct RecordWriter {
    /// What its files' headers call this process.
    pub run: String,
    writer: Writer<Line>,
    syncer: Syncer,
    losses: Arc<Losses>,
    warned: Mutex<Option<Instant>>,
}

impl RecordWriter {
    /// `None` if `config` asks for no record.
    pub fn open(ranks: usize, config: &MonitorConfig, dropped: IntCounter) -> Result<Option<Arc<Self>>, MonitorError> {
        let Some(path) = &config.record else { return Ok(None) };
        if config.record_limit < MIN_RECORD_BYTES {
            return Err(MonitorError::RecordLimit(config.record_limit));
        }
        let failed = |cause| MonitorError::Record { path: path.clone(), cause };
        let header = Header::new(ranks, config);
        let run = header.run.clone();
        let header = Line::Header(header.into());
        let syncer = Syncer::spawn(sync_to_disk).map_err(failed)?;
        let mut folder = Folder::open(path, config.record_limit, header.encode(), syncer.clone()).map_err(failed)?;
        let recorder = Self::spawn(dropped, syncer, move |lines| folder.append(lines)).map_err(failed)?;
        Ok(Some(Arc::new(Self { run, ..recorder })))
    }

    /// `append` writes the first of the lines, or more, and says how many.
    fn spawn(
        dropped: IntCounter,
        syncer: Syncer,
        mut append: impl FnMut(&[Vec<u8>]) -> io::Result<usize> + Send + 'static,
    ) -> io::Result<Self> {
        let losses = Arc::new(Losses { counter: dropped, untold: AtomicU64::new(0) });
        let write = {
            let losses = Arc::clone(&losses);
            move |lines: Vec<Line>| write_or_count(&lines, &losses, &mut append)
        };
        let writer = Writer::spawn_batched("the record", QUEUED_LINES, LINES_PER_WRITE, write)?;
        Ok(Self { run: String::new(), writer, syncer, losses, warned: Mutex::new(None) })
    }

    pub fn write(&self, line: Line) {
        if !self.writer.offer(line) {
            self.losses.add(1);
            self.warn_of_slow_disk();
        }
    }

    /// From a thread of its own: the writer's is stuck, and the log may be on the same disk.
    fn warn_of_slow_disk(&self) {
        let mut warned = lock(&self.warned);
        if warned.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            *warned = Some(Instant::now());
            let warn = || tracing::error!("the record's disk is {QUEUED_LINES} lines behind, so lines are dropped");
            drop(std::thread::Builder::new().spawn(warn));
        }
    }

    /// Waits, for a few seconds at most, until a reader can see what is queued.
    pub fn drain(&self) -> io::Result<()> {
        self.writer.flush()
    }

    pub fn flush(&self) -> io::Result<()> {
        self.writer.flush()?;
        self.syncer.flush()
    }
}

/// Earlier losses are told of in the same write, so a disk with room only for that line stays quiet.
fn write_or_count(
    lines: &[Line],
    losses: &Losses,
    mut append: impl FnMut(&[Vec<u8>]) -> io::Result<usize>,
) -> io::Result<()> {
    let lost = losses.untold.load(Ordering::Relaxed);
    let notice = (lost > 0).then(|| Line::Event(Event::dropped(lost).into()));
    let encoded: Vec<Vec<u8>> = notice.iter().chain(lines).map(Line::encode).collect();
    let mut rest = &encoded[..];
    while !rest.is_empty() {
        let written = append(rest).inspect_err(|_| losses.add(rest.len().min(lines.len()) as u64))?;
        if rest.len() > lines.len() {
            losses.untold.fetch_sub(lost, Ordering::Relaxed);
            tracing::warn!("the record is being written again, and lacks {lost} of its lines");
        }
        rest = &rest[written..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crossbeam_channel::{bounded, unbounded};

    use super::*;
    use crate::lifecycle::EventKind;

    fn line(message: &str) -> Line {
        Line::Event(Event::new(EventKind::Ready, message).into())
    }

    fn counter() -> IntCounter {
        IntCounter::new("dropped", "Dropped lines.").unwrap()
    }

    fn event(line: &[u8]) -> Event {
        serde_json::from_slice(line).unwrap()
    }

    #[test]
    fn a_stuck_disk_holds_up_nobody_and_the_record_says_what_it_lost() {
        let (release, held) = bounded::<()>(0);
        let (disk, written) = unbounded();
        let dropped = counter();
        let append = move |lines: &[Vec<u8>]| {
            disk.send(event(&lines[0])).unwrap();
            let _ = held.recv();
            Ok(1)
        };
        let recorder = RecordWriter::spawn(dropped.clone(), Syncer::spawn(sync_to_disk).unwrap(), append).unwrap();
        recorder.write(line("first"));
        assert_eq!(written.recv().unwrap().message, "first");
        (0..QUEUED_LINES + 7).for_each(|_| recorder.write(line("later")));
        assert_eq!(dropped.get(), 7);

        drop(release);
        drop(recorder);
        let lost: Vec<Option<u64>> = written.iter().map(|event| event.lines).collect();
        assert_eq!(lost.len(), 1 + QUEUED_LINES);
        assert_eq!(lost.into_iter().flatten().collect::<Vec<_>>(), [7]);
    }

    #[test]
    fn each_line_that_a_full_disk_refuses_is_counted_and_told_of_once() {
        let losses = Losses { counter: counter(), untold: AtomicU64::new(0) };
        let mut told = Vec::new();
        for mut room in [1, 0, 2, 9, 9] {
            let append = |lines: &[Vec<u8>]| {
                room = u32::checked_sub(room, 1).ok_or(io::ErrorKind::StorageFull)?;
                told.extend(event(&lines[0]).lines);
                Ok(1)
            };
            let _ = write_or_count(&["a", "b", "c"].map(line), &losses, append);
        }
        assert_eq!(told, [2 + 3, 2]);
        assert_eq!(losses.counter.get(), 7);
    }
}
