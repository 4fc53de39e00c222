//! The same values under vLLM's names, for dashboards and routers that expect them.

use std::collections::HashMap;

use prometheus::core::Desc;
use prometheus::proto::{LabelPair, MetricFamily};

use super::label;

const MODEL_LABEL: &str = "model_name";

/// Ours, and theirs. Two have a second name, which older vLLM releases used.
const ALIASES: [(&str, &str); 17] = [
    ("stepwatch_requests_running", "vllm:num_requests_running"),
    ("stepwatch_requests_waiting", "vllm:num_requests_waiting"),
    ("stepwatch_kv_cache_usage_ratio", "vllm:kv_cache_usage_perc"),
    ("stepwatch_kv_cache_usage_ratio", "vllm:gpu_cache_usage_perc"),
    ("stepwatch_time_to_first_token_seconds", "vllm:time_to_first_token_seconds"),
    ("stepwatch_inter_token_latency_seconds", "vllm:inter_token_latency_seconds"),
    ("stepwatch_inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
    ("stepwatch_time_per_output_token_seconds", "vllm:request_time_per_output_token_seconds"),
    ("stepwatch_request_seconds", "vllm:e2e_request_latency_seconds"),
    ("stepwatch_queue_seconds", "vllm:request_queue_time_seconds"),
    ("stepwatch_prompt_tokens_total", "vllm:prompt_tokens_total"),
    ("stepwatch_generated_tokens_total", "vllm:generation_tokens_total"),
    ("stepwatch_prompt_tokens_total", "vllm:prefix_cache_queries_total"),
    ("stepwatch_cached_prompt_tokens_total", "vllm:prefix_cache_hits_total"),
    ("stepwatch_requests_total", "vllm:request_success_total"),
    ("stepwatch_kv_cache_info", "vllm:cache_config_info"),
    ("stepwatch_preemptions_total", "vllm:num_preemptions_total"),
];

/// Our outcomes that vLLM counts as finished, and its reasons for them.
const REASONS: [(&str, &str); 4] = [("stop", "stop"), ("length", "length"), ("cancelled", "abort"), ("error", "error")];
const OUTCOME: &str = "outcome";
const REASON: &str = "finished_reason";

pub(crate) fn descs(ours: &[Desc]) -> Vec<Desc> {
    let aliases = ALIASES.into_iter().filter_map(|(name, alias)| {
        let ours = ours.iter().find(|ours| ours.fq_name == name)?;
        let labels =
            ours.variable_labels.iter().map(|label| label.replace(OUTCOME, REASON)).chain([MODEL_LABEL.into()]);
        Desc::new(alias.into(), ours.help.clone(), labels.collect(), HashMap::new()).ok()
    });
    aliases.collect()
}

pub(crate) fn families(ours: &[MetricFamily], model: &str) -> Vec<MetricFamily> {
    let theirs = |pair: &LabelPair| match pair.name() {
        OUTCOME => {
            REASONS.iter().find(|(outcome, _)| pair.value() == *outcome).map(|(_, reason)| label(REASON, reason))
        }
        _ => Some(pair.clone()),
    };
    let aliases = ALIASES.into_iter().filter_map(|(name, alias)| {
        let mut family = ours.iter().find(|ours| ours.name() == name)?.clone();
        family.set_name(alias.into());
        family.mut_metric().retain_mut(|series| {
            let labels: Option<Vec<_>> =
                series.get_label().iter().map(theirs).chain([Some(label(MODEL_LABEL, model))]).collect();
            labels.map(|labels| series.set_label(labels)).is_some()
        });
        Some(family)
    });
    aliases.collect()
}
