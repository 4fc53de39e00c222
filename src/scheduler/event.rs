//! What the scheduler tells the engine about requests.

use super::sequence::Finish;
use crate::backend::Sampled;

/// What happened to a request. Its last event is a token that finishes it, or one of those after it.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// It left the queue for the first time.
    Admitted {
        cached_tokens: usize,
    },
    /// It went back to the queue to free memory.
    Preempted,
    Token(Sampled, Option<Finish>),
    /// The backend could not choose a token for it.
    NotFinite,
    /// Its constraint gave this error.
    Unconstrainable(String),
    Cancelled,
    /// It was refused on arrival, and has no other event.
    Shed,
}
