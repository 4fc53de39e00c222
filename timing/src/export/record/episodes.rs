//! Which of one engine's misses and faults belong together. `docs/diagnosing.md` gives the rules in words.
//!
//! Each cause is looked at by itself first, to tell its bursts from its steady trickle. Bursts and faults that are close
//! in time then join whatever their causes, because on one engine a fault is soon followed by a queue.

use std::collections::BTreeMap;

use crate::export::record::tally::{EngineTally, Misses};
use crate::lifecycle::{Event, EventKind};
use crate::requests::cause::Cause;
use crate::timestamp::Timestamp;

/// A longer time without a miss or a fault ends an episode.
const GAP_SECONDS: u64 = 60;
/// Steady misses form one episode for each such window of the clock.
pub(crate) const WINDOW_SECONDS: u64 = 3 * 3_600;
/// A cause is steady in a window where it comes this many times,
const RECURRING_RUNS: usize = 12;
/// or this many times with no more than [`LONE_MISSES`] each,
const RECURRING_LONE_RUNS: usize = 5;
const LONE_MISSES: u64 = 2;
/// or where it goes on for this long in less than one of [`RARE_AMONG`] requests.
const LONG_SECONDS: u64 = 1_800;
const RARE_AMONG: u64 = 10;
/// Among steady misses, more bursts than this are themselves the steady state.
const MAX_BURSTS: usize = 5;

#[derive(Clone)]
pub(crate) struct Episode<'a> {
    pub began: Timestamp,
    pub ended: Timestamp,
    pub slots: Vec<(Cause, &'a Misses)>,
    pub has_fault: bool,
    pub is_steady: bool,
}

impl<'a> Episode<'a> {
    fn of_slot(cause: Cause, misses: &'a Misses) -> Self {
        Self {
            began: misses.began,
            ended: misses.ended,
            slots: vec![(cause, misses)],
            has_fault: false,
            is_steady: false,
        }
    }

    pub fn missed(&self) -> u64 {
        self.slots.iter().map(|(_, misses)| misses.requests).sum()
    }

    fn seconds(&self) -> u64 {
        self.ended.second() - self.began.second()
    }

    fn is_near(&self, other: &Self) -> bool {
        let starts_by_the_end = |a: &Self, b: &Self| a.began.second() <= b.ended.second() + GAP_SECONDS;
        starts_by_the_end(self, other) && starts_by_the_end(other, self)
    }

    fn join(&mut self, other: Self) {
        self.began = self.began.min(other.began);
        self.ended = self.ended.max(other.ended);
        self.slots.extend(other.slots);
        self.has_fault |= other.has_fault;
    }

    fn into_slots(self) -> impl Iterator<Item = Self> {
        self.slots.into_iter().map(|(cause, misses)| Self::of_slot(cause, misses))
    }
}

/// Every miss of the engine is in exactly one of them. `events` are the engine's, oldest first.
pub(crate) fn episodes<'a>(engine: &'a EngineTally, events: &[Event]) -> Vec<Episode<'a>> {
    let faults = faults(events);
    let mut bursts = faults.clone();
    let mut steady = Vec::new();
    for cause in Cause::ALL {
        let slots = engine.misses.within(cause, 0..=u64::MAX).map(|misses| Episode::of_slot(cause, misses));
        let follows_faults = matches!(cause, Cause::Failed | Cause::Restart | Cause::Refused);
        let is_of_a_fault = |run: &Episode| follows_faults && faults.iter().any(|fault| fault.is_near(run));
        let (of_faults, runs): (Vec<_>, Vec<_>) = join_near(slots).into_iter().partition(is_of_a_fault);
        bursts.extend(of_faults);
        for runs in by_window(runs.into_iter().flat_map(cut_if_endless)) {
            let (trickle, apart) = split_off_trickle(runs, engine);
            let (peaks, rest) = split_off_peaks(trickle.into_iter().flat_map(Episode::into_slots).collect());
            bursts.extend(apart.into_iter().chain(peaks));
            steady.extend(rest);
        }
    }
    let mut episodes = join_near(bursts);
    episodes.extend(by_window(steady).filter_map(join_as_steady));
    episodes
}

