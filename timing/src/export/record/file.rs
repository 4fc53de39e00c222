//! Reading one file of a record, line by line and in bounded memory.

use std::borrow::Cow;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::export::record::line::FORMAT;

/// A longer line is damage, such as the zeros that a power cut leaves.
const MAX_LINE_BYTES: u64 = 1 << 20;
const SCAN_BUFFER_BYTES: usize = 128 << 10;
const LINE_BUFFER_BYTES: usize = 4 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a record could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The system refused.
    #[error("cannot read the record {path}: {cause}")]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Nothing at this path starts with a record's header.
    #[error("{0} is no record: that is a folder of .jsonl files, or one such file, whose first line is a header")]
    NotARecord(PathBuf),
    /// A later version wrote this file, in a format that this one would misread.
    #[error("{path} is in format {format}, and this version reads formats up to {FORMAT}; use a newer stepwatch")]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// What its header says.
        format: u64,
    },
}

impl RecordError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}

/// The `type` of a line, or `None` if it has none.
fn type_of(line: &[u8]) -> Option<Cow<'_, str>> {
    #[derive(Deserialize)]
    struct Typed<'a> {
        #[serde(borrow)]
        r#type: Cow<'a, str>,
    }
    // As it was written. Another tool may since have spaced or sorted the keys.
    match line.strip_prefix(br#"{"type":""#) {
        Some(rest) => str::from_utf8(&rest[..rest.iter().position(|&byte| byte == b'"')?]).ok().map(Cow::from),
        None => serde_json::from_slice(line).ok().map(|typed: Typed| typed.r#type),
    }
}

/// `None` if `line` is no header.
fn read_header(path: &Path, line: &[u8]) -> Result<Option<serde_json::Value>, RecordError> {
    // Nothing but `format` is known of a later format's header.
    let header: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
    match header["format"].as_u64().filter(|_| header["type"] == "header") {
        None => Ok(None),
        Some(..=FORMAT) => Ok(Some(header)),
        Some(format) => Err(RecordError::NewerFormat { path: path.into(), format }),
    }
}

/// Whether the file at `path` can be read, and is a record's in any format.
pub(crate) fn starts_with_header(path: &Path) -> bool {
    matches!(RecordFile::open(path), Ok(Some(_)) | Err(RecordError::NewerFormat { .. }))
}

/// A file that starts with a header. The order keeps each run's files together, so that the lines of a request are close.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordFile {
    pub run: String,
    pub path: PathBuf,
    pub has_slos: bool,
    /// The engine of the lines that name none.
    pub default_engine: String,
}

impl RecordFile {
    /// `None` if the file is gone, or does not start with a header.
    pub fn open(path: &Path) -> Result<Option<Self>, RecordError> {
        let Some(mut lines) = Lines::open(path, 0, LINE_BUFFER_BYTES).map_err(RecordError::io(path))? else {
            return Ok(None);
        };
        let Some(first) = lines.next().map_err(RecordError::io(path))? else { return Ok(None) };
        Ok(read_header(path, first.content)?.map(|header| Self {
            run: header["run"].as_str().unwrap_or_default().to_owned(),
            path: path.into(),
            has_slos: header["objectives"].as_array().is_none_or(|slos| !slos.is_empty()),
            default_engine: String::new(),
        }))
    }

    /// Whether a writer holds its lock, and so is alive.
    pub fn is_being_written(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Visits the lines that start within `bytes`, or else all, each with its type if it has one. Gives the offset at
    /// which to go on. Within `bytes`, a last line that has no newline yet is left for later.
    pub fn scan(
        self: &Arc<Self>,
        bytes: Option<Range<u64>>,
        mut visit: impl FnMut(Option<&str>, &[u8], Place),
    ) -> Result<u64, RecordError> {
        let failed = RecordError::io(&self.path);
        let mut next = bytes.as_ref().map_or(0, |bytes| bytes.start);
        let Some(mut lines) = Lines::open(&self.path, next, SCAN_BUFFER_BYTES).map_err(&failed)? else {
            return Ok(next);
        };
        while let Some(line) = lines.next().map_err(&failed)? {
            if bytes.as_ref().is_some_and(|bytes| next >= bytes.end || !line.is_whole) {
                break;
            }
            let r#type = type_of(line.content);
            // Files may have been joined into one.
            if r#type.as_deref() == Some("header") {
                read_header(&self.path, line.content)?;
            }
            visit(r#type.as_deref(), line.content, Place { file: Arc::clone(self), offset: line.offset });
            next = lines.offset;
        }
        Ok(next)
    }
}

/// Where a line starts.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub file: Arc<RecordFile>,
    offset: u64,
}

impl Place {
    /// `None` if a writer has deleted the file since, or the line lacks a key.
    pub fn load<T: DeserializeOwned>(&self) -> Option<T> {
        let path = &self.file.path;
        let mut lines = Lines::open(path, self.offset, LINE_BUFFER_BYTES).ok()??;
        let parsed = serde_json::from_slice(lines.next().ok()??.content);
        parsed.inspect_err(|cause| tracing::warn!("a line of {path:?} is left out: {:?}", cause.to_string())).ok()
    }
}

struct Lines {
    reader: BufReader<File>,
    line: Vec<u8>,
    offset: u64,
}

struct RawLine<'a> {
    offset: u64,
    content: &'a [u8],
    /// False if its writer may yet add to it.
    is_whole: bool,
}

impl Lines {
    /// From `offset` on, or `None` if a writer has deleted the file to make room.
    fn open(path: &Path, offset: u64, buffer_bytes: usize) -> io::Result<Option<Self>> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        file.seek(SeekFrom::Start(offset))?;
        Ok(Some(Self { reader: BufReader::with_capacity(buffer_bytes, file), line: Vec::new(), offset }))
    }

    /// The next line that is not blank. One that is too long is cut short.
    fn next(&mut self) -> io::Result<Option<RawLine<'_>>> {
        loop {
            let start = self.offset;
            self.line.clear();
            let length = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)? as u64;
            if length == 0 {
                return Ok(None);
            }
            self.offset += length;
            if length == MAX_LINE_BYTES && !self.line.ends_with(b"\n") {
                self.offset += self.reader.skip_until(b'\n')? as u64;
            }
            if !self.content().is_empty() {
                let is_whole = length == MAX_LINE_BYTES || self.line.ends_with(b"\n");
                return Ok(Some(RawLine { offset: start, content: self.content(), is_whole }));
            }
        }
    }

    fn content(&self) -> &[u8] {
        self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii()
    }
}
