"""A plugin that lets SGLang's CUDA wheel run on several CPU ranks, with real faults that a request's `rid` asks for.

`mlp:RANK:SECONDS` delays that rank's first MLP in each of the request's steps. `gc:RANK:SECONDS` collects garbage in
its scheduler for that long, and `crash:RANK:0` raises there, in the request's prefill.

With CPU_ENGINE_SAMPLED set, the ranks make the marks that they would make on a GPU.
"""

import os
import sys
import time
from typing import Any

from cpu_platform.faults import collect_garbage
from stepwatch.sglang._ranks import RankWatch


def register() -> None:
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # Data-parallel attention pads its batches with this length, which only the backend for AMX gives.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    group = "sglang.srt.distributed.parallel_state.init_model_parallel_group"
    HookRegistry.register(group, without_nccl, HookType.AROUND)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.run_batch", run_with_faults, HookType.AROUND)
    if "CPU_ENGINE_SAMPLED" in os.environ:
        RankWatch._runs_uncompiled_on_cpu = lambda _: False


def without_nccl(init_group: Any, *args: Any, **kwargs: Any) -> Any:
    """The wheel would load NCCL for every group of several ranks."""
    return init_group(*args, **kwargs | {"use_pynccl": False})


def run_with_faults(run_batch: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    rids = [request.rid.split(":") for request in batch.reqs if request.rid.count(":") == 2]
    faults = {kind: float(seconds) for kind, rank, seconds in rids if int(rank) == scheduler.tp_group.rank_in_group}
    if "gc" in faults and batch.forward_mode.is_extend():
        collect_garbage(faults["gc"])
    if "crash" in faults:
        raise RuntimeError("a request asked for a crash")
    if "mlp" not in faults:
        return run_batch(scheduler, batch, *args, **kwargs)
    mlp = scheduler.tp_worker.model_runner.model.model.layers[0].mlp
    with mlp.register_forward_pre_hook(lambda *_: time.sleep(faults["mlp"])):
        return run_batch(scheduler, batch, *args, **kwargs)