/// A fault lasts until the engine is ready again, if that is within a window's length and it was not stopped first.
fn faults<'a>(events: &[Event]) -> Vec<Episode<'a>> {
    let of_fault = |(position, fault): (usize, &Event)| {
        let next = events[position..].iter().find(|event| event.is(EventKind::Ready) || event.is(EventKind::Stop));
        let ready =
            next.filter(|next| next.is(EventKind::Ready) && next.at.second() <= fault.at.second() + WINDOW_SECONDS);
        Episode {
            began: fault.at,
            ended: ready.unwrap_or(fault).at,
            slots: Vec::new(),
            has_fault: true,
            is_steady: false,
        }
    };
    events.iter().enumerate().filter(|(_, event)| event.is_fault()).map(of_fault).collect()
}

fn cut_if_endless(run: Episode) -> Vec<Episode> {
    if run.seconds() <= WINDOW_SECONDS {
        return vec![run];
    }
    by_window(run.into_slots()).filter_map(join_as_steady).collect()
}

/// Parts the `runs` of one cause in one window into the steady ones and the others.
fn split_off_trickle<'a>(runs: Vec<Episode<'a>>, engine: &EngineTally) -> (Vec<Episode<'a>>, Vec<Episode<'a>>) {
    let is_lone = |run: &Episode| run.missed() <= LONE_MISSES;
    let do_lone_misses_recur = runs.iter().filter(|run| is_lone(run)).count() >= RECURRING_LONE_RUNS;
    let does_cause_recur = runs.len() >= RECURRING_RUNS;
    runs.into_iter().partition(|run| {
        if run.is_steady {
            true
        } else if run.seconds() >= LONG_SECONDS && !is_lone(run) {
            run.missed() * RARE_AMONG < engine.requests_between(run.began, run.ended)
        } else {
            does_cause_recur || (do_lone_misses_recur && is_lone(run))
        }
    })
}

/// Parts steady `slots` into the bursts that stand far above the rest, and that rest.
fn split_off_peaks(slots: Vec<Episode>) -> (Vec<Episode>, Vec<Episode>) {
    let mut counts: Vec<u64> = slots.iter().map(Episode::missed).collect();
    counts.sort_unstable();
    // The lower quartile stays usual even if a burst takes most of the window. By chance alone, a count is hardly ever
    // four times that and five more.
    let mut threshold = 4 * counts.get(counts.len() / 4).unwrap_or(&0) + 5;
    loop {
        let (high, rest): (Vec<_>, Vec<_>) = slots.iter().cloned().partition(|slot| slot.missed() >= threshold);
        let peaks = join_near(high);
        if peaks.len() <= MAX_BURSTS {
            return (peaks, rest);
        }
        threshold *= 2;
    }
}

fn join_near<'a>(episodes: impl IntoIterator<Item = Episode<'a>>) -> Vec<Episode<'a>> {
    let mut episodes = Vec::from_iter(episodes);
    episodes.sort_by_key(|episode| episode.began);
    let mut joined: Vec<Episode> = Vec::new();
    for episode in episodes {
        match joined.last_mut().filter(|last| last.is_near(&episode)) {
            Some(last) => last.join(episode),
            None => joined.push(episode),
        }
    }
    joined
}

fn join_as_steady(mut episodes: Vec<Episode>) -> Option<Episode> {
    let mut whole = Episode { is_steady: true, ..episodes.pop()? };
    episodes.into_iter().for_each(|episode| whole.join(episode));
    Some(whole)
}

/// Groups them by the window in which they began.
fn by_window<'a>(episodes: impl IntoIterator<Item = Episode<'a>>) -> impl Iterator<Item = Vec<Episode<'a>>> {
    let mut windows: BTreeMap<u64, Vec<Episode>> = BTreeMap::new();
    for episode in episodes {
        windows.entry(episode.began.second() / WINDOW_SECONDS).or_default().push(episode);
    }
    windows.into_values()
}
