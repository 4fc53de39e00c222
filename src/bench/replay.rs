//! Replays a trace's arrivals and lengths against the clock, at one rate or in search of the highest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stepwatch::{Engine, EngineInfo, Generation, Request, SubmitError};
use stepwatch_timing::RequestInfo;

use super::Subject;
use super::goodput::ReplayResult;
use super::trace::{Trace, TraceRequest};

/// The search ends when the lowest rate that fails is within this factor of the highest that holds, or after
/// `MAX_REPLAYS`.
const PRECISION: f64 = 1.08;
const MAX_REPLAYS: usize = 12;
/// The search tries only rates between these multiples of the engine's estimated capacity.
const MIN_LOAD: f64 = 0.05;
const MAX_LOAD: f64 = 16.0;
const WARM_UP_REQUESTS: usize = 8;

/// The highest rate known to hold the SLOs, and the lowest known to fail them.
pub struct RateSearch {
    holds: f64,
    fails: f64,
    capacity: f64,
}

impl RateSearch {
    fn next(&self) -> Option<f64> {
        let rate = match (self.holds > 0.0, self.fails.is_finite()) {
            (false, false) => self.capacity,
            (true, false) => 2.0 * self.holds,
            (false, true) => self.fails / 2.0,
            (true, true) if self.fails / self.holds <= PRECISION => return None,
            (true, true) => (self.holds * self.fails).sqrt(),
        };
        (MIN_LOAD..=MAX_LOAD).contains(&(rate / self.capacity)).then_some(rate)
    }

    pub fn conclusion(&self) -> String {
        let Self { holds, fails, .. } = self;
        match (*holds > 0.0, fails.is_finite()) {
            (false, _) => format!("No rate holds the SLOs: they fail even at {fails:.3} requests a second."),
            (true, false) => {
                format!("The SLOs hold at every rate tried, up to {holds:.3} requests a second; use more requests.")
            }
            (true, true) => format!("The highest rate that holds the SLOs is {holds:.3} requests a second."),
        }
    }
}

pub struct Replayer<'a> {
    engine: &'a Engine,
    trace: &'a Trace,
    subject: Subject,
    /// The number of replays so far. It seeds the prompts, so that no replay finds another's in the prefix cache.
    replays: u64,
    /// Roughly the requests a second that the engine can serve.
    capacity: f64,
}

impl<'a> Replayer<'a> {
    /// Checks that the engine can hold the trace's requests, and warms it up.
    pub fn new(engine: &'a Engine, trace: &'a Trace, subject: Subject) -> Result<Self> {
        let mut replayer = Self { engine, trace, subject, replays: 0, capacity: 0.0 };
        replayer.check_lengths()?;
        replayer.capacity = replayer.warm_up()?;
        Ok(replayer)
    }

    /// Searches for the highest rate that meets the SLOs. `report` is given each replay as it ends.
    pub fn find_rate(
        &mut self,
        mut report: impl FnMut(&ReplayResult) -> Result<()>,
    ) -> Result<(RateSearch, Vec<ReplayResult>)> {
        let mut search = RateSearch { holds: 0.0, fails: f64::INFINITY, capacity: self.capacity };
        let mut results = Vec::new();
        while results.len() < MAX_REPLAYS
            && let Some(rate) = search.next()
        {
            let result = self.replay(rate)?;
            report(&result)?;
            if result.holds {
                search.holds = rate;
            } else {
                search.fails = rate;
            }
            results.push(result);
        }
        for result in &mut results {
            result.highest_rate = Some(search.holds);
        }
        Ok((search, results))
    }

    fn info(&self) -> &EngineInfo {
        self.engine.info().expect("a started engine is loaded")
    }

    fn check_lengths(&self) -> Result<()> {
        let longest = self.trace.requests.iter().map(|entry| entry.prompt_tokens + entry.output_tokens).max();
        let longest = longest.unwrap_or(0);
        let room = self.info().max_model_len();
        ensure!(
            longest <= room,
            "the trace's longest request has {longest} tokens, and the engine holds {room}; use --shrink"
        );
        Ok(())
    }

    /// Runs the first few requests at once, and returns roughly the requests a second that the engine can serve.
    fn warm_up(&mut self) -> Result<f64> {
        let requests = &self.trace.requests[..WARM_UP_REQUESTS.min(self.trace.requests.len())];
        let started = Instant::now();
        let generations: Result<Vec<_>> = requests.iter().map(|entry| self.submit(self.request(entry))).collect();
        let served = wait_for_all(generations?)?;
        self.replays += 1;
        Ok(served.max(1) as f64 / started.elapsed().as_secs_f64())
    }

    pub fn replay(&mut self, rate: f64) -> Result<ReplayResult> {
        let time_scale = if rate.is_finite() { self.trace.rate() / rate } else { 0.0 };
        tracing::info!(
            "replaying {} requests over {:.1} s",
            self.trace.requests.len(),
            self.trace.seconds() * time_scale
        );
        let before = self.engine.monitor().slo_statuses();
        let started = Instant::now();
        let mut generations = Vec::new();
        for entry in &self.trace.requests {
            let mut request = self.request(entry);
            // Its latencies count from when it was due, however late this thread wakes.
            request.arrived = started + Duration::from_secs_f64(entry.seconds * time_scale);
            std::thread::sleep(request.arrived.saturating_duration_since(Instant::now()));
            generations.push(self.submit(request)?);
        }
        wait_for_all(generations)?;
        self.replays += 1;
        let requests = self.engine.monitor().recent_requests(self.trace.requests.len());
        Ok(ReplayResult::new(
            self.subject.clone(),
            rate,
            started.elapsed(),
            &requests,
            &before,
            self.engine.monitor().slo_statuses(),
        ))
    }

    fn request(&self, entry: &TraceRequest) -> Request {
        let mut request = Request::new(entry.prompt(self.replays, self.info().vocab_size), entry.output_tokens);
        let mut info = RequestInfo::default();
        info.tier = entry.tier;
        info.prompt_tokens = Some(entry.prompt_tokens);
        request.info = Some(Arc::new(info));
        request
    }

    /// A request that there is no room for counts as bad, as it would in a server.
    fn submit(&self, request: Request) -> Result<Option<Generation>> {
        match self.engine.submit(request) {
            Err(SubmitError::Overloaded | SubmitError::Shed { .. }) => Ok(None),
            submitted => Ok(Some(submitted?)),
        }
    }
}

/// Waits for the requests that were accepted, and returns how many those were.
fn wait_for_all(generations: Vec<Option<Generation>>) -> Result<usize> {
    generations.into_iter().flatten().try_fold(0, |served, generation| Ok(generation.wait().map(|_| served + 1)?))
}
