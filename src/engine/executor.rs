//! The step loop's side of the ranks: commands out to all, and a reply back from each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use ractor::ActorRef;

use super::rank::RankCommand;
use super::watchdog::Marks;
use crate::backend::{Mark, Sampled};
use crate::poll::poll;

pub(super) struct Executor {
    actors: Vec<ActorRef<RankCommand>>,
    replies: Vec<Receiver<Vec<Sampled>>>,
    commands_sent: Arc<AtomicU64>,
    /// The replies so far to the step being finished, in rank order.
    collected: Vec<Vec<Sampled>>,
    marks: Marks,
}

impl Executor {
    pub fn new(
        actors: Vec<ActorRef<RankCommand>>,
        replies: Vec<Receiver<Vec<Sampled>>>,
        commands_sent: Arc<AtomicU64>,
        marks: Marks,
    ) -> Self {
        Self { actors, replies, commands_sent, collected: Vec::new(), marks }
    }

    /// A dead rank is noticed by its missing reply.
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

    /// The ranks that have yet to reply, with their marks. No other can be holding the step up.
    pub fn unfinished(&self) -> Vec<(usize, Mark)> {
        let has_replied = |rank: usize| rank < self.collected.len() || !self.replies[rank].is_empty();
        self.marks.read().into_iter().enumerate().filter(|&(rank, _)| !has_replied(rank)).collect()
    }
}
