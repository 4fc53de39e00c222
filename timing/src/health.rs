//! Whether an engine is well, and which of its ranks holds it up if it is not.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::lifecycle::{Event, EventKind};
use crate::measure::{Activity, null_as_default};
use crate::timestamp::clock_reading;

/// A longer gap between two checks means that the checking process was paused, and so saw nothing.
pub(crate) const MAX_CHECK_GAP: Duration = Duration::from_secs(1);

/// What an engine is doing. It displays as the reason that `/health` gives, which anyone may read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// It cannot take requests yet, for this reason.
    Starting(String),
    /// It takes requests and makes progress.
    Ready,
    /// The ranks are being rebuilt after a failure. Requests wait, and new ones are taken.
    Restarting,
    /// It finishes its requests and refuses new ones.
    Draining,
    /// A step makes no progress, or a process has fallen silent.
    Hung(Hang),
    /// The process that faces clients does not answer, so no request gets in and no token out.
    Frozen,
    /// It has ended with a fault.
    Failed {
        /// The rank that failed first, if it was a rank.
        rank: Option<usize>,
        /// What went wrong, with no file path.
        reason: String,
        /// The fault's own words, which only the log and the events show.
        detail: Option<String>,
    },
    /// It was shut down.
    Stopped,
}

impl Health {
    /// Whether traffic should be sent here.
    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }

    /// Whether the engine is neither hung nor gone.
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::Hung(_) | Self::Failed { .. } | Self::Stopped)
    }

    /// What has stopped the engine's steps, if a fault has.
    pub(crate) fn failure(&self) -> Option<Hang> {
        match self {
            Self::Hung(hang) => Some(hang.clone()),
            Self::Failed { rank, reason, .. } => Some(Hang { rank: *rank, reason: reason.clone() }),
            _ => None,
        }
    }

    /// What entering this state is recorded as. A restart has an event of its own, which gives its cause.
    pub(crate) fn event(&self) -> Option<Event> {
        let (kind, message) = match self {
            Self::Starting(_) | Self::Restarting => return None,
            Self::Ready => (EventKind::Ready, "the engine is ready".to_owned()),
            Self::Draining => (EventKind::Drain, self.to_string()),
            Self::Hung(_) => (EventKind::Hang, self.to_string()),
            Self::Frozen => (EventKind::Stall, self.to_string()),
            Self::Failed { reason, detail, .. } => (EventKind::Failure, detail.as_ref().unwrap_or(reason).clone()),
            Self::Stopped => (EventKind::Stop, self.to_string()),
        };
        Some(Event::new(kind, message))
    }
}

impl Default for Health {
    fn default() -> Self {
        Self::Starting("no engine has reported yet".to_owned())
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting(reason) | Self::Failed { reason, detail: None, .. } => f.write_str(reason),
            Self::Failed { reason, .. } => write!(f, "{reason}; the log and /debug/events say why"),
            Self::Ready => f.write_str("ready"),
            Self::Restarting => f.write_str("the ranks are restarting after a failure"),
            Self::Draining => f.write_str("draining before shutdown"),
            Self::Hung(hang) => hang.fmt(f),
            Self::Frozen => f.write_str("the frontend is frozen"),
            Self::Stopped => f.write_str("the engine has stopped"),
        }
    }
}

/// Who holds up an engine that makes no progress.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Hang {
    /// The rank that the others wait for, if it is one rank.
    pub rank: Option<usize>,
    /// A clause such as "rank 1 is stuck in mlp".
    pub reason: String,
}

/// How far a rank or the step loop has come. `docs/protocol.md` gives its JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The step that it is in, or was last in.
    pub step: u64,
    /// Whether it has ended that step.
    #[serde(default, deserialize_with = "null_as_default")]
    pub done: bool,
    /// What a rank is doing.
    pub activity: Option<Activity>,
    /// A count that rises within a step, at least at each collective, and is the same on ranks at the same point.
    #[serde(rename = "collectives", default, deserialize_with = "null_as_default")]
    pub progress: u64,
    /// When the step loop's step began.
    #[serde(default, with = "clock_reading::optional")]
    pub started: Option<Instant>,
}

impl Position {
    /// Orders ranks from the last to the first. Of two with the same count, one that is inside a collective
    /// waits for the other.
    fn order(self) -> (u64, bool, u64, bool) {
        (self.step, self.done, self.progress, self.activity.is_some_and(Activity::is_collective))
    }

    fn place(self) -> String {
        self.activity.map_or_else(|| format!("step {}", self.step), |activity| activity.to_string())
    }
}

