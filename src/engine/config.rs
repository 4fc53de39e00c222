//! An engine's settings, and its limits once the model has loaded.

use std::sync::Arc;
use std::time::Duration;

use stepwatch_timing::{Indicator, MonitorConfig, Nanos, Settings, Tier, profiling_from_env};

use super::error::EngineError;
use crate::backend::{BackendInfo, Fault, MAX_DEPTH, Memory, PAGE_TOKENS, RankSetup};
use crate::config_error::ConfigError;
use crate::scheduler::{Limits, Policy, PriorityPolicy, SloPolicy, SloTargets};

/// An engine's settings. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineConfig {
    /// The most requests that run at once, and no more than `step_tokens`. Default 64.
    pub max_batch: usize,
    /// The most tokens in a step. Fewer keep decode smoother during a long prefill, and more finish
    /// prefills sooner. Default 512.
    pub step_tokens: usize,
    /// The longest prompt plus output. By default the model's.
    pub max_context: Option<usize>,
    /// How many tokens the KV cache holds. By default the backend decides.
    pub kv_tokens: Option<usize>,
    /// How many requests may be open beyond `max_batch`. Default 1,024.
    pub max_queue: usize,
    /// Whether prompts reuse what earlier ones computed. On by default.
    pub prefix_cache: bool,
    /// Whether phases are timed. Off by default, unless `SMILE_DECODE_PROFILE=1`.
    pub profile: bool,
    /// How long a step may go with no rank passing a phase boundary before it is a hang. Default 30 s.
    /// A rebuild of the ranks may make no progress for this long, plus three times the first load.
    pub step_timeout: Duration,
    /// How often in ten minutes the ranks are rebuilt before the engine gives up. Default 5.
    pub max_restarts: usize,
    /// Whether steps are planned so that the SLOs in `monitor.slos` hold. Otherwise they are only counted.
    pub hold_slos: bool,
    /// With `hold_slos`: whether a request that cannot meet its `ttft` is refused, rather than served late.
    /// Submitting then waits for the step loop's decision, which takes up to 25 ms.
    pub shed: bool,
    /// Has every decode row draft up to this many tokens, at most 15, whether or not that pays. It is for tests and
    /// measurements. By default the scheduler chooses each row's depth.
    pub draft_depth: Option<usize>,
    /// Faults to inject.
    pub faults: Vec<Fault>,
    /// Metrics, SLOs and logs.
    pub monitor: MonitorConfig,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            max_batch: 64,
            step_tokens: 512,
            max_context: None,
            kv_tokens: None,
            max_queue: 1024,
            prefix_cache: true,
            profile: profiling_from_env().unwrap_or(false),
            step_timeout: Duration::from_secs(30),
            max_restarts: 5,
            hold_slos: false,
            shed: false,
            draft_depth: None,
            faults: Vec::new(),
            monitor: MonitorConfig::default(),
        }
    }
}

impl EngineConfig {
    pub(super) fn checked(mut self, ranks: usize) -> Result<Self, ConfigError> {
        // The upper limits are far beyond real use, and keep every size and index from overflowing.
        let sizes = [
            ("ranks", Some(ranks), 1..=1 << 10),
            ("max_batch", Some(self.max_batch), 1..=1 << 16),
            ("step_tokens", Some(self.step_tokens), 1..=1 << 20),
            ("max_context", self.max_context, 2..=1 << 30),
            ("kv_tokens", self.kv_tokens, 1..=1 << 30),
            ("draft_depth", self.draft_depth, 0..=MAX_DEPTH),
        ];
        for (name, size, allowed) in sizes {
            if let Some(size) = size.filter(|size| !allowed.contains(size)) {
                let (min, max) = allowed.into_inner();
                return Err(ConfigError::new(&[name], format!("{name} is {size}; it must be from {min} to {max}")));
            }
        }
        if self.step_timeout.is_zero() {
            return Err(ConfigError::new(&["step_timeout"], "step_timeout must be more than 0"));
        }
        if let Some(rank) = self.faults.iter().filter_map(Fault::rank).find(|&rank| rank >= ranks) {
            let last = ranks - 1;
            return Err(ConfigError::new(
                &["faults"],
                format!("a fault names rank {rank}, but ranks run from 0 to {last}"),
            ));
        }
        if self.hold_slos && self.monitor.slos.iter().all(|slo| slo.indicator() == Indicator::Step) {
            return Err(ConfigError::new(
                &["hold_slos", "slos"],
                "hold_slos needs an SLO on ttft, itl, tpot or e2e in slos",
            ));
        }
        if self.shed && !(self.hold_slos && self.tightest_ttft().is_finite()) {
            return Err(ConfigError::new(
                &["shed", "hold_slos", "slos"],
                "shed needs hold_slos, and an SLO on ttft or e2e in slos",
            ));
        }
        self.max_batch = self.max_batch.min(self.step_tokens);
        Ok(self)
    }

