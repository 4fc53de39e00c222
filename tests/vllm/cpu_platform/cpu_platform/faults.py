"""Real stalls that a test can arm, through `/collective_rpc`, in the engine's process or a worker's."""

import gc
import time
from typing import Any


class Fault:
    """It happens once, in the next step."""

    def __init__(self) -> None:
        self._armed: tuple[str, float] | None = None

    def arm(self, kind: str, seconds: str) -> None:
        self._armed = (kind, float(seconds))

    def happen(self) -> None:
        if self._armed is not None:
            kind, seconds = self._armed
            self._armed = None
            {"gc": collect_garbage, "sleep": sleep}[kind](seconds)


def collect_garbage(seconds: float) -> None:
    """Makes full collections of the heap that vLLM froze as it started, for at least this long."""
    deadline = time.monotonic() + seconds
    gc.unfreeze()
    while time.monotonic() < deadline:
        gc.collect()
    gc.freeze()


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def register() -> None:
    """A general plugin. The engine keeps the call `arm_engine_fault` for itself, and passes others to its workers."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    fault = Fault()
    collective_rpc = EngineCore.collective_rpc
    schedule = Scheduler.schedule

    def rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        if method == "arm_engine_fault":
            fault.arm(*args)
            return []
        return collective_rpc(core, method, timeout, args, kwargs)

    def schedule_with_fault(*args: Any, **kwargs: Any) -> Any:
        output = schedule(*args, **kwargs)
        if output.total_num_scheduled_tokens:
            fault.happen()
        return output

    EngineCore.collective_rpc = rpc
    Scheduler.schedule = schedule_with_fault
