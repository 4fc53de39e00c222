//! What a user can choose about the CUDA backend.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::driver::{Result, default_cache};
use crate::backend::BackendError;

/// How to run a model on GPUs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaOptions {
    /// The device of each rank: all different, joined by NCCL, or all the same, which tests tensor
    /// parallelism on one card. The default is `[0]`.
    pub devices: Vec<usize>,
    /// The KV cache grows until this share of a card's memory is in use, by any process. The
    /// default is 0.9.
    pub memory_fraction: f64,
    /// Whether decode steps are replayed from CUDA graphs. The default is true.
    pub graphs: bool,
    /// Whether kernels tell the host of each phase that they start, so that a hang's rank and phase can be named. The
    /// default is true. Turn it off only to measure what those writes cost.
    pub progress_marks: bool,
    /// Where compiled kernels are kept, if anywhere. The default is `stepwatch/kernels` under
    /// `XDG_CACHE_HOME` or `~/.cache`.
    pub kernel_cache: Option<PathBuf>,
    /// Whether the backend first tests its kernels on these GPUs against the CPU. The default is true.
    pub self_test: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            devices: vec![0],
            memory_fraction: 0.9,
            graphs: true,
            progress_marks: true,
            kernel_cache: default_cache(),
            self_test: true,
        }
    }
}

impl CudaOptions {
    pub(super) fn distinct_devices(&self) -> BTreeSet<usize> {
        self.devices.iter().copied().collect()
    }

    pub(super) fn check(&self) -> Result {
        let Self { devices, memory_fraction, .. } = self;
        let distinct = self.distinct_devices().len();
        let fault = if devices.is_empty() {
            "the list of CUDA devices is empty".to_owned()
        } else if distinct != 1 && distinct != devices.len() {
            format!("the CUDA devices {devices:?} must be all different or all the same")
        } else if !(*memory_fraction > 0.0 && *memory_fraction <= 1.0) {
            format!("memory_fraction is {memory_fraction}; it must be above 0 and at most 1")
        } else {
            return Ok(());
        };
        Err(BackendError::Fatal(fault))
    }
}
