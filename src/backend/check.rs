//! Checking a device without serving on it: what `stepwatch check` prints.
//!
//! Each function runs the self-test that a GPU must pass at start-up, with the head sizes of `model`
//! or else Qwen3.5's, and measures the memory. Neither reads the model's weights.

use std::time::Instant;

use super::cpu::{Cpu, CpuOptions};
pub use super::self_test::{Passed, Report};
use super::self_test::{compare_with_cpu, default_shape, describe, smallest_model};
use crate::Model;
use crate::backend::BackendFactory;
use crate::model::Config;

/// Holds the CPU's kernels to its portable ones in f32.
pub fn cpu(model: Option<&Model>, options: &CpuOptions) -> Report {
    reporting(model, |config, report| {
        let ranks = options.ranks;
        let shard = config.shard(0, ranks).map_err(|error| error.to_string())?.config;
        let smallest = Cpu::new(smallest_model(ranks), options.clone()).map_err(|error| error.to_string())?;
        report.devices.push(describe(&smallest).map_err(|error| error.to_string())?);

        let started = Instant::now();
        compare_with_cpu(&shard, ranks, |model| Cpu::new(model, options.clone())?.group(), report)?;
        report.self_test_seconds = Some(started.elapsed().as_secs_f64());
        report.bandwidth_bytes_per_second = Some(smallest.memory_bandwidth().map_err(|error| error.to_string())?);
        Ok(())
    })
}

/// Also says what is missing on a machine that cannot run CUDA.
#[cfg(feature = "cuda")]
pub fn cuda(model: Option<&Model>, options: &super::cuda::CudaOptions) -> Report {
    reporting(model, |config, report| super::cuda::inspect(config, options, report).map_err(|error| error.to_string()))
}

fn reporting(model: Option<&Model>, check: impl FnOnce(&Config, &mut Report) -> Result<(), String>) -> Report {
    let mut report = Report::default();
    let config = model.map_or_else(default_shape, |model| model.config().clone());
    report.failure = check(&config, &mut report).err();
    report
}
