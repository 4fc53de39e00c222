//! What happens to an engine as a whole.

use serde::{Deserialize, Serialize};

use crate::timestamp::Timestamp;

/// How many of the latest events a monitor or a digest keeps.
pub(crate) const KEPT_EVENTS: usize = 256;

/// A message can quote a panic or a driver, at any length.
const MAX_MESSAGE_BYTES: usize = 2_000;

/// The kinds of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The process started.
    Start,
    /// The engine can serve, for the first time or after a restart.
    Ready,
    /// A rank failed, and the ranks are being rebuilt.
    Restart,
    /// A step made no progress, and the engine has ended.
    Hang,
    /// The engine has ended for another fault.
    Failure,
    /// The engine finishes its requests and refuses new ones.
    Drain,
    /// The engine was shut down.
    Stop,
    /// A process was paused, or the frontend was frozen, for a second or more.
    Stall,
    /// This run is slower than an earlier one.
    Regression,
    /// This engine is slower than its peers.
    SlowReplica,
    /// The record lacks lines before this one, because the disk was full or slow.
    Dropped,
    /// The process left no end in its record, and was started again. Only a reader of the record notes this.
    Killed,
}

impl EventKind {
    /// The value of [`Event::kind`].
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Ready => "ready",
            Self::Restart => "restart",
            Self::Hang => "hang",
            Self::Failure => "failure",
            Self::Drain => "drain",
            Self::Stop => "stop",
            Self::Stall => "stall",
            Self::Regression => "regression",
            Self::SlowReplica => "slow_replica",
            Self::Dropped => "dropped",
            Self::Killed => "killed",
        }
    }
}

/// A turn in an engine's life. It serialises as an element of `/debug/events`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// When it happened.
    pub at: Timestamp,
    /// The engine's name, or for a watcher's own events the watcher's. The monitor that notes it fills this in.
    #[serde(default)]
    pub engine: String,
    /// An [`EventKind`]'s name, or one that a later version wrote.
    pub kind: String,
    /// What happened, for people.
    pub message: String,
    /// At a start, the program's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// At a start, the settings that it was given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    /// After a loss, how many lines were dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<u64>,
}

impl Event {
    /// An event that happens now. Its message is cut at 2,000 bytes.
    pub fn new(kind: EventKind, message: impl Into<String>) -> Self {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let at = Timestamp::now();
        let kind = kind.name().into();
        Self { at, engine: String::new(), kind, message, version: None, flags: Vec::new(), lines: None }
    }

    /// The start of `program`. The flags are stored and shown as they are, so leave secrets out.
    pub fn start(program: &str, version: &str, flags: Vec<String>) -> Self {
        Self { version: Some(version.into()), flags, ..Self::new(EventKind::Start, format!("{program} {version}")) }
    }

    pub(crate) fn is(&self, kind: EventKind) -> bool {
        self.kind == kind.name()
    }

    /// Whether it is an incident by itself.
    pub(crate) fn is_fault(&self) -> bool {
        [EventKind::Hang, EventKind::Failure, EventKind::Restart, EventKind::Killed]
            .into_iter()
            .any(|kind| self.is(kind))
    }

    pub(crate) fn dropped(lines: u64) -> Self {
        let message = format!("the disk was full or slow, and the record lacks {lines} of its lines before this one");
        Self { lines: Some(lines), ..Self::new(EventKind::Dropped, message) }
    }
}
