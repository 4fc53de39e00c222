//! Who waited for whom.
//!
//! Ranks leave a collective together, so the one that spent least time in it arrived last, and its
//! time is the cost of the transfer. Only durations are compared: no clocks need to agree.

use crate::measure::{Activity, Phase, RankReport, Snapshot, Span};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct CollectiveAttribution {
    /// The phases of whichever rank held the others up, with `nccl` as transfer alone.
    pub path: Snapshot,
    /// The logits gather, without waiting.
    pub gather_ns: u64,
    /// Each rank's time in collectives beyond the transfer.
    pub wait_ns: Vec<u64>,
    /// Each rank's lag behind the second-last, where it arrived last.
    pub blame_ns: Vec<u64>,
    /// The rank that started the step last, and how long after the second-last.
    pub late_start: Option<(usize, u64)>,
}

/// A rank that timed fewer collectives, as one whose device clock has failed, is left out, and the others are still compared.
pub(crate) fn attribute(all: &[RankReport]) -> CollectiveAttribution {
    let timed = |rank: &RankReport| collectives(&rank.spans).count();
    let most_timed = all.iter().map(timed).max();
    let (numbers, ranks): (Vec<usize>, Vec<&RankReport>) =
        all.iter().enumerate().filter(|(_, rank)| Some(timed(rank)) == most_timed).unzip();
    let among_peers = attribute_among(&ranks);

    let by_rank = |times: &[u64]| {
        let mut by_rank = vec![0; all.len()];
        numbers.iter().zip(times).for_each(|(&rank, &ns)| by_rank[rank] = ns);
        by_rank
    };
    CollectiveAttribution {
        path: among_peers.path.only(|phase| ranks.iter().all(|rank| rank.details.is_whole(phase))),
        gather_ns: among_peers.gather_ns,
        wait_ns: by_rank(&among_peers.wait_ns),
        blame_ns: by_rank(&among_peers.blame_ns),
        late_start: among_peers.late_start.map(|(index, ns)| (numbers[index], ns)),
    }
}

fn attribute_among(ranks: &[&RankReport]) -> CollectiveAttribution {
    let zeros = vec![0; ranks.len()];
    let mut result =
        CollectiveAttribution { wait_ns: zeros.clone(), blame_ns: zeros, ..CollectiveAttribution::default() };
    let mut rest: Vec<&[Span]> = ranks.iter().map(|rank| rank.spans.as_slice()).collect();

    // Ranks that disagree about their collectives cannot be paired up, so nobody is blamed.
    if ranks.windows(2).all(|pair| collectives(&pair[0].spans).eq(collectives(&pair[1].spans))) {
        let mut arrivals = Vec::with_capacity(ranks.len());
        for collective in 0.. {
            arrivals.clear();
            arrivals.extend(rest.iter_mut().filter_map(next_arrival));
            let Some(last) = (0..arrivals.len()).min_by_key(|&rank| arrivals[rank].collective.ns) else { break };
            result.add_collective(&arrivals, last);
            if collective == 0 {
                result.late_start = late_start(ranks, &arrivals, last, result.blame_ns[last]);
            }
        }
    }

    // No collective ends the last interval, so the step waits for the longest.
    let forward_ns = |spans: &&&[Span]| time_in(spans, Activity::is_forward);
    result.add_phases(rest.iter().max_by_key(forward_ns).copied().unwrap_or_default());
    let gathers = rest.iter().map(|spans| time_in(spans, |activity| activity == Activity::Gather));
    result.gather_ns += gathers.min().unwrap_or(0);
    result
}

/// The total time of the spans whose activity is `wanted`.
pub(crate) fn time_in(spans: &[Span], wanted: impl Fn(Activity) -> bool) -> u64 {
    spans.iter().filter(|span| wanted(span.activity)).map(|span| span.ns).sum()
}

/// What one rank did since the previous collective, and its time in this one.
struct RankInterval<'a> {
    interval: &'a [Span],
    collective: Span,
}

fn next_arrival<'a>(rest: &mut &'a [Span]) -> Option<RankInterval<'a>> {
    let at = rest.iter().position(|span| span.activity.is_collective())?;
    let arrival = RankInterval { interval: &rest[..at], collective: rest[at] };
    *rest = &rest[at + 1..];
    Some(arrival)
}

/// A rank that starts late keeps the others waiting in the first collective without having worked for longer, and its whole
/// step is shorter by as much. With one collective alone, that cannot be told from the others leaving it late.
fn late_start(ranks: &[&RankReport], first: &[RankInterval], last: usize, blame_ns: u64) -> Option<(usize, u64)> {
    collectives(&ranks[last].spans).nth(1)?;
    let total = |spans| time_in(spans, |_| true);
    let longer_work_ns = total(first[last].interval) - first.iter().map(|arrival| total(arrival.interval)).min()?;
    let shorter_step_ns = ranks.iter().map(|rank| total(&rank.spans)).max()? - total(&ranks[last].spans);
    Some((last, blame_ns.saturating_sub(longer_work_ns).min(shorter_step_ns)))
}

fn collectives(spans: &[Span]) -> impl Iterator<Item = Activity> {
    spans.iter().map(|span| span.activity).filter(|activity| activity.is_collective())
}

impl CollectiveAttribution {
    fn add_collective(&mut self, arrivals: &[RankInterval], last: usize) {
        let transfer = arrivals[last].collective;
        self.add_phases(arrivals[last].interval);
        match transfer.activity {
            Activity::Gather => self.gather_ns += transfer.ns,
            _ => self.path.add(Phase::Nccl, transfer.ns),
        }

        let waits = arrivals.iter().map(|arrival| arrival.collective.ns - transfer.ns).enumerate();
        waits.clone().for_each(|(rank, wait)| self.wait_ns[rank] += wait);
        self.blame_ns[last] += waits.filter(|&(rank, _)| rank != last).map(|(_, wait)| wait).min().unwrap_or(0);
    }

    fn add_phases(&mut self, spans: &[Span]) {
        for span in spans {
            if let Activity::Phase(phase) = span.activity {
                self.path.add(phase, span.ns);
            }
        }
    }
}
