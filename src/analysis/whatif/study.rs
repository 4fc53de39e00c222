//! A workload's replay with nothing changed, and the predictions that are made against it.

use std::collections::BTreeSet;
use std::thread;

use serde_json::Value;

use super::answer::{Answer, Prediction};
use super::change::{Change, Setting};
use super::doubts::{self, Faults};
use super::figures::{Figures, Measure, Verdict};
use super::replay::{Case, Replay};
use super::sample::Stretch;
use super::search::{Candidate, Search};
use super::words::{self, Trust};
use super::workload::Workload;

/// Requests are judged by their `itl` too if at least this share is good, and most misses are of that SLO alone.
const MIN_GOODPUT_TO_JUDGE_ITL: f64 = 0.95;

pub struct Study<'a> {
    workload: &'a Workload,
    sample: Vec<Stretch>,
    recorded: Figures,
    pub unchanged: Replay,
    pub measure: Measure,
    faults: Faults,
}

impl<'a> Study<'a> {
    pub fn new(workload: &'a Workload, sample: Vec<Stretch>) -> Self {
        let verdicts: Vec<_> = workload.judged().map(|job| (Verdict::of_record(&job.recorded), 1.0)).collect();
        let recorded = Figures::new(&verdicts);
        let [goodput, met_every_slo] = Measure::ALL.map(|measure| recorded.share(measure));
        let judges_itl = goodput >= MIN_GOODPUT_TO_JUDGE_ITL && goodput - met_every_slo > 1.0 - goodput;
        Self {
            workload,
            unchanged: Replay::run(workload, &sample, &Change::new(), Case::Likely),
            sample,
            recorded,
            measure: if judges_itl { Measure::MetEverySlo } else { Measure::Goodput },
            faults: Faults::of(workload),
        }
    }

    pub fn replay(&self, change: &Change, case: Case) -> Replay {
        Replay::run(self.workload, &self.sample, change, case)
    }

    pub fn trust(&self, measure: Measure) -> Trust {
        Trust { measure, recorded: self.recorded.share(measure), simulated: self.unchanged.figures.share(measure) }
    }

    /// It finds nothing if nothing was missed, or if the misses were due to faults that the replay does not have.
    pub fn search(&self) -> Vec<Candidate> {
        let trust = self.trust(self.measure);
        if trust.recorded == 1.0 || (self.faults.are_most_misses() && !trust.is_close()) {
            return Vec::new();
        }
        let replay = |change: &Change| self.replay(change, Case::Likely);
        Search { workload: self.workload, measure: self.measure, unchanged: &self.unchanged, replay }.ranked()
    }

    pub fn predict(&self, Candidate { change, replay }: Candidate) -> Prediction {
        let (best, worst) = thread::scope(|scope| {
            let best = scope.spawn(|| self.replay(&change, Case::Best));
            let worst = self.replay(&change, Case::Worst);
            (best.join().expect("a replay does not panic"), worst)
        });
        let range = |measure| {
            let shares = [&worst, &replay, &best].map(|replay| replay.figures.share(measure));
            self.trust(measure).widen(shares.into_iter().fold(1.0, f64::min), shares.into_iter().fold(0.0, f64::max))
        };
        let (low, high) = range(Measure::Goodput).into_inner();
        let label = words::describe(&change, self.workload);
        let effect = self.trust(self.measure).effect(replay.figures.share(self.measure), &range(self.measure));
        let own_terms = |(&setting, &value): (&Setting, &f64)| {
            let (flag, value) = self.workload.main_engine().in_own_terms(setting, value);
            let value = match setting {
                Setting::HoldSlos => Value::from(value > 0.0),
                Setting::Rate => Value::from(value),
                _ => Value::from(value as u64),
            };
            (flag.to_owned(), value)
        };
        Prediction {
            set: change.iter().map(own_terms).collect(),
            summary: format!("{label}: {effect}"),
            label,
            low,
            high,
            warnings: doubts::of_change(self.workload, &change, &replay.unmeasured),
            figures: replay.figures,
        }
    }

    pub fn answer(&self, changed: Prediction, ranked: Option<Vec<Prediction>>) -> Answer {
        let sampled = self.sample.iter().flat_map(|stretch| &self.workload.jobs[stretch.judged.clone()]);
        let replayed = sampled.filter(|job| job.recorded.is_in_period).count();
        let names: BTreeSet<String> = self.workload.engines.iter().map(|engine| engine.run.name.clone()).collect();
        let trust = self.trust(self.measure);
        Answer {
            requests: self.workload.judged().count(),
            replayed,
            engines: names.into_iter().collect(),
            measure: self.measure,
            recorded: self.recorded.clone(),
            simulated: self.unchanged.figures.clone(),
            is_close: trust.is_close(),
            changed,
            ranked,
            warnings: doubts::of_replay(self.workload, &trust, &self.faults, replayed),
        }
    }
}
