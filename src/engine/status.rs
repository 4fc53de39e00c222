//! The engine's health and its count of open requests. They change together, so that no request
//! slips in after a drain has begun.

use std::fmt;

use tokio::sync::watch;

use super::error::{EngineError, SubmitError};
use crate::monitor::{Event, EventKind, Monitor};

/// What an engine is doing. It displays as the reason that a health check would give.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// The ranks are being built for the first time.
    Loading,
    /// It takes requests and makes progress.
    Ready,
    /// The ranks are being rebuilt after a failure. Requests wait, and new ones are taken.
    Restarting,
    /// It finishes its requests and refuses new ones.
    Draining,
    /// It is hung or dead, for good.
    Failed(EngineError),
    /// It was shut down.
    Stopped,
}

impl Health {
    /// Whether traffic should be sent here.
    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }

    /// Whether the engine has not ended.
    pub fn is_live(&self) -> bool {
        self.ending().is_none()
    }

    pub(super) fn ending(&self) -> Option<EngineError> {
        match self {
            Self::Failed(error) => Some(error.clone()),
            Self::Stopped => Some(EngineError::Stopped),
            _ => None,
        }
    }

    /// What entering this state is recorded as. The supervisor tells of a restart, with its cause.
    fn event(&self) -> Option<Event> {
        let kind = match self {
            Self::Loading | Self::Restarting => return None,
            Self::Ready => return Some(Event::new(EventKind::Ready, "the ranks are built")),
            Self::Draining => EventKind::Drain,
            Self::Failed(EngineError::Hung { .. }) => EventKind::Hang,
            Self::Failed(_) => EventKind::Failure,
            Self::Stopped => EventKind::Stop,
        };
        Some(Event::new(kind, self.to_string()))
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loading => f.write_str("the model is loading"),
            Self::Ready => f.write_str("ready"),
            Self::Restarting => f.write_str("the ranks are restarting after a failure"),
            Self::Draining => f.write_str("draining before shutdown"),
            Self::Failed(error) => error.fmt(f),
            Self::Stopped => f.write_str("the engine has stopped"),
        }
    }
}

#[derive(Debug)]
pub(super) struct State {
    pub health: Health,
    pub open_requests: usize,
}

impl State {
    fn check_room(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        if count > limit {
            let message = format!("{count} requests can never be open at once: max_batch and max_queue allow {limit}");
            return Err(SubmitError::Invalid { field: "requests", message });
        }
        match &self.health {
            Health::Ready | Health::Restarting if count <= limit - self.open_requests => Ok(()),
            Health::Ready | Health::Restarting => Err(SubmitError::Overloaded),
            health => Err(SubmitError::Unavailable(health.to_string())),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Status {
    state: watch::Sender<State>,
    monitor: Monitor,
}

impl Status {
    pub fn new(monitor: Monitor) -> Self {
        Self { state: watch::Sender::new(State { health: Health::Loading, open_requests: 0 }), monitor }
    }

    pub fn health(&self) -> Health {
        self.state.borrow().health.clone()
    }

    /// Moves to `next` and returns true, unless that would undo a drain or an ending.
    pub fn advance(&self, next: Health) -> bool {
        self.state.send_if_modified(|state| {
            let allowed = state.health.is_live() && (state.health != Health::Draining || !next.is_live());
            if allowed {
                // Before anyone can see the change, since whoever sees an ending flushes the record.
                if let Some(event) = next.event() {
                    self.monitor.note_event(event);
                }
                state.health = next;
            }
            allowed
        })
    }

    pub fn check_room(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        self.state.borrow().check_room(count, limit)
    }

    /// Counts `count` more requests as open, if that makes no more than `limit`.
    pub fn open_requests(&self, count: usize, limit: usize) -> Result<(), SubmitError> {
        let mut result = Ok(());
        self.state.send_if_modified(|state| {
            result = state.check_room(count, limit).map(|()| state.open_requests += count);
            false
        });
        result
    }

    pub fn close_request(&self) {
        self.state.send_if_modified(|state| {
            state.open_requests -= 1;
            state.open_requests == 0
        });
    }

    /// Waits until `find` gives something. It is asked again when the health changes and when the
    /// last open request closes.
    pub async fn wait_for<T>(&self, find: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = find(&changes.borrow_and_update()) {
                return found;
            }
            changes.changed().await.expect("this is the sender");
        }
    }
}
