//! The supervisor's side of the ranks: starting one group of them, and stopping it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::thread_local::{ThreadLocalActor, ThreadLocalActorSpawner};
use ractor::{ActorCell, ActorRef};
use stepwatch_timing::{Hang, HangDetector, Monitor};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::config::EngineConfig;
use super::error::EngineError;
use super::executor::{CHECK_INTERVAL, Executor, Marks, positions};
use super::rank::{Arguments, RankActor, RankChannels, RankCommand, RankFailure};
use crate::backend::{BackendError, BackendInfo, Progress, RankGroup};

/// Dropping this aborts the ranks' collectives and stops them.
pub(super) struct RankActors {
    group: Arc<dyn RankGroup>,
    actors: Vec<ActorRef<RankCommand>>,
    /// Each rank's answer to being built, or `None` if it failed.
    builds: JoinSet<(usize, Option<BackendInfo>)>,
    progress: Vec<Arc<Progress>>,
    /// The ranks' failures, in the order in which they happened. The channel closes when the last rank is gone.
    failures: mpsc::UnboundedReceiver<RankFailure>,
    alive: Vec<oneshot::Receiver<()>>,
}

impl RankActors {
    /// Starts to build all ranks at once, since they may wait for each other.
    pub fn spawn(
        group: Arc<dyn RankGroup>,
        count: usize,
        config: &EngineConfig,
        is_rebuild: bool,
        monitor: &Monitor,
        supervisor: ActorCell,
    ) -> Result<(Self, Executor), EngineError> {
        let (failure_sender, failures) = mpsc::unbounded_channel();
        let mut ranks = Self {
            group,
            actors: Vec::new(),
            builds: JoinSet::new(),
            progress: Vec::new(),
            failures,
            alive: Vec::new(),
        };
        let commands_sent = Arc::default();
        let mut replies = Vec::new();
        for rank in 0..count {
            let (reply_sender, reply) = crossbeam_channel::bounded(1);
            let (_alive, gone) = oneshot::channel();
            let (built, info) = oneshot::channel();
            let setup = config.rank_setup(rank, count, is_rebuild);
            ranks.progress.push(Arc::clone(&setup.progress));
            let channels = RankChannels {
                replies: reply_sender,
                failures: failure_sender.clone(),
                recorder: monitor.rank(rank),
                commands_sent: Arc::clone(&commands_sent),
                _alive,
            };
            let group = Arc::clone(&ranks.group);
            let thread_watch = monitor.thread_watch(Some(rank));
            let arguments = Arguments { group, setup, built, thread_watch, channels };
            let (actor, _) =
                RankActor::spawn_linked_instant(None, arguments, supervisor.clone(), ThreadLocalActorSpawner::new())
                    .map_err(|cause| EngineError::Internal(cause.to_string()))?;
            ranks.actors.push(actor);
            ranks.builds.spawn(async move { (rank, info.await.ok()) });
            ranks.alive.push(gone);
            replies.push(reply);
        }
        let actors = ranks.actors.clone();
        let executor = Executor { actors, replies, commands_sent, collected: Vec::new(), marks: ranks.marks() };
        Ok((ranks, executor))
    }

    /// What each rank says of itself, once all are built. It is an error if those that are still
    /// being built make no progress for `stall_limit`.
    pub async fn built(&mut self, stall_limit: Duration, timeout: Duration) -> Result<Vec<BackendInfo>, EngineError> {
        let mut infos = vec![None; self.progress.len()];
        let mut hang_detector = HangDetector::new(stall_limit, Instant::now());
        while !self.builds.is_empty() {
            match tokio::time::timeout(CHECK_INTERVAL, self.builds.join_next()).await {
                Ok(Some(Ok((rank, Some(info))))) => infos[rank] = Some(info),
                Ok(_) => return Err(EngineError::from_load(self.first_failure(timeout).await?.cause)),
                Err(_) => {
                    let marks = self.progress.iter().map(|progress| progress.read());
                    let positions = positions(0, marks, |rank| infos[rank].is_some());
                    if let Some(hang) = hang_detector.check(positions, Instant::now()) {
                        let who = hang.rank.map_or("the ranks".to_owned(), |rank| format!("rank {rank}"));
                        return Err(EngineError::Load(format!("{who} made no progress for {stall_limit:.1?}")));
                    }
                }
            }
        }
        Ok(infos.into_iter().flatten().collect())
    }

    pub fn contains(&self, actor: &ActorCell) -> bool {
        self.actors.iter().any(|rank| rank.get_id() == actor.get_id())
    }

    /// Why the group failed, now that one of its ranks has. A rank that was only released from a
    /// collective may report before the one that caused it, which is waited for up to `timeout`.
    pub async fn first_failure(&mut self, timeout: Duration) -> Result<RankFailure, EngineError> {
        self.abort();
        let mut released = None;
        while let Ok(Some(failure)) = tokio::time::timeout(timeout, self.failures.recv()).await {
            if !matches!(failure.cause, BackendError::Aborted) {
                return Ok(failure);
            }
            released.get_or_insert(failure);
        }
        released.ok_or_else(|| EngineError::Internal("a rank ended without saying why".to_owned()))
    }

    /// Stops the ranks and waits until their backends are gone, so that new ones have the memory.
    pub async fn stop(&mut self, timeout: Duration) -> Result<(), EngineError> {
        self.abort();
        for (rank, gone) in std::mem::take(&mut self.alive).into_iter().enumerate() {
            if tokio::time::timeout(timeout, gone).await.is_err() {
                let activity = self.marks().read()[rank].activity;
                let place = activity.map_or("between steps".to_owned(), |activity| format!("in {activity}"));
                return Err(EngineError::Hung(Hang {
                    rank: Some(rank),
                    reason: format!("rank {rank} is stuck {place}"),
                }));
            }
        }
        Ok(())
    }

    fn marks(&self) -> Marks {
        Marks { group: Arc::downgrade(&self.group), hosts: self.progress.clone() }
    }

    fn abort(&mut self) {
        if !self.actors.is_empty() {
            self.group.abort();
        }
        self.actors.drain(..).for_each(|actor| actor.stop(None));
    }
}

impl Drop for RankActors {
    fn drop(&mut self) {
        self.abort();
    }
}
