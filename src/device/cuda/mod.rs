//! The backend for NVIDIA GPUs of compute capability 8.0 and up.
//!
//! **It has not run on a GPU yet.** Its kernels compile with NVRTC, and its logic is tested on the
//! host against stand-ins for the CUDA libraries. `docs/cuda.md` says what that does and does not show.
//!
//! The driver, NVRTC, cuBLAS and, for several GPUs, NCCL are loaded at run time.

mod bandwidth;
mod batch;
mod blas;
mod clock;
mod compile;
mod driver;
mod exchange;
mod flight;
mod group;
mod kernels;
mod memory;
mod nccl;
mod pass;
mod pools;
mod rank;
mod rendezvous;
mod stamps;
mod store;
mod workspace;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

pub use clock::DeviceClock;
use driver::Gpu;

use crate::Model;
use crate::backend::{BackendError, BackendFactory, RankGroup};

type Result<T = (), E = BackendError> = std::result::Result<T, E>;

/// How to run a model on GPUs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaOptions {
    /// The device of each rank: all different, joined by NCCL, or all the same, which tests tensor
    /// parallelism on one card. The default is `[0]`.
    pub devices: Vec<usize>,
    /// The KV pool grows until this share of a card's memory is in use, by any process. The
    /// default is 0.9.
    pub memory_fraction: f64,
    /// Whether decode steps are replayed from CUDA graphs. The default is true.
    pub graphs: bool,
    /// Where compiled kernels are kept, if anywhere. The default is `stepwatch/kernels` under
    /// `XDG_CACHE_HOME` or `~/.cache`.
    pub kernel_cache: Option<PathBuf>,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { devices: vec![0], memory_fraction: 0.9, graphs: true, kernel_cache: compile::default_cache() }
    }
}

impl CudaOptions {
    fn distinct_devices(&self) -> BTreeSet<usize> {
        self.devices.iter().copied().collect()
    }

    fn check(&self) -> Result {
        let Self { devices, memory_fraction, .. } = self;
        let distinct = self.distinct_devices().len();
        let fault = if devices.is_empty() {
            "the list of CUDA devices is empty".to_owned()
        } else if distinct != 1 && distinct != devices.len() {
            format!("the CUDA devices {devices:?} must be all different or all the same")
        } else if !(*memory_fraction > 0.0 && *memory_fraction <= 1.0) {
            format!("the GPU memory fraction is {memory_fraction}; it must be above 0 and at most 1")
        } else {
            return Ok(());
        };
        Err(BackendError::Fatal(fault))
    }
}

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
        Ok(Arc::new(group::Group::new(self)?))
    }
}
