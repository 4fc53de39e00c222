//! The actor that owns one rank's backend and thread.

use std::collections::VecDeque;
use std::convert::identity;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use ractor::thread_local::ThreadLocalActor;
use ractor::{ActorProcessingErr, ActorRef};
use stepwatch_timing::{Activity, RankRecorder, ThreadWatch, nanos};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::error::{EngineError, panic_message};
use crate::backend::{Backend, BackendError, BackendInfo, Probe, RankGroup, RankSetup, Sampled, Step};
use crate::sync::poll;

/// How long the ranks and the step loop poll for each other before they sleep.
pub(super) const POLL_WINDOW: Duration = Duration::from_millis(2);

/// Launches a step, finishes the oldest launched one, or both, in that order.
#[derive(Clone)]
pub(super) struct RankCommand {
    pub launch: Option<Arc<Step>>,
    pub finish: bool,
}

/// An error or a panic of one rank.
#[derive(Debug, thiserror::Error)]
#[error("rank {rank} failed: {cause}")]
pub(super) struct RankFailure {
    pub rank: usize,
    pub cause: BackendError,
}

impl RankFailure {
    /// The error of an engine that this has ended. `sequel` follows the failure's own words.
    pub fn ending_engine(&self, sequel: &str) -> EngineError {
        EngineError::Ranks { rank: self.rank, message: format!("{self}{sequel}") }
    }
}

pub(super) struct Arguments {
    pub group: Arc<dyn RankGroup>,
    pub setup: RankSetup,
    pub built: oneshot::Sender<BackendInfo>,
    pub thread_watch: ThreadWatch,
    pub channels: RankChannels,
}

/// A rank's channels to the rest of the engine.
pub(super) struct RankChannels {
    /// Dropping this tells the step loop that the rank is dead.
    pub replies: Sender<Vec<Sampled>>,
    pub failures: UnboundedSender<RankFailure>,
    pub recorder: RankRecorder,
    /// Lets a rank see that a command is on its way, without sleeping on its mailbox.
    pub commands_sent: Arc<AtomicU64>,
    /// Dropping this tells the supervisor that the rank's memory is free.
    pub _alive: oneshot::Sender<()>,
}

impl RankChannels {
    /// Tells the supervisor before the backend is dropped, which may make the other ranks fail too.
    fn report(&self, rank: usize, cause: BackendError) -> ActorProcessingErr {
        let _ = self.failures.send(RankFailure { rank, cause: cause.clone() });
        cause.into()
    }
}

pub(super) struct Rank {
    // Declared, and so dropped, before `channels`.
    backend: Box<dyn Backend>,
    overlaps: bool,
    setup: RankSetup,
    probe: Probe,
    launched: VecDeque<Arc<Step>>,
    commands_done: u64,
    channels: RankChannels,
}

#[derive(Default)]
pub(super) struct RankActor;

impl ThreadLocalActor for RankActor {
    type Msg = RankCommand;
    type State = Rank;
    type Arguments = Arguments;

    async fn pre_start(&self, _: ActorRef<RankCommand>, arguments: Arguments) -> Result<Rank, ActorProcessingErr> {
        let Arguments { group, setup, built, thread_watch, channels } = arguments;
        name_this_thread(&format!("rank-{}", setup.rank));
        thread_watch.watch_this_thread();
        let build = || group.build(&setup).map(|backend| (backend.info(), backend));
        let (info, backend) = catch_panic(build, |panic| format!("a rank panicked while it was being built: {panic}"))
            .map_err(|cause| channels.report(setup.rank, cause))?;
        let overlaps = info.overlaps;
        let _ = built.send(info);
        let probe = Probe::new(&setup);
        Ok(Rank { backend, overlaps, setup, probe, launched: VecDeque::new(), commands_done: 0, channels })
    }

    async fn handle(
        &self,
        _: ActorRef<RankCommand>,
        command: RankCommand,
        rank: &mut Rank,
    ) -> Result<(), ActorProcessingErr> {
        catch_panic(|| rank.execute(command), identity)
            .map_err(|cause| rank.channels.report(rank.setup.rank, cause))?;
        rank.poll_for_command();
        Ok(())
    }
}

fn catch_panic<T>(
    work: impl FnOnce() -> Result<T, BackendError>,
    describe: fn(String) -> String,
) -> Result<T, BackendError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| BackendError::Failed(describe(panic_message(panic))))?
}

/// Checks that there is a result for each sample. A failure is fatal, since a rebuilt backend would fail the same way.
fn check_results(step: &Step, results: &[Sampled]) -> Result<(), String> {
    let wanted = step.samples().count();
    if results.len() != wanted {
        return Err(format!("the backend returned {} tokens for {wanted} samples", results.len()));
    }
    for ((_, sample), result) in step.samples().zip(results) {
        let Some(target) = sample.target else { continue };
        let is_scored = result.token == target && result.logprobs.is_some() && result.rank.is_some();
        if !is_scored && result.token != Sampled::NO_TOKEN {
            return Err("the backend did not return a sample's target with its logprobs and rank".to_owned());
        }
    }
    Ok(())
}

impl Rank {
    fn execute(&mut self, command: RankCommand) -> Result<(), BackendError> {
        if let Some(step) = command.launch {
            self.launch(step)?;
        }
        if command.finish {
            self.finish()?;
        }
        Ok(())
    }

    fn launch(&mut self, step: Arc<Step>) -> Result<(), BackendError> {
        self.setup.progress.set_step(step.number());
        self.probe.mark_launch();
        self.probe.crash = self.setup.faults.iter().find_map(|fault| fault.crash(self.setup.rank, step.number()));
        if self.overlaps {
            self.probe.crash_if_due();
        }
        self.backend.launch(&step)?;
        self.launched.push_back(step);
        Ok(())
    }

    fn finish(&mut self) -> Result<(), BackendError> {
        let step = self.launched.pop_front().expect("a step is launched before it is finished");
        self.setup.progress.set_step(step.number());
        let started = Instant::now();
        let results = self.backend.run(&step, &mut self.probe)?;
        self.probe.crash_if_due();

        let timeline = self.probe.timeline();
        timeline.close();
        if timeline.spans().is_empty() {
            timeline.add(Activity::Forward, nanos(started.elapsed()));
        }
        if self.setup.rank == 0 {
            check_results(&step, &results).map_err(BackendError::Fatal)?;
        }
        // The step is recorded before the reply, so that a caller who has seen its tokens finds it in the metrics.
        self.channels.recorder.record(step.number(), timeline);
        self.probe.mark_finish();
        self.channels.replies.send(results).map_err(|_| BackendError::Aborted)
    }

    /// Polls briefly for the next command, since waking from sleep would delay the next step.
    fn poll_for_command(&mut self) {
        self.commands_done += 1;
        poll(POLL_WINDOW, || self.channels.commands_sent.load(Ordering::Acquire) > self.commands_done);
    }
}

/// ractor starts threads without names. With one, `top -H` shows which thread is which, and `taskset` can
/// pin a rank. This works only on Linux.
pub(super) fn name_this_thread(name: &str) {
    // The name is only a convenience.
    let _ = std::fs::write("/proc/thread-self/comm", name);
}
