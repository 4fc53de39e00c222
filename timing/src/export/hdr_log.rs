//! The HdrHistogram interval log.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::export::files::{append_whole, open_log};
use crate::export::writer::Writer;
use crate::metrics::window::Hdr;

const INTERVAL: Duration = Duration::from_secs(5);
/// The engines of a fleet may all end their intervals at once.
const QUEUED_INTERVALS: usize = 128;
/// Longer than any histogram's line.
const MAX_LINE_BYTES: u64 = 64 << 10;

/// The samples of each series between two moments.
#[derive(Debug)]
pub(crate) struct HdrInterval {
    began: SystemTime,
    length: Duration,
    series: Vec<(&'static str, Hdr)>,
}

impl HdrInterval {
    fn lines(&self) -> io::Result<Vec<u8>> {
        let timestamp = self.began.duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut lines = Vec::new();
        let mut serializer = V2DeflateSerializer::new();
        let mut log = IntervalLogWriterBuilder::new().begin_log_with(&mut lines, &mut serializer)?;
        for (name, histogram) in &self.series {
            log.write_histogram(histogram, timestamp, self.length, Tag::new(name)).map_err(io::Error::other)?;
        }
        Ok(lines)
    }
}

/// Timestamps are absolute, so that a restarted server can append to the same file.
#[derive(Debug)]
pub(crate) struct HdrLog {
    pub writer: Writer<HdrInterval>,
    began: Instant,
    began_by_clock: SystemTime,
}

impl HdrLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = open_log(path)?;
        cut_torn_interval(path, &file)?;
        let now = SystemTime::now();
        let mut header = Vec::new();
        IntervalLogWriterBuilder::new()
            .add_comment("[stepwatch: values in nanoseconds, tagged by series]")
            .with_start_time(now)
            .with_base_time(UNIX_EPOCH)
            .begin_log_with(&mut header, &mut V2DeflateSerializer::new())?;
        append_whole(&file, &header)?;
        let write = move |interval: HdrInterval| append_whole(&file, &interval.lines()?);
        let writer = Writer::spawn("the HDR log", QUEUED_INTERVALS, write)?;
        Ok(Self { writer, began: Instant::now(), began_by_clock: now })
    }

    /// Writes to the same file, with intervals of its own from now on.
    pub fn for_engine(&self) -> Self {
        Self { writer: self.writer.clone(), began: Instant::now(), began_by_clock: SystemTime::now() }
    }

    pub fn is_due(&self) -> bool {
        self.began.elapsed() >= INTERVAL
    }

    /// Ends the interval with a line for each series. False if the disk is too far behind to take it.
    #[must_use]
    pub fn end_interval(&mut self, series: Vec<(&'static str, Hdr)>) -> bool {
        let length = std::mem::replace(&mut self.began, Instant::now()).elapsed();
        let began = std::mem::replace(&mut self.began_by_clock, SystemTime::now());
        series.is_empty() || self.writer.offer(HdrInterval { began, length, series })
    }
}

/// A process that died in mid-write left half a histogram, at which readers would stop.
fn cut_torn_interval(path: &Path, file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    if length == 0 {
        return Ok(());
    }
    let mut reader = File::open(path)?;
    reader.seek(SeekFrom::Start(length.saturating_sub(MAX_LINE_BYTES)))?;
    let mut tail = Vec::new();
    reader.read_to_end(&mut tail)?;
    let unfinished = tail.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if unfinished.iter().zip(b"Tag=").all(|(byte, expected)| byte == expected) {
        file.set_len(length.saturating_sub(unfinished.len() as u64))
    } else {
        append_whole(file, b"\n")
    }
}
