//! `stepwatch bench`.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use serde::Serialize;
use stepwatch::backend::cpu::Speculate;
use stepwatch::{Engine, EngineConfig};
use stepwatch_timing::Slo;

use super::options::{Options, SloFlags};
use crate::bench::Subject;
use crate::bench::batches::Workload;
use crate::bench::breakdown::StepLog;
use crate::bench::replay::Replayer;
use crate::bench::trace::{MAX_REQUESTS, Trace};
use crate::device::Opened;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    batches: BatchFlags,

    /// Print a JSON array with an object for each batch size, or for each rate of a trace
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    replay: ReplayFlags,

    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct BatchFlags {
    /// The batch sizes to measure
    #[arg(long, env = "STEPWATCH_BATCH", value_name = "N,…", value_delimiter = ',', default_value = "1,8")]
    batch: Vec<NonZeroU32>,

    /// Tokens in each sequence's prompt
    #[arg(long, env = "STEPWATCH_PROMPT_LEN", value_name = "N", default_value = "128")]
    prompt_len: NonZeroU32,

    /// Decode steps to time, with every sequence running
    #[arg(long, env = "STEPWATCH_STEPS", value_name = "N", default_value = "128")]
    steps: NonZeroU32,
}

#[derive(Args)]
#[command(next_help_heading = "Replaying a trace")]
struct ReplayFlags {
    /// Replay the arrivals and lengths of an Azure CSV, Mooncake JSON lines or a --record folder
    #[arg(long, env = "STEPWATCH_TRACE", value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Requests a second, to which the trace's times are scaled [default: the trace's own]
    #[arg(long, env = "STEPWATCH_RATE", value_name = "R", requires = "trace", value_parser = rate)]
    rate: Option<f64>,

    /// Find the highest rate at which every SLO holds
    #[arg(long, env = "STEPWATCH_FIND_RATE", requires_all = ["trace", "slos"], conflicts_with = "rate", value_parser = BoolishValueParser::new())]
    find_rate: bool,

    /// Replay only this many of the first requests [default: all, up to 10000]
    #[arg(long, env = "STEPWATCH_REQUESTS", value_name = "N", requires = "trace")]
    requests: Option<NonZeroUsize>,

    /// Divide every length by this, to try a trace on a small machine
    #[arg(long, env = "STEPWATCH_SHRINK", value_name = "N", default_value = "1")]
    shrink: NonZeroUsize,

    /// A latency SLO, such as 'ttft<500ms@99%'. Repeat the flag, or put commas between SLOs
    #[arg(long = "slo", env = "STEPWATCH_SLO", value_name = "SLO", value_delimiter = ',')]
    slos: Vec<Slo>,

    #[command(flatten)]
    slo_flags: SloFlags,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|rate| (1e-6..=1e9).contains(rate))
        .ok_or("write a number of requests a second, above 0")
}

impl Bench {
    pub fn run(self) -> Result<()> {
        match &self.replay.trace {
            Some(path) => self.replay_trace(path),
            None => self.measure_batches(),
        }
    }

    fn measure_batches(&self) -> Result<()> {
        let flags = &self.options.engine;
        let mut opened = self.open()?;
        let bandwidth = &opened.measure_bandwidth()?;
        let workload = |batch: &NonZeroU32| Workload {
            batch: batch.get() as usize,
            prompt_len: self.batches.prompt_len.get() as usize,
            steps: self.batches.steps.get() as usize,
            step_tokens: flags.over(EngineConfig::default()).step_tokens,
            bandwidth,
        };
        let largest = workload(self.batches.batch.iter().max().context("--batch is empty")?);
        let config = flags.over(largest.engine_config()?);
        let engine = Engine::start(opened, config)?;
        largest.check_context(&engine)?;

        let mut log = StepLog::new(engine.monitor());
        let mut results = Vec::new();
        for workload in self.batches.batch.iter().map(workload) {
            let result = workload.measure(&engine, &mut log, self.subject())?;
            self.print_text(&result)?;
            results.push(result);
        }
        self.print_json(&results)
    }

    fn replay_trace(&self, path: &Path) -> Result<()> {
        let flags = &self.replay;
        let wanted = flags.requests.map_or(MAX_REQUESTS, NonZeroUsize::get);
        ensure!(wanted <= MAX_REQUESTS, "--requests can be {MAX_REQUESTS} at most");
        let trace = Trace::read(path, wanted, flags.shrink.get()).with_context(|| path.display().to_string())?;
        let needs_rate = flags.find_rate || flags.rate.is_some();
        ensure!(trace.rate().is_finite() || !needs_rate, "the requests all arrive at once, so they have no rate");

        let mut config = self.options.engine.over(EngineConfig::default());
        config.monitor.slos.clone_from(&flags.slos);
        flags.slo_flags.apply(&mut config);
        let engine = Engine::start(self.open()?, config)?;
        let mut replayer = Replayer::new(&engine, &trace, self.subject())?;
        if flags.find_rate {
            let (search, results) = replayer.find_rate(|result| self.print_text(result))?;
            self.print_text(&search.conclusion())?;
            return self.print_json(&results);
        }
        let result = replayer.replay(flags.rate.unwrap_or(trace.rate()))?;
        self.print_text(&result)?;
        self.print_json(&[result])
    }

    fn open(&self) -> Result<Opened> {
        let Options { source, hardware, speculation, .. } = &self.options;
        if let Some(flag) = speculation.named_drafter() {
            bail!(
                "{flag} cannot be measured on bench's made-up prompts; use `stepwatch generate` or a server, with real text"
            );
        }
        let mut devices = hardware.devices()?;
        devices.cpu.speculate = Speculate::Off;
        devices.open(source.model(&source.path(hardware.ranks()?)?)?)
    }

    fn subject(&self) -> Subject {
        Subject {
            model: self.options.source.model.clone(),
            version: env!("CARGO_PKG_VERSION"),
            quantize: self.options.hardware.quantize.map(|quantize| quantize.to_string()),
        }
    }

    fn print_text(&self, result: &impl Display) -> Result<()> {
        if !self.json {
            writeln!(stdout(), "{result}")?;
        }
        Ok(())
    }

    fn print_json(&self, results: &impl Serialize) -> Result<()> {
        if self.json {
            writeln!(stdout(), "{:#}", serde_json::to_value(results)?)?;
        }
        Ok(())
    }
}
