//! The start-up self-test of a device. It runs tiny models with the real head sizes, compares their logits with the
//! CPU's in f32, and compares their tokens with the host sampler's.

mod models;
mod script;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use serde::Serialize;

use self::models::{Stage, stages};
use super::cpu::{Cpu, CpuOptions, Kernels, Precision};
use super::{BackendError, BackendFactory, Probe, RankGroup, Sample, Sampled, Sampler, Sampling, Step};
use crate::Model;
use crate::model::Config;
pub use models::{default_shape, smallest_model};

/// What a bug report needs to say about a device. What was not reached is empty.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Each device, in words.
    pub devices: Vec<String>,
    /// Each library, with its version and its file.
    pub libraries: Vec<String>,
    /// What the machine lacks, each with its remedy.
    pub missing: Vec<String>,
    /// The operations that gave the right result, in the order in which they were tried.
    pub passed: Vec<Passed>,
    /// How long the self-test took, without compiling the kernels.
    pub self_test_seconds: Option<f64>,
    /// The resolution of a GPU's clock; of several, the coarsest.
    pub timer_tick_ns: Option<u64>,
    /// How fast the memory is, as `bench` measures it.
    pub bandwidth_bytes_per_second: Option<f64>,
    /// Why the device cannot be used, if it cannot.
    pub failure: Option<String>,
}

/// An operation that gave the right result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Passed {
    /// Such as "attention".
    pub operation: &'static str,
    /// What was seen.
    pub result: String,
}

impl Report {
    /// Notes that `operation` passed, or turns its failure into a sentence that names it.
    pub(crate) fn note(
        &mut self,
        operation: &'static str,
        result: Result<String, impl ToString>,
    ) -> Result<(), String> {
        let result = result.map_err(|cause| format!("the self-test failed in {operation}: {}", cause.to_string()))?;
        self.passed.push(Passed { operation, result });
        Ok(())
    }
}

/// The relative L2 distance allowed between two rows of logits: that of the reference tests in bf16.
const TOLERANCE: f64 = 0.03;
/// Sums are taken in another order, so a draw or a top-p this near an edge may fall on either side.
const EDGE: f32 = 1e-4;
const LOGPROB_TOLERANCE: f32 = 1e-3;

/// For each step, what rank 0 sampled.
type Results = Vec<Vec<Sampled>>;

/// Tries each operation of a model whose ranks have the shape `shard`. `group_for` puts a model on the device.
pub fn compare_with_cpu(
    shard: &Config,
    ranks: usize,
    group_for: impl Fn(Model) -> Result<Arc<dyn RankGroup>, BackendError>,
    report: &mut Report,
) -> Result<(), String> {
    for (index, stage) in stages(shard, ranks).into_iter().enumerate() {
        let config = stage.model.config();
        let steps = script::steps(config, false);
        let results = group_for(stage.model.clone()).and_then(|group| run(group, ranks, config, index > 0));
        let results = results.map_err(|error| stage.with_zeroed_suspect(error));
        report.note(stage.operation, results.clone().and_then(|results| compare_logits(&stage, &steps, &results)))?;
        if index == 0 {
            report.note("sampling", results.and_then(|results| compare_tokens(&steps, &results)))?;
        }
    }
    Ok(())
}

/// What a factory's first rank calls its device.
pub fn describe(factory: &impl BackendFactory) -> Result<String, BackendError> {
    let ranks = factory.ranks();
    let group = factory.group()?;
    let building = Arc::clone(&group);
    let device = move |rank| Ok(building.build(&script::setup(rank, ranks))?.info().device);
    Ok(on_ranks(ranks, || group.abort(), device)?.swap_remove(0))
}

/// Runs the script on every rank. A step takes its input from the previous step's sample only if `trusts_sampling`.
fn run(
    group: Arc<dyn RankGroup>,
    ranks: usize,
    config: &Config,
    trusts_sampling: bool,
) -> Result<Results, BackendError> {
    let building = Arc::clone(&group);
    let config = config.clone();
    let run_rank = move |rank| {
        let setup = script::setup(rank, ranks);
        let mut backend = building.build(&setup)?;
        let mut probe = Probe::new(&setup);
        let steps = script::steps(&config, trusts_sampling && backend.info().overlaps);
        steps.iter().map(|step| backend.launch(step).and_then(|()| backend.run(step, &mut probe))).collect()
    };
    Ok(on_ranks(ranks, || group.abort(), run_rank)?.swap_remove(0))
}

fn run_on_cpu(model: &Model) -> Result<Results, BackendError> {
    let options = CpuOptions {
        quantize: None,
        threads: Some(1),
        precision: Precision::F32,
        kernels: Some(Kernels::Portable),
        ..CpuOptions::default()
    };
    run(Cpu::new(model.clone(), options)?.group()?, 1, model.config(), false)
}

