//! Appending to files: for their owner alone, and in whole lines.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const PRIVATE_FILE_MODE: u32 = 0o600;
const PRIVATE_FOLDER_MODE: u32 = 0o700;
const OTHERS: u32 = 0o007;
const GROUP_AND_OTHERS: u32 = 0o077;

/// Options for appending, under which a new file is private from its first moment.
pub(crate) fn append_privately() -> OpenOptions {
    let mut options = File::options();
    options.append(true);
    #[cfg(unix)]
    options.mode(PRIVATE_FILE_MODE);
    options
}

/// Creates `path` and its missing parents. A folder that exists keeps its mode, since it may hold other things.
pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(PRIVATE_FOLDER_MODE);
    builder.recursive(true).create(path)
}

/// Opens a log for appending. A new file is private, and so becomes one that is open to all users. A file that its
/// owner has opened to a group alone, such as a log shipper's, stays so.
pub(crate) fn open_log(path: &Path) -> io::Result<File> {
    let file = append_privately().create(true).open(path)?;
    make_private_if_open_to(OTHERS, path);
    Ok(file)
}

pub(crate) fn make_private(path: &Path) {
    make_private_if_open_to(GROUP_AND_OTHERS, path);
}

/// Devices and pipes, such as `/dev/null`, are left alone.
fn make_private_if_open_to(mode_bits: u32, path: &Path) {
    #[cfg(unix)]
    if fs::metadata(path).is_ok_and(|found| found.is_file() && found.permissions().mode() & mode_bits != 0)
        && let Err(cause) = fs::set_permissions(path, fs::Permissions::from_mode(PRIVATE_FILE_MODE))
    {
        // It is another user's, or its file system has no modes. That is no reason not to serve.
        tracing::warn!("other users can read {}, and its mode cannot be changed: {cause}", path.display());
    }
}

/// Appends all of `lines` or none. A disk that fills takes part of a write, and that part would be
/// glued to the next line once there is room again.
pub(crate) fn append_whole(file: &File, lines: &[u8]) -> io::Result<()> {
    undo_on_failure(file, |mut file| file.write_all(lines))
}

fn undo_on_failure(file: &File, append: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let length = file.metadata()?.len();
    // A pipe cannot be cut back, and the write's own error is the one to report.
    append(file).inspect_err(|_| drop(file.set_len(length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_halfway_leaves_no_half_line() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let file = File::options().append(true).open(&path).unwrap();
        append_whole(&file, b"first\n").unwrap();
        let fills_up = |mut file: &File| file.write_all(b"sec").and(Err(io::ErrorKind::StorageFull.into()));
        assert_eq!(undo_on_failure(&file, fills_up).unwrap_err().kind(), io::ErrorKind::StorageFull);
        append_whole(&file, b"third\n").unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "first\nthird\n");
    }
}
