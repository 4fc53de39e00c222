//! One model's part of the cache, in the layout of `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            the commit that a branch or a tag stood for
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the commit has no such file
//!                     blobs/ETAG               a whole file
//!                     blobs/ETAG.*incomplete   the start of one
//! .locks/models--OWNER--NAME/ETAG.lock         held by whoever writes that blob
//! ```
//!
//! The lock only saves downloading a file twice, since some network file systems do not honour it. What keeps a blob
//! right is that each download writes a partial file of its own, which is checked and then renamed.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use super::error::HubError;

/// What our marks of absence hold. An empty mark is not trusted, since stepwatch 0.1.0 wrote one for any 404.
/// `huggingface_hub` looks only at whether a mark exists.
const CONFIRMED_ABSENT: &[u8] = b"EntryNotFound\n";
const PARTIAL_SUFFIX: &str = ".incomplete";

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether `name` can name a file without leaving its folder.
pub(super) fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains('/')
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_file_name(commit))
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        if self.commit_of(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let replace = || {
            let mut file = temporary_file().tempfile_in(create_parent(&path)?)?;
            file.write_all(commit.as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        replace().map_err(HubError::in_cache(&path))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The names of the commit's cached files, at the top or in a folder there.
    pub fn file_names(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let children = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = children(&snapshot).flat_map(|path| children(&path).chain([path]).collect::<Vec<_>>());
        paths.filter_map(|path| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.to_owned())).collect()
    }

    /// A link whose blob was deleted does not count.
    pub fn has(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).exists()
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        fs::read(self.absence_mark(commit, name)).is_ok_and(|mark| mark == CONFIRMED_ABSENT)
    }

    pub fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.absence_mark(commit, name);
        // A failure is ignored, because the mark only saves a request and the cache may be read-only.
        let _ = create_parent(&path).and_then(|_| fs::write(&path, CONFIRMED_ABSENT));
    }

    /// A wrong mark would hide the file from the other programs that share the cache.
    pub fn unmark_absent(&self, commit: &str, name: &str) {
        let _ = fs::remove_file(self.absence_mark(commit, name));
    }

    fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Adds a file to a snapshot. If its blob is not in the cache, `complete` must finish downloading the partial file
    /// whose path it is given.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        complete: impl Fn(&Path) -> Result<(), HubError>,
    ) -> Result<(), HubError> {
        let lock_path = self.locks.join(format!("{etag}.lock"));
        let _lock = lock(&lock_path, name).map_err(HubError::in_cache(&lock_path))?;
        let blob = self.folder.join("blobs").join(etag);
        let mut is_first_try = true;
        while !blob.exists() && !self.has(commit, name) {
            let earlier = self.partials(etag);
            let partial = new_partial(&blob, etag, &earlier).map_err(HubError::in_cache(&blob))?;
            // Remove them only once. Where locks do not work, two downloads could otherwise undo each other for ever.
            if std::mem::take(&mut is_first_try) {
                remove_files(&earlier);
            }
            match complete(&partial).and_then(|()| publish(&partial, &blob).map_err(HubError::in_cache(&blob))) {
                Ok(()) => remove_files(&self.partials(etag)),
                Err(_) if partial.try_exists().is_ok_and(|exists| !exists) => {
                    tracing::info!(file = name, "another process has taken over the download");
                }
                Err(failure) => return Err(failure),
            }
        }
        if self.has(commit, name) {
            return Ok(());
        }
        let depth = Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).count();
        let relative_blob = Path::new(&"../".repeat(depth + 1)).join("blobs").join(etag);
        let entry = self.snapshot(commit).join(name);
        match link(&entry, &relative_blob, &blob) {
            // Another process has linked it meanwhile.
            Err(_) if entry.exists() => Ok(()),
            linked => linked.map_err(HubError::in_cache(&entry)),
        }
    }

    /// The partial files of a blob, from any program, the longest first.
    fn partials(&self, etag: &str) -> Vec<PathBuf> {
        let prefix = format!("{etag}.");
        let is_partial = |name: &str| name.starts_with(&prefix) && name.ends_with(PARTIAL_SUFFIX);
        let entries = fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten();
        let mut partials: Vec<PathBuf> = entries
            .filter(|entry| entry.file_name().to_str().is_some_and(is_partial))
            .map(|entry| entry.path())
            .collect();
        partials.sort_by_cached_key(|path| Reverse(path.metadata().map_or(0, |metadata| metadata.len())));
        partials
    }
}

/// As for any new file, the umask says who else may read it.
fn temporary_file<'a>() -> tempfile::Builder<'a, 'a> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(fs::Permissions::from_mode(0o666));
    builder
}

/// Starts a partial file with the bytes of the first of `earlier`. They are copied, because their writer may still run.
fn new_partial(blob: &Path, etag: &str, earlier: &[PathBuf]) -> io::Result<PathBuf> {
    let prefix = format!("{etag}.");
    let mut partial = temporary_file().prefix(&prefix).suffix(PARTIAL_SUFFIX).tempfile_in(create_parent(blob)?)?;
    if let Some(mut source) = earlier.iter().find_map(|path| File::open(path).ok()) {
        // A copy that fails, as on a full disk, is still a start of the file.
        let _ = io::copy(&mut source, partial.as_file_mut());
    }
    Ok(partial.into_temp_path().keep()?)
}

/// A blob that is already there stays: on NFS, replacing it would break the processes that have it mapped.
fn publish(partial: &Path, blob: &Path) -> io::Result<()> {
    if blob.exists() { Ok(()) } else { fs::rename(partial, blob) }
}

/// Failures are ignored, because a leftover partial file only takes up room.
fn remove_files(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path);
    }
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("a file of the cache is in a folder");
    fs::create_dir_all(parent)?;
    Ok(parent)
}

/// Waits for the lock with no timeout. The system releases the lock of a process that dies.
fn lock(path: &Path, name: &str) -> io::Result<File> {
    create_parent(path)?;
    loop {
        let file = File::options().create(true).append(true).open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!(file = name, "waiting for another process that is fetching it");
                file.lock()?;
            }
            // This file system has no locks.
            Err(TryLockError::Error(_)) => return Ok(file),
        }
        // A holder may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
        if file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
    }
}

fn link(entry: &Path, relative_blob: &Path, blob: &Path) -> io::Result<()> {
    create_parent(entry)?;
    if entry.is_symlink() && !entry.exists() {
        fs::remove_file(entry)?;
    }
    match symlink(relative_blob, entry) {
        // On a volume with no links, such as an SMB share, the snapshot holds the file itself.
        Err(cause) if matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {
            fs::rename(blob, entry)
        }
        linked => linked,
    }
}
