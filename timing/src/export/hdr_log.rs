//! The HdrHistogram interval log.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::metrics::window::Hdr;

const INTERVAL: Duration = Duration::from_secs(5);

/// Timestamps are absolute, so that a restarted server can append to the same file.
#[derive(Debug)]
pub(crate) struct HdrLog {
    file: File,
    interval_began: (Instant, SystemTime),
    failing: bool,
}

impl HdrLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::options().create(true).append(true).open(path)?;
        let now = SystemTime::now();
        IntervalLogWriterBuilder::new()
            .add_comment("[stepwatch: values in nanoseconds, tagged by series]")
            .with_start_time(now)
            .with_base_time(UNIX_EPOCH)
            .begin_log_with(&mut file, &mut V2DeflateSerializer::new())?;
        Ok(Self { file, interval_began: (Instant::now(), now), failing: false })
    }

    pub fn is_due(&self) -> bool {
        self.interval_began.0.elapsed() >= INTERVAL
    }

    /// Ends the interval with a line for each series. A run of failures is logged once.
    pub fn write(&mut self, intervals: &[(&'static str, Hdr)]) -> io::Result<()> {
        let (began, clock) = std::mem::replace(&mut self.interval_began, (Instant::now(), SystemTime::now()));
        if intervals.is_empty() {
            return Ok(());
        }
        let timestamp = clock.duration_since(UNIX_EPOCH).unwrap_or_default();
        let written = lines(intervals, timestamp, began.elapsed()).and_then(|lines| self.file.write_all(&lines));
        if let (Err(cause), false) = (&written, self.failing) {
            tracing::error!("cannot write the HDR log: {cause}");
        }
        self.failing = written.is_err();
        written
    }
}

/// Built in memory, so that a reader of the file never meets half a line.
fn lines(intervals: &[(&'static str, Hdr)], timestamp: Duration, length: Duration) -> io::Result<Vec<u8>> {
    let (mut lines, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new().begin_log_with(&mut lines, &mut serializer)?;
    for (name, histogram) in intervals {
        writer.write_histogram(histogram, timestamp, length, Tag::new(name)).map_err(io::Error::other)?;
    }
    Ok(lines)
}
