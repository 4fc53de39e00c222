//! What a reader must know before trusting a replay, in words.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use stepwatch_timing::Cause;

use super::change::{Change, Setting};
use super::engine::Family;
use super::replay::{Unmeasured, share_of_hits_kept};
use super::words::{Trust, percent};
use super::workload::Workload;

/// Shapes that were never measured are mentioned if they take this share of a replay's time.
const MIN_UNMEASURED_SHARE: f64 = 0.05;
/// Cache hits that a change may lose are mentioned if they are this share of all prompt tokens.
const MIN_LOST_HITS: f64 = 0.05;

/// Whether the settings and the traffic alone can bring this about.
pub fn is_of_load(cause: Cause) -> bool {
    use Cause::{BatchFull, HeavySteps, KvFull, LongAnswer, LongPrompt, OtherPrompts, Refused, Unknown};
    matches!(cause, LongPrompt | LongAnswer | OtherPrompts | BatchFull | KvFull | HeavySteps | Refused | Unknown)
}

/// The recorded misses whose causes are not the load.
pub struct Faults {
    commonest: Option<Cause>,
    count: usize,
    all_misses: usize,
}

impl Faults {
    pub fn of(workload: &Workload) -> Self {
        let mut counts: BTreeMap<Cause, usize> = BTreeMap::new();
        workload.judged().filter_map(|job| job.recorded.cause).for_each(|cause| *counts.entry(cause).or_default() += 1);
        let all_misses = counts.values().sum();
        counts.retain(|&cause, _| !is_of_load(cause));
        let commonest = counts.iter().max_by_key(|&(_, count)| count).map(|(&cause, _)| cause);
        Self { commonest, count: counts.values().sum(), all_misses }
    }

    pub fn are_most_misses(&self) -> bool {
        2 * self.count > self.all_misses
    }
}

/// Those that hold whatever is changed.
pub fn of_replay(workload: &Workload, trust: &Trust, faults: &Faults, replayed: usize) -> Vec<String> {
    let mut doubts = Vec::new();
    if !trust.is_close() {
        doubts.push(format!(
            "The replay is far from the record: with nothing changed it has {} {}, where the record has {}. \
             A change is worth only what it adds to the replay.",
            percent(trust.simulated),
            trust.predicate(),
            percent(trust.recorded)
        ));
    }
    if let Some(cause) = faults.commonest.filter(|_| faults.are_most_misses() || !trust.is_close()) {
        doubts.push(format!(
            "{} of the {} recorded misses have causes that none of these settings removes, most often that {} ({cause}). \
             `stepwatch why` has their remedies.",
            faults.count,
            faults.all_misses,
            cause.clause()
        ));
    }
    if workload.is_closed_loop {
        doubts.push(
            "The clients were a closed loop: they waited for an answer before they sent more. They do so in the replay \
             too, so a faster engine gets more traffic."
                .to_owned(),
        );
    }
    doubts.extend(of_settings(workload));
    if workload.left_out > 0 {
        let count = workload.left_out;
        doubts.push(format!(
            "{count} requests are left out, because the record lacks their engine's step costs or SLOs."
        ));
    }
    if replayed < workload.judged().count() {
        doubts.push(format!(
            "The replay is of {replayed} requests, in stretches that stand for the rest. A shorter period is replayed whole."
        ));
    }
    doubts
}

fn of_settings(workload: &Workload) -> Vec<String> {
    let mut doubts = Vec::new();
    let main = workload.main_engine();
    for setting in [Setting::MaxBatch, Setting::StepTokens, Setting::HoldSlos] {
        let values = workload.engines.iter().filter_map(|engine| engine.recorded(setting));
        if values.map(f64::to_bits).collect::<BTreeSet<_>>().len() > 1 {
            let (flag, _) = main.in_own_terms(setting, 0.0);
            doubts.push(format!(
                "The runs in this period differ in --{flag}. Each is replayed with its own, and a change is to all."
            ));
        }
    }
    if main.family == Family::Other {
        doubts.push(
            "This engine's scheduler is not known, so it is taken to serve in order of arrival, as vLLM does."
                .to_owned(),
        );
    }
    if main.recorded(Setting::MaxBatch).is_none() {
        let rows = *main.costs.measured_rows().end();
        doubts.push(format!(
            "The engine did not report its max-batch, so that is taken to be the {rows} rows that it ran."
        ));
    }
    doubts
}

/// Those that a change adds.
pub fn of_change(workload: &Workload, change: &Change, unmeasured: &Unmeasured) -> Vec<String> {
    let mut doubts = Vec::new();
    let main = workload.main_engine();
    if unmeasured.time_share >= MIN_UNMEASURED_SHARE {
        let rows = beyond(unmeasured.rows.as_ref(), &main.costs.measured_rows(), "decode rows");
        let tokens = beyond(unmeasured.prompt_tokens.as_ref(), &main.costs.measured_prompt_tokens(), "prompt tokens");
        let examples: Vec<String> = rows.into_iter().chain(tokens).collect();
        let examples = if examples.is_empty() { "longer contexts".to_owned() } else { examples.join(", and ") };
        doubts.push(format!(
            "{} of its time is in shapes that were never measured, with {examples}. The range spans all that they could cost.",
            percent(unmeasured.time_share)
        ));
    }
    if main.cached_share * (1.0 - share_of_hits_kept(workload, main, change)) >= MIN_LOST_HITS {
        let cached = percent(main.cached_share);
        doubts.push(format!(
            "It assumes that the prefix cache still serves {cached} of the prompts. The range allows for less."
        ));
    }
    if !change.is_empty() && workload.judged().any(|job| job.drafted_tokens > 0) {
        doubts.push(
            "It assumes that each request has as many drafts accepted as it did. An engine that chooses its depth drafts less \
             in a larger batch, and more in a smaller one."
                .to_owned(),
        );
    }
    if change.contains_key(&Setting::KvTokens) && main.stated_kv_tokens().is_none() {
        doubts.push(main.run.kv_tokens.map_or_else(
            || "The record does not show the size of the KV cache, so the recorded one is taken never to have been full.".to_owned(),
            |tokens| format!("No flag gave the size of the KV cache. Its usage shows about {tokens} tokens."),
        ));
    }
    doubts
}

fn beyond(replayed: Option<&RangeInclusive<usize>>, measured: &RangeInclusive<usize>, unit: &str) -> Option<String> {
    let (min, max) = replayed?.clone().into_inner();
    if max > *measured.end() {
        Some(format!("up to {max} {unit} where about {} was the most", measured.end()))
    } else {
        (max < *measured.start())
            .then(|| format!("down to {min} {unit} where about {} was the least", measured.start()))
    }
}
