//! A period's engines, and what its clients asked of them.

use anyhow::{Result, bail, ensure};
use stepwatch::simulator::{Lengths, Request, SloTargets};
use stepwatch_timing::replay::{RecordedRequest, RecordedRun, Traffic};
use stepwatch_timing::{Indicator, Nanos, Outcome, Period};

use super::closed_loop::{Lifetime, predecessors};
use super::engine::{Engine, is_complete};
use crate::analysis::spread::quantile;
use crate::analysis::why::time;

/// One request, as it went and as it is to be sent again.
pub struct Job {
    /// Its `run` is an index into [`Workload::engines`].
    pub recorded: RecordedRequest,
    /// It arrives as it did, counting from the first job, and follows no other.
    pub request: Request,
    /// The job whose answer its client waited for, and how long after that it came.
    pub follows: Option<(usize, Nanos)>,
    /// How many of each choice's tokens came from drafts, and so took no step.
    pub drafted_tokens: usize,
    /// The engines that were serving its model when it arrived.
    pub live_engines: Vec<usize>,
}

impl Job {
    fn lifetime(&self) -> Lifetime {
        (self.request.arrives, self.request.arrives + self.recorded.e2e_ns.into())
    }
}

pub struct Workload {
    pub engines: Vec<Engine>,
    /// In order of arrival.
    pub jobs: Vec<Job>,
    /// How many requests of the period cannot be replayed, because the record lacks their engine's costs or SLOs.
    pub left_out: u64,
    /// How many engines served at once, for most of the requests.
    pub replicas: usize,
    /// The index of the engine that missed the most, in whose terms a change is given.
    pub main_engine: usize,
    pub is_closed_loop: bool,
}

impl Workload {
    pub fn new(traffic: Traffic, period: Period) -> Result<Self> {
        let Traffic { runs, mut requests, undescribed } = traffic;
        requests.retain(|request| request.outcome != Outcome::Invalid);
        let in_period = requests.iter().filter(|request| request.is_in_period).count();
        let when = time::describe(period);
        ensure!(in_period > 0 || undescribed > 0, "no request{when} has ended in this record");
        ensure!(
            in_period > 0,
            "this record lacks the engine's settings and step costs, which are in its baseline and steps lines; \
             version 0.1.0 did not write them, and later ones do once a few steps have run"
        );
        ensure!(
            requests.iter().any(|request| request.is_in_period && has_slos(&runs[request.run])),
            "this record has no SLO on requests to judge them by; record with one, such as --slo 'ttft<500ms@99%'"
        );

        let (engines, requests) = usable_engines(runs, requests);
        let usable = requests.iter().filter(|request| request.is_in_period).count();
        if usable == 0 {
            bail!("this record lacks the costs of steps that prefill and decode; their sums are written every 5 s");
        }
        let mut jobs = jobs(&engines, requests)?;
        let is_closed_loop = tie_to_predecessors(&mut jobs);

        let judged = || jobs.iter().filter(|job| job.recorded.is_in_period);
        let mut tallies = vec![(0, 0); engines.len()];
        for Job { recorded, .. } in judged() {
            let (misses, requests) = &mut tallies[recorded.run];
            *misses += usize::from(recorded.has_missed);
            *requests += 1;
        }
        let replicas = quantile(judged().map(|job| job.live_engines.len() as f64), 0.5).unwrap_or(1.0) as usize;
        let main_engine = (0..engines.len()).max_by_key(|&index| tallies[index]).expect("a request has an engine");
        let left_out = undescribed + (in_period - usable) as u64;
        Ok(Self { engines, jobs, left_out, replicas, main_engine, is_closed_loop })
    }

    pub fn main_engine(&self) -> &Engine {
        &self.engines[self.main_engine]
    }

    /// The jobs of the period itself.
    pub fn judged(&self) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(|job| job.recorded.is_in_period)
    }
}

fn has_slos(run: &RecordedRun) -> bool {
    run.slos.iter().any(|slo| slo.indicator() != Indicator::Step)
}

