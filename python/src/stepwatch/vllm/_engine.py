"""Which engine a process belongs to, and which of its processes report."""

import os
from typing import Any

from .._environment import variable, warn_once
from .._plugin import hooks
from .._plugin.identity import INHERITED_RUN, Identity, draw_run, inherited_run

# A dense model's replicas are each told that they are the only one, so their parent says otherwise in this variable.
INHERITED_REPLICAS = "STEPWATCH_VLLM_REPLICAS"
# A step's number travels to the ranks as this attribute of the scheduler's output.
STEP_ATTRIBUTE = "stepwatch_step"


class Instrument(hooks.Instrument):
    SOFTWARE = "vLLM"


def install() -> None:
    run = Instrument("the run's id")
    run.watch(run.find("vllm.engine.arg_utils:EngineArgs"), "create_engine_config", after=_configured)


def _configured(config: Any, *_: Any, **__: Any) -> None:
    """This runs before any other process is started. vLLM's own `instance_id` is drawn again in some of those."""
    parallel = config.parallel_config
    os.environ[INHERITED_REPLICAS] = str(parallel.data_parallel_size)
    if _has_one_parent(parallel):
        draw_run()
    else:
        os.environ.pop(INHERITED_RUN, None)


def _has_one_parent(parallel: Any) -> bool:
    if parallel.distributed_executor_backend not in ("uni", "mp") or parallel.nnodes > 1:
        return False
    all_are_local = parallel.data_parallel_size_local == parallel.data_parallel_size
    return bool(parallel.data_parallel_size == 1 or (parallel.data_parallel_backend == "mp" and all_are_local))


def has_replicas(config: Any) -> bool:
    parallel = config.parallel_config
    # Ray's actors do not inherit the variable.
    says_so = parallel.data_parallel_size > 1 or parallel.data_parallel_index or parallel.data_parallel_backend == "ray"
    return bool(says_so) or variable(INHERITED_REPLICAS) not in (None, "1")


def identity(config: Any) -> Identity:
    """For a scheduler or a worker."""
    replica = config.parallel_config.data_parallel_index if has_replicas(config) else None
    return {"run": inherited_run(), "replica": replica}


def is_uniproc(config: Any) -> bool:
    """The uniproc executor, which is the default for one rank, calls the model from the scheduler's thread."""
    return bool(config.parallel_config.distributed_executor_backend == "uni")


def is_on_cpu() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.device_type == "cpu")


def reporting_ranks(config: Any) -> int:
    """How many ranks report their steps: all of them, or 0 if they cannot."""
    from vllm.platforms import current_platform

    if config.parallel_config.pipeline_parallel_size > 1:
        warn_once("ranks are left out, since the stages of a pipeline do not pass the same collectives")
        return 0
    if not current_platform.is_cuda() and not is_on_cpu():
        warn_once(f"ranks are left out, since there is no clock for the device {current_platform.device_name}")
        return 0
    return int(config.parallel_config.world_size)