fn compare_logits(stage: &Stage, steps: &[Step], results: &Results) -> Result<String, String> {
    let reference = run_on_cpu(&stage.model).map_err(|error| format!("the CPU's reference failed: {error}"))?;
    let mut worst = 0f64;
    for ((step, results), reference) in steps.iter().zip(results).zip(&reference) {
        let step_is = script::describe(step);
        for (result, reference) in results.iter().zip(reference) {
            let distance = relative_distance(logits(reference), logits(result));
            if !distance.is_finite() {
                return Err(stage.with_zeroed_suspect(format!("the logits of {step_is} are not finite")));
            }
            if distance > TOLERANCE {
                return Err(format!("the logits of {step_is} are {:.0}% from the CPU's", distance * 100.0));
            }
            worst = worst.max(distance);
        }
    }
    Ok(format!("logits within {:.2}% of the CPU's in f32", worst * 100.0))
}

fn logits(sampled: &Sampled) -> &[f32] {
    sampled.logits.as_deref().expect("every sample of the script asks for its logits")
}

/// The L2 norm of the finite values.
pub fn norm(values: &[f32]) -> f64 {
    values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// ‖expected − got‖ / ‖expected‖. A token that both rule out with an infinite logit adds nothing.
pub fn relative_distance(expected: &[f32], got: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = expected.iter().zip(got).filter(|(a, b)| a != b).map(|(a, b)| square(a - b)).sum();
    if expected.len() == got.len() { error.sqrt() / norm(expected).max(f64::MIN_POSITIVE) } else { f64::INFINITY }
}

fn compare_tokens(steps: &[Step], results: &Results) -> Result<String, String> {
    let mut count = 0;
    for (step, results) in steps.iter().zip(results) {
        for ((_, sample), result) in step.samples().zip(results) {
            if !near_samples(sample).any(|near| agree(&Sampler::new().sample(logits(result), &near), result)) {
                let step_is = script::describe(step);
                return Err(format!(
                    "in {step_is}, the host's sampler differs on the same logits, with {:?}",
                    sample.options
                ));
            }
            count += 1;
        }
    }
    Ok(format!("{count} choices as the host's sampler makes them"))
}

fn near_samples(sample: &Sample) -> impl Iterator<Item = Sample> {
    let near = |value: f32| [value, (value - EDGE).max(0.0), (value + EDGE).min(1f32.next_down())];
    near(sample.options.top_p).into_iter().flat_map(move |top_p| {
        let options = Arc::new(Sampling { top_p, ..Sampling::clone(&sample.options) });
        near(sample.draw).map(|draw| {
            let mut near = Sample::new(Arc::clone(&options), draw);
            near.seen.clone_from(&sample.seen);
            near
        })
    })
}

fn agree(expected: &Sampled, got: &Sampled) -> bool {
    let logprobs = |sampled: &Sampled| -> Vec<(u32, f32)> {
        sampled
            .logprobs
            .iter()
            .flat_map(|logprobs| logprobs.top.iter().copied().chain([(sampled.token, logprobs.chosen)]))
            .collect()
    };
    let is_near = |(a, b): ((u32, f32), (u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() < LOGPROB_TOLERANCE;
    expected.token == got.token && logprobs(expected).into_iter().zip(logprobs(got)).all(is_near)
}

/// Far beyond what a working device takes on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `work` on a thread for each rank, and returns the results in rank order. The first failure
/// calls `abort`, to release the other ranks. A thread that hangs is left behind.
pub fn on_ranks<T: Send + 'static>(
    ranks: usize,
    abort: impl FnOnce(),
    work: impl Fn(usize) -> Result<T, BackendError> + Send + Sync + 'static,
) -> Result<Vec<T>, BackendError> {
    let (sender, results) = crossbeam_channel::unbounded();
    let work = Arc::new(work);
    for rank in 0..ranks {
        let sender = sender.clone();
        let work = Arc::clone(&work);
        thread::spawn(move || {
            let result = work(rank);
            // Drop the closure first, so that the resources it captured are freed before the caller continues.
            drop(work);
            let _ = sender.send((rank, result));
        });
    }
    drop(sender);

    let deadline = Instant::now() + TIMEOUT;
    let mut done = Vec::new();
    let failure = loop {
        match results.recv_deadline(deadline) {
            Ok((rank, Ok(value))) => done.push((rank, value)),
            // This rank was aborted by another's failure, whose error is still to come.
            Ok((_, Err(BackendError::Aborted))) => {}
            Ok((_, Err(error))) => break error,
            Err(RecvTimeoutError::Timeout) => break BackendError::Fatal(format!("it did not end within {TIMEOUT:?}")),
            Err(RecvTimeoutError::Disconnected) if done.len() < ranks => {
                break BackendError::Fatal("a rank panicked".to_owned());
            }
            Err(RecvTimeoutError::Disconnected) => {
                done.sort_by_key(|&(rank, _)| rank);
                return Ok(done.into_iter().map(|(_, value)| value).collect());
            }
        }
    };
    abort();
    Err(failure)
}
