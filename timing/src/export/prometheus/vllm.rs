//! The same values under vLLM's names, for dashboards and routers that expect them.

use prometheus::core::Desc;
use prometheus::proto::MetricFamily;

use super::{desc, label};

const MODEL_LABEL: &str = "model_name";

/// Ours, and theirs. Two have a second name, which older vLLM releases used.
const ALIASES: [(&str, &str); 13] = [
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
    ("stepwatch_preemptions_total", "vllm:num_preemptions_total"),
];

/// Our name for one of vLLM's. Those families have no labels.
pub(crate) fn original(alias: &str) -> Option<&'static str> {
    ALIASES.into_iter().find_map(|(ours, theirs)| (theirs == alias).then_some(ours))
}

pub(crate) fn descs(ours: &[Desc]) -> Vec<Desc> {
    let aliases = ALIASES.into_iter().filter_map(|(name, alias)| {
        ours.iter().find(|ours| ours.fq_name == name).map(|ours| desc(alias, &ours.help, MODEL_LABEL))
    });
    aliases.collect()
}

pub(crate) fn families(ours: &[MetricFamily], model: &str) -> Vec<MetricFamily> {
    let aliases = ALIASES.into_iter().filter_map(|(name, alias)| {
        let mut family = ours.iter().find(|ours| ours.name() == name)?.clone();
        family.set_name(alias.into());
        family.mut_metric().iter_mut().for_each(|metric| metric.set_label(vec![label(MODEL_LABEL, model)]));
        Some(family)
    });
    aliases.collect()
}
