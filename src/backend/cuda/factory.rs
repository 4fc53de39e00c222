//! The backend's public handle.

use std::sync::Arc;

use super::driver::{self, Result};
use super::group::Group;
use super::inspect::{copy_rate, prepare};
use super::options::CudaOptions;
use super::shared::Shared;
use crate::Model;
use crate::backend::self_test::Report;
use crate::backend::{BackendError, BackendFactory, RankGroup};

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
        let mut report = Report::default();
        let prepared = prepare(model.config(), &options, &mut report);
        // Without a card, the libraries are of no interest.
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
    pub fn device_count() -> Result<usize, BackendError> {
        driver::device_count()
    }

    /// Measures the device-to-device copy rate now, in bytes read and written a second, summed over
    /// the distinct devices.
    pub fn memory_bandwidth(&self) -> Result<f64, BackendError> {
        copy_rate(&self.options)
    }
}

impl BackendFactory for Cuda {
    fn ranks(&self) -> usize {
        self.options.devices.len()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>> {
        Ok(Arc::new(Group { shared: Arc::new(Shared::open(&self.options)?), model: self.model.clone() }))
    }
}