/// The runs that served in the period and can be replayed, and their requests, which are made to point at them.
fn usable_engines(runs: Vec<RecordedRun>, mut requests: Vec<RecordedRequest>) -> (Vec<Engine>, Vec<RecordedRequest>) {
    let mut own_requests = vec![Vec::new(); runs.len()];
    requests.iter().for_each(|request| own_requests[request.run].push(request));
    let mut engines = Vec::new();
    let mut indices = Vec::new();
    for (mut run, own) in runs.into_iter().zip(own_requests) {
        let costs = run.costs.take().filter(|_| has_slos(&run) && own.iter().any(|request| request.is_in_period));
        indices.push(costs.is_some().then_some(engines.len()));
        engines.extend(costs.map(|costs| Engine::new(run, costs, &own)));
    }
    requests.retain_mut(|request| indices[request.run].map(|index| request.run = index).is_some());
    (engines, requests)
}

fn jobs(engines: &[Engine], requests: Vec<RecordedRequest>) -> Result<Vec<Job>> {
    let mut last_ends = vec![Nanos::ZERO; engines.len()];
    for request in &requests {
        let ended = request.arrived_after(&requests[0]) + request.e2e_ns.into();
        last_ends[request.run] = last_ends[request.run].max(ended);
    }
    let complete: Vec<&RecordedRequest> = requests.iter().filter(|request| is_complete(request)).collect();
    ensure!(!complete.is_empty(), "no request was served to its end, so the record does not say how long answers are");

    let job = |(index, recorded): (usize, &RecordedRequest)| {
        let engine = &engines[recorded.run];
        let arrives = recorded.arrived_after(&requests[0]);
        let is_live = |&other: &usize| {
            let run = &engines[other].run;
            let is_serving = run.started_at <= recorded.arrived && arrives <= last_ends[other];
            other == recorded.run || (is_serving && run.model == engine.run.model)
        };
        let (lengths, drafted_tokens) = lengths(recorded, complete[index % complete.len()]);
        let request = Request {
            engine: recorded.run,
            arrives,
            follows: None,
            intake: Nanos::from(recorded.parts.intake) + recorded.parts.kv_transfer.into() + engine.handover,
            timeout: if recorded.outcome == Outcome::Cancelled { recorded.e2e_ns.into() } else { Nanos::INFINITY },
            choices: vec![lengths; recorded.choices],
            shares_prompt: recorded.choices > 1,
            targets: SloTargets::of(recorded.tier, &engine.run.slos),
        };
        let live_engines = (0..engines.len()).filter(is_live).collect();
        Job { recorded: recorded.clone(), request, follows: None, drafted_tokens, live_engines }
    };
    Ok(requests.iter().enumerate().map(job).collect())
}

/// The lengths of each choice, and how many more tokens it gets from drafts. What a request that was cut short did not
/// get to show is taken from `complete`, which is another request.
fn lengths(request: &RecordedRequest, complete: &RecordedRequest) -> (Lengths, usize) {
    let per_choice = |request: &RecordedRequest| {
        [request.output_tokens, request.accepted_tokens].map(|tokens| (tokens + request.choices / 2) / request.choices)
    };
    let [own_output, _] = per_choice(request);
    let [output, drafted] = match per_choice(complete) {
        _ if is_complete(request) => per_choice(request),
        [output, drafted] if output > own_output => [output, drafted],
        _ => [own_output + 1, per_choice(request)[1]],
    };
    let with_prompt = if request.prompt_tokens > 0 { request } else { complete };
    let drafted = drafted.min(output.saturating_sub(2));
    // Accepted drafts lengthen the context of later steps, by half of their number on average.
    let lengths = Lengths {
        prompt: with_prompt.prompt_tokens.max(1) + drafted / 2,
        cached: with_prompt.cached_tokens + drafted / 2,
        output: output - drafted,
    };
    (lengths, drafted)
}

/// Says whether the clients were a closed loop.
fn tie_to_predecessors(jobs: &mut [Job]) -> bool {
    let first = jobs.iter().position(|job| job.recorded.is_in_period).unwrap_or(0);
    let last = jobs.iter().rposition(|job| job.recorded.is_in_period).unwrap_or(0);
    let jobs = &mut jobs[first..=last];
    let lifetimes: Vec<Lifetime> = jobs.iter().map(Job::lifetime).collect();
    let Some(predecessors) = predecessors(&lifetimes) else { return false };
    for (job, predecessor) in jobs.iter_mut().zip(predecessors) {
        job.follows = predecessor.map(|earlier| (first + earlier, job.request.arrives - lifetimes[earlier].1));
    }
    true
}
