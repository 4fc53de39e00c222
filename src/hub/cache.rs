//! One model's part of the cache, in the layout of `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            the commit that a branch or a tag stood for
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the commit has no such file
//!                     blobs/ETAG               a whole file
//!                     blobs/ETAG.incomplete    the start of one
//! .locks/models--OWNER--NAME/ETAG.lock         held by whoever writes that blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use super::failure::Failure;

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

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> Result<(), Failure> {
        if self.commit_of(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let replace = || {
            // As for any new file, the umask says who else may read it.
            let permissions = fs::Permissions::from_mode(0o666);
            let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(create_parent(&path)?)?;
            file.write_all(commit.as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        replace().map_err(Failure::in_cache(&path))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// A link whose blob was deleted does not count.
    pub fn has(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).exists()
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_mark(commit, name).exists()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.absence_mark(commit, name);
        // The mark only saves a request, and the cache may be read-only.
        let _ = create_parent(&path).and_then(|_| File::create(&path));
    }

    fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Adds a file to a snapshot. Unless its blob is there already, or another process brings it
    /// meanwhile, `complete` must make the file at the path that it is given whole.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        complete: impl FnOnce(&Path) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let lock_path = self.locks.join(format!("{etag}.lock"));
        let _lock = lock(&lock_path, name).map_err(Failure::in_cache(&lock_path))?;
        if self.has(commit, name) {
            return Ok(());
        }
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            let partial = create_parent(&blob).map_err(Failure::in_cache(&blob))?.join(format!("{etag}.incomplete"));
            complete(&partial)?;
            fs::rename(&partial, &blob).map_err(Failure::in_cache(&blob))?;
        }
        let depth = Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).count();
        let relative_blob = Path::new(&"../".repeat(depth + 1)).join("blobs").join(etag);
        let entry = self.snapshot(commit).join(name);
        link(&entry, &relative_blob, &blob).map_err(Failure::in_cache(&entry))
    }
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("a file of the cache is in a folder");
    fs::create_dir_all(parent)?;
    Ok(parent)
}

/// Waits for as long as the holder works. The system frees the lock of one that dies.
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
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
        // A holder may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
        if file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
    }
}

fn link(entry: &Path, relative_blob: &Path, blob: &Path) -> io::Result<()> {
    create_parent(entry)?;
    if entry.is_symlink() {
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
