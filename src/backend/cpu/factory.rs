//! The CPU backend's public handle: it chooses the kernels and the drafters, and has the ranks built.

use std::num::NonZero;
use std::rc::Rc;
use std::sync::Arc;

use super::bandwidth::{BandwidthLog, Meter, Metered};
use super::builder::{DrafterChoice, ModelDrafter, RankBuilder};
use super::draft::Guess;
use super::matmul::{Formats, formats};
use super::options::{CpuOptions, Kernels, Precision, Quantize, Speculate};
use super::pools::available_memory;
use super::runtime::{Communicator, RankHandle, ThreadPool};
use super::simd::{self, Portable};
use crate::ConfigError;
use crate::backend::{Backend, BackendError, BackendFactory, RankGroup, RankSetup};
use crate::model::Model;

const MAX_THREADS: usize = 1024;

/// Models of one family pad their vocabularies to different sizes, by less than this.
const MAX_VOCAB_PADDING: usize = 1024;

const BANDWIDTH_PASSES: usize = 3;

/// Evaluates `$body` with `$simd` as the family that `$kernels` use outside matrix products.
macro_rules! with_simd {
    ($kernels:expr, |$simd:ident| $body:expr) => {
        match $kernels {
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx512Bf16 | Kernels::Avx512 => {
                let $simd = simd::Avx512::detect().expect("checked in Cpu::new");
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx2 => {
                let $simd = simd::Avx2::detect().expect("checked in Cpu::new");
                $body
            }
            _ => {
                let $simd = Portable;
                $body
            }
        }
    };
}

/// A model on the CPU, ready to be given to an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
pub struct Cpu {
    model: Model,
    ranks: usize,
    threads: usize,
    precision: Precision,
    quantize: Option<Quantize>,
    kernels: Kernels,
    drafters: DrafterChoice,
    bandwidth_log: Option<BandwidthLog>,
    /// Measured once, so that a rebuilt rank gets pools of the same size as before.
    available_memory: usize,
}

impl Cpu {
    /// Checks that `model` can run with `options`. The ranks read the weights later.
    pub fn new(model: Model, options: CpuOptions) -> Result<Self, BackendError> {
        let CpuOptions { ranks, threads, precision, quantize, kernels, speculate, draft_model } = options;
        model.config().check_ranks(ranks)?;
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = threads.unwrap_or((cores / ranks).clamp(1, MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(BackendError::Failed(format!("a rank takes from 1 to {MAX_THREADS} threads, not {threads}")));
        }
        let kernels = match kernels.unwrap_or_else(Kernels::best) {
            kernels if !kernels.is_available() => {
                let names: Vec<String> = Kernels::available().iter().map(Kernels::to_string).collect();
                return Err(BackendError::Failed(format!(
                    "this processor lacks {kernels}; it can run {}",
                    names.join(", ")
                )));
            }
            Kernels::Avx512Bf16 if precision == Precision::F32 || quantize.is_some() => Kernels::Avx512,
            kernels => kernels,
        };
        let drafters = choose_drafters(&model, speculate, draft_model, kernels)?;
        let available_memory = available_memory();
        Ok(Self {
            model,
            ranks,
            threads,
            precision,
            quantize,
            kernels,
            drafters,
            bandwidth_log: None,
            available_memory,
        })
    }

    /// Drafts with `guess` in place of lookup.
    #[doc(hidden)]
    pub fn guessing(mut self, guess: Guess) -> Self {
        self.drafters.guess = Some(guess);
        self
    }

    /// Has the ranks measure the memory's read rate between their decode steps. It takes a gigabyte.
    #[doc(hidden)]
    pub fn log_bandwidth(&mut self) -> BandwidthLog {
        self.bandwidth_log.get_or_insert_default().clone()
    }

    /// Measures how many bytes a second all the ranks' threads together can read. It takes a gigabyte.
    pub(crate) fn memory_bandwidth(&self) -> Result<f64, BackendError> {
        let threads = start_threads(self.ranks * self.threads)?;
        with_simd!(self.kernels, |simd| {
            let meter = Meter::new(simd, threads, 1)?;
            Ok((0..BANDWIDTH_PASSES).map(|_| meter.measure()).fold(0.0, f64::max))
        })
    }
}

fn choose_drafters(
    model: &Model,
    speculate: Speculate,
    draft_model: Option<Model>,
    kernels: Kernels,
) -> Result<DrafterChoice, BackendError> {
    let model = match (speculate, draft_model) {
        (Speculate::Auto, Some(draft_model)) => {
            let [own, drafted] = [model, &draft_model].map(|model| model.config().vocab);
            if own.abs_diff(drafted) > MAX_VOCAB_PADDING {
                let cause = format!(
                    "the draft model has {drafted} tokens and the model {own}; give one with the same vocabulary"
                );
                return Err(ConfigError::new(&["draft_model"], cause).into());
            }
            // Rounding a drafter changes no answer, and halves what each draft costs.
            Some(ModelDrafter::Separate(draft_model, (kernels != Kernels::Portable).then_some(Quantize::Int8)))
        }
        (_, Some(_)) => {
            let cause = format!("a draft model cannot be used with speculate set to {speculate}; leave it at auto");
            return Err(ConfigError::new(&["draft_model", "speculate"], cause).into());
        }
        (Speculate::Mtp, None) => {
            model.check_draft_head()?;
            Some(ModelDrafter::Head)
        }
        (Speculate::Auto, None) => model.has_stored_draft_head().then_some(ModelDrafter::Head),
        (Speculate::Off | Speculate::Lookup, None) => None,
    };
    Ok(DrafterChoice { uses_lookup: matches!(speculate, Speculate::Auto | Speculate::Lookup), guess: None, model })
}

impl BackendFactory for Cpu {
    fn ranks(&self) -> usize {
        self.ranks
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(CpuGroup { cpu: self.clone(), communicator: Arc::new(Communicator::new(self.ranks)) }))
    }
}

struct CpuGroup {
    cpu: Cpu,
    communicator: Arc<Communicator>,
}

impl RankGroup for CpuGroup {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        let Cpu { ref model, ranks, threads, precision, quantize, kernels, ref drafters, available_memory, .. } =
            self.cpu;
        if setup.ranks != ranks {
            return Err(BackendError::Failed(format!("a group of {ranks} ranks was set up as one of {}", setup.ranks)));
        }
        let kinds: Vec<String> =
            model.quantization().into_iter().chain(quantize.map(|quantize| quantize.to_string())).collect();
        let weights = if kinds.is_empty() { String::new() } else { format!("{} weights, ", kinds.join("+")) };
        let unit = if threads == 1 { "thread" } else { "threads" };
        let device = &format!("cpu ({kernels}, {weights}{precision}, {threads} {unit})");
        let threads = start_threads(threads)?;
        with_simd!(kernels, |simd| {
            let builder = RankBuilder {
                simd,
                formats: &|| formats_of(kernels),
                model,
                quantize,
                drafters,
                setup,
                precision,
                available_memory,
                threads: Rc::clone(&threads),
                collectives: Rc::new(RankHandle::new(Arc::clone(&self.communicator), setup.rank)),
                device,
            };
            let backend = builder.build()?;
            let Some(log) = self.cpu.bandwidth_log.clone() else { return Ok(backend) };
            Ok(Box::new(Metered { backend, meter: Meter::new(simd, threads, ranks)?, log }))
        })
    }

    fn abort(&self) {
        self.communicator.abort();
    }
}

pub(super) fn formats_of(kernels: Kernels) -> Formats {
    #[cfg(target_arch = "x86_64")]
    {
        fn with_best_dot(simd: impl simd::Simd) -> Option<Formats> {
            let with_vnni = simd::Avx512Dot::<true>::detect().map(|dot| formats(simd, dot));
            with_vnni.or_else(|| Some(formats(simd, simd::Avx512Dot::<false>::detect()?)))
        }
        let detected = match kernels {
            Kernels::Avx512Bf16 => simd::Avx512Bf16::detect().and_then(with_best_dot),
            Kernels::Avx512 => simd::Avx512::detect().and_then(with_best_dot),
            Kernels::Avx2 => simd::Avx2::detect().map(|simd| formats(simd, simd)),
            Kernels::Portable => None,
        };
        if let Some(formats) = detected {
            return formats;
        }
    }
    debug_assert_eq!(kernels, Kernels::Portable);
    formats(Portable, Portable)
}

fn start_threads(count: usize) -> Result<Rc<ThreadPool>, BackendError> {
    let pool = ThreadPool::new(count);
    pool.map(Rc::new).map_err(|cause| BackendError::Failed(format!("cannot start {count} threads: {cause}")))
}
