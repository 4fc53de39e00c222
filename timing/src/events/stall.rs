//! Times in which one of an engine's processes could not work, and where its code was meanwhile.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::timestamp::clock_reading;
use crate::units::{Nanos, nanos};

/// One of an engine's processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Process {
    Rank(usize),
    Scheduler,
    /// By a hash of its instance, or [`ANY_FRONTEND`].
    Frontend(u64),
    /// Another engine, which runs in lockstep with this one.
    Replica(u32),
    /// The scheduler and all ranks at once, as when they share a process.
    #[default]
    Engine,
}

/// Stands for a frontend that is not told apart from others.
pub(crate) const ANY_FRONTEND: u64 = 0;

impl Process {
    pub fn rank(self) -> Option<usize> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }

    pub fn is_frontend(self) -> bool {
        matches!(self, Self::Frontend(_))
    }

    /// The value of a request's `process`.
    pub fn label(self) -> String {
        match self {
            Self::Engine | Self::Scheduler => "scheduler".to_owned(),
            Self::Rank(rank) => format!("rank {rank}"),
            Self::Frontend(_) => "frontend".to_owned(),
            Self::Replica(_) => self.to_string(),
        }
    }
}

/// As the subject of a sentence.
impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Scheduler => f.write_str("the step loop"),
            Self::Frontend(_) => f.write_str("the frontend"),
            Self::Replica(replica) => write!(f, "replica {replica}"),
            Self::Engine => f.write_str("the engine"),
        }
    }
}

/// The kinds of [`Stall`]. Time that two of them cover goes to the one that comes first here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StallKind {
    /// The process did not run at all, as under SIGSTOP or during a migration.
    Paused,
    /// A kernel or a graph was compiled or captured.
    Compile,
    /// A step waited for grammar masks.
    Grammar,
    /// A garbage collection.
    Gc,
    /// The device lowered its clocks to stay within its power limit.
    PowerLimit,
    /// The device lowered its clocks because it was too hot.
    ThermalLimit,
    /// A setting held the device's clocks down.
    ClockLimit,
    /// The process's cgroup had used up its CPU quota.
    CpuQuota,
    /// A thread was runnable and had no core.
    CoreWait,
    /// The thread that does the work waited for Python's global interpreter lock, which another thread held.
    Gil,
    /// A frontend's event loop was blocked, or too busy to get to new work.
    EventLoop,
}

impl StallKind {
    /// Whether it is read from a counter now and then, so that only a window around it is known.
    pub(crate) fn is_sampled(self) -> bool {
        (Self::PowerLimit..=Self::Gil).contains(&self)
    }

    /// What a process did, as the predicate of a sentence.
    pub(crate) fn predicate(self) -> &'static str {
        match self {
            Self::Paused => "was paused",
            Self::Compile => "was compiling",
            Self::Grammar => "was making grammar masks",
            Self::Gc => "was collecting garbage",
            Self::PowerLimit => "was throttled by its device's power limit",
            Self::ThermalLimit => "was throttled by its device's temperature",
            Self::ClockLimit => "was throttled by its device's clock setting",
            Self::CpuQuota => "was starved of CPU by its cgroup's quota",
            Self::CoreWait => "was starved of CPU",
            Self::Gil => "was waiting for the GIL, which another thread held",
            Self::EventLoop => "had a blocked event loop",
        }
    }
}

/// A measured time in which one process could not work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stall {
    /// Why it could not.
    pub kind: StallKind,
    /// When it began, or when its window did.
    #[serde(with = "clock_reading")]
    pub at: Instant,
    /// How long it lasted.
    pub ns: u64,
    /// Set if `ns` is a sum of stalls somewhere within this time from `at`.
    pub window_ns: Option<u64>,
    /// Whose process it was. A watcher knows that from the connection.
    #[serde(skip)]
    pub(crate) process: Process,
}

impl Stall {
    /// A stall of the process that reports it.
    pub fn new(kind: StallKind, at: Instant, duration: Duration) -> Self {
        Self { kind, at, ns: nanos(duration), window_ns: None, process: Process::Engine }
    }

    /// The same stall, of only those threads that face clients.
    pub fn of_frontend(self) -> Self {
        Self { process: Process::Frontend(ANY_FRONTEND), ..self }
    }

    pub(crate) fn window(&self) -> Duration {
        Duration::from_nanos(self.window_ns.unwrap_or(0).max(self.ns))
    }

    pub(crate) fn ended(&self) -> Instant {
        self.at + self.window()
    }

    /// How much of its window lies between `start` and `end`.
    pub(crate) fn overlap(&self, start: Instant, end: Instant) -> Nanos {
        (self.ended().min(end) - self.at.max(start)).into()
    }

    /// How much of it lies between `start` and `end`, if it is spread evenly over its window.
    pub(crate) fn time_in(&self, start: Instant, end: Instant) -> Nanos {
        self.overlap(start, end) * Nanos::from(self.ns).share_of(self.window().into())
    }
}

/// Where a process's code was while its work was overdue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stack {
    /// When it was taken.
    #[serde(with = "clock_reading")]
    pub at: Instant,
    /// The innermost frames first, each as `file:line function`.
    pub frames: Arc<[String]>,
    /// Whether it is the stack of another thread, which kept the GIL from the one that does the work.
    #[serde(default)]
    pub holds_gil: bool,
    #[serde(skip)]
    pub(crate) process: Process,
}
