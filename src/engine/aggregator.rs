//! The aggregator's actor. It owns the join and the histograms, and reads the timing channels on a
//! timer, so that no sender wakes it.

use std::time::Duration;

use ractor::thread_local::ThreadLocalActor;
use ractor::{ActorProcessingErr, ActorRef};
use stepwatch_timing::{Aggregator, Monitor, Refresh};

use super::rank::name_this_thread;

/// How often a restarted actor checks whether the failed one has released the aggregator.
const TAKEOVER_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) enum Message {
    Collect,
    Refresh(Refresh),
}

pub(super) struct Arguments {
    pub monitor: Monitor,
    /// The step after which to inject a panic.
    pub panic_after: Option<u64>,
}

pub(super) struct State {
    aggregator: Aggregator,
    panic_after: Option<u64>,
}

#[derive(Default)]
pub(super) struct AggregatorActor;

impl ThreadLocalActor for AggregatorActor {
    type Msg = Message;
    type State = State;
    type Arguments = Arguments;

    async fn pre_start(&self, myself: ActorRef<Message>, arguments: Arguments) -> Result<State, ActorProcessingErr> {
        let Arguments { monitor, panic_after } = arguments;
        name_this_thread("aggregator");
        // A message to a dead actor is dropped, which tells its reader to ask again.
        let mailbox = |actor: ActorRef<Message>| move |refresh| drop(actor.cast(Message::Refresh(refresh)));
        loop {
            if let Some(aggregator) = monitor.take_aggregator(mailbox(myself.clone())) {
                myself.send_interval(Aggregator::PERIOD, || Message::Collect);
                return Ok(State { aggregator, panic_after });
            }
            tokio::time::sleep(TAKEOVER_POLL_INTERVAL).await;
        }
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Collect => state.aggregator.collect(),
            Message::Refresh(refresh) => state.aggregator.answer(refresh),
        }
        if state.panic_after.is_some_and(|step| state.aggregator.latest_step() >= Some(step)) {
            panic!("injected panic in the aggregator");
        }
        Ok(())
    }
}
