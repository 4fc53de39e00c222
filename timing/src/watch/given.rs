//! Which figures a watched engine gives, going by its reports. The others are left out, and never shown as zero.

use crate::events::EngineEvent;
use crate::measure::{Activity, Phase, RankDetails};
use crate::metrics::measurement::Measurement;

pub(super) struct GivenMeasurements {
    absent: Vec<Measurement>,
    /// Those of the latest spans. Nearly every step has the same, and then there is nothing to learn from it.
    latest_activities: Vec<Activity>,
    were_sampled: bool,
    has_changed: bool,
}

impl GivenMeasurements {
    pub fn new() -> Self {
        Self { absent: Measurement::all(), latest_activities: Vec::new(), were_sampled: false, has_changed: false }
    }

    /// What is still absent, if that has changed since the last call.
    pub fn take_change(&mut self) -> Option<&[Measurement]> {
        std::mem::take(&mut self.has_changed).then_some(&self.absent)
    }

    pub fn add_event(&mut self, event: &EngineEvent) {
        match event {
            EngineEvent::Load { kv_usage, state_usage, .. } => {
                self.add([Measurement::Load]);
                self.add(kv_usage.map(|_| Measurement::KvUsage));
                self.add(state_usage.map(|_| Measurement::StateUsage));
            }
            EngineEvent::Step(step) => {
                self.add((step.report.host_logits_ns > 0).then_some(Measurement::Logits));
                self.add((step.report.host_sample_ns > 0).then_some(Measurement::Sample));
                self.add((!step.drafts.is_empty()).then_some(Measurement::Drafts));
            }
            EngineEvent::Arrived(_) => self.add([Measurement::Requests]),
            _ => {}
        }
    }

    /// A rank that `is_alone` has no collectives, so its zeros for them are true.
    pub fn add_spans(&mut self, spans: &[(Activity, u64)], details: &RankDetails, is_alone: bool) {
        self.add([Measurement::Ranks]);
        if is_alone {
            self.add([Measurement::Collectives, Measurement::Phase(Phase::Nccl)]);
        }
        let activities = || spans.iter().map(|&(activity, _)| activity);
        let is_sampled = details.sampling.is_some();
        if self.were_sampled == is_sampled && activities().eq(self.latest_activities.iter().copied()) {
            return;
        }
        self.latest_activities = activities().collect();
        self.were_sampled = is_sampled;
        for activity in activities() {
            self.add([group_of(activity)]);
            if let Activity::Phase(phase) = activity
                && details.is_whole(phase)
            {
                self.add([phase, phase.top_level()].map(Measurement::Phase));
            }
        }
    }

    fn add(&mut self, given: impl IntoIterator<Item = Measurement>) {
        for measurement in given {
            self.has_changed |= self.absent.extract_if(.., |absent| *absent == measurement).count() > 0;
        }
    }
}

fn group_of(activity: Activity) -> Measurement {
    match activity {
        Activity::Phase(Phase::Nccl) => Measurement::Collectives,
        Activity::Phase(_) => Measurement::Phases,
        Activity::Gather | Activity::Logits => Measurement::Logits,
        Activity::Sample => Measurement::Sample,
        Activity::Draft => Measurement::DraftTime,
        Activity::Forward => Measurement::Ranks,
    }
}
