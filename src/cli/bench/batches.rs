//! The engine's speed at fixed batch sizes, read from its own step records.

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use stepwatch::backend::PAGE_TOKENS;
use stepwatch::{Engine, EngineConfig, EngineInfo, Request};
use stepwatch_timing::{Phase, Snapshot, StepKind, StepRecord};

use super::subject::Subject;
use crate::cli::breakdown::{Breakdown, StepLog};
use crate::cli::options::Options;
use crate::cli::spread::interquartile_range;

const WARM_UP_PROMPT: usize = 16;
const WARM_UP_STEPS: usize = 4;

#[derive(Args)]
pub struct Batches {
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

/// One batch of equal sequences.
#[derive(Clone, Copy)]
struct Workload {
    batch: usize,
    prompt_len: usize,
    steps: usize,
    step_tokens: usize,
}

#[derive(Serialize)]
struct Figures {
    batch: usize,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    step_p50_ns: u64,
    step_p99_ns: u64,
    tp_barrier_p50_ns: u64,
    bytes_per_step: u64,
    bandwidth_bytes_per_second: f64,
    bandwidth_share: f64,
    device: String,
    /// That of the median step.
    profile: Option<Snapshot>,
    #[serde(flatten)]
    subject: Subject,
    spread: BTreeMap<String, Option<f64>>,
}

impl Batches {
    pub fn run(&self, options: &Options, json: bool) -> Result<()> {
        let Options { source, hardware, engine: flags } = options;
        let step_tokens = flags.over(EngineConfig::default()).step_tokens;
        let prompt_len = self.prompt_len.get() as usize;
        let steps = self.steps.get() as usize;
        let workload = |batch: &NonZeroU32| Workload { batch: batch.get() as usize, prompt_len, steps, step_tokens };
        let largest = workload(self.batch.iter().max().context("--batch is empty")?);
        ensure!(largest.batch <= step_tokens, "a batch of {} needs as many --step-tokens", largest.batch);

        let mut config = EngineConfig::default();
        config.max_batch = largest.batch;
        config.kv_tokens = Some(largest.batch.saturating_mul(largest.context().next_multiple_of(PAGE_TOKENS)));
        config.max_queue = largest.batch;
        config.prefix_cache = false;
        let opened = hardware.open(source.model(&source.folder(hardware.ranks()?)?)?)?;
        let bandwidth = opened.memory_bandwidth()?;
        let engine = Engine::start(opened, flags.over(config))?;
        let info = engine.info().expect("a started engine is loaded");
        let needed = largest.context();
        let context = info.max_context;
        ensure!(
            needed <= context,
            "--prompt-len and --steps need a context of {needed} tokens, but it holds {context}"
        );

        let mut out = stdout().lock();
        let mut log = StepLog::new(engine.monitor());
        let mut results = Vec::new();
        for workload in self.batch.iter().map(workload) {
            let warm_up =
                Workload { prompt_len: prompt_len.min(WARM_UP_PROMPT), steps: steps.min(WARM_UP_STEPS), ..workload };
            warm_up.run(&engine, info, &mut log)?;
            let (prefill, decode) = workload.run(&engine, info, &mut log)?;
            let figures = workload.figures(&prefill, &decode, info, bandwidth, Subject::of(options));
            if !json {
                writeln!(out, "{figures}\n{}", Breakdown(&decode))?;
            }
            results.push(figures);
        }
        if json {
            writeln!(out, "{:#}", serde_json::to_value(results)?)?;
        }
        Ok(())
    }
}

impl Workload {
    /// The first sequences decode while later prompts are read, and must still be running at the
    /// end. One more token makes sure that the last timed step has been recorded.
    fn max_tokens(&self) -> usize {
        let left_for_prompts = self.step_tokens - (self.batch - 1);
        ((self.batch - 1) * self.prompt_len).div_ceil(left_for_prompts) + 1 + self.steps + 2
    }

    fn context(&self) -> usize {
        self.prompt_len + self.max_tokens()
    }

