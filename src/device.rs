//! Opening or checking the device that was asked for, or else the best one that works.

use std::sync::Arc;

use anyhow::{Result, bail};
use stepwatch::Model;
use stepwatch::backend::check::{self, Report};
use stepwatch::backend::cpu::{BandwidthLog, Cpu, CpuOptions};
#[cfg(feature = "cuda")]
use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::backend::{BackendError, BackendFactory, RankGroup};

/// Which devices to use.
pub enum DeviceChoice {
    /// The CPU, with the reason if `--device auto` chose it.
    Cpu {
        because: Option<String>,
    },
    Gpus(Vec<usize>),
    /// This many GPUs if they work, and otherwise the CPU.
    AnyGpus(usize),
}

/// A choice of devices, with the options for whichever kind is used.
pub struct Devices {
    pub choice: DeviceChoice,
    pub cpu: CpuOptions,
    #[cfg(feature = "cuda")]
    pub cuda: CudaOptions,
}

/// A report for each kind of device that was tried.
pub struct Reports {
    pub cuda: Option<Report>,
    pub cpu: Option<Report>,
}

impl Reports {
    /// Why a device that was asked for, or a GPU that is there, cannot be used.
    pub fn failure(self) -> Option<String> {
        let expected_gpu = self.cuda.filter(|report| self.cpu.is_none() || !report.devices.is_empty());
        expected_gpu.into_iter().chain(self.cpu).find_map(|report| report.failure)
    }
}

impl Devices {
    /// Takes the CPU because of `feature`, unless a GPU was asked for.
    pub fn require_cpu(&mut self, feature: &str) -> Result<()> {
        match self.choice {
            DeviceChoice::Gpus(_) => bail!("{feature} needs --device cpu; the CUDA backend cannot run it"),
            DeviceChoice::AnyGpus(_) => {
                self.choice = DeviceChoice::Cpu { because: Some(format!("{feature} is for the CPU")) }
            }
            DeviceChoice::Cpu { .. } => {}
        }
        Ok(())
    }

    pub fn open(mut self, model: Model) -> Result<Opened> {
        model.quantization().map(|kind| self.require_cpu(&format!("a model with {kind} weights"))).transpose()?;
        match &self.choice {
            DeviceChoice::Gpus(gpus) => return self.open_cuda(model, gpus.clone()),
            DeviceChoice::Cpu { because: None } => {}
            DeviceChoice::Cpu { because: Some(reason) } => {
                tracing::info!("--device auto chose the CPU, because {reason}")
            }
            DeviceChoice::AnyGpus(count) => match self.open_any_gpus(&model, *count) {
                Ok(opened) => return Ok(opened),
                Err(cause) => tracing::info!("--device auto chose the CPU, because no GPU can be used: {cause}"),
            },
        }
        Ok(Opened::Cpu(Cpu::new(model, self.cpu)?))
    }

    /// Runs the self-test on the devices that [`open`](Self::open) would try.
    pub fn check(&self, model: Option<&Model>) -> Reports {
        let check_cpu = || check::cpu(model, &self.cpu);
        match &self.choice {
            DeviceChoice::Cpu { .. } => Reports { cuda: None, cpu: Some(check_cpu()) },
            DeviceChoice::Gpus(gpus) => Reports { cuda: Some(self.check_cuda(model, gpus.clone())), cpu: None },
            DeviceChoice::AnyGpus(count) => {
                let cuda = self.check_cuda(model, (0..*count).collect());
                Reports { cpu: cuda.failure.is_some().then(check_cpu), cuda: Some(cuda) }
            }
        }
    }
}

#[cfg(feature = "cuda")]
impl Devices {
    fn cuda_options(&self, gpus: Vec<usize>) -> CudaOptions {
        let mut options = self.cuda.clone();
        options.devices = gpus;
        options
    }

    fn open_cuda(&self, model: Model, gpus: Vec<usize>) -> Result<Opened> {
        Ok(Opened::Cuda(Cuda::new(model, self.cuda_options(gpus))?))
    }

    /// Takes the first `count` neighbouring GPUs that pass the self-test.
    fn open_any_gpus(&self, model: &Model, count: usize) -> Result<Opened> {
        let present = Cuda::device_count()?;
        anyhow::ensure!(present >= count, "{count} are needed, and the driver sees {present}");
        for first in 0..=present - count {
            let gpus: Vec<usize> = (first..first + count).collect();
            match self.open_cuda(model.clone(), gpus.clone()) {
                Ok(opened) => return Ok(opened),
                Err(cause) => tracing::warn!("--device auto passed over the GPUs {gpus:?}: {cause}"),
            }
        }
        bail!("none passed; `stepwatch check` says more")
    }

    fn check_cuda(&self, model: Option<&Model>, gpus: Vec<usize>) -> Report {
        check::cuda(model, &self.cuda_options(gpus))
    }
}

#[cfg(not(feature = "cuda"))]
impl Devices {
    const NO_CUDA: &str = "CUDA needs a build with the cuda feature";

    fn open_cuda(&self, _: Model, _: Vec<usize>) -> Result<Opened> {
        bail!(Self::NO_CUDA)
    }

    fn open_any_gpus(&self, _: &Model, _: usize) -> Result<Opened> {
        bail!(Self::NO_CUDA)
    }

    fn check_cuda(&self, _: Option<&Model>, _: Vec<usize>) -> Report {
        let mut report = Report::default();
        report.failure = Some(Self::NO_CUDA.to_owned());
        report
    }
}

/// The bytes a second that a device can move.
pub enum Bandwidth {
    #[cfg(feature = "cuda")]
    Steady(f64),
    BetweenSteps(BandwidthLog),
}

impl Bandwidth {
    /// How many steps must run for `timed` of them to be free of measuring, and to have a measurement on each side.
    pub fn steps_for(&self, timed: usize) -> usize {
        let interval = BandwidthLog::INTERVAL as usize;
        match self {
            #[cfg(feature = "cuda")]
            Self::Steady(_) => timed,
            Self::BetweenSteps(_) => timed + timed.div_ceil(interval - 1) + interval,
        }
    }

    /// The rate that bounded the step of this number, or `None` if that step measured it. It is the higher of those on
    /// each side of the step.
    pub fn during(&self, step: u64) -> Option<f64> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Steady(rate) => Some(*rate),
            Self::BetweenSteps(log) if log.at(step).is_some() => None,
            Self::BetweenSteps(log) => {
                let before = step - step % BandwidthLog::INTERVAL;
                [before, before + BandwidthLog::INTERVAL].into_iter().filter_map(|step| log.at(step)).reduce(f64::max)
            }
        }
    }
}

/// A model on a device, ready to make ranks.
pub enum Opened {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Cuda(Cuda),
}

impl Opened {
    /// A GPU's rate is measured now, and the CPU's between the steps that it will run.
    pub fn measure_bandwidth(&mut self) -> Result<Bandwidth, BackendError> {
        match self {
            Self::Cpu(cpu) => Ok(Bandwidth::BetweenSteps(cpu.log_bandwidth())),
            #[cfg(feature = "cuda")]
            Self::Cuda(cuda) => cuda.memory_bandwidth().map(Bandwidth::Steady),
        }
    }

    fn factory(&self) -> &dyn BackendFactory {
        match self {
            Self::Cpu(cpu) => cpu,
            #[cfg(feature = "cuda")]
            Self::Cuda(cuda) => cuda,
        }
    }
}

impl BackendFactory for Opened {
    fn ranks(&self) -> usize {
        self.factory().ranks()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        self.factory().group()
    }
}
