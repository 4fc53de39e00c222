//! Replays a trace's arrivals and lengths against the clock, at one rate or in search of the highest.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use stepwatch::{Engine, EngineConfig, EngineInfo, Generation, Request, SubmitError};
use stepwatch_timing::{RequestInfo, Slo};

use super::goodput::Goodput;
use super::subject::Subject;
use super::trace::{Arrival, MOST_REQUESTS, Trace};
use crate::cli::holding::Holding;
use crate::cli::options::Options;

/// The search ends when the rates that hold and fail are this close, or after this many replays.
const PRECISION: f64 = 1.08;
const MOST_REPLAYS: usize = 12;
/// It gives up at this share of the rate that the engine can work off, or this multiple of it.
const LIGHTEST_LOAD: f64 = 0.05;
const HEAVIEST_LOAD: f64 = 16.0;
const WARM_UP_REQUESTS: usize = 8;

#[derive(Args)]
#[command(next_help_heading = "Replaying a trace")]
pub struct Replay {
    /// Replay the arrivals and lengths of an Azure CSV, Mooncake JSON lines or a --record folder
    #[arg(long, env = "STEPWATCH_TRACE", value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Requests a second, to which the trace's times are scaled [default: the trace's own]
    #[arg(long, env = "STEPWATCH_RATE", value_name = "R", requires = "trace", value_parser = rate)]
    rate: Option<f64>,

    /// Find the highest rate at which every objective holds
    #[arg(long, env = "STEPWATCH_FIND_RATE", requires_all = ["trace", "slo"], conflicts_with = "rate", value_parser = BoolishValueParser::new())]
    find_rate: bool,

    /// Replay only this many of the first requests [default: all, up to 10000]
    #[arg(long, env = "STEPWATCH_REQUESTS", value_name = "N", requires = "trace")]
    requests: Option<NonZeroUsize>,

    /// Divide every length by this, to try a trace on a small machine
    #[arg(long, env = "STEPWATCH_SHRINK", value_name = "N", default_value = "1")]
    shrink: NonZeroUsize,

    /// A latency objective, such as 'ttft<500ms@99%'. Repeat the flag, or put commas between objectives
    #[arg(long, env = "STEPWATCH_SLO", value_name = "OBJECTIVE", value_delimiter = ',')]
    slo: Vec<Slo>,

    #[command(flatten)]
    holding: Holding,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|rate| (1e-6..=1e9).contains(rate))
        .ok_or("write a number of requests a second, above 0")
}

impl Replay {
    pub fn run(&self, path: &Path, options: &Options, json: bool) -> Result<()> {
        let wanted = self.requests.map_or(MOST_REQUESTS, NonZeroUsize::get);
        ensure!(wanted <= MOST_REQUESTS, "--requests can be {MOST_REQUESTS} at most");
        let trace = Trace::read(path, wanted, self.shrink.get()).with_context(|| path.display().to_string())?;
        let is_spread_out = trace.rate().is_finite();
        ensure!(
            is_spread_out || !(self.find_rate || self.rate.is_some()),
            "the requests all arrive at once, so they have no rate"
        );

        let Options { source, hardware, engine: flags } = options;
        let mut config = flags.over(EngineConfig::default());
        config.monitor.slos.clone_from(&self.slo);
        self.holding.apply(&mut config);
        let engine = Engine::start(hardware.open(source.model(&source.folder(hardware.ranks()?)?)?)?, config)?;
        let mut player = Player { engine: &engine, trace: &trace, subject: Subject::of(options), replays: 0 };
        player.check_lengths()?;
        let capacity = player.warm_up()?;

        let mut out = stdout().lock();
        let mut results = Vec::new();
        let mut search = Search { holds: 0.0, fails: f64::INFINITY, capacity };
        let mut next = if self.find_rate { search.next() } else { Some(self.rate.unwrap_or(trace.rate())) };
        while let Some(rate) = next {
            let result = player.replay(rate)?;
            if !json {
                writeln!(out, "{result}")?;
            }
            *(if result.holds { &mut search.holds } else { &mut search.fails }) = rate;
            results.push(result);
            next = search.next().filter(|_| self.find_rate && results.len() < MOST_REPLAYS);
        }
        if self.find_rate {
            results.iter_mut().for_each(|result| result.highest_rate = Some(search.holds));
        }
        match (json, self.find_rate) {
            (true, _) => writeln!(out, "{:#}", serde_json::to_value(results)?)?,
            (false, true) => writeln!(out, "{}", search.conclusion())?,
            (false, false) => {}
        }
        Ok(())
    }
}

