//! The files and the collector that a process writes to. All of its monitors share them.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use prometheus::IntCounter;

use crate::config::{MonitorConfig, MonitorError};
use crate::explain::regression::KnownRuns;
use crate::explain::replicas::Replicas;
use crate::export::access_log::AccessLog;
use crate::export::hdr_log::HdrLog;
#[cfg(feature = "otel")]
use crate::export::otel::Spans;
use crate::export::record::index::RecordIndex;
use crate::export::record::line::Line;
use crate::export::record::reader::RecordReader;
use crate::export::record::record_writer::RecordWriter;
use crate::metrics::catalog::Catalog;
use crate::requests::record::EndedRequest;
use crate::timestamp::Timestamp;

/// No method but [`flush`](Self::flush) waits: what cannot be queued is dropped and counted.
pub(crate) struct Sinks {
    pub opened_at: Timestamp,
    pub recorder: Option<Arc<RecordWriter>>,
    /// Only those who ask about the past take this lock.
    pub record_index: Mutex<RecordIndex>,
    /// The baselines in the record, as soon as they have been read, and those of this process's engines.
    pub runs: KnownRuns,
    pub replicas: Arc<Replicas>,
    pub hdr_log: Option<HdrLog>,
    access_log: Option<AccessLog>,
    #[cfg(feature = "otel")]
    spans: Option<Spans>,
    pub lost_intervals: IntCounter,
    pub lost_log_lines: IntCounter,
    /// The counters of what the sinks have dropped. Each monitor's own catalog starts from these.
    pub catalog: Catalog,
}

/// A sink only passes records on, so a panic can leave nothing half changed for a caller to see.
impl std::panic::RefUnwindSafe for Sinks {}

impl Sinks {
    /// `ranks` is for the record's header.
    pub fn open(ranks: usize, config: &MonitorConfig) -> Result<Self, MonitorError> {
        let mut catalog = Catalog::default();
        let mut count = |name, help| catalog.count(name, help);
        let lost_log_lines = count("log_lines_dropped_total", "Log lines dropped because nothing was reading them.");
        let lost_intervals = count("hdr_intervals_dropped_total", "HDR log intervals dropped behind a slow disk.");
        let lost_record_lines =
            count("record_lines_dropped_total", "Lines of the record dropped by a full or slow disk.");
        let lost_access_lines = count("access_log_dropped_total", "Access log lines that could not be written.");
        #[cfg_attr(not(feature = "otel"), expect(unused_variables, reason = "the metric is there in every build"))]
        let lost_spans = count("spans_dropped_total", "Spans that the collector did not take.");

        let open_hdr_log = |path| HdrLog::open(path).map_err(|cause| MonitorError::HdrLog { path: path.into(), cause });
        let open_access_log = |path| {
            let opened = AccessLog::open(path, lost_access_lines);
            opened.map_err(|cause| MonitorError::AccessLog { path: path.into(), cause })
        };
        Ok(Self {
            opened_at: Timestamp::now(),
            hdr_log: config.hdr_log.as_deref().map(open_hdr_log).transpose()?,
            recorder: RecordWriter::open(ranks, config, lost_record_lines)?,
            record_index: Mutex::default(),
            runs: config.record.clone().map(read_runs).unwrap_or_default(),
            replicas: Arc::default(),
            access_log: config.access_log.as_deref().map(open_access_log).transpose()?,
            #[cfg(feature = "otel")]
            spans: config.traces.then(|| Spans::from_env(lost_spans)).flatten(),
            lost_intervals,
            lost_log_lines,
            catalog,
        })
    }

    pub fn request_ended(&self, request: &EndedRequest) {
        if let Some(recorder) = &self.recorder {
            recorder.write(Line::Request(request.record.clone().into()));
        }
        let trace_id = self.send_span(request);
        if let Some(access_log) = &self.access_log {
            access_log.offer(request, trace_id);
        }
    }

    /// Waits, for a few seconds each, until what is queued has left. It tries all, and gives the first failure.
    pub fn flush(&self) -> io::Result<()> {
        let results = [
            self.hdr_log.as_ref().map(|log| log.writer.flush()),
            self.recorder.as_deref().map(RecordWriter::flush),
            self.access_log.as_ref().map(AccessLog::flush),
            #[cfg(feature = "otel")]
            self.spans.as_ref().map(Spans::flush),
        ];
        results.into_iter().flatten().collect()
    }

    /// Gives the id of the request's trace: the span's if spans are sent, and otherwise its caller's.
    fn send_span(&self, request: &EndedRequest) -> Option<u128> {
        #[cfg(feature = "otel")]
        if let Some(spans) = &self.spans {
            return Some(spans.offer(request));
        }
        request.info.trace.as_ref().map(|trace| trace.trace_id)
    }
}

/// A large record takes seconds to read, so that is done in the background. One that cannot be read only leaves this run
/// with nothing to be compared with.
fn read_runs(record: PathBuf) -> KnownRuns {
    let runs = KnownRuns::default();
    let known = runs.clone();
    let read =
        move || RecordReader::open(record)?.runs().map(|stored| stored.into_iter().for_each(|run| known.add(run)));
    drop(std::thread::Builder::new().name("record-baselines".into()).spawn(read));
    runs
}
