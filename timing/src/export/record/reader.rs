//! Searching a record.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use memchr::memchr;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::explain::regression::StoredRun;
use crate::export::record::digest::{Digest, DigestBuilder};
use crate::export::record::file::{Lines, RecordError, read_header, type_of};
use crate::export::record::request_header::{Period, RequestHeader, RequestLines};
use crate::measure::StepKind;
use crate::requests::record::RequestRecord;

/// How many of the latest requests with one id a search keeps.
const MAX_CANDIDATES: usize = 64;

/// Reads what [`MonitorConfig::record`](crate::MonitorConfig::record) wrote, while it is being
/// written or afterwards. Its memory does not grow with the record.
#[derive(Clone, Debug)]
pub struct RecordReader {
    /// Each run's together and in order, so that the lines of one request are close.
    files: Vec<PathBuf>,
}

/// The sums over a few seconds' steps of one kind.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct StepSummary {
    /// What their rows were doing.
    pub kind: StepKind,
    /// How many there were.
    pub steps: u64,
    /// The tokens that they read.
    pub tokens: u64,
    /// Their wall time.
    pub wall_ns: u64,
    /// Their nanoseconds in each part of the critical path.
    pub critical_path: BTreeMap<String, u64>,
}

/// Where a line starts.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Path,
    offset: u64,
}

impl RecordReader {
    /// Opens a record's folder, or one file of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, RecordError> {
        let path = path.as_ref();
        let mut files = Vec::new();
        let mut headless = Vec::new();
        for file in candidates(path).map_err(RecordError::io(path))? {
            let Some(mut lines) = Lines::open(&file, 0).map_err(RecordError::io(&file))? else { continue };
            let Some((_, first)) = lines.next().map_err(RecordError::io(&file))? else { continue };
            match read_header(&file, first)? {
                Some(run) => files.push((run, file)),
                None => headless.push(file),
            }
        }
        if files.is_empty() {
            return Err(RecordError::NotARecord(path.into()));
        }
        for file in headless {
            tracing::warn!("{file:?} does not start with a record's header, and is left out");
        }
        files.sort();
        Ok(Self { files: files.into_iter().map(|(_, file)| file).collect() })
    }

    /// The request with this id, or whose reply had it. Of several in `period` it is the latest to
    /// arrive. One that never ended is given as it was last seen.
    pub fn find(&self, id: &str, period: Period) -> Result<Option<RequestRecord>, RecordError> {
        let quoted = format!("\"{id}\"");
        let finder = Finder::new(&quoted);
        let may_have_id = |line: &[u8]| finder.find(line).is_some() || memchr(b'\\', line).is_some();
        // By arrival. Whether one is in the period is known only when all its lines have been seen.
        let mut candidates: BTreeMap<_, RequestLines<Place>> = BTreeMap::new();
        self.scan(|r#type, line, place| {
            if matches!(r#type, Some("request" | "running"))
                && may_have_id(line)
                && let Some(header) = RequestHeader::parse(line).filter(|header| header.has_id(id))
            {
                let summary = header.summary();
                match candidates.get_mut(&summary.arrived) {
                    Some(lines) => lines.add(summary, place),
                    None => drop(candidates.insert(summary.arrived, RequestLines::new(summary, place))),
                }
                if candidates.len() > 2 * MAX_CANDIDATES {
                    candidates.retain(|_, lines| lines.is_in(period));
                    while candidates.len() > MAX_CANDIDATES {
                        candidates.pop_first();
                    }
                }
            }
        })?;
        let found = candidates.into_values().rfind(|lines| lines.is_in(period));
        Ok(found.and_then(|lines| lines.load(Place::load)))
    }

    /// Sums up the requests and events of `period`.
    pub fn digest(&self, period: Period) -> Result<Digest, RecordError> {
        let mut builder = DigestBuilder::new(period);
        self.scan(|r#type, line, place| {
            let read = match r#type {
                Some("request" | "running") => {
                    RequestHeader::parse(line).map(|header| builder.add_request(&header, place))
                }
                Some("event") => serde_json::from_slice(line).ok().map(|event| builder.add_event(event)),
                other => other.map(drop),
            };
            if read.is_none() {
                builder.add_unreadable_line();
            }
        })?;
        Ok(builder.finish(Place::load))
    }

    /// Visits every request that ended and every sum of steps, in the order written. Where an earlier
    /// version wrote a line for each choice, each is visited as a request of one choice.
    pub fn visit(
        &self,
        mut request: impl FnMut(RequestRecord),
        mut steps: impl FnMut(StepSummary),
    ) -> Result<(), RecordError> {
        self.scan(|r#type, line, _| match r#type {
            Some("request") => serde_json::from_slice(line).into_iter().for_each(&mut request),
            Some("steps") => serde_json::from_slice(line).into_iter().for_each(&mut steps),
            _ => {}
        })
    }

    /// The latest baseline of each run.
    pub(crate) fn runs(&self) -> Result<Vec<StoredRun>, RecordError> {
        #[derive(Deserialize)]
        struct Of {
            engine_run: String,
        }
        let mut latest: BTreeMap<String, Place> = BTreeMap::new();
        self.scan(|r#type, line, place| {
            if r#type == Some("baseline")
                && let Ok(Of { engine_run }) = serde_json::from_slice(line)
            {
                latest.insert(engine_run, place);
            }
        })?;
        Ok(latest.into_values().filter_map(Place::load).collect())
    }

    /// Visits every line, with its type if it has one.
    fn scan<'a>(&'a self, mut visit: impl FnMut(Option<&str>, &[u8], Place<'a>)) -> Result<(), RecordError> {
        for path in &self.files {
            let Some(mut lines) = Lines::open(path, 0).map_err(RecordError::io(path))? else { continue };
            while let Some((offset, line)) = lines.next().map_err(RecordError::io(path))? {
                match type_of(line).as_deref() {
                    // Files may have been joined into one.
                    Some("header") => drop(read_header(path, line)?),
                    r#type => visit(r#type, line, Place { path, offset }),
                }
            }
        }
        Ok(())
    }
}

impl Place<'_> {
    /// `None` if a writer has deleted the file since, or the line lacks a key.
    fn load<T: DeserializeOwned>(self) -> Option<T> {
        let mut lines = Lines::open(self.path, self.offset).ok()??;
        let parsed = serde_json::from_slice(lines.next().ok()??.1);
        parsed
            .inspect_err(|cause| tracing::warn!("a line of {:?} is left out: {:?}", self.path, cause.to_string()))
            .ok()
    }
}

/// Regular files only: a pipe could be read just once, and opening one can block.
fn candidates(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = vec![path.to_owned()];
    if fs::metadata(path)?.is_dir() {
        paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    }
    paths.retain(|path| path.is_file());
    Ok(paths)
}
