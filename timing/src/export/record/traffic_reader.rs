//! Reading the [`Traffic`] of some periods from records.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use memchr::memmem::Finder;
use serde::Deserialize;

use crate::description::EngineDescription;
use crate::explain::shape_sums::{ShapeSums, SumsByShape};
use crate::explain::step_costs::StepCosts;
use crate::export::record::file::RecordError;
use crate::export::record::reader::RecordReader;
use crate::export::record::request_header::Period;
use crate::export::record::traffic::{OverheadParts, RecordedRequest, RecordedRun, Traffic, TrafficQuery};
use crate::requests::cause::Cause;
use crate::requests::timeline::Outcome;
use crate::timestamp::Timestamp;

/// Requests that ran within this of the period are read too, since they compete with those in it.
const MARGIN: Duration = Duration::from_secs(5 * 60);
/// One that arrived this long before the period is not even parsed.
const MAX_AGE: Duration = Duration::from_secs(60 * 60);
/// A request beyond these is damage.
const MAX_TOKENS: usize = 1 << 24;
const MAX_CHOICES: usize = 4096;
const MAX_SHAPES: usize = 4096;
/// An engine's KV cache is sized by its usage only if that was at least this for some seconds.
const MIN_KV_USAGE: f64 = 0.02;

#[derive(Deserialize)]
struct HeaderLine {
    #[serde(default)]
    run: String,
    #[serde(default)]
    objectives: Vec<String>,
}

#[derive(Deserialize)]
struct BaselineLine {
    engine_run: String,
    started_at: Timestamp,
    engine: EngineDescription,
}

#[derive(Deserialize)]
struct StepsLine {
    engine: String,
    started_at: Timestamp,
    ended_at: Timestamp,
    steps: u64,
    planned_ahead: u64,
    kv_usage: f64,
    shapes: Vec<ShapeSums>,
}

#[derive(Deserialize)]
struct RequestLine {
    #[serde(default)]
    engine: String,
    outcome: Outcome,
    tier: String,
    arrived: Timestamp,
    #[serde(default)]
    choices: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    #[serde(default)]
    accepted_tokens: usize,
    ttft_ns: Option<u64>,
    e2e_ns: u64,
    parts: OverheadParts,
    missed: Vec<String>,
    cause: Option<Cause>,
}

impl RequestLine {
    fn is_plausible(&self) -> bool {
        self.prompt_tokens.max(self.output_tokens) <= MAX_TOKENS && self.choices <= MAX_CHOICES
    }

    fn to_request(&self, run: usize, is_in_period: bool) -> RecordedRequest {
        RecordedRequest {
            run,
            is_in_period,
            arrived: self.arrived,
            tier: self.tier.parse().unwrap_or_default(),
            outcome: self.outcome,
            choices: self.choices.max(1),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens.min(self.prompt_tokens),
            output_tokens: self.output_tokens,
            accepted_tokens: self.accepted_tokens.min(self.output_tokens),
            ttft_ns: self.ttft_ns.map(|ns| ns.min(self.e2e_ns)),
            e2e_ns: self.e2e_ns,
            parts: self.parts,
            has_missed: !self.missed.is_empty(),
            has_missed_goodput: self.missed.iter().any(|slo| !slo.starts_with("itl")),
            cause: self.cause,
        }
    }
}

/// The runs of a record.
#[derive(Default)]
struct Runs {
    all: Vec<RecordedRun>,
    /// By the process that wrote them and then by name: each run's start, and its index in `all`.
    starts: HashMap<String, HashMap<String, BTreeMap<Timestamp, usize>>>,
}

impl Runs {
    fn read(records: &[RecordReader]) -> Result<Self, RecordError> {
        let mut runs = Self::default();
        let mut indices = HashMap::new();
        let mut header = HeaderLine { run: String::new(), objectives: Vec::new() };
        for_each_line(records, |r#type, line| match r#type {
            "header" => serde_json::from_slice(line).into_iter().for_each(|read| header = read),
            "baseline" => {
                let Ok(BaselineLine { engine_run, started_at, engine }) = serde_json::from_slice(line) else { return };
                indices.entry(engine_run).or_insert_with(|| runs.add(&header, started_at, engine));
            }
            _ => {}
        })?;
        Ok(runs)
    }

    fn add(&mut self, header: &HeaderLine, started_at: Timestamp, engine: EngineDescription) {
        let EngineDescription { name, model, software, settings, .. } = engine;
        let of_process = self.starts.entry(header.run.clone()).or_default();
        of_process.entry(name.clone()).or_default().insert(started_at, self.all.len());
        self.all.push(RecordedRun {
            name,
            model,
            software,
            settings,
            slos: header.objectives.iter().filter_map(|slo| slo.parse().ok()).collect(),
            started_at,
            costs: None,
            steps: 0,
            plans_ahead: false,
            kv_tokens: None,
        });
    }

    /// A run's start is noted a moment late, so the first run also takes what came before it.
    fn find(&self, process: &str, engine: &str, at: Timestamp) -> Option<usize> {
        let starts = self.starts.get(process)?.get(engine)?;
        starts.range(..=at).next_back().or(starts.first_key_value()).map(|(_, &index)| index)
    }
}

/// The sums of one run's steps.
#[derive(Clone, Default)]
struct RunSums {
    shapes: SumsByShape<MAX_SHAPES>,
    steps: u64,
    planned_ahead: u64,
    /// The sums for a fit of `context = kv_tokens × usage`, over the lines of steps that only decoded.
    context_times_usage: f64,
    usage_squared: f64,
}

