//! Writing a step loop's events, to a monitor in this process or to a watcher.

use std::sync::Arc;
use std::time::Instant;

use crate::events::{Arrival, EngineEvent, Step};
use crate::health::Position;
use crate::measure::StepReport;
use crate::requests::info::RequestInfo;
use crate::requests::metrics::Load;
use crate::requests::timeline::Outcome;

/// Where an [`EventWriter`]'s events go. Neither method may wait for whoever reads them.
pub trait Destination {
    fn send(&self, event: EngineEvent);

    /// Only the latest position matters, so it is no event.
    fn set_position(&self, position: Position);
}

/// Reports a step loop's steps and requests: as a [`MonitorWriter`](crate::MonitorWriter) in memory, and as
/// a [`RemoteLoop`](crate::RemoteLoop) over a socket.
///
/// The methods for requests name each by its id, which no other open request may have. For more than
/// they can say, such as a tier or a trace, [`send`](Self::send) the event itself.
#[derive(Clone, Debug)]
pub struct EventWriter<D>(pub(crate) D);

impl<D: Destination> EventWriter<D> {
    /// Reports any event.
    pub fn send(&self, event: EngineEvent) {
        self.0.send(event);
    }

    /// Says that `report`'s step has begun, so that a hang in it can be seen.
    pub fn begin(&self, report: &StepReport) {
        self.0.set_position(Position { step: report.step, started: Some(report.started), ..Position::default() });
    }

    /// Reports a step that has ended.
    pub fn record(&self, report: StepReport) {
        let step = Step { report, prefill: None, decode: None, waiting: None, drafts: Vec::new() };
        self.send(EngineEvent::Step(Box::new(step)));
        self.0.set_position(Position { step: report.step, done: true, ..Position::default() });
    }

    /// Reports how busy the engine is.
    pub fn set_load(&self, load: Load) {
        let share = |usage: f64| (0.0..=1.0).contains(&usage).then_some(usage);
        self.send(EngineEvent::Load {
            running: load.running,
            waiting: load.waiting,
            kv_usage: share(load.kv_usage),
            // An engine with no recurrent state leaves this at 0.
            state_usage: share(load.state_usage).filter(|&usage| usage > 0.0),
        });
    }

    /// A request arrived.
    pub fn arrived(&self, id: &str, at: Instant) {
        let info = Arc::new(RequestInfo::with_id(id).unwrap_or_default());
        let arrival = Arrival { request: id.into(), at, submitted: at, info };
        self.send(EngineEvent::Arrived(Box::new(arrival)));
    }

    /// It left the queue.
    pub fn admitted(&self, id: &str, at: Instant, prompt_tokens: usize, cached_tokens: usize) {
        let count = |tokens: usize| tokens.try_into().unwrap_or(u32::MAX);
        self.send(EngineEvent::Admitted {
            request: id.into(),
            at,
            prompt_tokens: count(prompt_tokens),
            cached_tokens: count(cached_tokens),
            cache: None,
        });
    }

    /// Each of these requests got a token.
    pub fn tokens<'a>(&self, ids: impl IntoIterator<Item = &'a str>, at: Instant) {
        self.send(EngineEvent::Tokens { requests: ids.into_iter().map(Into::into).collect(), at, step_ended: None });
    }

    /// It was put back in the queue.
    pub fn preempted(&self, id: &str, at: Instant) {
        self.send(EngineEvent::Preempted { request: id.into(), at });
    }

    /// It ended.
    pub fn ended(&self, id: &str, outcome: Outcome, at: Instant) {
        self.send(EngineEvent::Ended { request: id.into(), at, outcome });
    }
}
