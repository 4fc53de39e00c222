//! The step loop's side of the ranks: commands out to all, and a reply back from each.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use ractor::ActorRef;
use stepwatch_timing::{Position, Positions};

use super::rank::RankCommand;
use crate::backend::{Mark, Progress, RankGroup, Sampled};
use crate::sync::poll;

/// How often the ranks' progress is checked while the engine waits for them.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// Reads how far each rank has come.
#[derive(Clone)]
pub(super) struct Marks {
    /// This is weak, so that a failed group's resources are free before the next is built.
    pub group: Weak<dyn RankGroup>,
    pub hosts: Vec<Arc<Progress>>,
}

impl Marks {
    /// Gives each rank's device mark, or else its host mark. An idle device is waiting for its host thread, so
    /// the host's activity is reported for it.
    pub fn read(&self) -> Vec<Mark> {
        let group = self.group.upgrade();
        let mark = |(rank, host): (usize, &Arc<Progress>)| match group.as_ref().and_then(|group| group.mark(rank)) {
            Some(device) => Mark { count: device.count, activity: device.activity.or(host.read().activity) },
            None => host.read(),
        };
        self.hosts.iter().enumerate().map(mark).collect()
    }
}

pub(super) struct Executor {
    pub actors: Vec<ActorRef<RankCommand>>,
    pub replies: Vec<Receiver<Vec<Sampled>>>,
    pub commands_sent: Arc<AtomicU64>,
    /// The replies so far to the step being finished, in rank order.
    pub collected: Vec<Vec<Sampled>>,
    pub marks: Marks,
}

impl Executor {
    /// Sends `command` to every rank. A failure to send is ignored, since a dead rank shows by its missing reply.
    pub fn broadcast(&self, command: &RankCommand) {
        self.actors.iter().for_each(|actor| drop(actor.cast(command.clone())));
        self.commands_sent.fetch_add(1, Ordering::Release);
    }

    /// Rank 0's results, once every rank has replied. It polls for `poll_window`, then sleeps
    /// until `deadline`; after a timeout it can be called again.
    pub fn collect(&mut self, poll_window: Duration, deadline: Instant) -> Result<Vec<Sampled>, RecvTimeoutError> {
        while let Some(replies) = self.replies.get(self.collected.len()) {
            poll(poll_window, || !replies.is_empty());
            self.collected.push(replies.recv_deadline(deadline)?);
        }
        Ok(self.collected.drain(..).next().expect("there is a rank 0"))
    }

    /// Where each rank is in `step`, which is the one being finished.
    pub fn positions(&self, step: u64) -> Positions {
        let has_replied = |rank: usize| rank < self.collected.len() || !self.replies[rank].is_empty();
        positions(step, self.marks.read(), has_replied)
    }
}

/// Each rank's position in `step`. A rank that is done has reset its mark, so its mark is not used.
pub(super) fn positions(
    step: u64,
    marks: impl IntoIterator<Item = Mark>,
    is_done: impl Fn(usize) -> bool,
) -> Positions {
    let position = |(rank, mark): (usize, Mark)| {
        Some(if is_done(rank) {
            Position { step, done: true, ..Position::default() }
        } else {
            Position { step, activity: mark.activity, progress: mark.count, ..Position::default() }
        })
    };
    Positions { step_loop: None, ranks: marks.into_iter().enumerate().map(position).collect() }
}
