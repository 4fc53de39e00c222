"""Which replica a process of SGLang belongs to, and which of its processes report."""

import importlib
from typing import Any

from .._environment import warn_once
from .._plugin import hooks
from .._plugin.identity import Identity, inherited_run


class Instrument(hooks.Instrument):
    SOFTWARE = "SGLang"


def context() -> Any:
    """The module that has this process's settings as SGLang resolved them, and its place among the ranks."""
    return importlib.import_module("sglang.srt.runtime_context")


def identity(parallel: Any, replica: int | None) -> Identity:
    """Processes on several machines have no common parent, so only STEPWATCH_ENGINE can name their engine."""
    return {
        "run": inherited_run() if parallel.nnodes == 1 else None,
        "replica": replica if parallel.num_dp_ranks > 1 else None,
    }


def ranks_in_replica(parallel: Any) -> int:
    """With data-parallel attention, the replicas divide the tensor-parallel ranks between them."""
    return int(parallel.tp_size // parallel.attn_dp_size)


def reporting_ranks(parallel: Any, device: str) -> int:
    """How many ranks of a replica report their steps: all of them, or 0 if they cannot."""
    if parallel.pp_size > 1:
        warn_once("ranks are left out, since the stages of a pipeline do not pass the same collectives")
        return 0
    # PyTorch calls an AMD GPU `cuda` too.
    if device != "cpu" and (device != "cuda" or importlib.import_module("torch").version.hip):
        warn_once("ranks are left out, since there is a clock only for the CPU and for NVIDIA's GPUs")
        return 0
    return ranks_in_replica(parallel)
