use std::time::Instant;

use super::{Activity, Snapshot};
use crate::units::nanos;

/// Room for a 120-layer hybrid on several ranks, so that recording does not allocate.
pub(super) const SPAN_CAPACITY: usize = 1024;

/// One uninterrupted interval of a rank's step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// What the rank did.
    pub activity: Activity,
    /// For how many nanoseconds.
    pub ns: u64,
}

pub(super) fn sum_phases(spans: &[Span]) -> Snapshot {
    let mut snapshot = Snapshot::new();
    for span in spans {
        if let Activity::Phase(phase) = span.activity {
            snapshot.add(phase, span.ns);
        }
    }
    snapshot
}

/// What one rank did during one step, in order.
///
/// Neighbouring spans share one clock reading, so they add up to the whole. With profiling off,
/// the phases collapse into one [`Activity::Forward`] and their boundaries read no clock.
#[derive(Debug)]
pub struct Timeline {
    profiling: bool,
    pub(super) spans: Vec<Span>,
    open: Option<(Activity, Instant)>,
}

impl Timeline {
    /// An empty timeline.
    pub fn new(profiling: bool) -> Self {
        Self { profiling, spans: Vec::with_capacity(SPAN_CAPACITY), open: None }
    }

    /// Whether phases are told apart.
    pub fn is_profiling(&self) -> bool {
        self.profiling
    }

    /// Ends the open span and starts `activity`, on the host's clock.
    pub fn enter(&mut self, activity: impl Into<Activity>) {
        let activity = self.as_recorded(activity.into());
        if activity == Activity::Forward && matches!(self.open, Some((Activity::Forward, _))) {
            return;
        }
        let now = Instant::now();
        self.close_at(now);
        self.open = Some((activity, now));
    }

    /// Ends the open span, if any.
    pub fn close(&mut self) {
        if self.open.is_some() {
            self.close_at(Instant::now());
        }
    }

    /// Appends a span that another clock measured, such as a GPU's.
    pub fn add(&mut self, activity: impl Into<Activity>, ns: u64) {
        let activity = self.as_recorded(activity.into());
        match self.spans.last_mut() {
            Some(last) if activity == Activity::Forward && last.activity == activity => last.ns += ns,
            _ => self.spans.push(Span { activity, ns }),
        }
    }

    /// The spans that have ended.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The time in the forward pass.
    pub fn forward_ns(&self) -> u64 {
        self.spans.iter().filter(|span| span.activity.is_forward()).map(|span| span.ns).sum()
    }

    /// The time in each phase, when profiling.
    pub fn snapshot(&self) -> Option<Snapshot> {
        self.profiling.then(|| sum_phases(&self.spans))
    }

    /// Forgets everything, for the next step.
    pub fn clear(&mut self) {
        self.spans.clear();
        self.open = None;
    }

    fn as_recorded(&self, activity: Activity) -> Activity {
        if !self.profiling && activity.is_forward() { Activity::Forward } else { activity }
    }

    fn close_at(&mut self, now: Instant) {
        if let Some((activity, since)) = self.open.take() {
            self.add(activity, nanos(now - since));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::Phase;

    fn walk(profiling: bool) -> Timeline {
        let mut timeline = Timeline::new(profiling);
        Phase::DELTA.into_iter().chain([Phase::Nccl, Phase::Mlp]).for_each(|phase| timeline.enter(phase));
        timeline.enter(Activity::Sample);
        timeline.close();
        timeline
    }

    #[test]
    fn phases_add_up_to_the_forward_time_exactly() {
        let timeline = walk(true);
        let snapshot = timeline.snapshot().unwrap();
        assert_eq!(timeline.spans().len(), 8);
        assert_eq!(snapshot.total_ns(), timeline.forward_ns());
        assert_eq!(Phase::DELTA.map(|phase| snapshot.get(phase)).iter().sum::<u64>(), snapshot.linear_attn_ns);
    }

    #[test]
    fn without_profiling_the_forward_is_one_span() {
        let timeline = walk(false);
        let activities: Vec<Activity> = timeline.spans().iter().map(|span| span.activity).collect();
        assert_eq!(activities, [Activity::Forward, Activity::Sample]);
        assert_eq!(timeline.snapshot(), None);
    }
}
