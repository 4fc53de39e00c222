//! The actor that starts the others, and decides what a failure of each one means.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::thread_local::{ThreadLocalActor, ThreadLocalActorSpawner};
use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};
use stepwatch_timing::Health;
use tokio::sync::oneshot;

use super::aggregator::{self, AggregatorActor};
use super::config::EngineInfo;
use super::error::EngineError;
use super::prompt_history::PromptHistory;
use super::rank_actors::RankActors;
use super::shared::{Command, EngineContext, Loaded};
use super::step_loop::StepLoopActor;
use crate::backend::{BackendError, BackendFactory, PAGE_TOKENS};

/// Restarts within this window count against `max_restarts`.
const RESTART_WINDOW: Duration = Duration::from_secs(600);

/// How long a shutdown waits for ranks to finish their step and free their memory.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A rebuild may make no progress for this many times the first load, plus the step timeout. It is
/// the same work, but a backend need not report on it, and the files may have left the page cache.
const REBUILD_SLACK: u32 = 3;

/// Runs the actors until the engine ends.
pub(super) async fn supervise(factory: Arc<dyn BackendFactory>, shared: Arc<EngineContext>) {
    let (supervisor, mut exit) =
        match Actor::spawn(None, SupervisorActor { factory, shared: Arc::clone(&shared) }, ()).await {
            Ok(started) => started,
            Err(error) => return shared.end(internal(error)),
        };
    let _ = supervisor.cast(Start);
    tokio::select! {
        _ = &mut exit => shared.end(EngineError::Internal("the supervisor failed".to_owned())),
        _ = shared.status.wait_for(|state| state.ending.clone()) => {
            supervisor.stop(None);
            let _ = exit.await;
        }
    }
}

struct Start;

struct SupervisorActor {
    factory: Arc<dyn BackendFactory>,
    shared: Arc<EngineContext>,
}

#[derive(Default)]
struct Children {
    ranks: Option<RankActors>,
    aggregator: Option<ActorId>,
    restarts: VecDeque<Instant>,
    /// How long the first load took.
    load_time: Duration,
}

impl Actor for SupervisorActor {
    type Msg = Start;
    type State = Children;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Start>, (): ()) -> Result<Children, ActorProcessingErr> {
        Ok(Children::default())
    }

    async fn handle(
        &self,
        myself: ActorRef<Start>,
        _: Start,
        children: &mut Children,
    ) -> Result<(), ActorProcessingErr> {
        self.attempt(async {
            self.start_aggregator(myself.get_cell(), children).await?;
            let started = Instant::now();
            // Nothing says yet how long a load takes, and no request is waiting for it.
            self.start_ranks(myself.get_cell(), children, Duration::MAX).await?;
            children.load_time = started.elapsed();
            Ok(())
        })
        .await;
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Start>,
        event: SupervisionEvent,
        children: &mut Children,
    ) -> Result<(), ActorProcessingErr> {
        if let SupervisionEvent::ActorFailed(child, cause) = event {
            self.attempt(self.recover(myself.get_cell(), children, child, cause)).await;
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Start>, children: &mut Children) -> Result<(), ActorProcessingErr> {
        // A hung rank's thread is left behind: nothing can interrupt it.
        if let Some(mut ranks) = children.ranks.take()
            && self.shared.status.health() == Health::Stopped
        {
            let _ = ranks.stop(EXIT_TIMEOUT).await;
        }
        Ok(())
    }
}

impl SupervisorActor {
    /// Does `work` unless the engine ends first. Its failure is the engine's.
    async fn attempt(&self, work: impl Future<Output = Result<(), EngineError>>) {
        tokio::select! {
            biased;
            _ = self.shared.status.wait_for(|state| state.ending.clone()) => {}
            result = work => result.unwrap_or_else(|error| self.shared.end(error)),
        }
    }

    async fn recover(
        &self,
        myself: ActorCell,
        children: &mut Children,
        child: ActorCell,
        cause: ActorProcessingErr,
    ) -> Result<(), EngineError> {
        if children.aggregator == Some(child.get_id()) {
            tracing::error!("the aggregator failed and is restarting: {cause}");
            self.start_aggregator(myself, children).await
        } else if self.shared.loaded.get().is_some_and(|loaded| loaded.step_loop.get_id() == child.get_id()) {
            let error = cause.downcast().map_or_else(|cause| EngineError::Internal(cause.to_string()), |error| *error);
            tracing::error!("{error}");
            Err(error)
        } else if children.ranks.as_ref().is_some_and(|ranks| ranks.contains(&child)) {
            self.restart_ranks(myself, children).await
        } else {
            // This rank belonged to a group whose failure has already been handled.
            Ok(())
        }
    }

