//! The thread that hands tokens to their requests and tells the monitor what happens to them.
//!
//! The step loop sends one message a step, whatever the batch, and this thread does the waking.
//! Every request ends here, so each is counted exactly once. A panic here fails
//! the engine, and the thread lives on to tell every request.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use stepwatch_timing::{Batch, EngineEvent, MonitorWriter, Outcome, RequestKey};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::error::{EngineError, panic_message};
use super::prompt_history::SeenPrompt;
use super::request::{ReserveToken, ScoresResult, StopWhen, Token, TokenResult};
use super::status::Status;
use crate::backend::Sampled;
use crate::scheduler::{Finish, RequestEvent, RequestId, Roster};

/// The engine's end of a request.
pub(super) struct OpenRequest {
    pub sender: TokenSender,
    /// Set until the prompt's logprobs, if they were asked for, have been sent.
    pub prompt_logprobs: Option<oneshot::Sender<ScoresResult>>,
    pub stop_when: Option<StopWhen>,
    pub reserve_token: Option<ReserveToken>,
    /// The prompt's length, if it is to be counted.
    pub counted_prompt: Option<usize>,
    pub cached_tokens: usize,
    /// Set until its prefill is over, if the prefix cache could miss it.
    pub seen_prompt: Option<SeenPrompt>,
    /// The drafts that were verified and accepted for it, and that the monitor has yet to hear of.
    pub drafts: (u32, u32),
    /// Set once its last output waits to be handed on. Drafts may have brought more, which are dropped.
    pub is_complete: bool,
    /// Tells the step loop to drop a request that has ended here.
    pub cancel: Box<dyn Fn() + Send>,
}

/// An open request's channel. Dropping it closes the request, so that not even a panic leaves a
/// reader or a drain waiting.
pub(super) struct TokenSender {
    tokens: UnboundedSender<TokenResult>,
    status: Status,
    /// The last token or the error, which is sent only once the request no longer counts as open.
    last: Option<TokenResult>,
}

impl TokenSender {
    pub fn new(tokens: UnboundedSender<TokenResult>, status: Status) -> Self {
        Self { tokens, status, last: None }
    }
}

impl Drop for TokenSender {
    fn drop(&mut self) {
        self.status.close_request();
        if let Some(last) = self.last.take() {
            let _ = self.tokens.send(last);
        }
    }
}

pub(super) enum Delivery {
    Open(RequestId, Box<OpenRequest>),
    Update(Update),
    /// Ends every request, open now or later, with an error.
    Close(EngineError),
}

/// What has happened in the step loop since its last message.
pub(super) struct Update {
    pub events: Vec<(RequestId, RequestEvent)>,
    /// The end of the step that made the tokens in `events`.
    pub step_ended: Instant,
    /// Each request's part in the next step or idle time, and when that starts.
    pub roster: Option<(Roster, Instant)>,
    pub sent: Instant,
}

/// Starts the thread. It ends with its last sender. The channel's length is bounded by the
/// requests' `max_tokens`, since a request stays open until this thread has seen its end.
pub(super) fn spawn(status: Status, writer: MonitorWriter) -> std::io::Result<Sender<Delivery>> {
    let (sender, deliveries) = crossbeam_channel::unbounded();
    let delivery_loop = DeliveryLoop { status, writer, requests: HashMap::new(), outputs: Vec::new(), closed: None };
    std::thread::Builder::new().name("stepwatch-tokens".to_owned()).spawn(move || delivery_loop.run(&deliveries))?;
    Ok(sender)
}

struct DeliveryLoop {
    status: Status,
    requests: HashMap<RequestId, Box<OpenRequest>>,
    /// The tokens of the step being delivered that their readers have yet to be sent.
    outputs: Vec<(RequestId, TokenResult)>,
    closed: Option<EngineError>,
    writer: MonitorWriter,
}

impl DeliveryLoop {
    fn run(mut self, deliveries: &Receiver<Delivery>) {
        for delivery in deliveries {
            self.supervised(|this| this.handle(delivery));
            if let Some(error) = self.closed.clone() {
                for id in self.requests.keys().copied().collect::<Vec<_>>() {
                    self.supervised(|this| this.fail(id, error.clone()));
                }
            }
        }
    }

