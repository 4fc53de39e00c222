//! Searching a record.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use crate::explain::regression::StoredRun;
use crate::export::record::coverage::{Activity, Runs};
use crate::export::record::digest::Digest;
use crate::export::record::file::{Place, RecordError, RecordFile};
use crate::export::record::request_header::Period;
use crate::export::record::scan::Scan;
use crate::export::record::search::{Found, RequestQuery, Search};
use crate::measure::StepKind;
use crate::requests::record::RequestRecord;

/// Reads what [`MonitorConfig::record`](crate::MonitorConfig::record) wrote, while it is being
/// written or afterwards. Its memory does not grow with the record.
#[derive(Clone, Debug)]
pub struct RecordReader {
    path: PathBuf,
    files: Vec<Arc<RecordFile>>,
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

impl RecordReader {
    /// Opens a record's folder, or one file of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, RecordError> {
        let path = path.as_ref();
        let (files, others) = list_files(path)?;
        for file in others.iter().filter(|file| fs::metadata(file).is_ok_and(|file| file.len() > 0)) {
            tracing::warn!("{file:?} does not start with a record's header, and is left out");
        }
        Ok(Self { path: path.into(), files })
    }

    /// The folder or file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the requests and events that name no engine, as those of version 0.1.0 do, to be this one's.
    pub fn with_default_engine(self, name: &str) -> Self {
        let named = |file| Arc::new(RecordFile { default_engine: name.to_owned(), ..Arc::unwrap_or_clone(file) });
        Self { files: self.files.into_iter().map(named).collect(), ..self }
    }

    /// The request with this id, or whose reply had it. Of several in `period` it is the latest to
    /// arrive. One that never ended is given as it was last seen.
    pub fn find(&self, id: &str, period: Period) -> Result<Option<RequestRecord>, RecordError> {
        Ok(self.search(&RequestQuery::new(id, period))?.map(|found| found.request))
    }

    /// The latest request to arrive that `query` describes, with the others that had its id.
    pub fn search(&self, query: &RequestQuery) -> Result<Option<Found>, RecordError> {
        let mut search = Search::new(query);
        self.scan(|r#type, line, place| search.add_line(r#type, line, place))?;
        Ok(search.finish())
    }

    /// Sums up the requests and events of `period`.
    pub fn digest(&self, period: Period) -> Result<Digest, RecordError> {
        let mut scan = Scan::new(period);
        let mut runs = Runs::default();
        for file in &self.files {
            let mut activity = Activity::default();
            file.scan(None, |r#type, line, place| scan.add_line(r#type, line, place, &mut activity, |_| {}))?;
            runs.add(file, &activity);
        }
        let (mut tally, running) = scan.pause();
        runs.kills(running.values()).into_iter().for_each(|event| tally.add_event(event, period));
        running.into_values().for_each(|request| tally.add_request(request, period));
        let sources = vec![runs.coverage(self.path.display().to_string())];
        Ok(Digest { sources, ..Digest::of_tally(&tally, period) })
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
        Ok(latest.into_values().filter_map(|place| place.load()).collect())
    }

    /// Visits every line, with its type if it has one.
    pub(super) fn scan(&self, mut visit: impl FnMut(Option<&str>, &[u8], Place)) -> Result<(), RecordError> {
        self.files.iter().try_for_each(|file| file.scan(None, &mut visit).map(drop))
    }
}

/// The files of the record at `path` in their order, and the other `.jsonl` files there.
pub(crate) fn list_files(path: &Path) -> Result<(Vec<Arc<RecordFile>>, Vec<PathBuf>), RecordError> {
    let mut files = Vec::new();
    let mut others = Vec::new();
    for candidate in candidates(path).map_err(RecordError::io(path))? {
        match RecordFile::open(&candidate)? {
            Some(file) => files.push(Arc::new(file)),
            None => others.push(candidate),
        }
    }
    if files.is_empty() {
        return Err(RecordError::NotARecord(path.into()));
    }
    files.sort();
    Ok((files, others))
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
