//! A change and its effect, as people read them.

use std::ops::RangeInclusive;

use super::change::{Change, Setting};
use super::engine::Family;
use super::figures::Measure;
use super::workload::Workload;

/// A replay is far from the record beyond this distance, or if it lacks half of the recorded misses and those are
/// over [`MIN_DISTANCE`].
const MAX_DISTANCE: f64 = 0.1;
const MIN_DISTANCE: f64 = 0.02;
/// A change is said to start from the recorded share if the replay's error is under this share of its effect.
const MAX_ERROR_SHARE: f64 = 0.25;

/// The share of requests that succeeded in the record, and in a replay with nothing changed.
#[derive(Clone, Copy, Debug)]
pub struct Trust {
    pub measure: Measure,
    pub recorded: f64,
    pub simulated: f64,
}

impl Trust {
    pub fn is_close(&self) -> bool {
        let excess = self.simulated - self.recorded;
        excess.abs() <= MAX_DISTANCE && excess <= MIN_DISTANCE.max((1.0 - self.recorded) / 2.0)
    }

    /// What the replay got wrong of the record, it may get wrong of a change.
    pub fn widen(&self, low: f64, high: f64) -> RangeInclusive<f64> {
        let excess = self.simulated - self.recorded;
        (low - excess.max(0.0)).max(0.0)..=(high - excess.min(0.0)).min(1.0)
    }

    pub fn predicate(&self) -> &'static str {
        match self.measure {
            Measure::Goodput => "good",
            Measure::MetEverySlo => "within every SLO",
        }
    }

    /// Such as "29% → 97% good (90 to 100)". It never credits a change with the replay's own error.
    pub fn effect(&self, changed: f64, range: &RangeInclusive<f64>) -> String {
        let error = (self.simulated - self.recorded).abs();
        let is_negligible = self.is_close() && error <= MAX_ERROR_SHARE * (changed - self.simulated).abs();
        let (before, place) = if is_negligible { (self.recorded, "") } else { (self.simulated, " in the replay") };
        let [low, high] = [*range.start(), *range.end()].map(points);
        format!("{} → {} {}{place} ({low} to {high})", percent(before), percent(changed), self.predicate())
    }
}

pub fn percent(share: f64) -> String {
    format!("{}%", points(share))
}

/// Only a share with no misses reads as 100.
fn points(share: f64) -> String {
    if (0.99..1.0).contains(&share) {
        format!("{:.1}", (share * 1e3).floor() / 10.0)
    } else {
        format!("{:.0}", share * 100.0)
    }
}

/// Such as "--max-num-seqs 16 and 2 replicas in place of 1".
pub fn describe(change: &Change, workload: &Workload) -> String {
    let engine = workload.main_engine();
    let phrase = |(&setting, &value): (&Setting, &f64)| match (setting, engine.in_own_terms(setting, value)) {
        (Setting::HoldSlos, _) => if value > 0.0 { "--hold-slos" } else { "no --hold-slos" }.to_owned(),
        (Setting::Replicas, _) => {
            format!("{value} replica{} in place of {}", if value > 1.0 { "s" } else { "" }, workload.replicas)
        }
        (Setting::Rate, _) => format!("{value}× the traffic"),
        (_, (flag, value)) if engine.family == Family::Other => format!("{flag} {value}"),
        (_, (flag, value)) => format!("--{flag} {value}"),
    };
    let phrases: Vec<String> = change.iter().map(phrase).collect();
    if phrases.is_empty() { "no change".to_owned() } else { phrases.join(" and ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_starts_from_the_record_only_if_the_replay_agrees_with_that() {
        let effect = |recorded, simulated, changed| {
            let trust = Trust { measure: Measure::Goodput, recorded, simulated };
            trust.effect(changed, &trust.widen(changed - 0.05, changed))
        };
        assert_eq!(effect(0.29, 0.31, 0.97), "29% → 97% good (90 to 97)");
        assert_eq!(effect(0.6, 1.0, 1.0), "100% → 100% good in the replay (55 to 100)");
        assert_eq!(effect(0.985, 0.9996, 0.9996), "99.9% → 99.9% good in the replay (94 to 99.9)");
    }
}
