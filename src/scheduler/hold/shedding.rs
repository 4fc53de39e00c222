//! Whether to refuse a request that has just arrived.

use super::deadlines::{Capacity, Deadlines, Due};
use crate::scheduler::policy::Scheduler;
use crate::timing::StepShape;

/// Nanoseconds until there is likely to be room, if any of the `newcomers` cannot be in time now. Their
/// order does not matter.
///
/// Those that could not be in time even on an idle engine are refused only while other prompts wait, so
/// that an objective beyond the hardware does not leave it idle.
pub(super) fn retry_after(
    newcomers: &[Due],
    scheduler: &Scheduler,
    deadlines: &Deadlines,
    capacity: &Capacity,
) -> Option<f64> {
    let predictor = capacity.predictor;
    let mut newcomers: Vec<&Due> = newcomers.iter().filter(|due| due.deadline.is_finite()).collect();
    newcomers.sort_by_key(|due| (due.deadline as u64, due.unread.len(), due.unread.start));
    let mut one_chunk = StepShape::default();
    one_chunk.prompt_tokens = newcomers.iter().map(|due| due.unread.len()).max()?.min(scheduler.limits.step_tokens) / 4;
    if !predictor.knows(&one_chunk) {
        return None;
    }
    let mut place_ns: f64 = 0.0;
    let mut has_room = deadlines.has_room_for(&newcomers, capacity);
    for newcomer in &newcomers {
        let own_place_ns = wait_for_place_ns(newcomer, scheduler, deadlines.len(), capacity);
        has_room &= Capacity { start: capacity.start + own_place_ns, ..*capacity }.is_in_time_alone(newcomer);
        place_ns = place_ns.max(own_place_ns);
    }
    if has_room {
        return None;
    }
    let lightest_ns = predictor.lightest_decode_ns().unwrap_or(0.0);
    let idle = Capacity { decode_ns: lightest_ns, slack: f64::INFINITY, gap: f64::INFINITY, ..*capacity };
    let others_wait = scheduler.waiting() > 0 || scheduler.running.iter().any(|running| running.is_reading());
    let fit_when_idle = Deadlines::default().has_room_for(&newcomers, &idle);
    (others_wait || fit_when_idle).then(|| place_ns.max(deadlines.drained(capacity) - capacity.start))
}

/// Until enough of the requests that it cannot displace have ended, with `ahead` in line before it.
fn wait_for_place_ns(newcomer: &Due, scheduler: &Scheduler, ahead: usize, capacity: &Capacity) -> f64 {
    let staying =
        scheduler.running.iter().filter(|running| !running.yields_to(newcomer.objectives.ttft, capacity.start));
    let mut remaining: Vec<usize> = staying.map(|running| running.likely_remaining()).collect();
    let in_line = remaining.len() + ahead.min(scheduler.waiting());
    let Some(ends_needed) = in_line.checked_sub(scheduler.limits.max_batch).filter(|_| !remaining.is_empty()) else {
        return 0.0;
    };
    remaining.sort_unstable();
    let rounds = ends_needed / remaining.len();
    let steps = rounds * remaining[remaining.len() - 1] + remaining[ends_needed % remaining.len()];
    steps as f64 * capacity.decode_ns
}
