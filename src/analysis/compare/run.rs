//! A run's figures, from `bench --json` or from a record.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use stepwatch_timing::{Part, Phase, RecordError, RecordReader, RequestRecord, StepKind, StepSummary};

use crate::analysis::spread::Mean;

const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Higher is better.
    Rate,
    Share,
    /// Nanoseconds, of which fewer are better.
    Time,
    /// A part of the `Time` that precedes it in its group. It explains a change, but is not a regression by itself.
    Part,
}

pub struct Measurement {
    pub group: String,
    pub name: String,
    pub kind: Kind,
    pub value: f64,
    pub spread: Option<f64>,
}

pub fn read(path: &Path) -> Result<Vec<Measurement>> {
    let figures = match RecordReader::open(path) {
        Err(RecordError::NotARecord(_)) if path.is_file() => of_bench(path)?,
        opened => of_record(&opened?)?,
    };
    ensure!(!figures.is_empty(), "it holds no steps or requests");
    Ok(figures)
}

fn of_bench(path: &Path) -> Result<Vec<Measurement>> {
    let not_bench = "it is neither what `stepwatch bench --json` prints nor a record";
    ensure!(fs::metadata(path)?.len() <= MAX_FILE_BYTES, not_bench);
    let runs: Vec<Value> = serde_json::from_str(&encoding_rs::UTF_8.decode(&fs::read(path)?).0).context(not_bench)?;
    let mut figures = Vec::new();
    for run in &runs {
        match (run["batch"].as_u64(), run.get("goodput")) {
            (Some(batch), _) => figures.extend(of_batch(batch, run)),
            (None, Some(_)) => figures.extend(of_replay(run)),
            (None, None) => bail!(not_bench),
        }
    }
    if let Some(value) = runs.first().and_then(|run| run["highest_rate"].as_f64()) {
        figures.push(Measurement {
            group: "the search".into(),
            name: "highest rate".into(),
            kind: Kind::Rate,
            value,
            spread: None,
        });
    }
    Ok(figures)
}

/// A measurement of fewer than three steps, as a prefill's often is, has no spread of its own. It is taken to vary by
/// the same share as the decode step does.
fn of_batch(batch: u64, run: &Value) -> Vec<Measurement> {
    let step = run["spread"]["step_p50_ns"].as_f64().zip(run["step_p50_ns"].as_f64());
    let relative_spread = step.map(|(spread, median)| spread / median).filter(|share| share.is_finite());
    let figure = |name: &str, kind, holder: &Value, key: &str| {
        let value = holder[key].as_f64()?;
        let spread = run["spread"][key].as_f64().or(relative_spread.map(|share| share * value));
        Some(Measurement { group: format!("batch {batch}"), name: name.into(), kind, value, spread })
    };
    let totals = [
        figure("prefill tokens/s", Kind::Rate, run, "prefill_tokens_per_second"),
        figure("decode tokens/s", Kind::Rate, run, "decode_tokens_per_second"),
        figure("step", Kind::Time, run, "step_p50_ns"),
        figure("barrier", Kind::Part, run, "tp_barrier_p50_ns"),
    ];
    let phases = Phase::all().map(|phase| figure(phase.name(), Kind::Part, &run["profile"], &format!("{phase}_ns")));
    totals.into_iter().chain(phases).flatten().collect()
}

fn of_replay(run: &Value) -> Vec<Measurement> {
    let group = run["rate"].as_f64().map_or("all at once".into(), |rate| format!("{rate:.3} requests a second"));
    let figure = |name: &str, kind, value: &Value| {
        Some(Measurement {
            group: group.clone(),
            name: name.into(),
            kind,
            value: value.as_f64()?,
            spread: run["spread"][name].as_f64(),
        })
    };
    let latencies = ["ttft", "tpot", "e2e"].map(|name| figure(name, Kind::Time, &run["latencies"][name]["mean_ns"]));
    let parts = Part::ALL.map(|part| figure(part.name(), Kind::Part, &run["parts"][part.name()]));
    [figure("goodput", Kind::Share, &run["goodput"])].into_iter().chain(latencies).chain(parts).flatten().collect()
}

/// The key is the group, the kind, the position in the group, and the name.
type Means = BTreeMap<(&'static str, Kind, usize, String), Mean>;

fn of_record(record: &RecordReader) -> Result<Vec<Measurement>> {
    let mut of_requests = Means::new();
    let mut of_steps = Means::new();
    record.visit(|request| add_request(&mut of_requests, &request), |steps| add_steps(&mut of_steps, &steps))?;
    let figures = of_requests.into_iter().chain(of_steps).map(|((group, kind, _, name), mean)| Measurement {
        group: group.into(),
        name,
        kind,
        value: mean.value(),
        spread: mean.spread(),
    });
    Ok(figures.collect())
}

fn add_request(means: &mut Means, request: &RequestRecord) {
    let mut add = |kind, place, name: &str, value: u64| {
        means.entry(("the mean request", kind, place, name.into())).or_default().add(value as f64, 1.0);
    };
    add(Kind::Share, 0, "met SLOs", request.missed.is_empty().into());
    let Some(ttft_ns) = request.ttft_ns else { return };
    add(Kind::Time, 0, "ttft", ttft_ns);
    add(Kind::Time, 1, "e2e", request.e2e_ns);
    request.parts.iter().for_each(|(part, ns)| add(Kind::Part, part as usize, part.name(), ns));
}

/// Prefill steps differ too much in size to be compared whole, so they are compared per token.
fn add_steps(means: &mut Means, steps: &StepSummary) {
    let (group, name, weight) = match steps.kind {
        StepKind::Decode => ("the mean decode step", "step", steps.steps),
        StepKind::Prefill | StepKind::Mixed => ("steps that prefill", "each token", steps.tokens),
    };
    let mut add = |kind, name: &str, ns: u64| {
        means.entry((group, kind, 0, name.into())).or_default().add(ns as f64, weight.max(1) as f64)
    };
    add(Kind::Time, name, steps.wall_ns);
    steps.critical_path.iter().for_each(|(part, &ns)| add(Kind::Part, part, ns));
}
