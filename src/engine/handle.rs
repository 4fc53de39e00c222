//! The handle that users hold.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use stepwatch_timing::{Arrival, EngineEvent, Health, Monitor, Outcome, Part, RequestInfo, RequestKey};
use tokio::sync::{mpsc, oneshot};

use super::config::{EngineConfig, EngineInfo};
use super::delivery::{self, Delivery, OpenRequest, TokenSender};
use super::error::{EngineError, SubmitError};
use super::generation::Generation;
use super::request::Request;
use super::shared::{Command, EngineContext, Loaded, StopOnDrop};
use super::status::{EngineState, Status};
use super::supervisor::supervise;
use crate::backend::BackendFactory;
use crate::config_error::ConfigError;
use crate::scheduler::{Sequence, SloState, group_equal_prompts};
use crate::sync::lock;

/// A running engine. Clones share it, and it stops when the last clone and the last
/// [`Generation`] are dropped. It owns its threads and needs no async runtime.
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Arc<EngineContext>,
    keep_running: Arc<StopOnDrop>,
    next_request: AtomicU64,
    supervisor: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Starts an engine and blocks until its ranks are built.
    pub fn start(factory: impl BackendFactory, config: EngineConfig) -> Result<Self, EngineError> {
        let engine = Self::spawn(factory, config)?;
        pollster::block_on(engine.ready())?;
        Ok(engine)
    }

    /// Starts an engine and returns at once, so that health and metrics can be served while it
    /// loads. See [`ready`](Self::ready).
    pub fn spawn(factory: impl BackendFactory, config: EngineConfig) -> Result<Self, EngineError> {
        let config = config.checked(factory.ranks())?;
        let monitor = Monitor::new(factory.ranks(), config.monitor.clone()).map_err(ConfigError::from)?;

        let no_thread = |cause| EngineError::Internal(format!("cannot start a thread: {cause}"));
        let status = Status::new(monitor.writer());
        let deliveries = delivery::spawn(status.clone(), monitor.writer()).map_err(no_thread)?;
        let shared = Arc::new(EngineContext {
            config,
            monitor,
            status,
            deliveries,
            loaded: OnceLock::new(),
            origin: Instant::now(),
        });
        let actors = supervise(Arc::new(factory), Arc::clone(&shared));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(no_thread)?;
        let thread = std::thread::Builder::new().name("stepwatch".to_owned());
        let supervisor = Mutex::new(Some(thread.spawn(move || runtime.block_on(actors)).map_err(no_thread)?));
        let keep_running = Arc::new(StopOnDrop(Arc::clone(&shared)));
        Ok(Self(Arc::new(Inner { shared, keep_running, next_request: AtomicU64::new(0), supervisor })))
    }

    /// Waits until the ranks are built, or says why they could not be.
    pub async fn ready(&self) -> Result<&EngineInfo, EngineError> {
        let settled = |state: &EngineState| match (&state.ending, &state.health) {
            (Some(error), _) => Some(Err(error.clone())),
            (None, Health::Starting(_)) => None,
            (None, _) => self.info().map(Ok),
        };
        self.0.shared.status.wait_for(settled).await
    }

    /// What the engine can take; `None` while it loads.
    pub fn info(&self) -> Option<&EngineInfo> {
        self.0.shared.loaded.get().map(|loaded| &loaded.info)
    }

    /// The engine's timings and metrics.
    pub fn monitor(&self) -> &Monitor {
        &self.0.shared.monitor
    }

    /// What the engine is doing now.
    pub fn health(&self) -> Health {
        self.0.shared.status.health()
    }

    /// Queues a request, or refuses it at once.
    pub fn submit(&self, request: Request) -> Result<Generation, SubmitError> {
        Ok(self.submit_all(vec![request])?.remove(0))
    }

    /// Queues all of `requests`, so that one step can take them together, or none. A refusal is
    /// counted once, unless they are shed. Those with equal prompts share its prefill, where the backend's memory allows.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        let info = requests.first().and_then(|first| first.info.clone());
        let arrived = requests.first().map_or_else(Instant::now, |first| first.arrived);
        self.enqueue(requests).inspect_err(|error| {
            let outcome = match error {
                // Shed requests were already open, so the delivery thread counts them.
                SubmitError::Shed { .. } => return,
                SubmitError::Invalid { .. } => Outcome::Invalid,
                _ => Outcome::Rejected,
            };
            let mut log = self.monitor().request_with(info.unwrap_or_default(), arrived);
            log.enter(Part::Intake, arrived);
            log.finish(outcome, Instant::now());
        })
    }

    /// What [`submit_all`](Self::submit_all) would say now to `count` valid requests, so that a
    /// caller can refuse before it builds them. It reserves nothing and counts nothing.
    #[doc(hidden)]
    pub fn check_room(&self, count: usize) -> Result<(), SubmitError> {
        self.0.shared.status.check_room(count, self.loaded()?.info.max_requests)
    }

    /// Waits until the engine is hung or dead and every request has had its error. After an
    /// orderly shutdown it waits for ever.
    pub async fn failed(&self) -> EngineError {
        let failure = |state: &EngineState| {
            state.ending.clone().filter(|error| *error != EngineError::Stopped && state.open_requests == 0)
        };
        self.0.shared.status.wait_for(failure).await
    }

    /// Refuses new requests, and waits for the open ones. Any left at `deadline` end with an error.
    /// It must run on a tokio runtime with timers.
    pub async fn drain(&self, deadline: Duration) {
        self.0.shared.status.advance(Health::Draining);
        if tokio::time::timeout(deadline, self.no_open_requests()).await.is_err() {
            self.0.shared.end(EngineError::Stopped);
            self.no_open_requests().await;
        }
    }

    /// Ends every open request with an error, stops the ranks and flushes the monitor. It blocks,
    /// but gives a rank that is still in a step only two seconds.
    pub fn shutdown(&self) {
        self.0.shared.end(EngineError::Stopped);
        pollster::block_on(self.no_open_requests());
        if let Some(supervisor) = lock(&self.0.supervisor).take() {
            let _ = supervisor.join();
        }
        if let Err(error) = self.monitor().flush() {
            tracing::error!("{error}");
        }
    }

    async fn no_open_requests(&self) {
        self.0.shared.status.wait_for(|state| (state.open_requests == 0).then_some(())).await;
    }

    fn loaded(&self) -> Result<&Loaded, SubmitError> {
        self.0.shared.loaded.get().ok_or_else(|| SubmitError::Unavailable(self.health().to_string()))
    }

    fn enqueue(&self, mut requests: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        let Inner { shared, keep_running, next_request, .. } = &*self.0;
        let loaded = self.loaded()?;
        let mut sequences = Vec::new();
        for request in &mut requests {
            let mut sequence = request.take_sequence(next_request.fetch_add(1, Ordering::Relaxed), &loaded.info)?;
            let tier = request.info.as_ref().map(|info| info.tier).unwrap_or_default();
            sequence.slo = SloState::new(shared.config.slo_targets(tier), shared.scheduler_time(request.arrived));
            sequences.push(sequence);
        }
        shared.status.open_requests(sequences.len(), loaded.info.max_requests)?;
        group_equal_prompts(&mut sequences);

        let writer = shared.monitor.writer();
        let mut generations = Vec::new();
        for (request, sequence) in requests.into_iter().zip(&sequences) {
            let &Sequence { id, prompt_len, .. } = sequence;
            // A prompt that is scored is computed whatever the cache holds.
            let history =
                loaded.prompts.as_ref().filter(|_| request.counts_prompt && request.prompt_logprobs.is_none());
            let seen_prompt = history.and_then(|history| history.look_up(sequence.tokens(), sequence.cache_salt));
            let (sender, tokens) = mpsc::unbounded_channel();
            let (scores_sender, prompt_logprobs) = request.prompt_logprobs.map(|_| oneshot::channel()).unzip();
            let info = request.info.unwrap_or_else(|| unnamed(prompt_len));
            let arrival =
                Arrival { request: RequestKey::Number(id), at: request.arrived, submitted: Instant::now(), info };
            writer.send(EngineEvent::Arrived(Box::new(arrival)));
            let step_loop = loaded.step_loop.clone();
            let open = OpenRequest {
                sender: TokenSender::new(sender, shared.status.clone()),
                prompt_logprobs: scores_sender,
                stop_when: request.stop_when,
                reserve_token: request.reserve_token,
                counted_prompt: request.counts_prompt.then_some(prompt_len),
                cached_tokens: 0,
                seen_prompt,
                drafts: (0, 0),
                is_complete: false,
                cancel: Box::new(move || drop(step_loop.cast(Command::Cancel(id)))),
            };
            shared.deliver(Delivery::Open(id, Box::new(open)));
            generations.push(Generation { id, tokens, prompt_logprobs, engine: Arc::clone(keep_running) });
        }
        // If the step loop is gone, the engine is ending, and that closes these requests too.
        let (shed, shed_reply) = crossbeam_channel::bounded(1);
        let _ = loaded.step_loop.cast(Command::Submit { sequences, shed });
        let retry_after = shared.config.shed.then(|| shed_reply.recv().ok()).flatten();
        retry_after.map_or(Ok(generations), |retry_after| Err(SubmitError::Shed { retry_after }))
    }
}

fn unnamed(prompt_tokens: usize) -> Arc<RequestInfo> {
    let mut info = RequestInfo::default();
    info.prompt_tokens = Some(prompt_tokens);
    Arc::new(info)
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("health", &self.health()).field("info", &self.info()).finish_non_exhaustive()
    }
}
