//! The flags of the commands that run a model: `serve`, `generate` and `bench`.

use std::num::NonZeroUsize;

use clap::Args;
use clap::builder::BoolishValueParser;
use stepwatch::EngineConfig;
use stepwatch::backend::Fault;
use stepwatch_timing::profiling_from_env;

use super::device::Hardware;
use super::source::ModelFlags;
use super::speculation::SpeculationFlags;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub source: ModelFlags,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub speculation: SpeculationFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    /// The most sequences in a step [default: 64 when serving, else what the command needs]
    #[arg(long, env = "STEPWATCH_MAX_BATCH", visible_alias = "max-num-seqs", value_name = "N")]
    max_batch: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its answer [default: the model's]
    #[arg(long, env = "STEPWATCH_MAX_CONTEXT", visible_alias = "max-model-len", value_name = "N")]
    max_context: Option<NonZeroUsize>,

    /// Tokens that the KV cache holds [default: by the memory available]
    #[arg(long, env = "STEPWATCH_KV_TOKENS", value_name = "N")]
    kv_tokens: Option<NonZeroUsize>,

    /// The most tokens in a step; fewer keep decode smoother during a long prefill [default: 512]
    #[arg(long, env = "STEPWATCH_STEP_TOKENS", visible_alias = "max-num-batched-tokens", value_name = "N")]
    step_tokens: Option<NonZeroUsize>,

    /// Do not reuse what earlier prompts computed
    #[arg(long, env = "STEPWATCH_NO_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    no_prefix_cache: bool,

    /// Time whole steps but not their phases, as SMILE_DECODE_PROFILE=0 does
    #[arg(long, env = "STEPWATCH_NO_PROFILE", value_parser = BoolishValueParser::new())]
    no_profile: bool,

    /// Rehearse an incident: slow,rank=1,phase=mlp,us=300 or panic,rank=1,step=50 or hang,rank=1,step=50 or
    /// aggregator,step=50. Repeat the flag, or put semicolons between faults
    #[arg(long = "inject", env = "STEPWATCH_INJECT", value_name = "FAULT", value_delimiter = ';')]
    faults: Vec<Fault>,
}

impl EngineFlags {
    /// Returns `config` with each setting that a flag gave replaced.
    pub fn over(&self, mut config: EngineConfig) -> EngineConfig {
        config.max_batch = self.max_batch.map_or(config.max_batch, NonZeroUsize::get);
        config.max_context = self.max_context.map(NonZeroUsize::get).or(config.max_context);
        config.kv_tokens = self.kv_tokens.map(NonZeroUsize::get).or(config.kv_tokens);
        config.step_tokens = self.step_tokens.map_or(config.step_tokens, NonZeroUsize::get);
        config.prefix_cache &= !self.no_prefix_cache;
        config.profile = !self.no_profile && profiling_from_env().unwrap_or(true);
        config.faults.clone_from(&self.faults);
        config
    }
}

#[derive(Args)]
pub struct SloFlags {
    /// Plan steps so that the SLOs hold, rather than only count them
    #[arg(long, env = "STEPWATCH_HOLD_SLOS", value_parser = BoolishValueParser::new())]
    hold_slos: bool,

    /// With --hold-slos, refuse a request that cannot meet its ttft, rather than serve it late
    #[arg(long, env = "STEPWATCH_SHED", value_parser = BoolishValueParser::new())]
    shed: bool,
}

impl SloFlags {
    pub fn apply(&self, config: &mut EngineConfig) {
        config.hold_slos = self.hold_slos;
        config.shed = self.shed;
    }
}