    pub(super) fn rank_setup(&self, rank: usize, ranks: usize, is_rebuild: bool) -> RankSetup {
        RankSetup {
            rank,
            ranks,
            max_batch: self.max_batch,
            step_tokens: self.step_tokens,
            max_context: self.max_context,
            kv_tokens: self.kv_tokens,
            prefix_cache: self.prefix_cache,
            profile: self.profile,
            is_rebuild,
            faults: self.faults.clone(),
            progress: Arc::default(),
        }
    }

    /// The SLOs that the scheduler must meet for a request of `tier`.
    pub(super) fn slo_targets(&self, tier: Tier) -> SloTargets {
        let is_known = self.monitor.all_tiers().contains(&tier);
        let targets = SloTargets::of(if is_known { tier } else { Tier::default() }, &self.monitor.slos);
        // Drafts keep within an `itl` under either policy.
        if self.hold_slos { targets } else { SloTargets { itl: targets.itl, ..SloTargets::default() } }
    }

    pub(super) fn policy(&self) -> Box<dyn Policy> {
        if self.hold_slos {
            Box::new(SloPolicy::new(self.tightest_ttft(), self.shed))
        } else {
            Box::new(PriorityPolicy)
        }
    }

    fn tightest_ttft(&self) -> Nanos {
        self.monitor.all_tiers().into_iter().map(|tier| self.slo_targets(tier).ttft).fold(Nanos::INFINITY, Nanos::min)
    }

    /// The settings in force, under the names of their flags.
    pub(super) fn settings(&self, info: &EngineInfo) -> Settings {
        let counts = [
            ("max-batch", self.max_batch),
            ("step-tokens", self.step_tokens),
            ("max-queue", self.max_queue),
            ("max-context", info.max_context),
            ("kv-tokens", info.kv_tokens),
            ("tp", info.ranks.len()),
        ];
        let counts = counts.into_iter().map(|(flag, count)| (flag.to_owned(), count.to_string()));
        let switches = [("hold-slos", self.hold_slos), ("shed", self.shed), ("no-prefix-cache", !self.prefix_cache)];
        counts.chain(switches.map(|(flag, is_on)| (flag.to_owned(), is_on.to_string()))).collect()
    }

    pub(super) fn limits(&self, info: &EngineInfo) -> Limits {
        Limits {
            max_batch: self.max_batch,
            step_tokens: self.step_tokens,
            vocab_size: info.vocab_size,
            memory: info.memory,
            prefix_cache: self.prefix_cache,
            drafters: info.ranks[0].drafters,
            draft_depth: self.draft_depth,
        }
    }
}

/// What a loaded engine can take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineInfo {
    /// Token ids run from 0 to this, exclusive.
    pub vocab_size: usize,
    /// The longest prompt plus output.
    pub max_context: usize,
    /// How many tokens all running requests can hold together.
    pub kv_tokens: usize,
    /// How many requests can be open at once: `max_batch` and `max_queue` together.
    pub max_requests: usize,
    /// Each rank's device, memory and capabilities.
    pub ranks: Vec<BackendInfo>,
    /// The smallest of the ranks' pools.
    pub(crate) memory: Memory,
}

impl EngineInfo {
    /// The longest prompt plus output that both the context and the KV cache can hold.
    pub fn max_model_len(&self) -> usize {
        self.max_context.min(self.kv_tokens)
    }

    pub(super) fn new(ranks: Vec<BackendInfo>, config: &EngineConfig) -> Result<Self, EngineError> {
        let first = &ranks[0];
        let memory = ranks.iter().try_fold(first.memory, |memory, rank| memory.common(rank.memory));
        let terms = |rank: &BackendInfo| (rank.vocab_size, rank.max_context, rank.overlaps);
        let Some(memory) = memory.filter(|_| ranks.iter().all(|rank| terms(rank) == terms(first))) else {
            return Err(EngineError::Load("the ranks differ in vocabulary, context, overlap or paging".to_owned()));
        };
        let mut max_context = config.max_context.unwrap_or(first.max_context);
        if max_context > first.max_context {
            let cause = format!("max_context is {max_context}, but the model takes {} tokens", first.max_context);
            return Err(ConfigError::new(&["max_context"], cause).into());
        }
        let kv_tokens =
            memory.pages().map_or(max_context.saturating_mul(config.max_batch), |pages| pages * PAGE_TOKENS);
        // If the user set neither the context nor the pool, the context is cut to what the pool can hold.
        let is_left_to_us = config.max_context.is_none() && config.kv_tokens.is_none();
        if is_left_to_us && kv_tokens < max_context {
            tracing::warn!("the KV cache has memory for {kv_tokens} tokens, so the context is cut from {max_context}");
            max_context = kv_tokens;
        }
        let max_requests = config.max_batch.saturating_add(config.max_queue);
        Ok(Self { vocab_size: first.vocab_size, max_context, kv_tokens, max_requests, ranks, memory })
    }
}
