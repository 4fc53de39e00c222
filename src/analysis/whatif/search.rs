//! Looking for the changes that help most.

use std::thread;

use super::change::{Change, Setting};
use super::figures::Measure;
use super::replay::Replay;
use super::workload::Workload;

/// A change helps if it saves this share of the requests that the replay misses.
const MIN_SAVED_SHARE: f64 = 0.2;
/// Two changes are equal if they differ by less than this share of those misses, and by less than [`MAX_TIE`] of all requests.
const TIE_SHARE: f64 = 0.1;
const MAX_TIE: f64 = 0.03;
/// Smaller steps than this spend most of their time on reading the weights.
const MIN_STEP_TOKENS: f64 = 16.0;

/// The multiples of each setting to try, in order, for as long as they make a difference.
const LADDERS: [(Setting, &[f64]); 6] = [
    (Setting::MaxBatch, &[2.0, 4.0, 8.0, 16.0]),
    (Setting::MaxBatch, &[0.5, 0.25, 0.125, 0.0625, 0.031_25]),
    (Setting::StepTokens, &[2.0, 4.0, 8.0, 16.0]),
    (Setting::StepTokens, &[0.5, 0.25, 0.125, 0.0625, 0.031_25]),
    (Setting::KvTokens, &[1.5, 2.0, 4.0]),
    (Setting::Replicas, &[1.1, 1.25, 1.5, 2.0, 3.0, 4.0]),
];

#[derive(Clone, Debug)]
pub struct Candidate {
    pub change: Change,
    pub replay: Replay,
}

pub struct Search<'a, F> {
    pub workload: &'a Workload,
    pub measure: Measure,
    /// The replay with nothing changed.
    pub unchanged: &'a Replay,
    pub replay: F,
}

impl<F: Fn(&Change) -> Replay + Sync> Search<'_, F> {
    /// The best value of each setting that helps, and of each together with the best flag. The best change comes first,
    /// and of equals the cheapest.
    pub fn ranked(&self) -> Vec<Candidate> {
        let unchanged = Candidate { change: Change::new(), replay: self.unchanged.clone() };
        let mut found = self.improve(&unchanged);
        let flags = found.iter().filter(|candidate| !candidate.change.contains_key(&Setting::Replicas));
        if let Some(best_flag) = self.rank(flags.cloned().collect()).first() {
            let mut pairs = self.improve(best_flag);
            pairs.retain(|pair| !found.iter().any(|single| self.makes_needless(single, pair)));
            found.extend(pairs);
        }
        found.retain(|candidate| self.share(candidate) - self.share(&unchanged) >= MIN_SAVED_SHARE * self.missed());
        self.rank(found)
    }

    /// Whether `single` is a part of `pair`, and does as well alone.
    fn makes_needless(&self, single: &Candidate, pair: &Candidate) -> bool {
        let is_part = single.change.iter().all(|(setting, value)| pair.change.get(setting) == Some(value));
        is_part && self.share(single) + self.tie() >= self.share(pair)
    }

    /// For each setting that `base` leaves alone, `base` with the best value of it, if that is better.
    fn improve(&self, base: &Candidate) -> Vec<Candidate> {
        if self.share(base) + self.tie() >= 1.0 {
            return Vec::new();
        }
        let mut ladders = self.ladders(&base.change);
        ladders.retain(|(setting, _)| !base.change.contains_key(setting));
        let best = thread::scope(|scope| {
            let climb = |(setting, values)| scope.spawn(move || self.best_of(base, setting, values));
            let threads: Vec<_> = ladders.into_iter().map(climb).collect();
            threads.into_iter().filter_map(|thread| thread.join().expect("a replay does not panic")).collect::<Vec<_>>()
        });
        best.into_iter().filter(|candidate| self.share(candidate) > self.share(base) + self.tie()).collect()
    }

    /// A further value must be clearly better than a nearer one. Trying ends once values make things worse.
    fn best_of(&self, base: &Candidate, setting: Setting, values: Vec<f64>) -> Option<Candidate> {
        // Room to spare is worth a larger value of a flag, but not another replica.
        let score = if setting == Setting::Replicas { Self::share } else { Self::robust_share };
        let mut best: Option<Candidate> = None;
        for value in values {
            let mut change = base.change.clone();
            change.insert(setting, value);
            let candidate = Candidate { replay: (self.replay)(&change), change };
            let rival = best.as_ref().unwrap_or(base);
            // More of what makes no difference makes none either. A lower limit may only begin to bind further down.
            let is_raised = self.recorded(setting).is_some_and(|recorded| value > recorded);
            let is_futile = is_raised && candidate.replay.figures == rival.replay.figures;
            let gain = score(self, &candidate) - score(self, rival);
            let has_no_misses_left = score(self, &candidate) + self.tie() >= 1.0;
            if gain > self.tie() / 2.0 {
                best = Some(candidate);
            }
            if is_futile || has_no_misses_left || gain < -2.0 * self.tie() {
                break;
            }
        }
        best
    }

    fn ladders(&self, base: &Change) -> Vec<(Setting, Vec<f64>)> {
        let in_force = |setting| base.get(&setting).copied().or_else(|| self.recorded(setting));
        let engine = self.workload.main_engine();
        let is_allowed = |setting: Setting, value: f64| match setting {
            Setting::MaxBatch => in_force(Setting::StepTokens).is_none_or(|tokens| value <= tokens),
            Setting::StepTokens => value >= MIN_STEP_TOKENS.max(engine.min_step_tokens(in_force(Setting::MaxBatch))),
            _ => true,
        };
        let ladder = |(setting, multiples): (Setting, &[f64])| {
            let recorded = self.recorded(setting)?;
            let mut values: Vec<f64> = multiples.iter().map(|multiple| (recorded * multiple).ceil()).collect();
            values
                .retain(|&value| value != recorded && setting.limits().contains(&value) && is_allowed(setting, value));
            values.dedup();
            Some((setting, values))
        };
        let switch = self.recorded(Setting::HoldSlos).map(|holds| (Setting::HoldSlos, vec![1.0 - holds]));
        LADDERS.into_iter().filter_map(ladder).chain(switch).collect()
    }

    fn rank(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        let cost = |candidate: &Candidate| {
            let added = |setting| candidate.change.get(&setting).map_or(0, |&value| value as u64);
            (added(Setting::Replicas), added(Setting::KvTokens), candidate.change.len())
        };
        candidates.sort_by(|a, b| cost(a).cmp(&cost(b)).then(self.robust_share(b).total_cmp(&self.robust_share(a))));
        let mut ranked = Vec::new();
        while let Some(best) = candidates.iter().map(|candidate| self.share(candidate)).reduce(f64::max) {
            let cheapest = candidates.iter().position(|candidate| self.share(candidate) >= best - self.tie());
            ranked.push(candidates.remove(cheapest.expect("the best is equal to itself")));
        }
        ranked
    }

    fn recorded(&self, setting: Setting) -> Option<f64> {
        match setting {
            Setting::Replicas => Some(self.workload.replicas as f64),
            _ => self.workload.main_engine().recorded(setting),
        }
    }

    fn share(&self, candidate: &Candidate) -> f64 {
        candidate.replay.figures.share(self.measure)
    }

    fn robust_share(&self, candidate: &Candidate) -> f64 {
        candidate.replay.figures.robust_share(self.measure)
    }

    fn missed(&self) -> f64 {
        1.0 - self.unchanged.figures.share(self.measure)
    }

    fn tie(&self) -> f64 {
        (TIE_SHARE * self.missed()).min(MAX_TIE)
    }
}