    async fn restart_ranks(&self, myself: ActorCell, children: &mut Children) -> Result<(), EngineError> {
        let config = &self.shared.config;
        let failed = children.ranks.as_mut().expect("one of them has failed");
        let failure = failed.first_failure(config.step_timeout).await?;
        tracing::error!("{failure}");
        if let BackendError::Fatal(_) = failure.cause {
            return Err(failure.ending_engine(""));
        }
        children.restarts.retain(|restart| restart.elapsed() < RESTART_WINDOW);
        if children.restarts.len() >= config.max_restarts {
            let limit = config.max_restarts;
            return Err(failure.ending_engine(&format!("; the limit of {limit} restarts in ten minutes is used up")));
        }
        children.restarts.push_back(Instant::now());
        self.shared.status.advance(Health::Restarting);
        self.shared.monitor.writer().note_restart(failure.to_string());
        failed.stop(config.step_timeout).await?;

        let stall_limit = config.step_timeout.saturating_add(children.load_time * REBUILD_SLACK);
        let old_ranks = children.ranks.take();
        let rebuild = async {
            off_thread("freeing the old ranks", stall_limit, move || drop(old_ranks)).await?;
            self.start_ranks(myself, children, stall_limit).await
        };
        rebuild.await.map_err(|error| failure.ending_engine(&format!("; rebuilding failed too: {error}")))?;
        tracing::info!("the ranks were rebuilt, and requests resume");
        Ok(())
    }

    async fn start_aggregator(&self, myself: ActorCell, children: &mut Children) -> Result<(), EngineError> {
        let monitor = self.shared.monitor.clone();
        let rehearsed = self.shared.config.faults.iter().filter_map(|fault| fault.aggregator_step()).min();
        let panic_after = rehearsed.filter(|_| children.aggregator.is_none());
        let arguments = aggregator::Arguments { monitor, panic_after };
        let started = AggregatorActor::spawn_linked(None, arguments, myself, ThreadLocalActorSpawner::new()).await;
        children.aggregator = Some(started.map_err(internal)?.0.get_id());
        Ok(())
    }

    async fn start_ranks(
        &self,
        myself: ActorCell,
        children: &mut Children,
        stall_limit: Duration,
    ) -> Result<(), EngineError> {
        let EngineContext { monitor, loaded, status, .. } = &*self.shared;
        // Requests were accepted against the first pool, so a rebuilt one must be as large.
        let promised = loaded.get().map(|loaded| loaded.info.kv_tokens);
        let mut config = self.shared.config.clone();
        config.kv_tokens = config.kv_tokens.or(promised);

        let factory = Arc::clone(&self.factory);
        let group = off_thread("connecting the ranks", stall_limit, move || factory.group()).await?;
        let group = group.map_err(EngineError::from_load)?;
        let (mut ranks, executor) =
            RankActors::spawn(group, self.factory.ranks(), &config, promised.is_some(), monitor, myself.clone())?;
        let infos = ranks.built(stall_limit, config.step_timeout).await?;
        children.ranks = Some(ranks);
        let info = EngineInfo::new(infos, &config)?;
        if promised.is_some_and(|promised| info.kv_tokens < promised) {
            return Err(EngineError::Load(format!("the KV cache shrank to {} tokens", info.kv_tokens)));
        }
        for (rank, info) in info.ranks.iter().enumerate() {
            monitor.writer().describe_rank(rank, &info.device, info.gpu_uuid.as_deref());
        }
        monitor.writer().describe_cache(PAGE_TOKENS, info.kv_tokens / PAGE_TOKENS);
        monitor.writer().describe_engine(concat!("stepwatch ", env!("CARGO_PKG_VERSION")), config.settings(&info));

        let limits = config.limits(&info);
        let overlaps = info.ranks[0].overlaps;
        let step_loop = match loaded.get() {
            Some(loaded) => loaded.step_loop.clone(),
            None => {
                let arguments = (Arc::clone(&self.shared), limits);
                let started = StepLoopActor::spawn_linked(None, arguments, myself, ThreadLocalActorSpawner::new());
                started.await.map_err(internal)?.0
            }
        };
        let _ = step_loop.cast(Command::Attach { executor, limits, overlaps });
        let prompts = (limits.prefix_cache && limits.can_share()).then(|| PromptHistory::new(info.kv_tokens));
        loaded.get_or_init(|| Loaded { info, step_loop, prompts });
        status.advance(Health::Ready);
        Ok(())
    }
}

/// Runs backend code that may block for ever on a thread of its own, so that the supervisor can
/// give up on it.
async fn off_thread<T: Send + 'static>(
    what: &str,
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, EngineError> {
    let (sender, result) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    thread.map_err(|cause| EngineError::Internal(format!("cannot start a thread: {cause}")))?;
    match tokio::time::timeout(timeout, result).await {
        Ok(result) => result.map_err(|_| EngineError::Load(format!("{what} panicked"))),
        Err(_) => Err(EngineError::Load(format!("{what} made no progress for {timeout:.1?}"))),
    }
}

fn internal(error: SpawnErr) -> EngineError {
    EngineError::Internal(error.to_string())
}
