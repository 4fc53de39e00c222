//! What readers see.

use std::time::Instant;

use crate::explain::ledger::Ledger;
use crate::explain::slow_steps::SlowestSteps;
use crate::metrics::series::Reading;
use crate::requests::recent::RecentRequests;
use crate::steps::history::History;
use crate::steps::recent::{RecentSteps, TracedStep};

/// The aggregator adds to this, and readers copy out of it. Neither holds its lock for more than
/// that, and no step or token ever takes it. It outlives a failed aggregator.
#[derive(Debug)]
pub(crate) struct Published {
    /// The model's name as the engine gave it.
    pub model: String,
    /// When the latest collection ended.
    pub at: Instant,
    pub readings: Vec<Reading>,
    pub recent: RecentSteps,
    pub slowest: SlowestSteps,
    pub history: History,
    pub ledger: Ledger,
    pub requests: RecentRequests,
}

impl Published {
    pub fn new(model: &str) -> Self {
        Self {
            model: model.to_owned(),
            at: Instant::now(),
            readings: Vec::new(),
            recent: RecentSteps::default(),
            slowest: SlowestSteps::default(),
            history: History::new(),
            ledger: Ledger::default(),
            requests: RecentRequests::default(),
        }
    }

    /// Every step whose timelines are kept, once and in order.
    pub fn traced(&self) -> Vec<TracedStep> {
        let slowest = self.slowest.all().into_iter().map(|slow| slow.step);
        let mut steps: Vec<TracedStep> = slowest.chain(self.recent.traced().cloned()).collect();
        steps.sort_by_key(|step| step.record.order());
        steps.dedup_by_key(|step| step.record.order());
        steps
    }
}
