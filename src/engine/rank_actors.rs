//! The supervisor's side of the ranks: starting one group of them, and stopping it.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use ractor::thread_local::{ThreadLocalActor, ThreadLocalActorSpawner};
use ractor::{ActorCell, ActorRef, SpawnErr};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::config::EngineConfig;
use super::error::EngineError;
use super::executor::Executor;
use super::rank::{Arguments, RankActor, RankChannels, RankCommand};
use super::watchdog::Marks;
use crate::Monitor;
use crate::backend::{BackendError, BackendInfo, Progress, RankGroup};

/// Dropping this aborts the ranks' collectives and stops them.
pub(super) struct RankActors {
    group: Arc<dyn RankGroup>,
    actors: Vec<ActorRef<RankCommand>>,
    alive: Vec<oneshot::Receiver<()>>,
    marks: Marks,
}

impl RankActors {
    /// Builds all ranks at once, since they may wait for each other.
    pub async fn start(
        group: Arc<dyn RankGroup>,
        count: usize,
        config: &EngineConfig,
        monitor: &Monitor,
        supervisor: ActorCell,
    ) -> Result<(Self, Executor, Vec<BackendInfo>), EngineError> {
        let marks = Marks::new(&group, (0..count).map(|_| Arc::new(Progress::default())).collect());
        let commands_sent = Arc::default();
        let mut ranks = Self { group, actors: Vec::new(), alive: Vec::new(), marks: marks.clone() };
        let mut starts = JoinSet::new();
        let mut replies = Vec::new();
        let mut reports = Vec::new();
        for rank in 0..count {
            let (reply_sender, reply) = crossbeam_channel::bounded(1);
            let (_alive, gone) = oneshot::channel();
            let (built, report) = oneshot::channel();
            let arguments = Arguments {
                group: Arc::clone(&ranks.group),
                setup: config.rank_setup(rank, count),
                built,
                progress: marks.progress(rank),
                poll_window: config.poll_window,
                channels: RankChannels {
                    replies: reply_sender,
                    recorder: monitor.rank(rank),
                    commands_sent: Arc::clone(&commands_sent),
                    _alive,
                },
            };
            let (actor, start) =
                RankActor::spawn_linked_instant(None, arguments, supervisor.clone(), ThreadLocalActorSpawner::new())
                    .map_err(load_error)?;
            starts.spawn(start);
            ranks.actors.push(actor);
            ranks.alive.push(gone);
            replies.push(reply);
            reports.push(report);
        }
        // The first failure is the cause. Returning drops the ranks, which releases the other ranks.
        while let Some(started) = starts.join_next().await {
            started.flatten().map_err(|cause| EngineError::Internal(cause.to_string()))?.map_err(load_error)?;
        }
        let infos = reports.iter_mut().map(|report| report.try_recv().expect("a rank that started has reported"));
        let executor = Executor::new(ranks.actors.clone(), replies, commands_sent, marks);
        Ok((ranks, executor, infos.collect()))
    }

    pub fn rank_of(&self, actor: &ActorCell) -> Option<usize> {
        self.actors.iter().position(|rank| rank.get_id() == actor.get_id())
    }

    /// Stops the ranks and waits until their backends are gone, so that new ones have the memory.
    pub async fn stop(mut self, timeout: Duration) -> Result<(), EngineError> {
        self.abort();
        for (rank, gone) in self.alive.iter_mut().enumerate() {
            if tokio::time::timeout(timeout, gone).await.is_err() {
                return Err(EngineError::Hung { rank, activity: self.marks.read()[rank].activity });
            }
        }
        Ok(())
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

/// The backend's own words, without the layers that ractor wraps them in.
fn load_error(error: SpawnErr) -> EngineError {
    let mut cause: &(dyn Error + 'static) = &error;
    while let Some(SpawnErr::StartupFailed(inner)) = cause.downcast_ref() {
        cause = inner.as_ref();
    }
    match cause.downcast_ref::<BackendError>() {
        Some(cause) => EngineError::Load(cause.to_string()),
        None => EngineError::Load(format!("a rank panicked while it was being built: {cause}")),
    }
}
