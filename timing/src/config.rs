use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::description::Settings;
use crate::requests::slo::Slo;
use crate::requests::tier::Tier;

/// Room for a few files of a few lines.
pub(crate) const MIN_RECORD_BYTES: u64 = 16 << 10;

/// What a [`Monitor`](crate::Monitor) judges and exports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MonitorConfig {
    /// The engine's name, which each of its requests carries as `engine`.
    pub name: String,
    /// The engine's settings. Remedies quote them, and a regression names those that changed.
    pub settings: Settings,
    /// The model's name, for labels and the live page.
    pub model: String,
    /// The SLOs. The first on a latency is labelled with its name, and any other with its whole text.
    pub slos: Vec<Slo>,
    /// Tiers besides those that the SLOs name.
    pub tiers: Vec<Tier>,
    /// A file to append an HdrHistogram interval log to.
    pub hdr_log: Option<PathBuf>,
    /// A folder to keep a record in: every request, the slow steps, sums of steps, and events. A
    /// [`RecordReader`](crate::RecordReader) reads it.
    pub record: Option<PathBuf>,
    /// The most bytes in that folder's record, beyond which its oldest files go. 1 GiB by default.
    pub record_limit: u64,
    /// A file to append a JSON line to for each request, or `-` for standard output.
    pub access_log: Option<PathBuf>,
    /// Whether to send a span for each request to the collector that the `OTEL_*` variables name, if
    /// they name one. Without the feature `otel` this does nothing.
    pub traces: bool,
    /// Whether to repeat the load and request metrics under vLLM's names.
    pub vllm_metrics: bool,
    /// When the process started. If set, it is exported, so that alerts can tell a crash loop.
    pub process_start: Option<SystemTime>,
    /// How many steps' reports can wait between two collections before more are dropped.
    pub channel_capacity: usize,
}

impl Default for MonitorConfig {
    fn default() -> Self {
        Self {
            name: String::new(),
            settings: Settings::new(),
            model: String::new(),
            slos: Vec::new(),
            tiers: Vec::new(),
            hdr_log: None,
            record: None,
            record_limit: 1 << 30,
            access_log: None,
            traces: false,
            vllm_metrics: false,
            process_start: None,
            channel_capacity: 1024,
        }
    }
}

impl MonitorConfig {
    /// Every tier, once, and the default one first.
    pub fn all_tiers(&self) -> Vec<Tier> {
        let mut all = vec![Tier::default()];
        for tier in self.slos.iter().map(Slo::tier).chain(self.tiers.iter().copied()) {
            if !all.contains(&tier) {
                all.push(tier);
            }
        }
        all
    }
}

/// Why a [`Monitor`](crate::Monitor) could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MonitorError {
    /// The same SLO on this latency is given twice.
    #[error("{0} has the same SLO twice; keep one")]
    DuplicateSlo(&'static str),
    /// [`MonitorConfig::channel_capacity`] is zero.
    #[error("channel_capacity must be at least 1")]
    NoCapacity,
    /// [`MonitorConfig::record_limit`] is too small to hold anything.
    #[error("record_limit is {0} bytes, and must be at least {least} KiB", least = MIN_RECORD_BYTES >> 10)]
    RecordLimit(u64),
    /// The record's folder could not be made, or written in.
    #[error("cannot keep a record in {path}: {cause}")]
    Record {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The interval log could not be opened.
    #[error("cannot write the HDR log {path}: {cause}")]
    HdrLog {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The access log could not be opened.
    #[error("cannot write the access log {path}: {cause}")]
    AccessLog {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}
