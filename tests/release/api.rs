//! Every public path, signature, field, variant and trait of the release, as a program would use them.
//!
//! It only has to compile. It was derived from the release's rustdoc JSON, one item a line, and is
//! frozen with the release: when a line stops compiling, mend the crate.
#![allow(dead_code, deprecated, unreachable_patterns)]

use std::cell::RefCell;
use std::error::Error;
use std::fmt::Debug;
use std::fmt::Display;
use std::hash::Hash;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use std::path::Path;
use std::path::PathBuf;
use std::rc::Rc;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::OnceLock;
use std::task::Context;
use std::task::Poll;
use std::time::Duration;
use std::time::Instant;

use stepwatch::{
    DecodeStepTiming, Engine, EngineConfig, EngineError, EngineInfo, Finish, Generation, Health, Model, ModelError,
    Monitor, MonitorConfig, Phase, Request, Snapshot, StopWhen, SubmitError, Token, backend, conformance, monitor,
    server, text, timing,
};

/// Compiles the examples in the release's manual.
#[cfg(doctest)]
#[doc = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/library.md"))]
struct Manual;

mod decode_step_timing_struct {
    use super::*;
    fn fields(it: DecodeStepTiming) {
        let _: u64 = it.prep_ns;
        let _: u64 = it.forward_ns;
        let _: u64 = it.slowest_rank_ns;
        let _: u64 = it.tp_barrier_ns;
        let _: u64 = it.logits_ns;
        let _: u64 = it.sample_ns;
        let _: Option<Snapshot> = it.profile;
        let DecodeStepTiming { prep_ns: _, forward_ns: _, slowest_rank_ns: _, tp_barrier_ns: _, logits_ns: _, sample_ns: _, profile: _ } = it;
    }
    fn new() -> DecodeStepTiming { DecodeStepTiming::new() }
    fn current() -> Rc<RefCell<DecodeStepTiming>> { DecodeStepTiming::current() }
    fn clear() { DecodeStepTiming::clear() }
    fn traits(it: DecodeStepTiming) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize + serde::de::DeserializeOwned { it }
    fn also_in_timing(it: timing::DecodeStepTiming) -> DecodeStepTiming { it }
}

