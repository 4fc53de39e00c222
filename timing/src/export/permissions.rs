//! Files and folders that other users cannot read. Where there are no Unix modes, they inherit their folder's rights.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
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
