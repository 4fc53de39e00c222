"""Which engine a process belongs to, and which of its processes report."""

import os
from typing import Any

from .._environment import variable, warn_once

# vLLM's own `instance_id` is drawn again in some of its processes.
INHERITED_ID = "STEPWATCH_VLLM_ENGINE"
# A step's number travels to the ranks as this attribute of the scheduler's output.
STEP_ATTRIBUTE = "stepwatch_step"


def choose_id() -> None:
    """The first process draws an id, which those that it starts inherit."""
    os.environ.setdefault(INHERITED_ID, f"vllm-{os.urandom(6).hex()}")


def engine_id(config: Any) -> str | None:
    """Processes on several machines have no common parent, so only STEPWATCH_ENGINE can name their engine."""
    parallel = config.parallel_config
    one_parent = parallel.distributed_executor_backend in ("uni", "mp") and getattr(parallel, "nnodes", 1) == 1
    return variable("STEPWATCH_ENGINE") or (variable(INHERITED_ID) if one_parent else None)


def is_first_replica(config: Any) -> bool:
    """Each data-parallel replica is an engine with steps of its own, and a watcher takes one."""
    return not getattr(config.parallel_config, "data_parallel_index", 0)


def runs_model_on_this_thread(config: Any) -> bool:
    """The uniproc executor calls the model from the scheduler's thread, and on a CPU that returns when the work is done."""
    from vllm.platforms import current_platform

    return bool(config.parallel_config.distributed_executor_backend == "uni" and current_platform.device_type == "cpu")


def reporting_ranks(config: Any) -> int:
    """How many ranks report their steps: all of them, or 0 if they cannot."""
    from vllm.platforms import current_platform

    if config.parallel_config.pipeline_parallel_size > 1:
        warn_once("ranks are left out, since the stages of a pipeline do not pass the same collectives")
        return 0
    if not current_platform.is_cuda() and current_platform.device_type != "cpu":
        warn_once(f"ranks are left out, since there is no clock for the device {current_platform.device_name}")
        return 0
    return int(config.parallel_config.world_size)
