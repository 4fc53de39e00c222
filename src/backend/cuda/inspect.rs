//! Finding out whether a machine can run the backend, and describing it for a bug report.

use std::slice;

use super::collectives::{Collectives, Nccl, NcclLibrary};
use super::driver::{self, Gpu, Nvrtc, Result, bandwidth, library};
use super::options::CudaOptions;
use super::pass::BlasLibrary;
use super::self_test::self_test;
use crate::backend::BackendError;
use crate::backend::self_test::Report;
use crate::model::Config;

/// Checks the options, the libraries and the cards, and runs the self-test if the options say so.
pub fn prepare(config: &Config, options: &CudaOptions, report: &mut Report) -> Result {
    options.check()?;
    let shard = config.shard(0, options.devices.len())?.config;
    let devices = options.distinct_devices();
    let cards = devices.iter().try_for_each(|&device| {
        report.devices.push(driver::describe_device(device)?);
        driver::check_device(device)
    });

    // All are looked for, so that one report names all that is missing.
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
        // One card needs no NCCL, so what is wrong with it is no failure.
        if let Err(error) = try_nccl_alone(options.devices[0], report) {
            report.missing.push(format!("for several GPUs: {error}"));
        }
    }
    Ok(())
}

/// In bytes read and written a second, summed over the distinct devices.
pub fn copy_rate(options: &CudaOptions) -> Result<f64> {
    options.distinct_devices().into_iter().map(|device| bandwidth::measure(&Gpu::open(device)?)).sum()
}

/// A lone rank's collectives return without launching anything, so none is tried.
fn try_nccl_alone(device: usize, report: &mut Report) -> Result {
    report.libraries.push(NcclLibrary::get()?.describe()?);
    let connected = Nccl::new(slice::from_ref(&Gpu::open(device)?))?.connect(0);
    let result = "a communicator starts and aborts; no collective was launched, which takes two cards";
    report.note("NCCL", connected.map(|()| result.to_owned())).map_err(BackendError::Failed)
}
