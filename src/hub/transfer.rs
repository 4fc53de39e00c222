//! Downloading one file, resuming where an earlier attempt stopped, and verifying its checksum.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::{Checksum, Client, Metadata};
use super::error::{HubError, RetryPolicy};

const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Transfer<'a> {
    pub client: &'a Client,
    pub bars: &'a MultiProgress,
    pub retry_policy: RetryPolicy,
    pub commit: &'a str,
    pub name: &'a str,
    pub metadata: &'a Metadata,
}

impl Transfer<'_> {
    /// Finishes downloading the partial file at `path`. After a failure, the file keeps the bytes that a later run can
    /// resume from.
    pub fn complete(&self, path: &Path) -> Result<(), HubError> {
        let mut partial = Partial::open(path)?;
        if self.metadata.checksum.is_none() {
            tracing::warn!(file = self.name, "the mirror gives no digest, so only the file's size is checked");
        }
        // Without a digest, nothing would show that the bytes of an earlier run are wrong.
        if self.metadata.checksum.is_none() || self.metadata.size.is_some_and(|size| partial.len > size) {
            partial.truncate(0)?;
        }
        tracing::info!(file = self.name, bytes = self.metadata.size, cached = partial.len, "downloading");
        let bar = self.bar(partial.len);
        // A second pass, because the bytes that another program left may be the wrong ones.
        for _ in 0..2 {
            self.fill(&mut partial, &bar)?;
            if matches_checksum(path, self.metadata).map_err(HubError::in_cache(path))? {
                return partial.file.sync_all().map_err(HubError::in_cache(path));
            }
            tracing::info!(file = self.name, "it does not match the Hub's checksum");
            partial.truncate(0)?;
        }
        Err(HubError::Corrupt)
    }

    /// The retry count starts again whenever the file grows past its previous length, so a long download survives any
    /// number of broken connections, and one that makes no progress fails.
    fn fill(&self, partial: &mut Partial, bar: &ProgressBar) -> Result<(), HubError> {
        let mut is_whole = self.metadata.size == Some(partial.len);
        while !is_whole {
            let furthest = partial.len;
            is_whole = self.retry_policy.retry(self.name, || match self.append(partial, bar) {
                Err(failure @ HubError::Broken(_)) if partial.len > furthest => {
                    tracing::info!(file = self.name, cached = partial.len, "{failure}; resuming");
                    Ok(false)
                }
                appended => appended.map(|()| true),
            })?;
        }
        Ok(())
    }

    fn append(&self, partial: &mut Partial, bar: &ProgressBar) -> Result<(), HubError> {
        let content = self.client.content(self.commit, self.name, partial.len)?;
        if let (Some(sent), Some(size)) = (content.size, self.metadata.size)
            && sent != size
        {
            return Err(HubError::Broken(format!("the Hub offers {sent} bytes for a file of {size}")));
        }
        let size = self.metadata.size.or(content.size);
        partial.truncate(content.start)?;
        size.inspect(|&size| bar.set_length(size));

        let rest = size.map_or(u64::MAX, |size| size.saturating_sub(content.start));
        let mut bytes = BufReader::with_capacity(BUFFER_BYTES, content.bytes.take(rest));
        loop {
            let chunk = bytes.fill_buf().map_err(|cause| HubError::Broken(cause.to_string()))?;
            let chunk_len = chunk.len();
            if chunk_len == 0 {
                break;
            }
            partial.append(chunk)?;
            bytes.consume(chunk_len);
            bar.set_position(partial.len);
        }
        match size {
            Some(size) if partial.len != size => Err(HubError::Broken(format!("{} bytes of {size} came", partial.len))),
            _ => Ok(()),
        }
    }

    fn bar(&self, position: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::hidden()
            .with_style(style.expect("the template is valid"))
            .with_message(self.name.to_owned())
            .with_position(position)
            .with_finish(ProgressFinish::AndClear);
        self.bars.add(bar)
    }
}

/// A partly downloaded file.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    len: u64,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path) -> Result<Self, HubError> {
        let file = File::options().append(true).open(path).map_err(HubError::in_cache(path))?;
        let len = file.metadata().map_err(HubError::in_cache(path))?.len();
        Ok(Self { path, file, len })
    }

    fn truncate(&mut self, len: u64) -> Result<(), HubError> {
        self.len = len;
        self.file.set_len(len).map_err(HubError::in_cache(self.path))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), HubError> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(HubError::in_cache(self.path))
    }
}

/// True also when the Hub gave no checksum.
fn matches_checksum(path: &Path, metadata: &Metadata) -> io::Result<bool> {
    let Some(checksum) = metadata.checksum else { return Ok(true) };
    let is_etag = |digest: String| digest.eq_ignore_ascii_case(&metadata.etag);
    match checksum {
        Checksum::Sha256 => Ok(is_etag(hex_digest(&SHA256, "", path)?)),
        Checksum::Sha1 => {
            let git_header = format!("blob {}\0", path.metadata()?.len());
            let sha1 = |prefix| hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, prefix, path);
            Ok(is_etag(sha1(&git_header)?) || is_etag(sha1("")?))
        }
    }
}

/// The digest of `prefix` followed by the file.
fn hex_digest(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut digest = Context::new(algorithm);
    digest.update(prefix.as_bytes());
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..len]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
