"""Where vLLM's models compute their logits, their attention and their collectives."""

from typing import Any

from .._plugin.layers import Layer, find_layers
from .._plugin.marks import RankMarks
from ._engine import Instrument, is_on_cpu

# Each communicator has only some of these.
COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gatherv",
    "all_to_all_single",
    "custom_all_gather",
    "custom_reduce_scatter",
    "gather",
    "reduce_scatter",
    "reduce_scatterv",
    "reduce_scatterv_into_output",
)
EXPERT_COLLECTIVES = ("dispatch", "dispatch_router_logits", "combine", "combine_into_output")
# Other backends, such as DeepEP, are called by the experts' kernel and not through the communicator.
COMMUNICATOR_BACKENDS = ("allgather_reducescatter", "naive")
EXPERTS_KERNEL = "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernelModularImpl"
# What the operations for Gated DeltaNet call on a GPU. The second calls the first for some batches.
LINEAR_ATTENTION = ("_forward_core", "_forward_core_fused_norm_packed")


def attach(worker: Any, marks: RankMarks) -> None:
    config = worker.vllm_config
    model = worker.get_model()
    # A pooling model has no logits.
    if config.model_config.runner_type != "pooling":
        marks.watch_logits(Instrument("the logits' time"), model, "compute_logits")
    collectives = Instrument("collectives")
    phases = Instrument("the layers' phases")
    in_python = is_on_cpu() and not config.compilation_config.mode
    if not in_python:
        # A model may be compiled whole. vLLM then skips its `forward`, but takes a cache key and globals from it.
        marks.watch_forward(collectives, type(model), "__call__")
    collectives.run(_watch_collectives, config, marks, collectives)
    if collectives.works:
        phases.run(_watch_layers, config, model, marks, phases, in_python)


def _watch_collectives(config: Any, marks: RankMarks, instrument: Instrument) -> None:
    from vllm.distributed.parallel_state import get_ep_group, get_tp_group

    parallel = config.parallel_config
    if parallel.use_ubatching:
        raise RuntimeError("microbatches run on several threads at once")
    group = get_tp_group()
    if group.world_size > 1:
        if config.compilation_config.mode and not group.use_custom_op_call:
            raise RuntimeError("torch.compile would trace into the collectives")
        # The communicator runs inside an opaque operation, so on a GPU these marks are captured with the graph.
        for method in COLLECTIVES:
            if method == "all_reduce" or hasattr(group.device_communicator, method):
                marks.watch_collective(instrument, group.device_communicator, method)
        # Importing FlashInfer initialises CUDA. vLLM looks this function up at each call, and fuses a norm into it.
        if not is_on_cpu():
            fused = Instrument("fused all-reduces")
            marks.watch_collective(fused, fused.find("flashinfer.comm"), "allreduce_fusion")
    if parallel.data_parallel_size > 1:
        for method in EXPERT_COLLECTIVES:
            marks.watch_collective(instrument, get_ep_group().device_communicator, method, across_replicas=True)
        if parallel.enable_expert_parallel and parallel.all2all_backend not in COMMUNICATOR_BACKENDS:
            for method in ("_prepare", "_finalize"):
                marks.watch_collective(instrument, instrument.find(EXPERTS_KERNEL), method, across_replicas=True)


def _watch_layers(config: Any, model: Any, marks: RankMarks, instrument: Instrument, in_python: bool) -> None:
    decoder, layers = find_layers(model, config.model_config.hf_text_config.num_hidden_layers)
    if in_python:
        marks.watch_modules(instrument, decoder, layers)
    else:
        tensor_parallel = config.parallel_config.tensor_parallel_size > 1
        marks.watch_attention(instrument, layers, _attention_methods, tensor_parallel=tensor_parallel)


def _attention_methods(layer: Layer) -> list[tuple[object, str]]:
    if layer.phase == "linear_attn":
        found = [(layer.mixer, method) for method in LINEAR_ATTENTION if hasattr(layer.mixer, method)]
        if is_on_cpu() or not found:
            raise LookupError(f"no operation of {type(layer.mixer).__name__} can be marked on this device")
        return found
    modules = [module for module in layer.mixer.modules() if hasattr(module, "impl")]
    if len(modules) != 1:
        raise LookupError(f"a layer has {len(modules)} attention operations")
    # Latent attention has a method of its own around the backend's.
    return [(modules[0], "forward_impl") if hasattr(modules[0], "forward_impl") else (modules[0].impl, "forward")]
