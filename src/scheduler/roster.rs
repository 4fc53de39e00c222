//! What one step means for each request.

use super::sequence::RequestId;
use crate::monitor::Part;

/// The part of its life that each request spends in a step, or in a stretch without one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Roster {
    /// The requests that have a place in the batch.
    pub placed: Vec<(RequestId, Part)>,
    /// Why every other waits, those that arrive during the step included.
    pub others: Part,
}

impl Roster {
    /// No step is running.
    pub const IDLE: Self = Self { placed: Vec::new(), others: Part::Queued };

    /// The ranks have failed, and the running step with them.
    pub const RESTART: Self = Self { placed: Vec::new(), others: Part::Restart };
}
