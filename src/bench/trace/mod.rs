//! Arrival times and lengths, from a table, from JSON lines or from a record.

mod arrival;
mod columns;
mod json_lines;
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

pub use self::arrival::Arrival;

/// As many as a monitor keeps.
pub const MOST_REQUESTS: usize = 10_000;
const LARGEST_FILE: u64 = 256 << 20;
/// Where the day of a date such as 23/11/16 is taken for its year, a trace jumps by more than this at midnight.
const MAX_SECONDS: f64 = 360.0 * 86_400.0;

pub struct Trace {
    /// In order, and the first at 0.
    pub arrivals: Vec<Arrival>,
}

impl Trace {
    /// The `wanted` earliest requests, with their lengths divided by `shrink`.
    pub fn read(path: &Path, wanted: usize, shrink: usize) -> Result<Self> {
        let arrivals = match RecordReader::open(path) {
            Err(RecordError::NotARecord(_)) if path.is_file() => parse(&read_text(path)?)?,
            opened => read_record(&opened?, wanted)?,
        };
        Self::new(arrivals, wanted, shrink)
    }

    fn new(mut arrivals: Vec<Arrival>, wanted: usize, shrink: usize) -> Result<Self> {
        // BurstGPT, among others, lists the requests that failed, with no output tokens.
        let rows = arrivals.len();
        arrivals.retain(|arrival| arrival.output_tokens > 0);
        ensure!(!arrivals.is_empty(), "it holds no request with output tokens");
        if arrivals.len() < rows {
            tracing::warn!("left out {} of {rows} requests, which failed: they have no output", rows - arrivals.len());
        }
        keep_earliest(&mut arrivals, wanted);
        let first = arrivals[0].seconds;
        for (arrival, number) in arrivals.iter_mut().zip(0..) {
            arrival.seconds -= first;
            arrival.prepare(number, shrink);
        }
        let trace = Self { arrivals };
        ensure!(
            trace.seconds() <= MAX_SECONDS,
            "its times span over 360 days, so some are wrong; write dates as 2023-11-16"
        );
        Ok(trace)
    }

    pub fn seconds(&self) -> f64 {
        self.arrivals.last().map_or(0.0, |last| last.seconds)
    }

    /// Requests a second, which is infinite if all arrive at once.
    pub fn rate(&self) -> f64 {
        (self.arrivals.len() - 1).max(1) as f64 / self.seconds()
    }
}

fn read_text(path: &Path) -> Result<String> {
    let mut file = File::open(path)?;
    ensure!(file.metadata()?.len() <= LARGEST_FILE, "it is over 256 MiB; keep its first lines, with `head`");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse(text: &str) -> Result<Vec<Arrival>> {
    if json_lines::is_json(text) { json_lines::parse(text) } else { table::parse(text) }
}

/// Each choice is replayed at the mean length of its request's. Requests that got no token have no lengths to replay.
fn read_record(record: &RecordReader, wanted: usize) -> Result<Vec<Arrival>> {
    let mut arrivals = Vec::new();
    let add = |request: RequestRecord| {
        if request.output_tokens > 0 {
            let seconds =
                SystemTime::from(request.arrived).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            let choices = request.choices.clamp(1, request.output_tokens);
            let output_tokens = request.output_tokens.div_ceil(choices);
            let mut arrival = Arrival::new(seconds, request.prompt_tokens as usize, output_tokens as usize);
            arrival.tier = request.tier.parse().unwrap_or_default();
            arrivals.extend(std::iter::repeat_n(arrival, wanted.min(choices as usize)));
        }
        if arrivals.len() > 2 * wanted {
            keep_earliest(&mut arrivals, wanted);
        }
    };
    record.visit(add, drop)?;
    Ok(arrivals)
}

/// Ties go by length, so that the order of the rows does not matter.
fn keep_earliest(arrivals: &mut Vec<Arrival>, wanted: usize) {
    let lengths = |arrival: &Arrival| (arrival.prompt_tokens, arrival.output_tokens);
    arrivals.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(lengths(a).cmp(&lengths(b))));
    arrivals.truncate(wanted);
}
