//! Whether to refuse a request that has just arrived.

use super::deadlines::{Capacity, Deadlines, Due};
use crate::scheduler::policy::Scheduler;
use crate::timing::StepShape;

/// Nanoseconds until there is likely to be room, if the `newcomer` cannot be in time now.
///
/// One that could not be in time even on an idle engine is refused only while other prompts wait, so
/// that an objective beyond the hardware does not leave it idle.
pub(super) fn retry_after(
    newcomer: &Due,
    scheduler: &Scheduler,
    deadlines: &Deadlines,
    capacity: &Capacity,
) -> Option<f64> {
    let predictor = capacity.predictor;
    let mut one_chunk = StepShape::default();
    one_chunk.prompt_tokens = newcomer.unread.len().min(scheduler.limits.step_tokens) / 4;
    if newcomer.deadline.is_infinite() || !predictor.knows(&one_chunk) {
        return None;
    }
    let place_ns = wait_for_place_ns(newcomer, scheduler, deadlines.len(), capacity);
    let once_placed = Capacity { start: capacity.start + place_ns, ..*capacity };
    if deadlines.has_room_for(newcomer, capacity) && once_placed.is_in_time_alone(newcomer) {
        return None;
    }
    let lightest_ns = predictor.lightest_decode_ns().unwrap_or(0.0);
    let idle = Capacity { decode_ns: lightest_ns, slack: f64::INFINITY, gap: f64::INFINITY, ..*capacity };
    let others_wait = scheduler.waiting() > 0 || scheduler.running.iter().any(|running| running.is_reading());
    (others_wait || idle.is_in_time_alone(newcomer)).then(|| place_ns.max(deadlines.drained(capacity) - capacity.start))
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
