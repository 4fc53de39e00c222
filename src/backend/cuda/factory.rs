//! The CUDA backend's public handle, and the checks of whether a machine can run it.

use std::slice;
use std::sync::Arc;

use super::collectives::{Collectives, Nccl, NcclLibrary};
use super::driver::{self, Gpu, Nvrtc, Result, library, measure_bandwidth};
use super::group::GroupState;
use super::options::CudaOptions;
use super::pass::BlasLibrary;
use super::rank::Group;
use super::self_test::self_test;
use crate::Model;
use crate::backend::self_test::Report;
use crate::backend::{BackendError, BackendFactory, RankGroup};
use crate::model::Config;

/// A model on one or more GPUs.
#[derive(Clone, Debug)]
pub struct Cuda {
    model: Model,
    options: CudaOptions,
}

impl Cuda {
    /// Checks the options, the libraries and the devices, compiles the kernels, and runs the
    /// [self-test](CudaOptions::self_test). The ranks load the weights later.
    pub fn new(model: Model, options: CudaOptions) -> Result<Self, BackendError> {
        if let Some(quantization) = model.quantization() {
            let cause =
                format!("the CUDA backend cannot run {quantization} weights; use the CPU, or the model's bf16 release");
            return Err(BackendError::Fatal(cause));
        }
        let mut report = Report::default();
        let prepared = prepare(model.config(), &options, &mut report);
        // The libraries are logged only if there is a GPU to use them.
        if !report.devices.is_empty() {
            report.devices.iter().chain(&report.libraries).for_each(|found| tracing::info!("found {found}"));
        }
        prepared?;
        if let Some((seconds, tick)) = report.self_test_seconds.zip(report.timer_tick_ns) {
            tracing::info!("the self-test passed in {seconds:.2} s; the device's clock has a tick of {tick} ns");
        }
        Ok(Self { model, options })
    }

    /// How many GPUs the driver sees. The error says what is missing on a machine without one.
    #[doc(hidden)]
    pub fn device_count() -> Result<usize, BackendError> {
        driver::device_count()
    }

    /// Measures the device-to-device copy rate now, in bytes read and written a second, summed over
    /// the distinct devices.
    #[doc(hidden)]
    pub fn memory_bandwidth(&self) -> Result<f64, BackendError> {
        copy_rate(&self.options)
    }
}

impl BackendFactory for Cuda {
    fn ranks(&self) -> usize {
        self.options.devices.len()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>> {
        Ok(Arc::new(Group { state: Arc::new(GroupState::open(&self.options)?), model: self.model.clone() }))
    }
}

/// Checks the options, the libraries and the cards, and runs the self-test if the options say so.
fn prepare(config: &Config, options: &CudaOptions, report: &mut Report) -> Result {
    options.check()?;
    let shard = config.shard(0, options.devices.len())?.config;
    let devices = options.distinct_devices();
    let cards = devices.iter().try_for_each(|&device| {
        report.devices.push(driver::describe_device(device)?);
        driver::check_device(device)
    });

    // Every library is looked for, so that one report names all that are missing.
    let mut libraries = vec![
        library::describe_driver(),
        Nvrtc::get().map(Nvrtc::describe),
        BlasLibrary::get().and_then(BlasLibrary::describe),
    ];
    if devices.len() > 1 {
        libraries.push(NcclLibrary::get().and_then(NcclLibrary::describe));
    }
    report.libraries.extend(libraries.iter().flatten().cloned());
    report.missing.extend(libraries.iter().filter_map(|library| Some(library.as_ref().err()?.to_string())));
    cards?;
    libraries.into_iter().try_for_each(|library| library.map(drop))?;

    if options.self_test {
        self_test(&shard, options, report)?;
    }
    Ok(())
}

/// What [`prepare`] does, and then what only a report needs.
pub fn inspect(config: &Config, options: &CudaOptions, report: &mut Report) -> Result {
    prepare(config, options, report)?;
    report.bandwidth_bytes_per_second = Some(copy_rate(options)?);
    if options.distinct_devices().len() == 1 {
        // One GPU does not need NCCL, so a problem with NCCL is reported but is not a failure.
        if let Err(error) = try_nccl_alone(options.devices[0], report) {
            report.missing.push(format!("for several GPUs: {error}"));
        }
    }
    Ok(())
}

/// In bytes read and written a second, summed over the distinct devices.
fn copy_rate(options: &CudaOptions) -> Result<f64> {
    options.distinct_devices().into_iter().map(|device| measure_bandwidth(&Gpu::open(device)?)).sum()
}

/// Only connects to NCCL, because a single rank's collectives return without launching anything.
fn try_nccl_alone(device: usize, report: &mut Report) -> Result {
    report.libraries.push(NcclLibrary::get()?.describe()?);
    let connected = Nccl::new(slice::from_ref(&Gpu::open(device)?))?.connect(0);
    let result = "a communicator starts and aborts; no collective was launched, which takes two cards";
    report.note("NCCL", connected.map(|()| result.to_owned())).map_err(BackendError::Failed)
}
