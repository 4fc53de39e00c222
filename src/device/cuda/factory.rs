//! The backend's public handle.

use std::sync::Arc;

use super::collectives::nccl;
use super::driver::{self, Gpu, Result, bandwidth, compile};
use super::group::Group;
use super::options::CudaOptions;
use super::pass::blas;
use crate::Model;
use crate::backend::{BackendError, BackendFactory, RankGroup};

/// A model on one or more GPUs.
#[derive(Clone, Debug)]
pub struct Cuda {
    model: Model,
    options: CudaOptions,
}

impl Cuda {
    /// Checks the options, the libraries and the devices. The ranks load the weights later.
    pub fn new(model: Model, options: CudaOptions) -> Result<Self, BackendError> {
        options.check()?;
        model.config().check_ranks(options.devices.len())?;
        let devices = options.distinct_devices();
        devices.iter().try_for_each(|&device| driver::check_device(device))?;
        compile::nvrtc_version()?;
        blas::check_library()?;
        if devices.len() > 1 {
            nccl::Library::get()?;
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
        self.options.distinct_devices().into_iter().map(|device| bandwidth::measure(&Gpu::open(device)?)).sum()
    }
}

impl BackendFactory for Cuda {
    fn ranks(&self) -> usize {
        self.options.devices.len()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>> {
        Ok(Arc::new(Group::new(&self.model, &self.options)?))
    }
}
