//! A request between its arrival and the engine. However that ends, it is recorded once.

use std::sync::Arc;
use std::time::Instant;

use super::arrival::Arrival;
use super::error::ApiError;
use crate::monitor::{Outcome, Part, RequestInfo, RequestLog};
use crate::{Engine, Generation, Monitor, Request, SubmitError};

pub(super) struct Intake {
    /// What the engine will be told. It grows as the request is read.
    pub info: RequestInfo,
    arrived: Instant,
    /// `None` once the request has ended, or is the engine's to record.
    log: Option<RequestLog>,
}

impl Intake {
    pub fn begin(monitor: &Monitor, arrival: Arrival) -> Self {
        let mut log = monitor.request_with(Arc::new(arrival.info.clone()), arrival.at);
        log.enter(Part::Intake, arrival.at);
        Self { info: arrival.info, arrived: arrival.at, log: Some(log) }
    }

    /// Gives the engine the request's choices. It records them, or its own refusal.
    pub fn submit(&mut self, engine: &Engine, mut choices: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        self.info.choices = choices.len();
        let info = Arc::new(self.info.clone());
        for choice in &mut choices {
            choice.info = Some(Arc::clone(&info));
            choice.arrived = self.arrived;
        }
        let generations = engine.submit_all(choices);
        self.log = None;
        generations
    }

    /// Records the error, unless it was the engine's.
    pub fn refuse(&mut self, error: &ApiError) {
        self.finish(error.outcome());
    }

    fn finish(&mut self, outcome: Outcome) {
        if let Some(log) = self.log.take() {
            log.finish(outcome, Instant::now());
        }
    }
}

/// A client that leaves drops the handler that holds this.
impl Drop for Intake {
    fn drop(&mut self) {
        self.finish(if std::thread::panicking() { Outcome::Error } else { Outcome::Cancelled });
    }
}
