//! A period's incidents as one HTML file.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use stepwatch::server::operations::report_page;
use stepwatch_timing::{Digest, Period, Timestamp};
use tempfile::NamedTempFile;

use super::why::DigestReport;

/// The document. It has the text of `why` too, for a viewer that runs no scripts.
pub fn html(digest: &Digest, period: Period) -> String {
    let report = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "made": Timestamp::now(),
        "since": period.since,
        "until": period.until,
        "digest": digest,
    });
    report_page(&report, &DigestReport { digest, period }.to_string())
}

/// Puts a file that only its owner can read at `path`. Whatever was there stays until the new file is whole.
pub fn write_privately(path: &Path, contents: &str) -> Result<()> {
    // A link is followed, so that the file which it names is replaced and not the link.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    ensure!(path.is_file() || path.symlink_metadata().is_err(), "it is not a regular file");
    // A temporary file has mode 600 from its first moment.
    let mut file = NamedTempFile::new_in(path.parent().expect("the root is not a regular file"))?;
    file.write_all(contents.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}