mod engine_struct {
    use super::*;
    fn start(factory: impl backend::BackendFactory, config: EngineConfig) -> Result<Engine, EngineError> { Engine::start(factory, config) }
    fn spawn(factory: impl backend::BackendFactory, config: EngineConfig) -> Result<Engine, EngineError> { Engine::spawn(factory, config) }
    async fn ready(it: &Engine) -> Result<&EngineInfo, EngineError> { Engine::ready(it).await }
    fn info(it: &Engine) -> Option<&EngineInfo> { Engine::info(it) }
    fn monitor(it: &Engine) -> &Monitor { Engine::monitor(it) }
    fn health(it: &Engine) -> Health { Engine::health(it) }
    fn submit(it: &Engine, request: Request) -> Result<Generation, SubmitError> { Engine::submit(it, request) }
    fn submit_all(it: &Engine, requests: Vec<Request>) -> Result<Vec<Generation>, SubmitError> { Engine::submit_all(it, requests) }
    async fn failed(it: &Engine) -> EngineError { Engine::failed(it).await }
    async fn drain(it: &Engine, deadline: Duration) { Engine::drain(it, deadline).await }
    fn shutdown(it: &Engine) { Engine::shutdown(it) }
    fn traits(it: Engine) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod engine_config_struct {
    use super::*;
    fn fields(it: EngineConfig) {
        let _: usize = it.max_batch;
        let _: usize = it.step_tokens;
        let _: Option<usize> = it.max_context;
        let _: Option<usize> = it.kv_tokens;
        let _: usize = it.max_queue;
        let _: bool = it.prefix_cache;
        let _: bool = it.profile;
        let _: Duration = it.step_timeout;
        let _: usize = it.max_restarts;
        let _: Duration = it.poll_window;
        let _: Vec<backend::Fault> = it.faults;
        let _: MonitorConfig = it.monitor;
    }
    fn traits(it: EngineConfig) -> impl Clone + Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod engine_error_enum {
    use super::*;
    fn variants(it: EngineError) {
        match it {
            EngineError::Config(a) => { let _: String = a; }
            EngineError::Load(a) => { let _: String = a; }
            EngineError::Hung { rank, activity, .. } => { let _: usize = rank; let _: Option<timing::Activity> = activity; }
            EngineError::Ranks(a) => { let _: String = a; }
            EngineError::NotFinite => {}
            EngineError::Stopped => {}
            EngineError::Internal(a) => { let _: String = a; }
            _ => {}
        }
    }
    fn traits(it: EngineError) -> impl Clone + Debug + Display + Eq + Error + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod engine_info_struct {
    use super::*;
    fn fields(it: EngineInfo) {
        let _: usize = it.vocab_size;
        let _: usize = it.max_context;
        let _: usize = it.kv_tokens;
        let _: Vec<backend::BackendInfo> = it.ranks;
    }
    fn traits(it: EngineInfo) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod finish_enum {
    use super::*;
    fn variants(it: Finish) {
        match it {
            Finish::Stop => {}
            Finish::Length => {}
            _ => {}
        }
    }
    fn traits(it: Finish) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod generation_struct {
    use super::*;
    async fn next(it: &mut Generation) -> Option<Result<Token, EngineError>> { Generation::next(it).await }
    fn poll_next(it: &mut Generation, context: &mut Context<'_>) -> Poll<Option<Result<Token, EngineError>>> { Generation::poll_next(it, context) }
    fn blocking_next(it: &mut Generation) -> Option<Result<Token, EngineError>> { Generation::blocking_next(it) }
    async fn collect(it: Generation) -> Result<Vec<Token>, EngineError> { Generation::collect(it).await }
    fn wait(it: Generation) -> Result<Vec<Token>, EngineError> { Generation::wait(it) }
    fn traits(it: Generation) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod health_enum {
    use super::*;
    fn variants(it: Health) {
        match it {
            Health::Loading => {}
            Health::Ready => {}
            Health::Restarting => {}
            Health::Draining => {}
            Health::Failed(a) => { let _: EngineError = a; }
            Health::Stopped => {}
            _ => {}
        }
    }
    fn is_ready(it: &Health) -> bool { Health::is_ready(it) }
    fn is_live(it: &Health) -> bool { Health::is_live(it) }
    fn traits(it: Health) -> impl Clone + Debug + Display + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod model_struct {
    use super::*;
    fn open(folder: impl AsRef<Path>) -> Result<Model, ModelError> { Model::open(folder) }
    fn random(folder: impl AsRef<Path>) -> Result<Model, ModelError> { Model::random(folder) }
    fn check_config(folder: impl AsRef<Path>, ranks: usize) -> Result<(), ModelError> { Model::check_config(folder, ranks) }
    fn weight_files(folder: impl AsRef<Path>) -> Result<Vec<String>, ModelError> { Model::weight_files(folder) }
    fn traits(it: Model) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod model_error_enum {
    use super::*;
    fn variants(it: ModelError) {
        match it {
            ModelError::File { path, cause } => { let _: PathBuf = path; let _: String = cause; }
            ModelError::Ranks { ranks, cause, allowed } => { let _: usize = ranks; let _: String = cause; let _: Vec<usize> = allowed; }
            _ => {}
        }
    }
    fn is_from_7(it: backend::BackendError) -> impl From<ModelError> { it }
    fn traits(it: ModelError) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_struct {
    use super::*;
    fn new(ranks: usize, config: MonitorConfig) -> Result<Monitor, monitor::MonitorError> { Monitor::new(ranks, config) }
    fn rank(it: &Monitor, rank: usize) -> timing::RankRecorder { Monitor::rank(it, rank) }
    fn steps(it: &Monitor) -> monitor::StepRecorder { Monitor::steps(it) }
    fn describe_rank(it: &Monitor, rank: usize, device: &str, gpu_uuid: Option<&str>) { Monitor::describe_rank(it, rank, device, gpu_uuid) }
    fn request(it: &Monitor, arrived: Instant) -> monitor::RequestLog { Monitor::request(it, arrived) }
    fn count_refusal(it: &Monitor, outcome: monitor::Outcome) { Monitor::count_refusal(it, outcome) }
    fn set_load(it: &Monitor, load: monitor::Load) { Monitor::set_load(it, load) }
    fn count_preemptions(it: &Monitor, n: u64) { Monitor::count_preemptions(it, n) }
    fn count_restart(it: &Monitor) { Monitor::count_restart(it) }
    fn collect_reports(it: &Monitor) { Monitor::collect_reports(it) }
    fn collect_in_background(it: &Monitor) -> std::io::Result<()> { Monitor::collect_in_background(it) }
    fn flush(it: &Monitor) -> std::io::Result<()> { Monitor::flush(it) }
    fn recent_steps(it: &Monitor, last: usize) -> Vec<monitor::StepRecord> { Monitor::recent_steps(it, last) }
    fn chrome_trace(it: &Monitor) -> String { Monitor::chrome_trace(it) }
    fn overview(it: &Monitor) -> monitor::Overview { Monitor::overview(it) }
    fn metrics_text(it: &Monitor) -> String { Monitor::metrics_text(it) }
    fn traits(it: Monitor) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + prometheus::core::Collector { it }
    fn also_in_monitor(it: monitor::Monitor) -> Monitor { it }
}

mod monitor_config_struct {
    use super::*;
    fn fields(it: MonitorConfig) {
        let _: String = it.model;
        let _: Vec<monitor::Slo> = it.slos;
        let _: Option<PathBuf> = it.hdr_log;
        let _: bool = it.vllm_metrics;
        let _: usize = it.channel_capacity;
    }
    fn traits(it: MonitorConfig) -> impl Clone + Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
    fn also_in_monitor(it: monitor::MonitorConfig) -> MonitorConfig { it }
}

mod phase_enum {
    use super::*;
    fn variants(it: Phase) {
        match it {
            Phase::Embed => {}
            Phase::FullAttn => {}
            Phase::LinearAttn => {}
            Phase::Mlp => {}
            Phase::Nccl => {}
            Phase::LmHead => {}
            Phase::DeltaProj => {}
            Phase::DeltaConv => {}
            Phase::DeltaGate => {}
            Phase::DeltaRecurrent => {}
            Phase::DeltaOut => {}
            _ => {}
        }
    }
    const _: [Phase; 6] = Phase::TOP_LEVEL;
    const _: [Phase; 5] = Phase::DELTA;
    fn all() -> impl Iterator<Item = Phase> + Clone { Phase::all() }
    fn top_level(it: Phase) -> Phase { Phase::top_level(it) }
    fn name(it: Phase) -> &'static str { Phase::name(it) }
    fn is_from_21(it: timing::Activity) -> impl From<Phase> { it }
    fn traits(it: Phase) -> impl Clone + Copy + Debug + Display + Eq + FromStr<Err = timing::UnknownPhase> + Hash + Ord + PartialEq + PartialOrd + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
    fn also_in_timing(it: timing::Phase) -> Phase { it }
}

mod request_struct {
    use super::*;
    fn fields(it: Request) {
        let _: Vec<u32> = it.prompt;
        let _: usize = it.max_tokens;
        let _: backend::Sampling = it.sampling;
        let _: Option<u64> = it.seed;
        let _: Vec<u32> = it.stop_tokens;
        let _: i64 = it.priority;
        let _: Instant = it.arrived;
        let _: bool = it.counts_prompt;
        let _: Option<StopWhen> = it.stop_when;
    }
    fn new(prompt: Vec<u32>, max_tokens: usize) -> Request { Request::new(prompt, max_tokens) }
    fn traits(it: Request) -> impl Debug + Send + Unpin { it }
}

mod snapshot_struct {
    use super::*;
    fn fields(it: Snapshot) {
        let _: u64 = it.embed_ns;
        let _: u64 = it.full_attn_ns;
        let _: u64 = it.linear_attn_ns;
        let _: u64 = it.mlp_ns;
        let _: u64 = it.nccl_ns;
        let _: u64 = it.lm_head_ns;
        let _: u64 = it.delta_proj_ns;
        let _: u64 = it.delta_conv_ns;
        let _: u64 = it.delta_gate_ns;
        let _: u64 = it.delta_recurrent_ns;
        let _: u64 = it.delta_out_ns;
        let Snapshot { embed_ns: _, full_attn_ns: _, linear_attn_ns: _, mlp_ns: _, nccl_ns: _, lm_head_ns: _, delta_proj_ns: _, delta_conv_ns: _, delta_gate_ns: _, delta_recurrent_ns: _, delta_out_ns: _ } = it;
    }
    fn embed_ms(it: &Snapshot) -> u64 { Snapshot::embed_ms(it) }
    fn full_attn_ms(it: &Snapshot) -> u64 { Snapshot::full_attn_ms(it) }
    fn linear_attn_ms(it: &Snapshot) -> u64 { Snapshot::linear_attn_ms(it) }
    fn mlp_ms(it: &Snapshot) -> u64 { Snapshot::mlp_ms(it) }
    fn nccl_ms(it: &Snapshot) -> u64 { Snapshot::nccl_ms(it) }
    fn lm_head_ms(it: &Snapshot) -> u64 { Snapshot::lm_head_ms(it) }
    fn delta_proj_ms(it: &Snapshot) -> u64 { Snapshot::delta_proj_ms(it) }
    fn delta_conv_ms(it: &Snapshot) -> u64 { Snapshot::delta_conv_ms(it) }
    fn delta_gate_ms(it: &Snapshot) -> u64 { Snapshot::delta_gate_ms(it) }
    fn delta_recurrent_ms(it: &Snapshot) -> u64 { Snapshot::delta_recurrent_ms(it) }
    fn delta_out_ms(it: &Snapshot) -> u64 { Snapshot::delta_out_ms(it) }
    fn get(it: &Snapshot, phase: Phase) -> u64 { Snapshot::get(it, phase) }
    fn new() -> Snapshot { Snapshot::new() }
    fn max_with<'a>(it: &mut Snapshot, other: impl Into<Option<&'a Snapshot>>) { Snapshot::max_with(it, other) }
    fn add(it: &mut Snapshot, phase: Phase, ns: u64) { Snapshot::add(it, phase, ns) }
    fn total_ns(it: &Snapshot) -> u64 { Snapshot::total_ns(it) }
    fn traits(it: Snapshot) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize + serde::de::DeserializeOwned { it }
    fn also_in_timing(it: timing::Snapshot) -> Snapshot { it }
}

fn stop_when(it: StopWhen) -> Box<dyn FnMut(u32) -> bool + Send> { it }

mod submit_error_enum {
    use super::*;
    fn variants(it: SubmitError) {
        match it {
            SubmitError::Invalid { field, message } => { let _: &'static str = field; let _: String = message; }
            SubmitError::Overloaded => {}
            SubmitError::Unavailable(a) => { let _: String = a; }
            _ => {}
        }
    }
    fn traits(it: SubmitError) -> impl Clone + Debug + Display + Eq + Error + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod token_struct {
    use super::*;
    fn fields(it: Token) {
        let _: u32 = it.id;
        let _: Option<backend::Logprobs> = it.logprobs;
        let _: Option<Vec<f32>> = it.logits;
        let _: Option<Finish> = it.finish;
        let _: usize = it.cached_tokens;
    }
    fn traits(it: Token) -> impl Clone + Debug + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

fn parse_duration(text: &str) -> Result<Duration, impl Error + Send + Sync + 'static + use<>> { stepwatch::parse_duration(text) }

mod backend_backend_trait {
    use super::*;
    struct Least;
    impl backend::Backend for Least {
        fn info(&self) -> backend::BackendInfo { unreachable!() }
        fn run(&mut self, _: &backend::Step, _: &mut backend::Probe) -> Result<Vec<backend::Sampled>, backend::BackendError> { unreachable!() }
    }
    struct Whole;
    impl backend::Backend for Whole {
        fn info(&self) -> backend::BackendInfo { unreachable!() }
        fn launch(&mut self, _: &backend::Step) -> Result<(), backend::BackendError> { unreachable!() }
        fn run(&mut self, _: &backend::Step, _: &mut backend::Probe) -> Result<Vec<backend::Sampled>, backend::BackendError> { unreachable!() }
    }
    fn info<T: backend::Backend>(it: &T) -> backend::BackendInfo { T::info(it) }
    fn launch<T: backend::Backend>(it: &mut T, step: &backend::Step) -> Result<(), backend::BackendError> { T::launch(it, step) }
    fn run<T: backend::Backend>(it: &mut T, step: &backend::Step, probe: &mut backend::Probe) -> Result<Vec<backend::Sampled>, backend::BackendError> { T::run(it, step, probe) }
    fn as_object(_: &dyn backend::Backend) {}
}

mod backend_backend_error_enum {
    use super::*;
    fn variants(it: backend::BackendError) {
        match it {
            backend::BackendError::Failed(a) => { let _: String = a; }
            backend::BackendError::Fatal(a) => { let _: String = a; }
            backend::BackendError::Aborted => {}
            _ => {}
        }
    }
    fn traits(it: backend::BackendError) -> impl Clone + Debug + Display + Error + From<ModelError> + From<cudarc::driver::DriverError> + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_backend_factory_trait {
    use super::*;
    struct Least;
    impl backend::BackendFactory for Least {
        fn ranks(&self) -> usize { unreachable!() }
        fn group(&self) -> Result<Arc<dyn backend::RankGroup>, backend::BackendError> { unreachable!() }
    }
    fn ranks<T: backend::BackendFactory>(it: &T) -> usize { T::ranks(it) }
    fn group<T: backend::BackendFactory>(it: &T) -> Result<Arc<dyn backend::RankGroup>, backend::BackendError> { T::group(it) }
    fn supertraits(it: impl backend::BackendFactory) -> impl Send + Sync + 'static { it }
    fn as_object(_: &dyn backend::BackendFactory) {}
}

mod backend_backend_info_struct {
    use super::*;
    fn fields(it: backend::BackendInfo) {
        let _: usize = it.vocab_size;
        let _: usize = it.max_context;
        let _: backend::Memory = it.memory;
        let _: bool = it.overlaps;
        let _: String = it.device;
        let _: Option<String> = it.gpu_uuid;
        let _: backend::Traffic = it.traffic;
    }
    fn new(vocab_size: usize, max_context: usize) -> backend::BackendInfo { backend::BackendInfo::new(vocab_size, max_context) }
    fn traits(it: backend::BackendInfo) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_fault_struct {
    use super::*;
    fn traits(it: backend::Fault) -> impl Clone + Copy + Debug + Eq + FromStr<Err = backend::FaultError> + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_fault_error_struct {
    use super::*;
    fn traits(it: backend::FaultError) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_logprobs_struct {
    use super::*;
    fn fields(it: backend::Logprobs) {
        let _: f32 = it.chosen;
        let _: Vec<(u32, f32)> = it.top;
        let backend::Logprobs { chosen: _, top: _ } = it;
    }
    fn traits(it: backend::Logprobs) -> impl Clone + Debug + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_mark_struct {
    use super::*;
    fn fields(it: backend::Mark) {
        let _: u64 = it.count;
        let _: Option<timing::Activity> = it.activity;
        let backend::Mark { count: _, activity: _ } = it;
    }
    fn traits(it: backend::Mark) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_memory_enum {
    use super::*;
    fn variants(it: backend::Memory) {
        match it {
            backend::Memory::Unpaged => {}
            backend::Memory::Paged { pages } => { let _: usize = pages; }
            backend::Memory::Hybrid { pages, snapshots } => { let _: usize = pages; let _: usize = snapshots; }
            _ => {}
        }
    }
    fn traits(it: backend::Memory) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

const _: usize = backend::PAGE_TOKENS;

mod backend_probe_struct {
    use super::*;
    fn enter(it: &mut backend::Probe, activity: impl Into<timing::Activity>) { backend::Probe::enter(it, activity) }
    fn timeline(it: &mut backend::Probe) -> &mut timing::Timeline { backend::Probe::timeline(it) }
    fn traits(it: backend::Probe) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_rank_group_trait {
    use super::*;
    struct Least;
    impl backend::RankGroup for Least {
        fn build(&self, _: &backend::RankSetup) -> Result<Box<dyn backend::Backend>, backend::BackendError> { unreachable!() }
    }
    struct Whole;
    impl backend::RankGroup for Whole {
        fn build(&self, _: &backend::RankSetup) -> Result<Box<dyn backend::Backend>, backend::BackendError> { unreachable!() }
        fn abort(&self) { unreachable!() }
        fn mark(&self, _: usize) -> Option<backend::Mark> { unreachable!() }
    }
    fn build<T: backend::RankGroup>(it: &T, setup: &backend::RankSetup) -> Result<Box<dyn backend::Backend>, backend::BackendError> { T::build(it, setup) }
    fn abort<T: backend::RankGroup>(it: &T) { T::abort(it) }
    fn mark<T: backend::RankGroup>(it: &T, rank: usize) -> Option<backend::Mark> { T::mark(it, rank) }
    fn supertraits(it: impl backend::RankGroup) -> impl Send + Sync { it }
    fn as_object(_: &dyn backend::RankGroup) {}
}

mod backend_rank_setup_struct {
    use super::*;
    fn fields(it: backend::RankSetup) {
        let _: usize = it.rank;
        let _: usize = it.ranks;
        let _: usize = it.max_batch;
        let _: usize = it.step_tokens;
        let _: Option<usize> = it.max_context;
        let _: Option<usize> = it.kv_tokens;
        let _: bool = it.prefix_cache;
        let _: bool = it.profile;
    }
    fn delay(it: &backend::RankSetup, phase: Phase) -> Duration { backend::RankSetup::delay(it, phase) }
    fn traits(it: backend::RankSetup) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_row_struct {
    use super::*;
    fn fields(it: backend::Row) {
        let _: Range<usize> = it.tokens;
        let _: usize = it.position;
        let _: Option<usize> = it.carried;
        let _: u32 = it.slot;
        let _: Option<u32> = it.resume_from;
        let _: Vec<backend::StateSave> = it.saves;
        let _: Option<backend::Sample> = it.sample;
    }
    fn is_fresh(it: &backend::Row) -> bool { backend::Row::is_fresh(it) }
    fn state_segments(it: &backend::Row) -> impl Iterator<Item = backend::StateSegment> { backend::Row::state_segments(it) }
    fn traits(it: backend::Row) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_sample_struct {
    use super::*;
    fn fields(it: backend::Sample) {
        let _: Arc<backend::Sampling> = it.options;
        let _: f32 = it.draw;
        let _: Vec<backend::SeenToken> = it.seen;
    }
    fn traits(it: backend::Sample) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_sampled_struct {
    use super::*;
    fn fields(it: backend::Sampled) {
        let _: u32 = it.token;
        let _: Option<backend::Logprobs> = it.logprobs;
        let _: Option<Vec<f32>> = it.logits;
    }
    const _: u32 = backend::Sampled::NO_TOKEN;
    fn new(token: u32) -> backend::Sampled { backend::Sampled::new(token) }
    fn traits(it: backend::Sampled) -> impl Clone + Debug + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_sampler_struct {
    use super::*;
    fn new() -> backend::Sampler { backend::Sampler::new() }
    fn sample(it: &mut backend::Sampler, logits: &[f32], sample: &backend::Sample) -> backend::Sampled { backend::Sampler::sample(it, logits, sample) }
    fn traits(it: backend::Sampler) -> impl Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_sampling_struct {
    use super::*;
    fn fields(it: backend::Sampling) {
        let _: f32 = it.temperature;
        let _: usize = it.top_k;
        let _: f32 = it.top_p;
        let _: f32 = it.min_p;
        let _: f32 = it.repetition_penalty;
        let _: f32 = it.frequency_penalty;
        let _: f32 = it.presence_penalty;
        let _: Vec<(u32, f32)> = it.logit_bias;
        let _: Option<usize> = it.logprobs;
        let _: bool = it.return_logits;
    }
    const _: f32 = backend::Sampling::GREEDY_BELOW;
    const _: usize = backend::Sampling::MAX_LOGPROBS;
    fn is_greedy(it: &backend::Sampling) -> bool { backend::Sampling::is_greedy(it) }
    fn has_penalties(it: &backend::Sampling) -> bool { backend::Sampling::has_penalties(it) }
    fn traits(it: backend::Sampling) -> impl Clone + Debug + Default + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_seen_token_struct {
    use super::*;
    fn fields(it: backend::SeenToken) {
        let _: u32 = it.token;
        let _: u32 = it.generated;
        let backend::SeenToken { token: _, generated: _ } = it;
    }
    fn traits(it: backend::SeenToken) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_state_save_struct {
    use super::*;
    fn fields(it: backend::StateSave) {
        let _: usize = it.after;
        let _: u32 = it.slot;
        let backend::StateSave { after: _, slot: _ } = it;
    }
    fn traits(it: backend::StateSave) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_state_segment_struct {
    use super::*;
    fn fields(it: backend::StateSegment) {
        let _: Range<usize> = it.tokens;
        let _: Option<u32> = it.from;
        let _: u32 = it.to;
        let backend::StateSegment { tokens: _, from: _, to: _ } = it;
    }
    fn traits(it: backend::StateSegment) -> impl Clone + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_step_struct {
    use super::*;
    fn number(it: &backend::Step) -> u64 { backend::Step::number(it) }
    fn rows(it: &backend::Step) -> &[backend::Row] { backend::Step::rows(it) }
    fn tokens(it: &backend::Step) -> &[u32] { backend::Step::tokens(it) }
    fn pages<'it>(it: &'it backend::Step, row: &backend::Row) -> &'it [u32] { backend::Step::pages(it, row) }
    fn samples(it: &backend::Step) -> impl Iterator<Item = (&backend::Row, &backend::Sample)> + Clone { backend::Step::samples(it) }
    fn traits(it: backend::Step) -> impl Clone + Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_traffic_struct {
    use super::*;
    fn fields(it: backend::Traffic) {
        let _: u64 = it.weight_bytes;
        let _: u64 = it.kv_bytes_per_token;
        let _: u64 = it.state_bytes_per_row;
        let backend::Traffic { weight_bytes: _, kv_bytes_per_token: _, state_bytes_per_row: _ } = it;
    }
    fn bytes_per_step(it: &backend::Traffic, rows: u64, context: u64) -> u64 { backend::Traffic::bytes_per_step(it, rows, context) }
    fn traits(it: backend::Traffic) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cpu_cpu_struct {
    use super::*;
    fn new(model: Model, options: backend::cpu::CpuOptions) -> Result<backend::cpu::Cpu, backend::BackendError> { backend::cpu::Cpu::new(model, options) }
    fn memory_bandwidth(it: &backend::cpu::Cpu) -> Result<f64, backend::BackendError> { backend::cpu::Cpu::memory_bandwidth(it) }
    fn traits(it: backend::cpu::Cpu) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + backend::BackendFactory { it }
}

mod backend_cpu_cpu_options_struct {
    use super::*;
    fn fields(it: backend::cpu::CpuOptions) {
        let _: usize = it.ranks;
        let _: Option<usize> = it.threads;
        let _: backend::cpu::Precision = it.precision;
        let _: Option<backend::cpu::Kernels> = it.kernels;
    }
    fn traits(it: backend::cpu::CpuOptions) -> impl Clone + Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cpu_kernels_enum {
    use super::*;
    fn variants(it: backend::cpu::Kernels) {
        match it {
            backend::cpu::Kernels::Avx512Bf16 => {}
            backend::cpu::Kernels::Avx512 => {}
            backend::cpu::Kernels::Avx2 => {}
            backend::cpu::Kernels::Portable => {}
            _ => {}
        }
    }
    fn available() -> Vec<backend::cpu::Kernels> { backend::cpu::Kernels::available() }
    fn best() -> backend::cpu::Kernels { backend::cpu::Kernels::best() }
    fn traits(it: backend::cpu::Kernels) -> impl Clone + Copy + Debug + Display + Eq + FromStr<Err = backend::cpu::UnknownName> + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cpu_precision_enum {
    use super::*;
    fn variants(it: backend::cpu::Precision) {
        match it {
            backend::cpu::Precision::Bf16 => {}
            backend::cpu::Precision::F32 => {}
            _ => {}
        }
    }
    fn traits(it: backend::cpu::Precision) -> impl Clone + Copy + Debug + Default + Display + Eq + FromStr<Err = backend::cpu::UnknownName> + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cpu_unknown_name_struct {
    use super::*;
    fn traits(it: backend::cpu::UnknownName) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cuda_cuda_struct {
    use super::*;
    fn new(model: Model, options: backend::cuda::CudaOptions) -> Result<backend::cuda::Cuda, backend::BackendError> { backend::cuda::Cuda::new(model, options) }
    fn device_count() -> Result<usize, backend::BackendError> { backend::cuda::Cuda::device_count() }
    fn memory_bandwidth(it: &backend::cuda::Cuda) -> Result<f64, backend::BackendError> { backend::cuda::Cuda::memory_bandwidth(it) }
    fn traits(it: backend::cuda::Cuda) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + backend::BackendFactory { it }
}

mod backend_cuda_cuda_options_struct {
    use super::*;
    fn fields(it: backend::cuda::CudaOptions) {
        let _: Vec<usize> = it.devices;
        let _: f64 = it.memory_fraction;
        let _: bool = it.graphs;
        let _: Option<PathBuf> = it.kernel_cache;
    }
    fn traits(it: backend::cuda::CudaOptions) -> impl Clone + Debug + Default + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod backend_cuda_device_clock_struct {
    use super::*;
    const _: usize = backend::cuda::DeviceClock::MAX_SPANS;
    fn new(stream: Arc<cudarc::driver::CudaStream>) -> Result<backend::cuda::DeviceClock, backend::BackendError> { backend::cuda::DeviceClock::new(stream) }
    fn enter(it: &mut backend::cuda::DeviceClock, activity: impl Into<timing::Activity>) -> Result<(), backend::BackendError> { backend::cuda::DeviceClock::enter(it, activity) }
    fn close(it: &mut backend::cuda::DeviceClock) -> Result<(), backend::BackendError> { backend::cuda::DeviceClock::close(it) }
    fn read(it: &mut backend::cuda::DeviceClock, timeline: &mut timing::Timeline) -> bool { backend::cuda::DeviceClock::read(it, timeline) }
    fn traits(it: backend::cuda::DeviceClock) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod conformance_failure_struct {
    use super::*;
    fn fields(it: conformance::Failure) {
        let _: &'static str = it.check;
        let _: String = it.cause;
    }
    fn traits(it: conformance::Failure) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

fn conformance_check(factory: impl backend::BackendFactory + Clone, tolerance: f32) -> Result<(), conformance::Failure> { stepwatch::conformance::check(factory, tolerance) }
fn conformance_check_sharding(whole: impl backend::BackendFactory, sharded: impl backend::BackendFactory, tolerance: f32) -> Result<(), conformance::Failure> { stepwatch::conformance::check_sharding(whole, sharded, tolerance) }
fn hub_fetch(id: &str, ranks: usize) -> Result<PathBuf, ModelError> { stepwatch::hub::fetch(id, ranks) }

mod monitor_critical_path_struct {
    use super::*;
    fn iter(it: &monitor::CriticalPath) -> impl Iterator<Item = (&'static str, u64)> + use<> { monitor::CriticalPath::iter(it) }
    fn total_ns(it: &monitor::CriticalPath) -> u64 { monitor::CriticalPath::total_ns(it) }
    fn get(it: &monitor::CriticalPath, name: &str) -> u64 { monitor::CriticalPath::get(it, name) }
    fn traits(it: monitor::CriticalPath) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize { it }
}

mod monitor_load_struct {
    use super::*;
    fn fields(it: monitor::Load) {
        let _: usize = it.running;
        let _: usize = it.waiting;
        let _: f64 = it.kv_usage;
        let _: f64 = it.state_usage;
    }
    fn traits(it: monitor::Load) -> impl Clone + Copy + Debug + Default + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize { it }
}

mod monitor_monitor_error_enum {
    use super::*;
    fn variants(it: monitor::MonitorError) {
        match it {
            monitor::MonitorError::DuplicateSlo(a) => { let _: &'static str = a; }
            monitor::MonitorError::NoCapacity => {}
            monitor::MonitorError::HdrLog { path, cause } => { let _: PathBuf = path; let _: std::io::Error = cause; }
            _ => {}
        }
    }
    fn traits(it: monitor::MonitorError) -> impl Debug + Display + Error + Send + Sync + Unpin { it }
}

mod monitor_outcome_enum {
    use super::*;
    fn variants(it: monitor::Outcome) {
        match it {
            monitor::Outcome::Stop => {}
            monitor::Outcome::Length => {}
            monitor::Outcome::Cancelled => {}
            monitor::Outcome::Rejected => {}
            monitor::Outcome::Invalid => {}
            monitor::Outcome::Error => {}
            _ => {}
        }
    }
    fn traits(it: monitor::Outcome) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_overview_struct {
    use super::*;
    fn finding(it: &monitor::Overview) -> &str { monitor::Overview::finding(it) }
    fn traits(it: monitor::Overview) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize { it }
}

mod monitor_rank_record_struct {
    use super::*;
    fn fields(it: monitor::RankRecord) {
        let _: usize = it.rank;
        let _: u64 = it.forward_ns;
        let _: u64 = it.wait_ns;
        let _: u64 = it.blame_ns;
        let _: Option<Snapshot> = it.profile;
    }
    fn traits(it: monitor::RankRecord) -> impl Clone + Copy + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize { it }
}

mod monitor_request_log_struct {
    use super::*;
    fn admitted(it: &mut monitor::RequestLog, at: Instant, prompt_tokens: usize, cached_tokens: usize) { monitor::RequestLog::admitted(it, at, prompt_tokens, cached_tokens) }
    fn token(it: &mut monitor::RequestLog, at: Instant) { monitor::RequestLog::token(it, at) }
    fn finish(it: monitor::RequestLog, outcome: monitor::Outcome, at: Instant) { monitor::RequestLog::finish(it, outcome, at) }
    fn traits(it: monitor::RequestLog) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_slo_struct {
    use super::*;
    fn traits(it: monitor::Slo) -> impl Clone + Copy + Debug + Display + FromStr<Err = monitor::SloError> + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_slo_error_struct {
    use super::*;
    fn traits(it: monitor::SloError) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_step_clock_struct {
    use super::*;
    fn dispatched(it: &mut monitor::StepClock<'_>) { monitor::StepClock::dispatched(it) }
    fn replied(it: &mut monitor::StepClock<'_>) { monitor::StepClock::replied(it) }
    fn extracted_logits(it: &mut monitor::StepClock<'_>) { monitor::StepClock::extracted_logits(it) }
    fn sampled(it: &mut monitor::StepClock<'_>) { monitor::StepClock::sampled(it) }
    fn finish(it: monitor::StepClock<'_>) { monitor::StepClock::finish(it) }
    fn traits<'a>(it: monitor::StepClock<'a>) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod monitor_step_record_struct {
    use super::*;
    fn fields(it: monitor::StepRecord) {
        let _: u64 = it.step;
        let _: timing::StepKind = it.kind;
        let _: usize = it.rows;
        let _: usize = it.tokens;
        let _: DecodeStepTiming = it.timing;
        let _: u64 = it.wall_ns;
        let _: monitor::CriticalPath = it.critical_path;
        let _: Vec<monitor::RankRecord> = it.ranks;
        let _: Instant = it.started;
    }
    fn traits(it: monitor::StepRecord) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize { it }
}

mod monitor_step_recorder_struct {
    use super::*;
    fn start(it: &monitor::StepRecorder, report: timing::StepReport) -> monitor::StepClock<'_> { monitor::StepRecorder::start(it, report) }
    fn record(it: &monitor::StepRecorder, report: timing::StepReport) { monitor::StepRecorder::record(it, report) }
    fn record_current(it: &monitor::StepRecorder, report: timing::StepReport) { monitor::StepRecorder::record_current(it, report) }
    fn set_running(it: &monitor::StepRecorder, since: Option<Instant>) { monitor::StepRecorder::set_running(it, since) }
    fn traits(it: monitor::StepRecorder) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod server_server_config_struct {
    use super::*;
    fn fields(it: server::ServerConfig) {
        let _: String = it.model_name;
        let _: String = it.model_root;
        let _: Option<String> = it.api_key;
    }
    fn new(model_name: impl Into<String>) -> server::ServerConfig { server::ServerConfig::new(model_name) }
    fn traits(it: server::ServerConfig) -> impl Clone + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

fn server_monitor_routes(monitor: Monitor) -> axum::Router { stepwatch::server::monitor_routes(monitor) }
fn server_routes(engine: Engine, tokenizer: text::Tokenizer, config: server::ServerConfig) -> axum::Router { stepwatch::server::routes(engine, tokenizer, config) }
fn server_routes_while_loading(engine: Engine, tokenizer: Arc<OnceLock<text::Tokenizer>>, config: server::ServerConfig) -> axum::Router { stepwatch::server::routes_while_loading(engine, tokenizer, config) }

mod text_detokenizer_struct {
    use super::*;
    fn new(tokenizer: &text::Tokenizer) -> text::Detokenizer { text::Detokenizer::new(tokenizer) }
    fn skip_special_tokens(it: text::Detokenizer, skips_special: bool) -> text::Detokenizer { text::Detokenizer::skip_special_tokens(it, skips_special) }
    fn push(it: &mut text::Detokenizer, id: u32) -> String { text::Detokenizer::push(it, id) }
    fn finish(it: &mut text::Detokenizer) -> String { text::Detokenizer::finish(it) }
    fn traits(it: text::Detokenizer) -> impl Clone + Debug + Send + Sync + Unpin { it }
}

mod text_text_error_enum {
    use super::*;
    fn variants(it: text::TextError) {
        match it {
            text::TextError::NoTemplate => {}
            text::TextError::Template(a) => { let _: String = a; }
            text::TextError::TooLong { tokens, context } => { let _: usize = tokens; let _: usize = context; }
            text::TextError::Encode(a) => { let _: String = a; }
            _ => {}
        }
    }
    fn traits(it: text::TextError) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod text_tokenizer_struct {
    use super::*;
    fn open(folder: impl AsRef<Path>) -> Result<text::Tokenizer, ModelError> { text::Tokenizer::open(folder) }
    fn placeholder() -> text::Tokenizer { text::Tokenizer::placeholder() }
    fn encode(it: &text::Tokenizer, text: &str, context: usize) -> Result<Vec<u32>, text::TextError> { text::Tokenizer::encode(it, text, context) }
    fn encode_chat(it: &text::Tokenizer, messages: &[serde_json::Value], variables: &serde_json::Map<String, serde_json::Value>, context: usize) -> Result<Vec<u32>, text::TextError> { text::Tokenizer::encode_chat(it, messages, variables, context) }
    fn decode(it: &text::Tokenizer, ids: &[u32]) -> String { text::Tokenizer::decode(it, ids) }
    fn token_bytes(it: &text::Tokenizer, id: u32) -> Vec<u8> { text::Tokenizer::token_bytes(it, id) }
    fn token_id(it: &text::Tokenizer, entry: &str) -> Option<u32> { text::Tokenizer::token_id(it, entry) }
    fn stop_tokens(it: &text::Tokenizer) -> &[u32] { text::Tokenizer::stop_tokens(it) }
    fn default_sampling(it: &text::Tokenizer) -> &backend::Sampling { text::Tokenizer::default_sampling(it) }
    fn default_max_tokens(it: &text::Tokenizer) -> Option<usize> { text::Tokenizer::default_max_tokens(it) }
    fn traits(it: text::Tokenizer) -> impl Clone + Debug + Send + Sync + Unpin { it }
}

mod timing_activity_enum {
    use super::*;
    fn variants(it: timing::Activity) {
        match it {
            timing::Activity::Phase(a) => { let _: Phase = a; }
            timing::Activity::Forward => {}
            timing::Activity::Gather => {}
            timing::Activity::Logits => {}
            timing::Activity::Sample => {}
            _ => {}
        }
    }
    fn is_forward(it: timing::Activity) -> bool { timing::Activity::is_forward(it) }
    fn is_collective(it: timing::Activity) -> bool { timing::Activity::is_collective(it) }
    fn name(it: timing::Activity) -> &'static str { timing::Activity::name(it) }
    fn traits(it: timing::Activity) -> impl Clone + Copy + Debug + Display + Eq + From<Phase> + Hash + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod timing_rank_recorder_struct {
    use super::*;
    fn record(it: &timing::RankRecorder, step: u64, timeline: &mut timing::Timeline) { timing::RankRecorder::record(it, step, timeline) }
    fn traits(it: timing::RankRecorder) -> impl Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod timing_span_struct {
    use super::*;
    fn fields(it: timing::Span) {
        let _: timing::Activity = it.activity;
        let _: u64 = it.ns;
        let timing::Span { activity: _, ns: _ } = it;
    }
    fn traits(it: timing::Span) -> impl Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod timing_step_kind_enum {
    use super::*;
    fn variants(it: timing::StepKind) {
        match it {
            timing::StepKind::Decode => {}
            timing::StepKind::Prefill => {}
            timing::StepKind::Mixed => {}
        }
    }
    const _: [timing::StepKind; 3] = timing::StepKind::ALL;
    fn name(it: timing::StepKind) -> &'static str { timing::StepKind::name(it) }
    fn traits(it: timing::StepKind) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize + serde::de::DeserializeOwned { it }
}

mod timing_step_report_struct {
    use super::*;
    fn fields(it: timing::StepReport) {
        let _: u64 = it.step;
        let _: timing::StepKind = it.kind;
        let _: usize = it.rows;
        let _: usize = it.tokens;
        let _: Instant = it.started;
        let _: u64 = it.prep_ns;
        let _: bool = it.prep_hidden;
        let _: u64 = it.round_trip_ns;
        let _: u64 = it.host_logits_ns;
        let _: u64 = it.host_sample_ns;
        let _: u64 = it.wall_ns;
    }
    fn new(step: u64, kind: timing::StepKind, rows: usize, tokens: usize) -> timing::StepReport { timing::StepReport::new(step, kind, rows, tokens) }
    fn traits(it: timing::StepReport) -> impl Clone + Copy + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod timing_timeline_struct {
    use super::*;
    fn new(profiling: bool) -> timing::Timeline { timing::Timeline::new(profiling) }
    fn is_profiling(it: &timing::Timeline) -> bool { timing::Timeline::is_profiling(it) }
    fn enter(it: &mut timing::Timeline, activity: impl Into<timing::Activity>) { timing::Timeline::enter(it, activity) }
    fn close(it: &mut timing::Timeline) { timing::Timeline::close(it) }
    fn add(it: &mut timing::Timeline, activity: impl Into<timing::Activity>, ns: u64) { timing::Timeline::add(it, activity, ns) }
    fn spans(it: &timing::Timeline) -> &[timing::Span] { timing::Timeline::spans(it) }
    fn forward_ns(it: &timing::Timeline) -> u64 { timing::Timeline::forward_ns(it) }
    fn snapshot(it: &timing::Timeline) -> Option<Snapshot> { timing::Timeline::snapshot(it) }
    fn clear(it: &mut timing::Timeline) { timing::Timeline::clear(it) }
    fn traits(it: timing::Timeline) -> impl Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

mod timing_unknown_phase_struct {
    use super::*;
    fn traits(it: timing::UnknownPhase) -> impl Clone + Debug + Display + Error + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe { it }
}

fn timing_profiling_from_env() -> Option<bool> { stepwatch::timing::profiling_from_env() }
