//! A recorded engine as the simulator needs it, and its own words for a change.

use anyhow::{Context, Result, ensure};
use stepwatch::backend::PAGE_TOKENS;
use stepwatch::simulator::{Overlap, Scheduling, Setup, SloTargets};
use stepwatch_timing::replay::{MAX_BATCH_FLAGS, RecordedRequest, RecordedRun, STEP_TOKENS_FLAGS, StepCosts};
use stepwatch_timing::{Nanos, Outcome, Slo};

use super::change::{Assignment, Change, KV_BYTES_FLAG, KV_FLAGS, Setting};
use crate::analysis::spread::quantile;

/// Prefixes are taken to be shared in the KV cache if this much of all prompts was cached.
const MIN_CACHED_SHARE: f64 = 0.1;

/// Whose flags and whose way of scheduling an engine has. It indexes the lists of flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Stepwatch,
    Vllm,
    Sglang,
    Other,
}

impl Family {
    fn of(run: &RecordedRun) -> Self {
        let has_flag = |family: Self| run.settings.contains_key(MAX_BATCH_FLAGS[family as usize]);
        match run.software.split(' ').next() {
            Some("stepwatch") => Self::Stepwatch,
            Some("vllm") => Self::Vllm,
            Some("sglang") => Self::Sglang,
            _ => [Self::Vllm, Self::Sglang].into_iter().find(|&family| has_flag(family)).unwrap_or(Self::Other),
        }
    }

