//! Reading one file of a record, line by line and in bounded memory.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::export::record::line::FORMAT;

/// A longer line is damage, such as the zeros that a power cut leaves.
const MAX_LINE_BYTES: u64 = 1 << 20;
const READ_SIZE: usize = 128 << 10;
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
pub(crate) fn type_of(line: &[u8]) -> Option<Cow<'_, str>> {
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

/// The run that wrote the file at `path`, if `line` is a header.
pub(crate) fn read_header(path: &Path, line: &[u8]) -> Result<Option<String>, RecordError> {
    // Nothing but `format` is known of a later format's header.
    let header: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
    match header["format"].as_u64().filter(|_| header["type"] == "header") {
        None => Ok(None),
        Some(..=FORMAT) => Ok(Some(header["run"].as_str().unwrap_or_default().to_owned())),
        Some(format) => Err(RecordError::NewerFormat { path: path.into(), format }),
    }
}

/// Whether the file at `path` can be read, and is a record's in any format.
pub(crate) fn starts_with_header(path: &Path) -> bool {
    let Ok(Some(mut lines)) = Lines::open(path, 0) else { return false };
    let Ok(Some((_, first))) = lines.next() else { return false };
    !matches!(read_header(path, first), Ok(None))
}

pub(crate) struct Lines {
    reader: BufReader<File>,
    line: Vec<u8>,
    offset: u64,
}

impl Lines {
    /// From `offset` on, or `None` if a writer has deleted the file to make room.
    pub fn open(path: &Path, offset: u64) -> io::Result<Option<Self>> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        file.seek(SeekFrom::Start(offset))?;
        Ok(Some(Self { reader: BufReader::with_capacity(READ_SIZE, file), line: Vec::new(), offset }))
    }

    /// The next line that is not blank, and its offset. One that is too long is cut short.
    pub fn next(&mut self) -> io::Result<Option<(u64, &[u8])>> {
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
                return Ok(Some((start, self.content())));
            }
        }
    }

    fn content(&self) -> &[u8] {
        self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii()
    }
}
