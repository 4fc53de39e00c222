//! What other settings would have done to the traffic in a record.
//!
//! The record's requests and each `engine`'s step costs make a `workload`. A `replay` sends it, or a `sample` of it,
//! through the real scheduler in virtual time: once as it was, to see how far the replay can be trusted, and once with
//! each `change`. A `study` compares those, and the `search` finds changes to try. The `doubts` go into the `answer`
//! beside the `figures`.

mod answer;
mod change;
mod closed_loop;
mod doubts;
mod engine;
mod figures;
mod incidents;
mod replay;
mod sample;
mod search;
mod study;
#[cfg(test)]
mod tests;
mod words;
mod workload;

use anyhow::{Result, ensure};
use stepwatch_timing::replay::{Traffic, TrafficQuery};
use stepwatch_timing::{Period, RecordReader};

pub use self::answer::Answer;
use self::answer::Prediction;
pub use self::change::Assignment;
use self::change::{Change, Setting};
pub use self::incidents::quote_best_changes;
use self::replay::Case;
use self::search::Candidate;
use self::study::Study;
use self::workload::Workload;

/// The most work in each replay, in decoded tokens. A question about one change takes four replays, and a search about forty.
const MAX_WORK: f64 = 4e6;
const MAX_SEARCH_WORK: f64 = 1e6;

/// What `assignments` would have done, or without any, which changes would have helped.
pub fn ask(records: &[RecordReader], period: Period, assignments: &[Assignment]) -> Result<Answer> {
    let traffic = Traffic::read(records, &[TrafficQuery { period, engines: Vec::new() }])?.remove(0);
    let workload = Workload::new(traffic, period)?;
    if assignments.is_empty() {
        let study = Study::new(&workload, sample::choose(&workload, MAX_SEARCH_WORK));
        let ranked: Vec<Prediction> = study.search().into_iter().map(|candidate| study.predict(candidate)).collect();
        let unchanged = || study.predict(Candidate { change: Change::new(), replay: study.unchanged.clone() });
        return Ok(study.answer(ranked.first().cloned().unwrap_or_else(unchanged), Some(ranked)));
    }
    let change = resolve(&workload, assignments)?;
    let study = Study::new(&workload, sample::choose(&workload, MAX_WORK));
    let replay = study.replay(&change, Case::Likely);
    Ok(study.answer(study.predict(Candidate { change, replay }), None))
}

fn resolve(workload: &Workload, assignments: &[Assignment]) -> Result<Change> {
    let mut change = Change::new();
    for assignment in assignments {
        let value = workload.main_engine().resolve(assignment)?;
        ensure!(change.insert(assignment.setting, value).is_none(), "--set gives {} twice", assignment.flag);
    }
    ensure!(
        !(workload.is_closed_loop && change.contains_key(&Setting::Rate)),
        "the clients were a closed loop, which waits for each answer, so they have no rate of their own to multiply"
    );
    Ok(change)
}
