"""The settings that decide SGLang's speed, by the names of its flags."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from .._plugin.settings import read_settings

# SGLang's configuration has each of these under the flag's own name.
FLAGS = (
    "max-running-requests",
    "max-queued-requests",
    "chunked-prefill-size",
    "max-prefill-tokens",
    "enable-mixed-chunk",
    "schedule-policy",
    "schedule-conservativeness",
    "disable-overlap-schedule",
    "stream-interval",
    "context-length",
    "dtype",
    "quantization",
    "max-total-tokens",
    "mem-fraction-static",
    "disable-radix-cache",
    "kv-cache-dtype",
    "page-size",
    "tp-size",
    "pp-size",
    "dp-size",
    "attn-dp-size",
    "ep-size",
    "tokenizer-worker-num",
    "attention-backend",
    "enable-torch-compile",
    "speculative-algorithm",
    "speculative-num-draft-tokens",
)
GRAPH_FLAGS = {
    "cuda-graph-backend-decode": "graphs.decode.backend",
    "cuda-graph-backend-prefill": "graphs.prefill.backend",
    "cuda-graph-max-bs-decode": "graphs.decode.max_bs",
}


def settings(scheduler: Any, context: Any) -> dict[str, str]:
    values = {"graphs": context.get_exec().graph.cuda_graph_config}
    for flag in FLAGS:
        # A release may lack a flag.
        with suppress(ValueError):
            values[flag] = context.get_context().config_leaf(flag.replace("-", "_"))
    # The scheduler works these two out, and may lower the first. It divides that flag between the attention's replicas.
    values["max-running-requests"] = scheduler.max_running_requests * context.get_parallel().attn_dp_size
    values["context-length"] = scheduler.model_config.context_len
    return read_settings(SimpleNamespace(**values), {flag: flag for flag in FLAGS} | GRAPH_FLAGS)
