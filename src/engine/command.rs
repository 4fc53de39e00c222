//! The step loop's messages.

use super::executor::Executor;
use crate::scheduler::{Limits, RequestId, Sequence};

pub(super) enum Command {
    Submit(Vec<Sequence>),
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
