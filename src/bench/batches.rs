//! The engine's speed at fixed batch sizes, read from its own step records.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;
use stepwatch::backend::PAGE_TOKENS;
use stepwatch::{Engine, EngineConfig, EngineInfo, Request};
use stepwatch_timing::{Phase, Snapshot, StepKind, StepRecord};

use super::Subject;
use super::breakdown::{Breakdown, StepLog};
use crate::analysis::spread::{interquartile_range, quantile};
use crate::device::Bandwidth;

const WARM_UP_PROMPT: usize = 16;
const WARM_UP_STEPS: usize = 4;

/// One batch of equal sequences.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub batch: usize,
    pub prompt_len: usize,
    pub steps: usize,
    pub step_tokens: usize,
    pub bandwidth: &'a Bandwidth,
}

#[derive(Serialize)]
pub struct BatchResult {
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
    /// The phase times of the median step.
    profile: Option<Snapshot>,
    #[serde(flatten)]
    subject: Subject,
    spread: BTreeMap<String, Option<f64>>,
    #[serde(skip)]
    decode: Vec<StepRecord>,
}

impl Workload<'_> {
    /// An engine that has just the room for this workload, or for a smaller batch of it.
    pub fn engine_config(&self) -> Result<EngineConfig> {
        ensure!(self.batch <= self.step_tokens, "a batch of {} needs as many --step-tokens", self.batch);
        let mut config = EngineConfig::default();
        config.max_batch = self.batch;
        config.kv_tokens = Some(self.batch.saturating_mul(self.context().next_multiple_of(PAGE_TOKENS)));
        config.max_queue = self.batch;
        config.prefix_cache = false;
        Ok(config)
    }

    pub fn check_context(&self, engine: &Engine) -> Result<()> {
        let needed = self.context();
        let context = engine.info().expect("a started engine is loaded").max_context;
        ensure!(
            needed <= context,
            "--prompt-len and --steps need a context of {needed} tokens, but it holds {context}"
        );
        Ok(())
    }

    /// Warms up, and then times the workload.
    pub fn measure(&self, engine: &Engine, log: &mut StepLog, subject: Subject) -> Result<BatchResult> {
        let info = engine.info().expect("a started engine is loaded");
        let warm_up =
            Self { prompt_len: self.prompt_len.min(WARM_UP_PROMPT), steps: self.steps.min(WARM_UP_STEPS), ..*self };
        warm_up.run(engine, info, log)?;
        let (prefill, decode) = self.run(engine, info, log)?;
        Ok(self.result(&prefill, decode, info, subject))
    }

    /// The tokens that each sequence must generate. The first sequences decode while later prompts are prefilled, and
    /// must still be running at the end. One more token makes sure that the last timed step has been recorded.
    fn max_tokens(&self) -> usize {
        let left_for_prompts = self.step_tokens - (self.batch - 1);
        ((self.batch - 1) * self.prompt_len).div_ceil(left_for_prompts) + 1 + self.bandwidth.steps_for(self.steps) + 2
    }

    fn context(&self) -> usize {
        self.prompt_len + self.max_tokens()
    }

    /// Returns the prefill steps, and the timed decode steps after them.
    fn run(&self, engine: &Engine, info: &EngineInfo, log: &mut StepLog) -> Result<(Vec<StepRecord>, Vec<StepRecord>)> {
        let token = |position: usize| (position.wrapping_mul(2_654_435_761) % info.vocab_size) as u32;
        // Each prompt starts with a different token, because equal prompts would be prefilled only once.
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
        decode.retain(|step| step.rows == self.batch && self.bandwidth.during(step.step).is_some());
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

    fn result(
        &self,
        prefill: &[StepRecord],
        decode: Vec<StepRecord>,
        info: &EngineInfo,
        subject: Subject,
    ) -> BatchResult {
        let seconds = |steps: &[StepRecord]| steps.iter().map(|step| step.wall_ns).sum::<u64>() as f64 / 1e9;
        let median = percentile(&decode, 50, |step| step.wall_ns);
        let rows = self.batch as u64;
        let mean_context = (self.prompt_len + self.steps / 2) as u64;
        let bytes_per_step: u64 = info.ranks.iter().map(|rank| rank.traffic.bytes_per_step(rows, mean_context)).sum();
        let rate = |step: &StepRecord| self.bandwidth.during(step.step).expect("only such steps are timed");
        let share = |step: &StepRecord| bytes_per_step as f64 * 1e9 / step.wall_ns as f64 / rate(step);
        let median_of = |figure: &dyn Fn(&StepRecord) -> f64| quantile(decode.iter().map(figure), 0.5).unwrap_or(0.0);
        BatchResult {
            batch: self.batch,
            prefill_tokens_per_second: (self.batch * self.prompt_len) as f64 / seconds(prefill),
            decode_tokens_per_second: (self.batch * self.steps) as f64 / seconds(&decode),
            step_p50_ns: median.wall_ns,
            step_p99_ns: percentile(&decode, 99, |step| step.wall_ns).wall_ns,
            tp_barrier_p50_ns: percentile(&decode, 50, |step| step.timing.tp_barrier_ns).timing.tp_barrier_ns,
            bytes_per_step,
            bandwidth_bytes_per_second: median_of(&rate),
            bandwidth_share: median_of(&share),
            device: info.ranks[0].device.clone(),
            profile: median.timing.profile,
            subject,
            spread: spreads(prefill, &decode),
            decode,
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

/// The step at a percentile of `key`, by the nearest-rank method.
fn percentile(steps: &[StepRecord], percent: usize, key: fn(&StepRecord) -> u64) -> &StepRecord {
    let mut sorted: Vec<&StepRecord> = steps.iter().collect();
    sorted.sort_by_key(|step| key(step));
    sorted[(steps.len() * percent).div_ceil(100) - 1]
}

impl fmt::Display for BatchResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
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
        )?;
        write!(f, "\n{}", Breakdown { steps: &self.decode, tokens: self.batch * self.decode.len() })
    }
}
