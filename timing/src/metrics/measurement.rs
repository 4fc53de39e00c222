//! The figures that an engine may be unable to give.

use serde::Serialize;
use serde_json::Value;

use crate::measure::Phase;

/// A group of figures that is left out, rather than shown as zero, while an engine does not give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Measurement {
    /// Each rank's forward time, and so the barrier.
    Ranks,
    /// The phases that compute.
    Phases,
    /// Time in some or all collectives, and so waiting, blame and the ranks' speeds.
    Collectives,
    /// The logits stage.
    Logits,
    /// The sampling stage.
    Sample,
    /// The drafter's time.
    DraftTime,
    /// How many tokens were drafted and accepted.
    Drafts,
    /// Requests, their tokens and their latencies.
    Requests,
    /// How many requests run and wait.
    Load,
    /// The KV cache's usage.
    KvUsage,
    /// The state slots' usage.
    StateUsage,
    /// One phase, in every layer.
    #[serde(untagged)]
    Phase(#[serde(serialize_with = "phase_name")] Phase),
}

fn phase_name<S: serde::Serializer>(phase: &Phase, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(phase)
}

impl Measurement {
    const GROUPS: [Self; 11] = [
        Self::Ranks,
        Self::Phases,
        Self::Collectives,
        Self::Logits,
        Self::Sample,
        Self::DraftTime,
        Self::Drafts,
        Self::Requests,
        Self::Load,
        Self::KvUsage,
        Self::StateUsage,
    ];

    /// Every figure.
    pub fn all() -> Vec<Self> {
        Self::GROUPS.into_iter().chain(Phase::all().map(Self::Phase)).collect()
    }

    /// Takes this figure out of a serialised [`StepRecord`](crate::StepRecord).
    pub fn remove_from_step(self, step: &mut Value) {
        if let Some(path) = step["critical_path"].as_object_mut() {
            path.retain(|part, _| !self.covers_part(part));
        }
        let is_covered = |key: &str| key.strip_suffix("_ns").is_some_and(|stage| self.covers_part(stage));
        let blank = |times: &mut Value| {
            let covered = times.as_object_mut().into_iter().flatten().filter(|(key, _)| is_covered(key));
            covered.for_each(|(_, value)| *value = Value::Null);
        };
        blank(step);
        blank(&mut step["profile"]);
        for rank in step["ranks"].as_array_mut().into_iter().flatten() {
            blank(&mut rank["profile"]);
            if self == Self::Collectives {
                rank["wait_ns"] = Value::Null;
                rank["blame_ns"] = Value::Null;
            }
        }
    }

    /// Whether a value of the label `phase`, `stage` or `series` is of this figure.
    pub(crate) fn covers_part(self, name: &str) -> bool {
        match self {
            Self::Ranks => ["slowest_rank", "tp_barrier", "barrier"].contains(&name),
            Self::Phases => name.parse().is_ok_and(|phase: Phase| phase != Phase::Nccl),
            Self::Phase(phase) => name == phase.name(),
            Self::Logits => name == "logits",
            Self::Sample => name == "sample",
            Self::DraftTime => name == "draft",
            Self::Requests => ["ttft", "itl", "tpot", "e2e", "queue"].contains(&name),
            Self::Collectives | Self::Drafts | Self::Load | Self::KvUsage | Self::StateUsage => false,
        }
    }

    /// The metric families that are wholly of this figure, without their prefix.
    pub(crate) fn families(self) -> &'static [&'static str] {
        match self {
            Self::Ranks => &["slowest_rank_seconds", "tp_barrier_seconds"],
            Self::Phases => &["phase_max_seconds", "delta_phase_max_seconds", "rank_phase_seconds_total"],
            Self::Collectives => &["rank_wait_seconds_total", "rank_blame_seconds_total", "rank_speed_ratio"],
            Self::Logits | Self::Sample | Self::DraftTime | Self::Phase(_) => &[],
            Self::Drafts => &["draft_tokens_total", "accepted_tokens_total"],
            Self::Requests => &[
                "time_to_first_token_seconds",
                "inter_token_latency_seconds",
                "time_per_output_token_seconds",
                "request_seconds",
                "queue_seconds",
                "requests_total",
                "request_part_seconds_total",
                "prompt_tokens_total",
                "cached_prompt_tokens_total",
                "generated_tokens_total",
                "preemptions_total",
            ],
            Self::Load => &["requests_running", "requests_waiting"],
            Self::KvUsage => &["kv_cache_usage_ratio"],
            Self::StateUsage => &["state_slots_usage_ratio"],
        }
    }
}
