//! Arrival times and lengths, from a table, from JSON lines or from a record.

mod columns;
mod json_lines;
mod request;
mod table;
#[cfg(test)]
mod tests;
mod times;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use stepwatch_timing::{RecordError, RecordReader, RequestRecord};

pub use self::request::TraceRequest;

/// The results are read from the monitor, which keeps this many recent requests.
pub const MAX_REQUESTS: usize = 10_000;
const MAX_FILE_BYTES: u64 = 256 << 20;
/// The longest span of a trace. If the day in a date such as 23/11/16 is misread as its year, the trace jumps by more
/// than this at midnight.
const MAX_SECONDS: f64 = 360.0 * 86_400.0;

pub struct Trace {
    /// The requests in order of arrival. The first arrives at 0 seconds.
    pub requests: Vec<TraceRequest>,
}

impl Trace {
    /// The `wanted` earliest requests, with their lengths divided by `shrink`.
    pub fn read(path: &Path, wanted: usize, shrink: usize) -> Result<Self> {
        let requests = match RecordReader::open(path) {
            Err(RecordError::NotARecord(_)) if path.is_file() => parse(&read_text(path)?)?,
            opened => read_record(&opened?, wanted)?,
        };
        Self::new(requests, wanted, shrink)
    }

    fn new(mut requests: Vec<TraceRequest>, wanted: usize, shrink: usize) -> Result<Self> {
        // BurstGPT, among others, lists the requests that failed, with no output tokens.
        let rows = requests.len();
        requests.retain(|request| request.output_tokens > 0);
        ensure!(!requests.is_empty(), "it holds no request with output tokens");
        if requests.len() < rows {
            tracing::warn!("left out {} of {rows} requests, which failed: they have no output", rows - requests.len());
        }
        keep_earliest(&mut requests, wanted);
        let first = requests[0].seconds;
        for (request, number) in requests.iter_mut().zip(0..) {
            request.seconds -= first;
            request.prepare(number, shrink);
        }
        let trace = Self { requests };
        ensure!(
            trace.seconds() <= MAX_SECONDS,
            "its times span over 360 days, so some are wrong; write dates as 2023-11-16"
        );
        Ok(trace)
    }

    pub fn seconds(&self) -> f64 {
        self.requests.last().map_or(0.0, |last| last.seconds)
    }

    /// Requests a second, which is infinite if all arrive at once.
    pub fn rate(&self) -> f64 {
        (self.requests.len() - 1).max(1) as f64 / self.seconds()
    }
}

fn read_text(path: &Path) -> Result<String> {
    let mut file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, "it is over 256 MiB; keep its first lines, with `head`");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse(text: &str) -> Result<Vec<TraceRequest>> {
    if json_lines::is_json(text) { json_lines::parse(text) } else { table::parse(text) }
}

/// Each of a request's choices is replayed at their mean length. Requests that got no token are left out.
fn read_record(record: &RecordReader, wanted: usize) -> Result<Vec<TraceRequest>> {
    let mut requests = Vec::new();
    let add = |recorded: RequestRecord| {
        if recorded.output_tokens > 0 {
            let seconds =
                SystemTime::from(recorded.arrived).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            let choices = recorded.choices.clamp(1, recorded.output_tokens);
            let output_tokens = recorded.output_tokens.div_ceil(choices);
            let mut request = TraceRequest::new(seconds, recorded.prompt_tokens as usize, output_tokens as usize);
            request.tier = recorded.tier.parse().unwrap_or_default();
            requests.extend(std::iter::repeat_n(request, wanted.min(choices as usize)));
        }
        if requests.len() > 2 * wanted {
            keep_earliest(&mut requests, wanted);
        }
    };
    record.visit(add, drop)?;
    Ok(requests)
}

/// Keeps the `wanted` earliest requests. Ties are broken by length, so that the order of the rows does not matter.
fn keep_earliest(requests: &mut Vec<TraceRequest>, wanted: usize) {
    let lengths = |request: &TraceRequest| (request.prompt_tokens, request.output_tokens);
    requests.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(lengths(a).cmp(&lengths(b))));
    requests.truncate(wanted);
}
