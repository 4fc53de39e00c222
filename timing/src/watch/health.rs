//! Whether the watched engine is well, and if not, whose fault that is.

use std::fmt;
use std::time::Instant;

use crate::remote::protocol::Position;

use super::peers::{CONTESTED, Peer, Peers, Presence, Process};
use crate::{Event, EventKind};

/// What a watcher knows of its engine. It displays as the reason that `/health` gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineState {
    /// Not all of an engine has reported yet.
    Awaited(String),
    /// Every rank and the loop report, and any step makes progress.
    Ready,
    /// A step makes no progress, or a process has fallen silent.
    Hung(String),
    /// A process has gone without the others.
    Failed(String),
    /// Every process has said goodbye.
    Stopped,
}

impl EngineState {
    pub(super) fn of(peers: &Peers, now: Instant) -> Self {
        if peers.is_contested(now) {
            return Self::Awaited(CONTESTED.into());
        }
        let is_member = |(process, _): &(&Process, &Peer)| !matches!(process, Process::Frontend(_));
        let members: Vec<(&Process, &Peer)> = peers.members.iter().filter(is_member).collect();
        if members.is_empty() {
            return Self::Awaited("no engine has reported yet".into());
        }
        // One process's end brings the others down, so the first to go is named.
        let gone = members.iter().filter(|(_, peer)| !peers.is_present(peer, now));
        let first_gone = gone.min_by_key(|(_, peer)| (peer.presence == Presence::Left, peer.heard));
        let first_gone = first_gone.map(|(process, peer)| (process, peer.presence, now - peer.heard));
        let mut expected = (0..peers.ranks.unwrap_or(0)).map(Process::Rank).chain([Process::Loop]);
        let missing = expected.find(|process| !peers.members.contains_key(process));
        match (first_gone, missing) {
            (Some((process, Presence::Died, _)), _) => Self::Failed(format!("{process} has died")),
            (Some((process, Presence::Connected, _)), _) => Self::Hung(format!("{process} has stopped answering")),
            // An engine's processes take a while to stop, one after the other.
            (Some((process, _, since)), _) if since >= peers.timeout && is_any_connected(&members) => {
                Self::Failed(format!("{process} has exited"))
            }
            (Some(_), _) => Self::Stopped,
            (None, Some(process)) => Self::Awaited(format!("{process} has not reported yet")),
            (None, None) if members.iter().any(|(_, peer)| now - peer.moved < peers.timeout) => Self::Ready,
            (None, None) => culprit(&members).map_or(Self::Ready, Self::Hung),
        }
    }

    /// What entering this state is recorded as.
    pub(super) fn event(&self) -> Option<Event> {
        let kind = match self {
            Self::Awaited(_) => return None,
            Self::Ready => return Some(Event::new(EventKind::Ready, "the whole engine is reporting")),
            Self::Hung(_) => EventKind::Hang,
            Self::Failed(_) => EventKind::Failure,
            Self::Stopped => EventKind::Stop,
        };
        Some(Event::new(kind, self.to_string()))
    }
}

impl fmt::Display for EngineState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Awaited(reason) | Self::Hung(reason) | Self::Failed(reason) => reason,
            Self::Ready => "ready",
            Self::Stopped => "the engine has stopped",
        })
    }
}

fn is_any_connected(members: &[(&Process, &Peer)]) -> bool {
    members.iter().any(|(_, peer)| peer.presence == Presence::Connected)
}

/// Nobody has moved for a while. If a step is open, the rank that has come least far holds it up.
fn culprit(members: &[(&Process, &Peer)]) -> Option<String> {
    let is_busy = |position: &Position| position.done != Some(true);
    let open_step = members.iter().filter_map(|(_, peer)| peer.position.filter(is_busy)).map(|at| at.step).min()?;

    let is_waiting = |at: Position| at.activity.is_some_and(|activity| activity.is_collective());
    // Of ranks that have entered as many collectives, those still inside the last are ahead of nobody.
    let progress = |at: Position| (at.step, !is_busy(&at), at.collectives.unwrap_or(0), is_waiting(at));
    let ranks = members.iter().filter(|(process, _)| matches!(process, Process::Rank(_)));
    let reached: Vec<_> = ranks.map(|(process, peer)| (process, peer.position)).collect();
    let last = reached.iter().min_by_key(|(_, position)| position.map(progress));
    let is_tie =
        |at: Position| reached.len() > 1 && reached.iter().all(|(_, other)| other.map(progress) == Some(progress(at)));
    Some(match last {
        Some(&(_, Some(at))) if is_busy(&at) && is_tie(at) => format!("every rank is stuck in {}", place(at)),
        Some(&(process, Some(at))) if is_busy(&at) => format!("{process} is stuck in {}", place(at)),
        Some((process, at)) if at.is_none_or(|at| at.step < open_step) && is_any_rank_in(&reached, open_step) => {
            format!("{process} has not begun step {open_step}")
        }
        _ => format!("the step loop is stuck in step {open_step}"),
    })
}

fn is_any_rank_in(reached: &[(&&Process, Option<Position>)], step: u64) -> bool {
    reached.iter().any(|(_, position)| position.is_some_and(|at| at.step >= step))
}

fn place(position: Position) -> String {
    position.activity.map_or_else(|| format!("step {}", position.step), |activity| activity.to_string())
}
