//! The flags that say what the model runs on.

use std::num::NonZeroUsize;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use stepwatch::backend::cpu::{CpuOptions, Kernels, Precision, Quantize};
#[cfg(feature = "cuda")]
use stepwatch::backend::cuda::CudaOptions;

use crate::device::{DeviceChoice, Devices};

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct Hardware {
    /// auto, cpu, cuda, or cuda:0,1,… with one GPU for each rank; auto takes GPUs that pass the self-test, or else the CPU
    #[arg(long, env = "STEPWATCH_DEVICE", default_value = "auto")]
    device: DeviceName,

    /// Tensor-parallel ranks [default: the GPUs listed, or 1]
    #[arg(long, env = "STEPWATCH_TP", visible_alias = "tensor-parallel-size", value_name = "N")]
    tp: Option<NonZeroUsize>,

    /// CPU threads for each rank [default: the cores, shared among the ranks]
    #[arg(long, env = "STEPWATCH_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// bf16, or on the CPU f32, for activations and caches
    #[arg(long, env = "STEPWATCH_PRECISION", default_value = "bf16")]
    precision: Precision,

    /// int8 or int4: round the weights as they load, for speed on the CPU [default: keep every bit]
    #[arg(long, env = "STEPWATCH_QUANTIZE", value_name = "WIDTH")]
    pub quantize: Option<Quantize>,

    /// The CPU's kernels: avx512-bf16, avx512, avx2 or portable [default: the fastest that it can run]
    #[arg(long, env = "STEPWATCH_KERNELS", value_name = "NAME")]
    kernels: Option<Kernels>,

    /// The share of each GPU's memory to use
    #[arg(long = "gpu-memory-fraction", env = "STEPWATCH_GPU_MEMORY_FRACTION", value_name = "F", default_value = "0.9", value_parser = share)]
    memory_fraction: f64,

    /// Leave out the GPU's progress marks, to measure their cost; a hang's phase is then not named
    #[arg(long, env = "STEPWATCH_NO_PROGRESS_MARKS", value_parser = BoolishValueParser::new())]
    no_progress_marks: bool,

    /// Launch GPU kernels one by one, without CUDA graphs
    #[arg(long, env = "STEPWATCH_NO_GRAPHS", value_parser = BoolishValueParser::new())]
    no_graphs: bool,
}

#[derive(Clone)]
enum DeviceName {
    Auto,
    Cpu,
    /// The GPUs listed, if any were.
    Cuda(Option<Vec<usize>>),
}

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let list = |text: &str| -> Option<Vec<usize>> {
            text.strip_prefix("cuda:")?.split(',').map(|gpu| gpu.trim().parse().ok()).collect()
        };
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            other => list(other).map(|gpus| Self::Cuda(Some(gpus))).ok_or("write auto, cpu, cuda or cuda:0,1"),
        }
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0).ok_or("write a number above 0 and at most 1")
}

impl Hardware {
    /// The number of ranks. This is also where the device's flags are checked against each other.
    pub fn ranks(&self) -> Result<usize> {
        let tp = self.tp.map(NonZeroUsize::get);
        let DeviceName::Cuda(gpus) = &self.device else { return Ok(tp.unwrap_or(1)) };
        ensure!(matches!(self.precision, Precision::Bf16), "--precision {} needs --device cpu", self.precision);
        ensure!(self.quantize.is_none(), "--quantize needs --device cpu; on a GPU, leave it out to run in bf16");
        let listed = gpus.as_ref().map(Vec::len);
        if let Some((tp, listed)) = tp.zip(listed) {
            ensure!(tp == listed, "--tp is {tp} but --device lists {listed} GPUs; list one for each rank");
        }
        Ok(tp.or(listed).unwrap_or(1))
    }

    fn choice(&self) -> Result<DeviceChoice> {
        let ranks = self.ranks()?;
        let cpu_flags = [
            (self.threads.is_some(), "--threads"),
            (self.precision == Precision::F32, "--precision f32"),
            (self.quantize.is_some(), "--quantize"),
            (self.kernels.is_some(), "--kernels"),
        ];
        let cpu_flag = cpu_flags.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag));
        Ok(match (&self.device, cpu_flag) {
            (DeviceName::Cpu, _) => DeviceChoice::Cpu { because: None },
            (DeviceName::Cuda(gpus), _) => DeviceChoice::Gpus(gpus.clone().unwrap_or_else(|| (0..ranks).collect())),
            (DeviceName::Auto, Some(flag)) => DeviceChoice::Cpu { because: Some(format!("{flag} is for the CPU")) },
            (DeviceName::Auto, None) => DeviceChoice::AnyGpus(ranks),
        })
    }

    pub fn devices(&self) -> Result<Devices> {
        let mut cpu = CpuOptions::default();
        cpu.ranks = self.ranks()?;
        cpu.threads = self.threads.map(NonZeroUsize::get);
        cpu.precision = self.precision;
        cpu.quantize = self.quantize;
        cpu.kernels = self.kernels;
        Ok(Devices {
            choice: self.choice()?,
            cpu,
            #[cfg(feature = "cuda")]
            cuda: self.cuda_options(),
        })
    }

    #[cfg(feature = "cuda")]
    fn cuda_options(&self) -> CudaOptions {
        let mut options = CudaOptions::default();
        options.memory_fraction = self.memory_fraction;
        options.graphs = !self.no_graphs;
        options.progress_marks = !self.no_progress_marks;
        options
    }
}