    fn flag(self, flags: [&'static str; 3]) -> &'static str {
        flags.get(self as usize).unwrap_or(&flags[0])
    }
}

/// One run of one engine.
pub struct Engine {
    pub run: RecordedRun,
    pub costs: StepCosts,
    pub family: Family,
    /// From the end of a request's intake until an idle engine begins its step.
    pub handover: Nanos,
    /// From the end of a step until its tokens have been handed on.
    pub delivery: Nanos,
    /// The share of all prompt tokens that came from the prefix cache.
    pub cached_share: f64,
}

impl Engine {
    /// `requests` are its own, in order of arrival.
    pub fn new(run: RecordedRun, costs: StepCosts, requests: &[&RecordedRequest]) -> Self {
        let total =
            |tokens: fn(&RecordedRequest) -> usize| requests.iter().map(|&request| tokens(request)).sum::<usize>();
        let mut engine = Self {
            family: Family::of(&run),
            run,
            costs,
            handover: median_wait_when_idle(requests),
            delivery: Nanos::ZERO,
            cached_share: total(|request| request.cached_tokens) as f64
                / total(|request| request.prompt_tokens).max(1) as f64,
        };
        // Where tokens wait for the next step, the simulator adds that wait. Only the quickest deliveries are without it.
        let share = if engine.overlap() == Overlap::DeliversLate { 0.1 } else { 0.5 };
        // For a request that was cut short, the time from its last token to its end is no delivery of a token.
        let served = requests.iter().filter(|request| is_complete(request));
        let deliveries = served.map(|request| request.parts.delivery as f64).filter(|&ns| ns > 0.0);
        engine.delivery = Nanos(quantile(deliveries, share).unwrap_or(0.0));
        engine
    }

    /// The value that it ran with, if the record shows it.
    pub fn recorded(&self, setting: Setting) -> Option<f64> {
        let count = match setting {
            Setting::MaxBatch => self.first_count(&MAX_BATCH_FLAGS),
            Setting::StepTokens => self.first_count(&STEP_TOKENS_FLAGS).or_else(|| self.count("max-prefill-tokens")),
            Setting::HoldSlos => (self.family == Family::Stepwatch).then(|| self.is_on("hold-slos").into()),
            Setting::KvTokens => self.stated_kv_tokens().or(self.run.kv_tokens),
            Setting::Replicas | Setting::Rate => None,
        };
        count.map(|count| count as f64)
    }

    /// The size of its KV cache, if a flag gave it.
    pub fn stated_kv_tokens(&self) -> Option<usize> {
        let in_tokens = |flag: &str| Some(self.count(flag)?.saturating_mul(self.tokens_per_unit(flag)));
        KV_FLAGS.into_iter().find_map(in_tokens)
    }

    /// The value of `assignment` in the simulator's units.
    pub fn resolve(&self, Assignment { setting, flag, value }: &Assignment) -> Result<f64> {
        let software = &self.run.software;
        ensure!(
            *setting != Setting::HoldSlos || self.family == Family::Stepwatch,
            "hold-slos is a setting of `stepwatch serve`, and the engine in this record is {software:?}"
        );
        let value = if flag == KV_BYTES_FLAG {
            let known = self.count(KV_BYTES_FLAG).zip(self.run.kv_tokens).filter(|_| self.stated_kv_tokens().is_none());
            let (bytes, tokens) =
                known.context("the record does not say how many bytes a token takes; set kv-tokens instead")?;
            value * tokens as f64 / bytes as f64
        } else {
            value * self.tokens_per_unit(flag) as f64
        };
        Ok(value.min(*setting.limits().end()))
    }

    /// A setting's flag, and `value` in that flag's units.
    pub fn in_own_terms(&self, setting: Setting, value: f64) -> (&'static str, f64) {
        let flag = match setting {
            Setting::MaxBatch => self.family.flag(MAX_BATCH_FLAGS),
            Setting::StepTokens => self.family.flag(STEP_TOKENS_FLAGS),
            Setting::KvTokens => self.family.flag(KV_FLAGS),
            Setting::HoldSlos => return ("hold-slos", value),
            Setting::Replicas => return ("replicas", value),
            Setting::Rate => return ("rate", value),
        };
        (flag, (value / self.tokens_per_unit(flag) as f64).ceil())
    }

    /// The fewest tokens that a step can be limited to, if the batch is to stay as large as `max_batch`.
    pub fn min_step_tokens(&self, max_batch: Option<f64>) -> f64 {
        match self.family {
            _ if self.is_off("enable-chunked-prefill") => self.count("max-model-len").unwrap_or(1) as f64,
            // vLLM refuses to start with fewer, whereas ours then lowers its batch.
            Family::Vllm => max_batch.unwrap_or(1.0),
            _ => 1.0,
        }
    }

    pub fn setup(&self, change: &Change) -> Setup {
        let value = |setting: Setting| {
            let known = change.get(&setting).copied().or_else(|| self.recorded(setting));
            known.map(|value| value.min(*setting.limits().end()) as usize)
        };
        let largest = |setting: Setting| *setting.limits().end() as usize;
        // SGLang divides its batch among the replicas of its attention, and each of those is an engine here.
        let max_batch = value(Setting::MaxBatch).map(|limit| limit.div_ceil(self.count("attn-dp-size").unwrap_or(1)));
        let max_batch = max_batch.unwrap_or(*self.costs.measured_rows().end()).clamp(1, largest(Setting::MaxBatch));
        let step_tokens = value(Setting::StepTokens).unwrap_or(largest(Setting::StepTokens));
        let kv_tokens = match value(Setting::KvTokens) {
            Some(_) if self.sizes_kv_by_batch() && !change.contains_key(&Setting::KvTokens) => usize::MAX,
            Some(tokens) => (tokens as f64 * self.kv_sharing()) as usize,
            None => usize::MAX,
        };
        let scheduling = match self.family {
            Family::Stepwatch if value(Setting::HoldSlos) == Some(1) => {
                Scheduling::HoldSlos { tightest_ttft: self.tightest_ttft(), sheds: self.is_on("shed") }
            }
            Family::Stepwatch => Scheduling::Priority,
            Family::Sglang if !self.is_on("enable-mixed-chunk") => Scheduling::PrefillFirst { tokens: step_tokens },
            _ => Scheduling::FirstCome { max_chunk: self.count("long-prefill-token-threshold").unwrap_or(usize::MAX) },
        };
        Setup {
            max_batch,
            step_tokens,
            kv_tokens,
            max_queue: self.max_queue(),
            prefix_cache: !(self.is_on("no-prefix-cache")
                || self.is_off("enable-prefix-caching")
                || self.is_on("disable-radix-cache")),
            scheduling,
            overlap: self.overlap(),
        }
    }

    /// The simulator gives each request its own copy of a cached prefix, so its pool must be this many times as large.
    fn kv_sharing(&self) -> f64 {
        let sizes = self.run.kv_tokens.zip(self.stated_kv_tokens()).filter(|_| self.cached_share >= MIN_CACHED_SHARE);
        sizes.map_or(1.0, |(held, stated)| (held as f64 / stated as f64).max(1.0))
    }

    /// Left to itself, our CPU backend makes a small pool just large enough for a batch of the longest requests.
    fn sizes_kv_by_batch(&self) -> bool {
        let whole_batch = |(batch, context): (usize, usize)| batch.saturating_mul(context.div_ceil(PAGE_TOKENS));
        let pages = self.count("max-batch").zip(self.count("max-context")).map(whole_batch);
        self.family == Family::Stepwatch && pages == self.stated_kv_tokens().map(|tokens| tokens / PAGE_TOKENS)
    }

    fn overlap(&self) -> Overlap {
        if self.run.plans_ahead {
            Overlap::PlansAhead
        } else if self.is_on("async-scheduling") || self.is_off("disable-overlap-schedule") {
            // Its launches take as long as its steps, as on a CPU.
            Overlap::DeliversLate
        } else {
            Overlap::None
        }
    }

    fn max_queue(&self) -> usize {
        let stated = |flag| self.run.settings.get(flag)?.parse().ok();
        ["max-queue", "max-queued-requests"].into_iter().find_map(stated).unwrap_or(usize::MAX)
    }

    fn tightest_ttft(&self) -> Nanos {
        let slos = &self.run.slos;
        slos.iter().map(Slo::tier).map(|tier| SloTargets::of(tier, slos).ttft).fold(Nanos::INFINITY, Nanos::min)
    }

    fn tokens_per_unit(&self, flag: &str) -> usize {
        if flag == Family::Vllm.flag(KV_FLAGS) { self.count("block-size").unwrap_or(PAGE_TOKENS) } else { 1 }
    }

    /// Engines write 0 or −1 for no limit.
    fn count(&self, flag: &str) -> Option<usize> {
        self.run.settings.get(flag)?.parse().ok().filter(|&count| count > 0)
    }

    fn first_count(&self, flags: &[&str]) -> Option<usize> {
        flags.iter().find_map(|flag| self.count(flag))
    }

    fn is_on(&self, flag: &str) -> bool {
        self.run.settings.get(flag).is_some_and(|value| value == "true")
    }

    fn is_off(&self, flag: &str) -> bool {
        self.run.settings.get(flag).is_some_and(|value| value == "false")
    }
}

pub fn is_complete(request: &RecordedRequest) -> bool {
    matches!(request.outcome, Outcome::Stop | Outcome::Length)
}

/// How long the requests that found the engine idle were queued all the same.
fn median_wait_when_idle(requests: &[&RecordedRequest]) -> Nanos {
    let mut waits = Vec::new();
    let mut busy_until = Nanos(f64::NEG_INFINITY);
    for request in requests {
        let arrived = request.arrived_after(requests[0]);
        if let Some(ttft_ns) = request.ttft_ns.filter(|_| arrived >= busy_until) {
            // It may have been queued again later, while steps that left it out prefilled others.
            let parts = request.parts;
            let before_prefill =
                [parts.intake, parts.kv_transfer, parts.prefill].into_iter().fold(ttft_ns, u64::saturating_sub);
            waits.push(parts.queued.min(before_prefill) as f64);
        }
        busy_until = busy_until.max(arrived + request.e2e_ns.into());
    }
    // A lone such request is the run's first, which may have waited for the engine to warm up.
    Nanos(quantile(waits.iter().copied(), 0.5).filter(|_| waits.len() > 1).unwrap_or(0.0))
}
