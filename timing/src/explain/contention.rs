//! Stalls that are read from counters: waits for a core or the GIL, a cgroup's quota, and a device's throttling.
//!
//! Only a window around each is known, and it may span several steps. So a window's time is a budget, which the steps in it
//! spend on their overruns. The share that calm steps have too is taken off first: threads that poll wait for each other's
//! cores, and a healthy GPU runs at its power limit, at no cost to a step.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::events::stall::{Process, Stall, StallKind};
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// A share of a step from which contention is a loss, even where no clean baseline shows an overrun.
pub(super) const CONTENDED_SHARE: f64 = 0.4;

const MAX_WINDOWS: usize = 4096;
/// Steps are calm once none has overrun for this long, since a window near an overrun holds some of its cause.
const CALM_AFTER: Duration = Duration::from_millis(250);
/// A normal share is a moving average over about this much time of calm steps.
const SMOOTHING_TIME: Nanos = Nanos(250e6);
const MAX_SMOOTHING_WEIGHT: f64 = 0.25;

/// One process's stalls of one kind, around one step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Contention {
    pub kind: StallKind,
    pub process: Process,
    /// The most that they can have cost the step.
    pub available: Nanos,
    /// What falls in the step if each is spread evenly over its window.
    pub spread: Nanos,
}

#[derive(Debug, Default)]
pub(super) struct ContentionBudgets {
    /// Each with the time that no step has spent yet.
    windows: VecDeque<(Stall, Nanos)>,
    normal_shares: BTreeMap<(StallKind, Process), f64>,
    latest_overrun: Option<Instant>,
}

impl ContentionBudgets {
    pub fn add(&mut self, stall: Stall) {
        if self.windows.len() == MAX_WINDOWS {
            self.windows.pop_front();
        }
        let normal_share = *self.normal_shares.entry((stall.kind, stall.process)).or_default();
        let excess = Nanos::from(stall.ns) - Nanos::from(stall.window()) * normal_share;
        self.windows.push_back((stall, excess.max(Nanos::ZERO)));
    }

    /// Steps must be asked for in order, since earlier windows are forgotten.
    pub fn during(&mut self, step: &StepRecord) -> Vec<Contention> {
        self.windows.retain(|(stall, _)| stall.ended() > step.started);
        let mut found: BTreeMap<(StallKind, Process), (Nanos, Nanos)> = BTreeMap::new();
        for (stall, budget) in self.windows.iter().filter(|(stall, _)| stall.at < step.ended()) {
            let (available, spread) = found.entry((stall.kind, stall.process)).or_default();
            *available += budget.min(stall.overlap(step.started, step.ended()));
            *spread += stall.time_in(step.started, step.ended());
        }
        let contention = |((kind, process), (available, spread))| Contention { kind, process, available, spread };
        found.into_iter().map(contention).collect()
    }

    /// Has `step` spend its `overrun` from each process's budget, or learns from it what is normal.
    pub fn spend(&mut self, step: &StepRecord, contentions: &[Contention], overrun: Nanos) {
        if overrun > Nanos::ZERO {
            self.latest_overrun = Some(step.ended());
        } else if self.latest_overrun.is_none_or(|at| step.started - at >= CALM_AFTER) {
            self.learn_normal_shares(step.wall_ns.into(), contentions);
        }
        for contention in contentions {
            let mut owed = overrun.min(contention.available);
            let is_own = |stall: &Stall| (stall.kind, stall.process) == (contention.kind, contention.process);
            for (stall, budget) in self.windows.iter_mut().filter(|(stall, _)| is_own(stall)) {
                let spent = owed.min(*budget).min(stall.overlap(step.started, step.ended()));
                *budget = *budget - spent;
                owed = owed - spent;
            }
        }
    }

    fn learn_normal_shares(&mut self, wall: Nanos, contentions: &[Contention]) {
        let weight = wall.share_of(SMOOTHING_TIME).min(MAX_SMOOTHING_WEIGHT);
        for (&key, normal_share) in &mut self.normal_shares {
            let own = contentions.iter().find(|contention| (contention.kind, contention.process) == key);
            let share = own.map_or(0.0, |contention| contention.spread.share_of(wall));
            if share < CONTENDED_SHARE {
                *normal_share += weight * (share - *normal_share);
            }
        }
    }
}
