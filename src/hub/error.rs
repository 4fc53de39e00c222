//! Download errors, and which of them are retried.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use ureq::http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub(super) enum HubError {
    #[error("not found on the Hub, nor in a folder of that name; check the spelling")]
    NoSuchFile,
    /// A 404 without the Hub's `EntryNotFound`. Mirrors answer so for an absent file, and proxies for any file.
    #[error("a mirror or a proxy answered 404, and not the Hub; check the spelling, HF_ENDPOINT and any proxy")]
    UnconfirmedNotFound,
    #[error("the model may have this file, but a mirror or a proxy answered 404; check HF_ENDPOINT and any proxy")]
    FalseNotFound,
    /// The Hub answers alike for a private model and for one that does not exist.
    #[error("not found on the Hub, or private; check the spelling, or set HF_TOKEN")]
    NoSuchRepo,
    #[error("the model has no such revision; give a branch, a tag or a commit")]
    NoSuchRevision,
    #[error("the model is gated; accept its terms on the Hub, and set HF_TOKEN")]
    Gated,
    #[error("the Hub refused the token; set HF_TOKEN to a valid one, or log in again")]
    BadToken,
    #[error("not in the cache, and HF_HUB_OFFLINE is set")]
    Offline,
    #[error("the Hub cannot be reached: {0}")]
    Unreachable(String),
    #[error("the Hub's certificate is not trusted ({0}); name a private authority in SSL_CERT_FILE")]
    Untrusted(String),
    #[error("the Hub answered {status}{detail}")]
    Status { status: StatusCode, detail: String, wait: Option<Duration> },
    #[error("the answer is not a Hub's: {0}; check HF_ENDPOINT and any proxy")]
    NotAHub(&'static str),
    #[error("the download broke off: {0}")]
    Broken(String),
    #[error("two downloads did not match the Hub's checksum; check any mirror or proxy")]
    Corrupt,
    #[error(
        "it has {gigabytes:.1} GB, and the Hub serves no file over 50 GB by plain HTTP; \
         run `hf download {id} --revision {commit}` with the same HF_HOME, and then start again"
    )]
    TooLarge { gigabytes: f64, id: String, commit: String },
    #[error("cannot use the cache, which HF_HOME can move: {}: {cause}", path.display())]
    Cache { path: PathBuf, cause: io::Error },
}

impl HubError {
    /// For `map_err` on a file of the cache.
    pub fn in_cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Cache { path: path.to_owned(), cause }
    }

    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Broken(_) | Self::FalseNotFound => true,
            Self::Status { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            _ => false,
        }
    }

    fn requested_wait(&self) -> Duration {
        match self {
            Self::Status { wait: Some(wait), .. } => *wait,
            _ => Duration::ZERO,
        }
    }
}

/// How long to keep trying when the Hub is in trouble.
#[derive(Clone, Copy)]
pub(super) enum RetryPolicy {
    /// The model cannot start without the file.
    Persistent,
    /// A cached model can start anyway, and an outage must not hold it up.
    FailFast,
}

impl RetryPolicy {
    /// Repeats `attempt` with growing pauses, or after the wait that the Hub asks for.
    pub fn retry<T>(self, name: &str, mut attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
        let (retries, max_wait) = match self {
            // The Hub counts requests in windows of five minutes.
            Self::Persistent => (5, Duration::from_secs(600)),
            Self::FailFast => (2, Duration::from_secs(2)),
        };
        let should_retry = |failure: &HubError| match (self, failure) {
            (Self::FailFast, HubError::Unreachable(_)) => false,
            _ => failure.is_transient() && failure.requested_wait() <= max_wait,
        };
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(500)).with_max_times(retries);
        for pause in backoff.build() {
            let failure = match attempt() {
                Err(failure) if should_retry(&failure) => failure,
                outcome => return outcome,
            };
            let pause = pause.max(failure.requested_wait());
            tracing::info!(file = name, "{failure}; trying again in {pause:.1?}");
            std::thread::sleep(pause);
        }
        attempt()
    }
}