    /// The steps that read the prompts, and the timed steps after them.
    fn run(&self, engine: &Engine, info: &EngineInfo, log: &mut StepLog) -> Result<(Vec<StepRecord>, Vec<StepRecord>)> {
        let token = |position: usize| (position.wrapping_mul(2_654_435_761) % info.vocab_size) as u32;
        // Each starts with a different token: equal prompts would be read once.
        let prompt = |row: usize| (row..).take(self.prompt_len).map(token).collect();
        let requests = (0..self.batch).map(|row| Request::new(prompt(row), self.max_tokens())).collect();
        for mut generation in engine.submit_all(requests)? {
            while generation.blocking_next().transpose()?.is_some() {
                log.count_token();
            }
        }
        // The previous batch's last step may have been recorded after its last token was read.
        let steps = log.take().into_iter().skip_while(|step| step.kind == StepKind::Decode);
        let (mut decode, prefill): (Vec<_>, Vec<_>) = steps.partition(|step| step.kind == StepKind::Decode);
        decode.retain(|step| step.rows == self.batch);
        ensure!(
            decode.len() >= self.steps,
            "only {} of {} steps ran all {} sequences; raise --max-batch or --kv-tokens",
            decode.len(),
            self.steps,
            self.batch
        );
        decode.truncate(self.steps);
        Ok((prefill, decode))
    }

    fn figures(
        &self,
        prefill: &[StepRecord],
        decode: &[StepRecord],
        info: &EngineInfo,
        bandwidth: f64,
        subject: Subject,
    ) -> Figures {
        let seconds = |steps: &[StepRecord]| steps.iter().map(|step| step.wall_ns).sum::<u64>() as f64 / 1e9;
        let median = percentile(decode, 50, |step| step.wall_ns);
        let rows = self.batch as u64;
        let mean_context = (self.prompt_len + self.steps / 2) as u64;
        let bytes_per_step = info.ranks.iter().map(|rank| rank.traffic.bytes_per_step(rows, mean_context)).sum();
        Figures {
            batch: self.batch,
            prefill_tokens_per_second: (self.batch * self.prompt_len) as f64 / seconds(prefill),
            decode_tokens_per_second: (self.batch * self.steps) as f64 / seconds(decode),
            step_p50_ns: median.wall_ns,
            step_p99_ns: percentile(decode, 99, |step| step.wall_ns).wall_ns,
            tp_barrier_p50_ns: percentile(decode, 50, |step| step.timing.tp_barrier_ns).timing.tp_barrier_ns,
            bytes_per_step,
            bandwidth_bytes_per_second: bandwidth,
            bandwidth_share: bytes_per_step as f64 / (median.wall_ns as f64 / 1e9) / bandwidth,
            device: info.ranks[0].device.clone(),
            profile: median.timing.profile,
            subject,
            spread: spreads(prefill, decode),
        }
    }
}

/// Each figure's interquartile range over the steps, under that figure's key.
fn spreads(prefill: &[StepRecord], decode: &[StepRecord]) -> BTreeMap<String, Option<f64>> {
    let over =
        |steps: &[StepRecord], figure: &dyn Fn(&StepRecord) -> f64| interquartile_range(steps.iter().map(figure));
    let rate = |step: &StepRecord| step.tokens as f64 * 1e9 / step.wall_ns as f64;
    let mut spreads = BTreeMap::from([
        ("prefill_tokens_per_second".into(), over(prefill, &rate)),
        ("decode_tokens_per_second".into(), over(decode, &rate)),
        ("step_p50_ns".into(), over(decode, &|step| step.wall_ns as f64)),
        ("tp_barrier_p50_ns".into(), over(decode, &|step| step.timing.tp_barrier_ns as f64)),
    ]);
    for phase in Phase::all().filter(|_| decode[0].timing.profile.is_some()) {
        let time = |step: &StepRecord| step.timing.profile.unwrap_or_default().get(phase) as f64;
        spreads.insert(format!("{phase}_ns"), over(decode, &time));
    }
    spreads
}

/// The step of nearest rank.
fn percentile(steps: &[StepRecord], percent: usize, key: fn(&StepRecord) -> u64) -> &StepRecord {
    let mut sorted: Vec<&StepRecord> = steps.iter().collect();
    sorted.sort_by_key(|step| key(step));
    sorted[(steps.len() * percent).div_ceil(100) - 1]
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ms = |nanos: u64| nanos as f64 / 1e6;
        writeln!(f, "Batch {} on {}", self.batch, self.device)?;
        writeln!(f, "  prefill  {:.1} tokens a second", self.prefill_tokens_per_second)?;
        writeln!(f, "  decode   {:.1} tokens a second", self.decode_tokens_per_second)?;
        writeln!(f, "  step     p50 {:.3} ms, p99 {:.3} ms", ms(self.step_p50_ns), ms(self.step_p99_ns))?;
        writeln!(
            f,
            "  memory   {:.1} MB a step, {:.0}% of the {:.1} GB/s measured",
            self.bytes_per_step as f64 / 1e6,
            self.bandwidth_share * 100.0,
            self.bandwidth_bytes_per_second / 1e9
        )
    }
}