/// Where all of an engine is. `None` is for one that has not said.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Positions {
    /// The step loop's.
    pub step_loop: Option<Position>,
    /// Each rank's, in order.
    pub ranks: Vec<Option<Position>>,
}

impl Positions {
    /// If a step is open, the rank that has come least far holds it up.
    fn hang(&self) -> Option<Hang> {
        let all = self.ranks.iter().chain([&self.step_loop]).flatten();
        let open_step = all.filter(|position| !position.done).map(|position| position.step).min()?;
        let last = self.ranks.iter().copied().enumerate().min_by_key(|(_, position)| position.map(Position::order));
        let is_tie = |at: Position| {
            self.ranks.len() > 1 && self.ranks.iter().all(|other| other.map(Position::order) == Some(at.order()))
        };
        let has_any_begun = self.ranks.iter().flatten().any(|position| position.step >= open_step);
        let (rank, reason) = match last {
            Some((_, Some(at))) if !at.done && is_tie(at) => (None, format!("every rank is stuck in {}", at.place())),
            Some((rank, Some(at))) if !at.done => (Some(rank), format!("rank {rank} is stuck in {}", at.place())),
            Some((rank, at)) if has_any_begun && at.is_none_or(|at| at.step < open_step) => {
                (Some(rank), format!("rank {rank} has not begun step {open_step}"))
            }
            _ => (None, format!("the step loop is stuck in step {open_step}")),
        };
        Some(Hang { rank, reason })
    }
}

/// Tells a hang from a long step: in a hang, no position changes for a whole timeout.
#[derive(Debug)]
pub struct HangDetector {
    timeout: Duration,
    positions: Positions,
    checked: Instant,
    unchanged_for: Duration,
}

impl HangDetector {
    /// It starts to count at `now`.
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, positions: Positions::default(), checked: now, unchanged_for: Duration::ZERO }
    }

    /// Call it several times a second. Time in which the caller itself was paused does not count.
    pub fn check(&mut self, positions: Positions, now: Instant) -> Option<Hang> {
        let gap = (now - self.checked).min(MAX_CHECK_GAP);
        self.checked = now;
        self.unchanged_for = if positions == self.positions { self.unchanged_for + gap } else { Duration::ZERO };
        self.positions = positions;
        if self.unchanged_for < self.timeout {
            return None;
        }
        self.positions.hang()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::Phase;

    fn inside(phase: Phase, progress: u64) -> Option<Position> {
        Some(Position { step: 5, activity: Some(phase.into()), progress, ..Position::default() })
    }

    fn after(step: u64) -> Option<Position> {
        Some(Position { step, done: true, ..Position::default() })
    }

    fn of_ranks(ranks: &[Option<Position>]) -> Positions {
        Positions { step_loop: Some(Position { step: 5, ..Position::default() }), ranks: ranks.into() }
    }

    #[test]
    fn the_rank_that_has_come_least_far_is_named_and_a_tie_names_none() {
        let waiting = inside(Phase::Nccl, 3);
        for (ranks, rank, reason) in [
            ([waiting, inside(Phase::Mlp, 2)], Some(1), "rank 1 is stuck in mlp"),
            ([after(5), inside(Phase::LmHead, 9)], Some(1), "rank 1 is stuck in lm_head"),
            ([waiting, after(4)], Some(1), "rank 1 has not begun step 5"),
            ([None, waiting], Some(0), "rank 0 has not begun step 5"),
            ([waiting, waiting], None, "every rank is stuck in nccl"),
            ([after(5), after(5)], None, "the step loop is stuck in step 5"),
            ([after(4), after(4)], None, "the step loop is stuck in step 5"),
        ] {
            assert_eq!(of_ranks(&ranks).hang(), Some(Hang { rank, reason: reason.into() }));
        }
        assert_eq!(Positions { step_loop: after(5), ranks: vec![after(5)] }.hang(), None);
    }

    #[test]
    fn only_positions_that_stand_still_while_they_are_watched_are_a_hang() {
        let start = Instant::now();
        let mut detector = HangDetector::new(Duration::from_secs(3), start);
        let mut is_hung = |progress, second| {
            detector.check(of_ranks(&[inside(Phase::Mlp, progress)]), start + Duration::from_secs(second)).is_some()
        };
        assert!(!(1..=100).any(|second| is_hung(second, second)));
        assert!(!is_hung(100, 3600), "the caller was paused");
        assert_eq!([3601, 3602].map(|second| is_hung(100, second)), [false, true]);
    }
}
