//! One file of weights, read so that a change to it is an error and never a wrong answer.
//!
//! It is read by position and not mapped: touching a mapping of a truncated file kills the process.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::files::{ModelError, refuse_lfs_pointer};
use super::shard::Shard;
use crate::random;
use crate::sync::lock;

pub(super) const TRUNCATED: &str = "the file is truncated or its length is not what its header says; download it again";
const CHANGED: &str = "the file has changed since the model was opened; open the model again";

/// Held open, so that deleting the file, or renaming another over it, changes nothing.
#[derive(Debug)]
pub(crate) struct WeightFile {
    path: PathBuf,
    file: File,
    opened_as: FileVersion,
    /// By portion, rank and rank count, the checksum of what that shard first read here.
    checksums: Mutex<HashMap<(Portion, usize, usize), u64>>,
}

/// Weights that are loaded together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Portion {
    Decoder,
    DraftHead,
}

#[derive(Debug, PartialEq)]
struct FileVersion {
    len: u64,
    modified: SystemTime,
}

impl FileVersion {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { len: metadata.len(), modified: metadata.modified()? })
    }
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let unreadable = |cause| ModelError::file(path, cause);
        let file = File::open(path).map_err(unreadable)?;
        let opened_as = FileVersion::of(&file).map_err(unreadable)?;
        let mut start = [0; 64];
        let len = file.read_at(&mut start, 0).map_err(unreadable)?;
        refuse_lfs_pointer(path, &start[..len])?;
        Ok(Self { path: path.to_owned(), file, opened_as, checksums: Mutex::default() })
    }

    /// Reads from its first byte on. It is for the header, and is called once.
    pub fn start(&self) -> impl Read {
        &self.file
    }

    pub fn len(&self) -> u64 {
        self.opened_as.len
    }

    pub fn error(&self, cause: impl Display) -> ModelError {
        ModelError::file(&self.path, cause)
    }
}

/// Reads one shard's weights from a file, and keeps a checksum of what it read.
pub(crate) struct FileReader {
    source: Arc<WeightFile>,
    /// A sum, so that the order in which threads read does not matter.
    checksum: AtomicU64,
}

impl FileReader {
    pub fn new(source: &Arc<WeightFile>) -> Self {
        Self { source: Arc::clone(source), checksum: AtomicU64::new(0) }
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), ModelError> {
        self.source.file.read_exact_at(out, offset).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => self.error(CHANGED),
            _ => self.error(cause),
        })?;
        self.checksum.fetch_add(random::hash(offset, crc32fast::hash(out).into()), Ordering::Relaxed);
        Ok(())
    }

    /// Checks that the file has not changed since it was opened. A shard's first load compares the file's length and
    /// modification time. Later loads compare their checksum with the first load's instead.
    pub(super) fn verify(&self, portion: Portion, shard: &Shard) -> Result<(), ModelError> {
        let version = FileVersion::of(&self.source.file).map_err(|cause| self.error(cause))?;
        let checksum = self.checksum.load(Ordering::Relaxed);
        let key = (portion, shard.rank, shard.ranks);
        let mut checksums = lock(&self.source.checksums);
        if !checksums.get(&key).map_or(version == self.source.opened_as, |&first| first == checksum) {
            return Err(self.error(CHANGED));
        }
        checksums.insert(key, checksum);
        Ok(())
    }

    pub fn error(&self, cause: impl Display) -> ModelError {
        self.source.error(cause)
    }
}