impl RunSums {
    fn add(&mut self, line: &StepsLine) {
        line.shapes.iter().for_each(|sums| self.shapes.add(sums));
        self.steps = self.steps.saturating_add(line.steps);
        self.planned_ahead = self.planned_ahead.saturating_add(line.planned_ahead);
        let usage = line.kv_usage / line.steps as f64;
        if let Some(context) = ShapeSums::mean_decode_context(&line.shapes).filter(|_| usage >= MIN_KV_USAGE) {
            self.context_times_usage += context * line.kv_usage;
            self.usage_squared += usage * line.kv_usage;
        }
    }

    fn complete(&self, run: &RecordedRun, period: &Self) -> RecordedRun {
        let kv_tokens = (self.context_times_usage / self.usage_squared) as usize;
        RecordedRun {
            costs: StepCosts::fit(&self.shapes.to_vec(), &period.shapes.to_vec()),
            steps: period.steps,
            plans_ahead: self.planned_ahead > self.steps / 2,
            kv_tokens: (kv_tokens > 0).then_some(kv_tokens),
            ..run.clone()
        }
    }
}

/// What has been read for one query.
struct Reading<'a> {
    query: &'a TrafficQuery,
    traffic: Traffic,
    /// By run.
    sums: HashMap<usize, RunSums>,
}

impl Reading<'_> {
    fn wants(&self, engine: &str) -> bool {
        self.query.engines.is_empty() || self.query.engines.iter().any(|name| name == engine)
    }

    fn add_steps(&mut self, line: &StepsLine, run: usize) {
        let Period { since, until } = self.query.period;
        if since.is_none_or(|since| since <= line.ended_at) && until.is_none_or(|until| line.started_at <= until) {
            self.sums.entry(run).or_default().add(line);
        }
    }

    fn add_request(&mut self, line: &RequestLine, run: Option<usize>) {
        if !self.wants(&line.engine) || !widened(self.query.period, MARGIN).overlaps(line.arrived, line.e2e_ns) {
            return;
        }
        let is_in_period = self.query.period.overlaps(line.arrived, line.e2e_ns);
        match run {
            Some(run) => self.traffic.requests.push(line.to_request(run, is_in_period)),
            None => self.traffic.undescribed += u64::from(is_in_period),
        }
    }

    /// It keeps the runs that served a request, and numbers them afresh.
    fn finish(mut self, runs: &[RecordedRun], sums: &[RunSums]) -> Traffic {
        let Traffic { runs: kept, requests, .. } = &mut self.traffic;
        requests.sort_by_key(|request| request.arrived);
        let mut indices = HashMap::new();
        for RecordedRequest { run, .. } in requests {
            *run = *indices.entry(*run).or_insert_with(|| {
                kept.push(sums[*run].complete(&runs[*run], &self.sums.remove(run).unwrap_or_default()));
                kept.len() - 1
            });
        }
        self.traffic
    }
}

fn widened(period: Period, margin: Duration) -> Period {
    Period {
        since: period.since.map(|since| (SystemTime::from(since) - margin).into()),
        until: period.until.map(|until| (SystemTime::from(until) + margin).into()),
    }
}

/// When a request arrived, found without parsing its line. A quote inside a string is escaped, so no id can pass for the key.
fn arrival_in(line: &[u8], key: &Finder) -> Option<Timestamp> {
    let value = &line[key.find(line)? + key.needle().len()..];
    serde_json::Deserializer::from_slice(value).into_iter().next()?.ok()
}

fn for_each_line(records: &[RecordReader], mut visit: impl FnMut(&str, &[u8])) -> Result<(), RecordError> {
    records.iter().try_for_each(|record| record.scan(|r#type, line, _| visit(r#type.unwrap_or_default(), line)))
}

impl Traffic {
    /// Reads the traffic for each of `queries`, in the time of one.
    pub fn read(records: &[RecordReader], queries: &[TrafficQuery]) -> Result<Vec<Self>, RecordError> {
        let runs = Runs::read(records)?;
        let mut sums = vec![RunSums::default(); runs.all.len()];
        let reading = |query| Reading { query, traffic: Traffic::default(), sums: HashMap::new() };
        let mut readings: Vec<Reading> = queries.iter().map(reading).collect();
        let near: Vec<Period> = queries.iter().map(|query| widened(query.period, MAX_AGE)).collect();
        let key = Finder::new(r#""arrived":"#);
        let is_far = |arrived| near.iter().all(|period| !period.overlaps(arrived, 0));

        let mut process = String::new();
        for_each_line(records, |r#type, line| match r#type {
            "header" => serde_json::from_slice(line).into_iter().for_each(|header: HeaderLine| process = header.run),
            "steps" => {
                let Ok(line) = serde_json::from_slice::<StepsLine>(line) else { return };
                let Some(run) = runs.find(&process, &line.engine, line.ended_at) else { return };
                sums[run].add(&line);
                readings.iter_mut().for_each(|reading| reading.add_steps(&line, run));
            }
            "request" if !arrival_in(line, &key).is_some_and(is_far) => {
                let Some(line) = serde_json::from_slice(line).ok().filter(RequestLine::is_plausible) else { return };
                let run = runs.find(&process, &line.engine, line.arrived);
                readings.iter_mut().for_each(|reading| reading.add_request(&line, run));
            }
            _ => {}
        })?;
        Ok(readings.into_iter().map(|reading| reading.finish(&runs.all, &sums)).collect())
    }
}
