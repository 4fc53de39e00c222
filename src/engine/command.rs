//! The step loop's messages.

use std::time::Duration;

use crossbeam_channel::Sender;

use super::executor::Executor;
use crate::scheduler::{Limits, RequestId, Sequence};

pub(super) enum Command {
    Submit {
        sequences: Vec<Sequence>,
        /// Told when to try again if they are shed, and otherwise dropped.
        shed: Sender<Duration>,
    },
    Cancel(RequestId),
    /// Work with these ranks from now on.
    Attach {
        executor: Executor,
        limits: Limits,
        overlaps: bool,
    },
    /// Sent to itself while there is work, so that other commands get their turn between steps.
    Advance,
}
