//! How an engine is doing, in brief enough a form to list for a whole fleet.

use std::net::SocketAddr;

use serde::Serialize;

use crate::explain::finding::Finding;
use crate::health::Health;
use crate::metrics::measurement::Measurement;
use crate::requests::metrics::Load;
use crate::timestamp::Timestamp;

/// What the live page's headline is drawn from. It serialises as an element of `/debug/statuses`.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Status {
    pub engine: String,
    pub model: String,
    /// The page reads the time here, since the browser's clock may differ.
    pub now: Timestamp,
    /// When the process's first monitor was made. It tells the page that another server has taken this one's place.
    pub started: Timestamp,
    pub uptime_ns: u64,
    pub restarts: Option<Restarts>,
    pub is_watched: bool,
    /// Set if this is a watcher that has no engine yet.
    pub awaits_reports_on: Option<SocketAddr>,
    pub unready: Option<Unready>,
    pub finding: Finding,
    pub load: Load,
    pub current_step_ns: u64,
    /// Of the last two minutes.
    pub longest_step_ns: u64,
    /// What the engine does not give. Those figures read zero, and the page leaves them out.
    pub absent: Vec<Measurement>,
}

/// How often the ranks have been rebuilt, and when last.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Restarts {
    pub count: u64,
    pub latest_ns_ago: u64,
}

/// Why an engine takes no traffic.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Unready {
    state: &'static str,
    reason: String,
    /// The rank that is stuck or has died.
    rank: Option<usize>,
}

impl Unready {
    /// An engine that embeds a monitor need never state its health, and is then taken to be ready.
    pub fn of(health: &Health, is_watched: bool) -> Option<Self> {
        let state = match health {
            Health::Ready => return None,
            Health::Starting(_) if !is_watched && *health == Health::default() => return None,
            Health::Starting(_) => "starting",
            Health::Restarting => "restarting",
            Health::Draining => "draining",
            Health::Hung(_) => "hung",
            Health::Frozen => "frozen",
            Health::Failed { .. } => "failed",
            Health::Stopped => "stopped",
        };
        Some(Self { state, reason: health.to_string(), rank: health.failure().and_then(|failure| failure.rank) })
    }
}
