//! Puts the choices of a request together again, for readers who made one call.

use std::collections::BTreeMap;

use crate::requests::info::RequestInfo;
use crate::requests::life::Outcome;
use crate::requests::record::RequestRecord;

/// A choice whose end met a full channel never comes, so the oldest request makes room beyond this.
const MAX_UNFINISHED: usize = 10_000;

/// A request with all its choices.
#[derive(Debug)]
pub(crate) struct WholeRequest {
    pub info: RequestInfo,
    /// The slowest choice's, with the output and cached tokens of all, and the worst outcome.
    pub record: RequestRecord,
    /// Each choice's, in the order of their ends.
    pub outcomes: Vec<String>,
}

impl WholeRequest {
    pub fn is(&self, outcome: Outcome) -> bool {
        self.record.outcome == outcome.name()
    }

    /// A refusal is recorded once for all the choices.
    pub fn was_refused(&self) -> bool {
        self.is(Outcome::Rejected) || self.is(Outcome::Invalid)
    }

    fn add(&mut self, choice: &RequestRecord) {
        let output_tokens = self.record.output_tokens + choice.output_tokens;
        let cached_tokens = self.record.cached_tokens + choice.cached_tokens;
        if choice.e2e_ns > self.record.e2e_ns {
            self.record.clone_from(choice);
        }
        self.record.output_tokens = output_tokens;
        self.record.cached_tokens = cached_tokens;
        self.outcomes.push(choice.outcome.clone());

        let unfinished = [Outcome::Error, Outcome::Cancelled].map(Outcome::name);
        if let Some(worst) = unfinished.into_iter().find(|name| self.outcomes.iter().any(|outcome| outcome == name)) {
            worst.clone_into(&mut self.record.outcome);
        }
    }
}

/// The requests of which some choices have ended, oldest first.
#[derive(Debug, Default)]
pub(crate) struct ChoiceJoin(BTreeMap<u64, WholeRequest>);

impl ChoiceJoin {
    /// Takes an ended choice, and gives a request that no longer waits for any.
    pub fn add(&mut self, choice: &RequestRecord, info: &RequestInfo) -> Option<WholeRequest> {
        let request = match self.0.remove(&info.serial) {
            Some(mut request) => {
                request.add(choice);
                request
            }
            None => WholeRequest { info: info.clone(), record: choice.clone(), outcomes: vec![choice.outcome.clone()] },
        };
        if request.outcomes.len() >= info.choices || request.was_refused() {
            return Some(request);
        }
        self.0.insert(info.serial, request);
        if self.0.len() > MAX_UNFINISHED { self.0.pop_first().map(|(_, oldest)| oldest) } else { None }
    }
}