    /// Tokens may have been lost in a panic, so no request can go on after one.
    fn supervised(&mut self, work: impl FnOnce(&mut Self)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(self))) {
            let error = EngineError::Internal(format!("the delivery of tokens failed: {}", panic_message(panic)));
            self.status.end(error.clone());
            self.closed = self.status.ending();
            self.outputs.clear();
            tracing::error!("{error}");
        }
    }

    fn handle(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Open(id, open) => {
                self.requests.insert(id, open);
            }
            Delivery::Update(Update { events, step_ended, roster, sent }) => {
                for (id, event) in events {
                    // A step's tokens go out together, but before any event that came after them.
                    if !matches!(event, RequestEvent::Token(..) | RequestEvent::Drafted(_) | RequestEvent::Accepted) {
                        self.hand_on(step_ended);
                    }
                    self.deliver(id, event, sent);
                }
                self.hand_on(step_ended);
                roster.into_iter().for_each(|(roster, started)| self.announce(roster, started));
            }
            Delivery::Close(error) => self.closed = Some(error),
        }
    }

    fn announce(&self, roster: Roster, started: Instant) {
        let running = roster.placed.into_iter().map(|(id, part)| (RequestKey::Number(id), part)).collect();
        self.writer.send(EngineEvent::Batch(Batch { started, running, waiting: roster.others }));
    }

    /// Acts on `event`. A token only joins `outputs`, for [`hand_on`](Self::hand_on).
    fn deliver(&mut self, id: RequestId, event: RequestEvent, sent: Instant) {
        // A request that `stop_when` ended runs on for a step or two.
        let Some(open) = self.requests.get_mut(&id).filter(|open| !open.is_complete) else { return };
        let request = RequestKey::Number(id);
        match event {
            RequestEvent::Admitted { cached_tokens, matched_tokens } => {
                let cache = open.seen_prompt.as_ref().and_then(|seen| seen.cache_miss(cached_tokens, matched_tokens));
                open.cached_tokens = cached_tokens;
                let prompt_tokens = open.counted_prompt.unwrap_or(0) as u32;
                let cached_tokens = cached_tokens as u32;
                self.writer.send(EngineEvent::Admitted { request, at: sent, prompt_tokens, cached_tokens, cache });
            }
            RequestEvent::Preempted => self.writer.send(EngineEvent::Preempted { request, at: sent }),
            RequestEvent::PromptLogprobs(scores) => open.send_prompt_logprobs(Ok(scores)),
            RequestEvent::Drafted(count) => open.drafts.0 += count as u32,
            RequestEvent::Accepted => open.drafts.1 += 1,
            RequestEvent::Token(sampled, finish) => {
                open.seen_prompt.take().into_iter().for_each(SeenPrompt::remember);
                let output = open.output(sampled, finish);
                open.is_complete = outcome_of(&output).is_some();
                if finish.is_none() && open.is_complete {
                    (open.cancel)();
                }
                self.outputs.push((id, output));
            }
            RequestEvent::Prefilled => self.close(id, Outcome::Length, None, Instant::now()),
            RequestEvent::NotFinite => self.fail(id, EngineError::NotFinite),
            RequestEvent::Unconstrainable(cause) => self.fail(id, EngineError::Constraint(cause)),
            RequestEvent::Cancelled => self.close(id, Outcome::Cancelled, None, Instant::now()),
            RequestEvent::Shed => {
                self.writer.send(EngineEvent::Ended { request, at: sent, outcome: Outcome::Rejected });
                self.requests.remove(&id);
            }
        }
    }

    /// Tells the monitor of `outputs` in one event, and then sends each to its reader.
    fn hand_on(&mut self, step_ended: Instant) {
        let outputs = std::mem::take(&mut self.outputs);
        if outputs.is_empty() {
            return;
        }
        // The clock is read now, because a client also waits for this thread and for every `stop_when` that it ran.
        let at = Instant::now();
        let requests = outputs.iter().filter(|(_, output)| output.is_ok()).map(|&(id, _)| RequestKey::Number(id));
        self.writer.send(EngineEvent::Tokens { requests: requests.collect(), at, step_ended: Some(step_ended) });
        for (id, output) in outputs {
            let open = self.requests.get_mut(&id).expect("a request closes with its last output");
            let (drafted, accepted) = std::mem::take(&mut open.drafts);
            if drafted + accepted > 0 {
                self.writer.verified(&RequestKey::Number(id), drafted, accepted);
            }
            match outcome_of(&output) {
                Some(outcome) => self.close(id, outcome, Some(output), at),
                None => drop(open.sender.tokens.send(output)),
            }
        }
    }

    fn fail(&mut self, id: RequestId, error: EngineError) {
        self.close(id, Outcome::Error, Some(Err(error)), Instant::now());
    }

    /// The metrics are recorded first, so that a caller who has seen the end finds them up to date.
    fn close(&mut self, id: RequestId, outcome: Outcome, last: Option<TokenResult>, at: Instant) {
        let Some(mut open) = self.requests.remove(&id) else { return };
        open.sender.last = last;
        self.writer.send(EngineEvent::Ended { request: RequestKey::Number(id), at, outcome });
        if let Some(Err(error)) = &open.sender.last {
            let error = error.clone();
            open.send_prompt_logprobs(Err(error));
        }
    }
}

/// How a request ends with `output`, or `None` if it goes on.
fn outcome_of(output: &TokenResult) -> Option<Outcome> {
    let Ok(token) = output else { return Some(Outcome::Error) };
    token.finish.map(|finish| if finish == Finish::Length { Outcome::Length } else { Outcome::Stop })
}

impl OpenRequest {
    fn send_prompt_logprobs(&mut self, output: ScoresResult) {
        if let Some(sender) = self.prompt_logprobs.take() {
            let _ = sender.send(output);
        }
    }

    fn output(&mut self, sampled: Sampled, finish: Option<Finish>) -> TokenResult {
        let Sampled { token: id, logprobs, logits, .. } = sampled;
        if let Some(reserve) = &mut self.reserve_token {
            reserve()?;
        }
        let asked = catch_unwind(AssertUnwindSafe(|| self.stop_when.as_mut().is_some_and(|stop_when| stop_when(id))));
        let stops = asked.map_err(|_| EngineError::Internal("the request's stop_when panicked".to_owned()))?;
        let finish = if stops { Some(Finish::Stop) } else { finish };
        Ok(Token { id, logprobs, logits, finish, cached_tokens: self.cached_tokens })
    }
}
