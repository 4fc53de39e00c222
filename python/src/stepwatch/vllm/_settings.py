"""The settings that decide vLLM's speed, by the names of its flags."""

from typing import Any

from .._plugin.settings import read_settings

# Each flag's place in vLLM's configuration.
FLAGS = {
    "max-num-seqs": "scheduler_config.max_num_seqs",
    "max-num-batched-tokens": "scheduler_config.max_num_batched_tokens",
    "long-prefill-token-threshold": "scheduler_config.long_prefill_token_threshold",
    "enable-chunked-prefill": "scheduler_config.enable_chunked_prefill",
    "async-scheduling": "scheduler_config.async_scheduling",
    "max-model-len": "model_config.max_model_len",
    "dtype": "model_config.dtype",
    "quantization": "model_config.quantization",
    "enforce-eager": "model_config.enforce_eager",
    "gpu-memory-utilization": "cache_config.gpu_memory_utilization",
    "kv-cache-memory-bytes": "cache_config.kv_cache_memory_bytes",
    "num-gpu-blocks-override": "cache_config.num_gpu_blocks_override",
    "enable-prefix-caching": "cache_config.enable_prefix_caching",
    "kv-cache-dtype": "cache_config.cache_dtype",
    "block-size": "cache_config.block_size",
    "tensor-parallel-size": "parallel_config.tensor_parallel_size",
    "pipeline-parallel-size": "parallel_config.pipeline_parallel_size",
    "data-parallel-size": "parallel_config.data_parallel_size",
    "enable-expert-parallel": "parallel_config.enable_expert_parallel",
    "distributed-executor-backend": "parallel_config.distributed_executor_backend",
    "api-server-count": "parallel_config._api_process_count",
    "attention-backend": "attention_config.backend",
    "compilation-config.mode": "compilation_config.mode",
    "compilation-config.cudagraph_mode": "compilation_config.cudagraph_mode",
    "max-cudagraph-capture-size": "compilation_config.max_cudagraph_capture_size",
    "speculative-config.method": "speculative_config.method",
    "speculative-config.num_speculative_tokens": "speculative_config.num_speculative_tokens",
}

# This flag is None unless it was given, and its default depends on other settings.
DEFAULTS = {"gpu-memory-utilization": "cache_config.resolved_gpu_memory_utilization"}


def settings(config: Any) -> dict[str, str]:
    return read_settings(config, DEFAULTS) | read_settings(config, FLAGS)
