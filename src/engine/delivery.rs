//! The thread that hands tokens to their requests and keeps the requests' metrics.
//!
//! The step loop sends one message a step, whatever the batch, and this thread does the waking.
//! Every request is opened and closed here, so each is counted exactly once. A panic here fails
//! the engine, and the thread lives on to tell every request.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use ractor::ActorRef;
use tokio::sync::mpsc::UnboundedSender;

use super::command::Command;
use super::error::{EngineError, panic_message};
use super::request::{ReserveToken, StopWhen};
use super::status::{Health, Status};
use super::token::{Output, Token};
use crate::backend::Sampled;
use crate::monitor::{Outcome, Part};
use crate::scheduler::{Event, Finish, RequestId, Roster};
use stepwatch_timing::PartTracker;

/// The engine's end of a request.
pub(super) struct Stream {
    pub sender: TokenSender,
    pub parts: PartTracker,
    pub stop_when: Option<StopWhen>,
    pub reserve_token: Option<ReserveToken>,
    /// The prompt's length, if it is to be counted.
    pub counted_prompt: Option<usize>,
    pub cached_tokens: usize,
    pub step_loop: ActorRef<Command>,
}

/// An open request's channel. Dropping it closes the request, so that not even a panic leaves a
/// reader or a drain waiting.
pub(super) struct TokenSender {
    tokens: UnboundedSender<Output>,
    status: Status,
    /// Sent once the request no longer counts as open.
    last: Option<Output>,
}

impl TokenSender {
    pub fn new(tokens: UnboundedSender<Output>, status: Status) -> Self {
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
    Open(RequestId, Box<Stream>),
    Update(Update),
    /// Ends every request, open now or later, with an error.
    Close(EngineError),
}

/// What has happened in the step loop since its last message.
pub(super) struct Update {
    pub events: Vec<(RequestId, Event)>,
    /// When the step ended that made the tokens among them.
    pub step_ended: Instant,
    /// What comes next, and from when.
    pub roster: Option<(Roster, Instant)>,
    pub sent: Instant,
}

/// Starts the thread. It ends with its last sender. The channel's length is bounded by the
/// requests' `max_tokens`, since a request stays open until this thread has seen its end.
pub(super) fn spawn(status: Status) -> std::io::Result<Sender<Delivery>> {
    let (sender, deliveries) = crossbeam_channel::unbounded();
    let delivery_loop =
        DeliveryLoop { status, streams: HashMap::new(), closed: None, rosters: 0, waiting: Part::Queued };
    std::thread::Builder::new().name("stepwatch-tokens".to_owned()).spawn(move || delivery_loop.run(&deliveries))?;
    Ok(sender)
}

struct DeliveryLoop {
    status: Status,
    streams: HashMap<RequestId, Box<Stream>>,
    closed: Option<EngineError>,
    /// How many there have been.
    rosters: u64,
    /// Why a request that arrives now has to wait.
    waiting: Part,
}

impl DeliveryLoop {
    fn run(mut self, deliveries: &Receiver<Delivery>) {
        for delivery in deliveries {
            self.supervised(|this| this.handle(delivery));
            if let Some(error) = self.closed.clone() {
                for id in self.streams.keys().copied().collect::<Vec<_>>() {
                    self.supervised(|this| this.close(id, Some(Err(error.clone())), Instant::now()));
                }
            }
        }
    }

    /// Tokens may have been lost in a panic, so no request can go on after one.
    fn supervised(&mut self, work: impl FnOnce(&mut Self)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(self))) {
            let error = EngineError::Internal(format!("the delivery of tokens failed: {}", panic_message(panic)));
            self.status.advance(Health::Failed(error.clone()));
            self.closed = self.status.health().ending();
            tracing::error!("{error}");
        }
    }

    fn handle(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Open(id, mut stream) => {
                stream.parts.start_waiting(self.waiting);
                self.streams.insert(id, stream);
            }
            Delivery::Update(Update { events, step_ended, roster, sent }) => {
                events.into_iter().for_each(|(id, event)| self.deliver(id, event, step_ended, sent));
                roster.into_iter().for_each(|(roster, from)| self.follow(&roster, from));
            }
            Delivery::Close(error) => self.closed = Some(error),
        }
    }

    fn follow(&mut self, roster: &Roster, from: Instant) {
        self.rosters += 1;
        self.waiting = roster.others;
        let mut placed = 0;
        for &(id, part) in &roster.placed {
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.parts.place(self.rosters, part, from);
                placed += 1;
            }
        }
        if placed < self.streams.len() {
            self.streams
                .values_mut()
                .for_each(|stream| stream.parts.wait_unless_placed(self.rosters, roster.others, from));
        }
    }

    fn deliver(&mut self, id: RequestId, event: Event, step_ended: Instant, sent: Instant) {
        // A request that `stop_when` ended runs on for a step or two.
        let Some(stream) = self.streams.get_mut(&id) else { return };
        match event {
            Event::Admitted { cached_tokens } => {
                stream.cached_tokens = cached_tokens;
                match stream.counted_prompt {
                    Some(prompt_tokens) => stream.parts.log.admitted(sent, prompt_tokens, cached_tokens),
                    None => stream.parts.log.admitted(sent, 0, 0),
                }
            }
            Event::Preempted => stream.parts.preempt(),
            Event::Token(sampled, finish) => {
                let output = stream.output(sampled, finish);
                // The client also waits for this thread, and for every `stop_when` that it runs.
                let handed_on = Instant::now();
                if output.is_ok() {
                    stream.parts.token(step_ended, handed_on);
                }
                match output {
                    output @ Ok(Token { finish: None, .. }) => drop(stream.sender.tokens.send(output)),
                    last => {
                        if finish.is_none() {
                            let _ = stream.step_loop.cast(Command::Cancel(id));
                        }
                        self.close(id, Some(last), handed_on);
                    }
                }
            }
            Event::NotFinite => self.close(id, Some(Err(EngineError::NotFinite)), Instant::now()),
            Event::Unconstrainable(cause) => self.close(id, Some(Err(EngineError::Constraint(cause))), Instant::now()),
            Event::Cancelled => self.close(id, None, Instant::now()),
            Event::Shed => {
                self.streams
                    .remove(&id)
                    .into_iter()
                    .for_each(|stream| stream.parts.log.finish(Outcome::Rejected, sent));
            }
        }
    }

    /// The metrics are recorded first, so that a caller who has seen the end finds them up to date.
    fn close(&mut self, id: RequestId, last: Option<Output>, at: Instant) {
        let Some(mut stream) = self.streams.remove(&id) else { return };
        let outcome = match &last {
            Some(Ok(Token { finish: Some(Finish::Length), .. })) => Outcome::Length,
            Some(Ok(_)) => Outcome::Stop,
            Some(Err(_)) => Outcome::Error,
            None => Outcome::Cancelled,
        };
        stream.sender.last = last;
        stream.parts.log.finish(outcome, at);
    }
}

impl Stream {
    fn output(&mut self, sampled: Sampled, finish: Option<Finish>) -> Output {
        let Sampled { token: id, logprobs, logits } = sampled;
        if let Some(reserve) = &mut self.reserve_token {
            reserve()?;
        }
        let asked = catch_unwind(AssertUnwindSafe(|| self.stop_when.as_mut().is_some_and(|stop_when| stop_when(id))));
        let stops = asked.map_err(|_| EngineError::Internal("the request's stop_when panicked".to_owned()))?;
        let finish = if stops { Some(Finish::Stop) } else { finish };
        Ok(Token { id, logprobs, logits, finish, cached_tokens: self.cached_tokens })
    }
}
