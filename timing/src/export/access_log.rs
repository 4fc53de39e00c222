//! One JSON line for each request.

use std::io::{self, Write};
use std::path::Path;

use prometheus::IntCounter;
use serde::Serialize;

use crate::export::files::{append_whole, open_log};
use crate::export::writer::Writer;
use crate::requests::record::{EndedRequest, RequestRecord};

const QUEUED_LINES: usize = 4096;

#[derive(Debug, Serialize)]
struct AccessLine {
    #[serde(flatten)]
    record: RequestRecord,
    operation: Option<&'static str>,
    trace_id: Option<String>,
}

#[derive(Debug)]
pub(crate) struct AccessLog {
    writer: Writer<Box<AccessLine>>,
    dropped: IntCounter,
}

impl AccessLog {
    /// Appends to `path`, or with `-` writes to standard output.
    pub fn open(path: &Path, dropped: IntCounter) -> io::Result<Self> {
        if path == Path::new("-") {
            return Self::spawn(|line| io::stdout().write_all(line), dropped);
        }
        let file = open_log(path)?;
        Self::spawn(move |line| append_whole(&file, line), dropped)
    }

    fn spawn(append: impl Fn(&[u8]) -> io::Result<()> + Send + 'static, dropped: IntCounter) -> io::Result<Self> {
        let failed = dropped.clone();
        let write = move |line: Box<AccessLine>| {
            let mut text = serde_json::to_vec(&line)?;
            text.push(b'\n');
            append(&text).inspect_err(|_| failed.inc())
        };
        Ok(Self { writer: Writer::spawn("the access log", QUEUED_LINES, write)?, dropped })
    }

    pub fn offer(&self, request: &EndedRequest, trace_id: Option<u128>) {
        let line = AccessLine {
            record: request.record.clone(),
            operation: request.info.operation,
            trace_id: trace_id.map(|id| format!("{id:032x}")),
        };
        if !self.writer.offer(Box::new(line)) {
            self.dropped.inc();
        }
    }

    pub fn flush(&self) -> io::Result<()> {
        self.writer.flush()
    }
}