/// The highest rate known to hold the objectives, and the lowest known to fail them.
struct Search {
    holds: f64,
    fails: f64,
    capacity: f64,
}

impl Search {
    fn next(&self) -> Option<f64> {
        let rate = match (self.holds > 0.0, self.fails.is_finite()) {
            (false, false) => self.capacity,
            (true, false) => 2.0 * self.holds,
            (false, true) => self.fails / 2.0,
            (true, true) if self.fails / self.holds <= PRECISION => return None,
            (true, true) => (self.holds * self.fails).sqrt(),
        };
        (LIGHTEST_LOAD..=HEAVIEST_LOAD).contains(&(rate / self.capacity)).then_some(rate)
    }

    fn conclusion(&self) -> String {
        let Self { holds, fails, .. } = self;
        match (*holds > 0.0, fails.is_finite()) {
            (false, _) => format!("No rate holds the objectives: they fail even at {fails:.3} requests a second."),
            (true, false) => format!(
                "The objectives hold at every rate tried, up to {holds:.3} requests a second; use more requests."
            ),
            (true, true) => format!("The highest rate that holds the objectives is {holds:.3} requests a second."),
        }
    }
}

struct Player<'a> {
    engine: &'a Engine,
    trace: &'a Trace,
    subject: Subject,
    /// Each has its own prompts, so that none finds another's in the cache.
    replays: u64,
}

impl Player<'_> {
    fn info(&self) -> &EngineInfo {
        self.engine.info().expect("a started engine is loaded")
    }

    fn check_lengths(&self) -> Result<()> {
        let longest = self.trace.arrivals.iter().map(|arrival| arrival.prompt_tokens + arrival.output_tokens).max();
        let longest = longest.unwrap_or(0);
        let room = self.info().max_context.min(self.info().kv_tokens);
        ensure!(
            longest <= room,
            "the trace's longest request has {longest} tokens, and the engine holds {room}; use --shrink"
        );
        Ok(())
    }

    /// Gives roughly the requests a second that the engine can work off.
    fn warm_up(&mut self) -> Result<f64> {
        let arrivals = &self.trace.arrivals[..WARM_UP_REQUESTS.min(self.trace.arrivals.len())];
        let started = Instant::now();
        let generations: Result<Vec<_>> = arrivals.iter().map(|arrival| self.submit(self.request(arrival))).collect();
        let served = wait_for_all(generations?)?;
        self.replays += 1;
        Ok(served.max(1) as f64 / started.elapsed().as_secs_f64())
    }

    fn replay(&mut self, rate: f64) -> Result<Goodput> {
        let stretch = if rate.is_finite() { self.trace.rate() / rate } else { 0.0 };
        tracing::info!("replaying {} requests over {:.1} s", self.trace.arrivals.len(), self.trace.seconds() * stretch);
        let before = self.engine.monitor().slo_statuses();
        let started = Instant::now();
        let mut generations = Vec::new();
        for arrival in &self.trace.arrivals {
            let mut request = self.request(arrival);
            // Its latencies count from when it was due, however late this thread wakes.
            request.arrived = started + Duration::from_secs_f64(arrival.seconds * stretch);
            std::thread::sleep(request.arrived.saturating_duration_since(Instant::now()));
            generations.push(self.submit(request)?);
        }
        wait_for_all(generations)?;
        self.replays += 1;
        let requests = self.engine.monitor().recent_requests(self.trace.arrivals.len());
        Ok(Goodput::new(
            self.subject.clone(),
            rate,
            started.elapsed(),
            &requests,
            &before,
            self.engine.monitor().slo_statuses(),
        ))
    }

    fn request(&self, arrival: &Arrival) -> Request {
        let mut request = Request::new(arrival.prompt(self.replays, self.info().vocab_size), arrival.output_tokens);
        let mut info = RequestInfo::default();
        info.tier = arrival.tier;
        info.prompt_tokens = Some(arrival.prompt_tokens);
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

/// Gives how many there were.
fn wait_for_all(generations: Vec<Option<Generation>>) -> Result<usize> {
    generations.into_iter().flatten().try_fold(0, |served, generation| Ok(generation.wait().map(|_| served + 1)?))
}
