//! Finding clients that wait for an answer before they send their next request.
//!
//! Their arrivals depend on the engine's speed. Replayed at their recorded times, they would leave a faster engine idle.

use stepwatch_timing::Nanos;

use crate::analysis::spread::interquartile_range;

/// How soon after an answer the next request may come. A longer wait cannot be told from chance.
const TURNAROUNDS: [Nanos; 3] = [Nanos(5e6), Nanos(25e6), Nanos(100e6)];
/// By this share, arrivals must more often come just after an end than just before one.
const MIN_EXCESS: f64 = 0.4;
/// And by this many times what chance gives, which is about 1 / √requests.
const MIN_DEVIATIONS: f64 = 2.0;
/// Gaps between arrivals that vary by less than this share may come from a timer.
const MAX_TIMER_JITTER: f64 = 0.1;

/// When a request arrived and when it ended.
pub type Lifetime = (Nanos, Nanos);

/// For each of `lifetimes`, which are in order of arrival, the index of the request whose end it waited for. It is
/// `None` if the clients did not wait.
pub fn predecessors(lifetimes: &[Lifetime]) -> Option<Vec<Option<usize>>> {
    let mut ends: Vec<(Nanos, usize)> =
        lifetimes.iter().enumerate().map(|(index, &(_, ended))| (ended, index)).collect();
    ends.sort_by(|a, b| a.0.total_cmp(&b.0));
    let count = lifetimes.len() as f64;
    let excess = |window: Nanos| {
        let share_near_end = |from: Nanos| {
            let is_near = |&&(arrived, _): &&Lifetime| !ends_within(&ends, arrived + from, window).is_empty();
            lifetimes.iter().filter(is_near).count() as f64 / count
        };
        (window, share_near_end(Nanos::ZERO - window) - share_near_end(Nanos::ZERO))
    };
    let (window, excess) = TURNAROUNDS.into_iter().map(excess).max_by(|a, b| a.1.total_cmp(&b.1))?;
    if excess < MIN_EXCESS.max(MIN_DEVIATIONS / count.sqrt()) {
        return None;
    }

    let mut is_claimed = vec![false; lifetimes.len()];
    let mut predecessors = Vec::new();
    for (index, &(arrived, _)) in lifetimes.iter().enumerate() {
        let near = ends_within(&ends, arrived - window, window).iter().rev();
        let mut earlier = near.map(|&(_, earlier)| earlier).filter(|&earlier| earlier < index);
        let latest = earlier.clone().next();
        // Clients that go in rounds all wait for the same few answers.
        let predecessor = earlier.find(|&earlier| !is_claimed[earlier]).or(latest);
        predecessor.into_iter().for_each(|earlier| is_claimed[earlier] = true);
        predecessors.push(predecessor);
    }
    (!follows_timer(lifetimes, &predecessors)).then_some(predecessors)
}

fn ends_within(ends: &[(Nanos, usize)], start: Nanos, length: Nanos) -> &[(Nanos, usize)] {
    let count_before = |time: Nanos| ends.partition_point(|&(ended, _)| ended <= time);
    &ends[count_before(start)..count_before(start + length)]
}

/// Requests from a timer also come just after an end, if each takes a little less than the timer's period. Their gaps
/// are then steadier than their distances from those ends.
fn follows_timer(lifetimes: &[Lifetime], predecessors: &[Option<usize>]) -> bool {
    let gaps = || lifetimes.windows(2).map(|pair| (pair[1].0 - pair[0].0).0);
    let mean_gap = gaps().sum::<f64>() / gaps().len() as f64;
    let turnaround =
        |(&(arrived, _), earlier): (&Lifetime, &Option<usize>)| Some((arrived - lifetimes[(*earlier)?].1).0);
    let turnarounds = lifetimes.iter().zip(predecessors).filter_map(turnaround);
    let is_regular = |jitter: f64| {
        gaps().filter(|gap| (gap - mean_gap).abs() <= mean_gap / 2.0).count() > gaps().len() / 2
            && jitter < MAX_TIMER_JITTER * mean_gap
    };
    interquartile_range(gaps())
        .zip(interquartile_range(turnarounds))
        .is_some_and(|(jitter, spread)| jitter < spread && is_regular(jitter))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: f64 = 1e6;

    /// A number from 0 to 1 that looks random.
    fn scatter(index: usize) -> f64 {
        (index as f64 * 12.9898).sin().abs() * 43_758.545_3 % 1.0
    }

    fn in_order(mut lifetimes: Vec<(f64, f64)>) -> Vec<Lifetime> {
        lifetimes.sort_by(|a, b| a.0.total_cmp(&b.0));
        lifetimes.into_iter().map(|(arrived, ended)| (Nanos(arrived * MS), Nanos(ended * MS))).collect()
    }

    #[test]
    fn clients_that_wait_are_each_tied_to_their_own_answer() {
        let mut lifetimes = Vec::new();
        for client in 0..4 {
            let mut now = 0.0;
            for turn in 0..20 {
                let ended = now + 200.0 + 300.0 * scatter(20 * client + turn);
                lifetimes.push((now, ended));
                now = ended + 1.0;
            }
        }
        let mut tied: Vec<usize> = predecessors(&in_order(lifetimes)).unwrap().into_iter().flatten().collect();
        tied.sort_unstable();
        tied.dedup();
        assert_eq!(tied.len(), 4 * 19);
    }

    #[test]
    fn arrivals_by_chance_or_by_a_timer_wait_for_nothing() {
        let by_chance = (0..200).map(|index| 10_000.0 * scatter(index)).map(|at| (at, at + 300.0 + at % 7.0));
        assert_eq!(predecessors(&in_order(by_chance.collect())), None);
        let by_timer =
            (0..200).map(|index| (100.0 * index as f64, 100.0 * index as f64 + 85.0 + 10.0 * scatter(index)));
        assert_eq!(predecessors(&in_order(by_timer.collect())), None);
    }
}
